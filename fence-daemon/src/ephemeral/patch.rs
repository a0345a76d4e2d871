//! Describing the steps to a reader.

use super::change_set::ChangeSet;
use super::steps::{Pending, Steps};
use super::tree::Entry;
use super::{Change, ChangeKind, Diff, EntryKind, failure, shown};
use std::io::{self, Read};
use std::time::Duration;

const MAX_FILE_BYTES: u64 = 1 << 20;
const MAX_PATCH_BYTES: usize = 32 << 20;
/// After this, a file's diff is still right but may not be the shortest.
const TIME_PER_FILE: Duration = Duration::from_millis(200);

pub fn describe(change_set: &ChangeSet, steps: Steps, with_patches: bool) -> Diff {
    let mut diff = Diff { changes: Vec::new(), unreadable: steps.unreadable };
    let mut room = with_patches.then_some(MAX_PATCH_BYTES);
    for step in &steps.steps {
        let scratch = change_set.is_scratch(step.layer);
        match step.pending(change_set) {
            Ok(pending) => diff.changes.extend(pending.map(|it| change(&it, scratch, &mut room))),
            Err(_) if scratch => {}
            Err(error) => diff.unreadable.push(failure(&step.path(change_set), error)),
        }
    }
    diff.changes.sort_by(|a, b| a.path.cmp(&b.path));
    diff
}

fn change(step: &Pending, scratch: bool, room: &mut Option<usize>) -> Change {
    let (old, new) = (step.old.as_ref(), step.new.as_ref());
    let patch = room.as_mut().map(|room| {
        let text = match *room {
            0 => "The diff is too long to show more contents.\n".to_owned(),
            _ => patch(old, new).unwrap_or_else(|error| format!("It cannot be read: {error}\n")),
        };
        *room = room.saturating_sub(text.len());
        text
    });
    Change {
        path: shown(&step.path),
        change: match (old, new) {
            (None, _) => ChangeKind::Added,
            (_, None) => ChangeKind::Deleted,
            _ => ChangeKind::Modified,
        },
        kind: new.or(old).and_then(Entry::kind).unwrap_or(EntryKind::File),
        conflict: step.conflict && !scratch,
        scratch,
        patch: patch.filter(|text| !text.is_empty()),
    }
}

fn patch(old: Option<&Entry>, new: Option<&Entry>) -> io::Result<String> {
    let mut patch = String::new();
    if let Some((old, new)) = old.zip(new).filter(|(old, new)| old.mode() != new.mode()) {
        patch = format!("The mode changes from {:o} to {:o}.\n", old.mode(), new.mode());
    }
    match (text(old)?, text(new)?) {
        (Some(old), Some(new)) => {
            let lines =
                similar::TextDiff::configure().timeout(TIME_PER_FILE).diff_lines(&old, &new);
            patch += &lines.unified_diff().to_string();
        }
        _ => patch += "It is binary, or too large to show.\n",
    }
    Ok(patch)
}

fn text(entry: Option<&Entry>) -> io::Result<Option<String>> {
    let mut bytes = Vec::new();
    if let Some(entry) = entry {
        entry.content()?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
        if entry.kind() == Some(EntryKind::Link) {
            bytes = [b"link to ", &*bytes, b"\n"].concat();
        }
    }
    let is_text = bytes.len() as u64 <= MAX_FILE_BYTES && !bytes.contains(&0);
    Ok(String::from_utf8(bytes).ok().filter(|_| is_text))
}
