//! Describing the steps to a reader.

use super::change_set::ChangeSet;
use super::folding::Folder;
use super::steps::{Pending, Steps};
use super::tree::Entry;
use super::{
    Change, ChangeKind, Diff, EntryKind, Fold, Folded, Selection, failure, runs_later, shown,
};
use std::io::{self, Read};
use std::time::Duration;

const MAX_FILE_BYTES: u64 = 1 << 20;
const MAX_PATCH_BYTES: usize = 32 << 20;
/// After this, a file's diff is still right but may not be the shortest.
const TIME_PER_FILE: Duration = Duration::from_millis(200);

pub struct Wanted {
    pub with_patches: bool,
    /// A folded change has no patch.
    pub folds: bool,
    pub paths: Selection,
}

pub fn describe(change_set: &ChangeSet, steps: &Steps, wanted: &Wanted) -> Diff {
    let (mut unreadable, mut pending) = (steps.unreadable.clone(), Vec::new());
    for step in &steps.steps {
        let scratch =
            change_set.is_scratch(step.layer).then(|| &*change_set.layers[step.layer].path);
        match step.pending(change_set) {
            Ok(found) => pending.extend(found.map(|it| (it, scratch))),
            Err(_) if scratch.is_some() => {}
            Err(error) => unreadable.push(failure(&step.path(change_set), error)),
        }
    }
    let paths = &wanted.paths;
    unreadable.retain(|it| paths.has(it.path.as_ref()) || paths.looks_into(it.path.as_ref()));
    let mut folder = Folder::new(change_set, pending.iter().map(|(step, _)| step));
    let (mut room, mut changes) = (wanted.with_patches.then_some(MAX_PATCH_BYTES), Vec::new());
    for (step, scratch) in pending.iter().filter(|(step, _)| paths.has(&step.path)) {
        let fold = scratch.map(|top| (top.into(), Fold::Scratch)).or_else(|| folder.fold(step));
        let ignored =
            fold.as_ref().filter(|(into, why)| *why == Fold::Ignored && *into != step.path);
        let is_new = |into| change_set.host.entry(into).is_ok_and(|it| it.is_none());
        let is_file = scratch.is_none() && step.new.as_ref().is_some_and(|new| !new.is_folder());
        let why = |path| runs_later::why(path, ignored.map(|(into, _)| (&**into, is_new(into))));
        let runs_later = is_file.then(|| why(&step.path)).flatten().map(str::to_owned);
        let folded = fold
            .filter(|(into, _)| runs_later.is_none() && !paths.looks_into(into))
            .map(|(into, why)| Folded { into: shown(&into), why });
        let room = if wanted.folds && folded.is_some() { &mut None } else { &mut room };
        changes.push(Change { runs_later, folded, ..change(step, scratch.is_some(), room) });
    }
    changes.sort_by(|a, b| a.path.cmp(&b.path));
    Diff { changes, unreadable }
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
        runs_later: None,
        folded: None,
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
