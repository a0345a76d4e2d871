//! Judging an act on a file whose path the hook has.

use crate::files::{O_TRUNC, qualified};
use crate::kernel::{self, File, Path};
use crate::scratch::Scratch;
use crate::session::Session;
use crate::stage::Stage;
use fence_common::automaton::{KernelAction, MatchResult};
use fence_common::record::{RecordFlags, Subject};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Act {
    Change,
    MakeFolder,
    Rename,
    /// A change whose call may be about another name than this path.
    Unnamed,
}

#[inline(always)]
pub fn open(scratch: &mut Scratch, session: &Session, file: File) -> bool {
    let path = file.path();
    scratch.notes.lengths = [0; 2];
    if path.mount().is_internal() {
        return false;
    }
    let writes = file.mode() & File::MODE_WRITE | file.flags() & O_TRUNC != 0;
    let subject = if writes { Subject::WRITE } else { Subject::READ };
    scratch.begin(session.key, kernel::pid(), subject);
    scratch.append_path(&path);
    scratch.flag(RecordFlags::RESOLVED);
    let matched = scratch.match_walked(session);
    scratch.end_part::<0>();
    let action =
        if scratch.header.subject == Subject::READ { matched.read() } else { matched.write() };
    if file.is_for_exec() && matched.denies_read() {
        scratch.header.subject = Subject::FAILED_EXEC;
    }
    qualified(scratch, session, action) == KernelAction::Stop
        && !(scratch.header.subject == Subject::READ && file.is_redacted_copy())
}

#[inline(never)]
pub fn change(scratch: &mut Scratch, session: &Session, path: &Path, act: Act) -> bool {
    scratch.notes.lengths = [0; 2];
    if path.mount().is_internal() {
        return false;
    }
    scratch.begin(session.key, kernel::pid(), Subject::WRITE);
    let action = add_operand::<0>(scratch, session, path, act);
    if act != Act::Unnamed {
        scratch.note_names();
    }
    qualified(scratch, session, action) == KernelAction::Stop
}

/// `paths` are the new name and the old.
#[inline(always)]
pub fn give_name(scratch: &mut Scratch, session: &Session, paths: &[Path; 2], act: Act) -> bool {
    scratch.begin(session.key, kernel::pid(), Subject::WRITE);
    let new = add_operand::<0>(scratch, session, &paths[0], act);
    let old = add_operand::<1>(scratch, session, &paths[1], act);
    scratch.note_names();
    qualified(scratch, session, new.min(old)) == KernelAction::Stop
}

#[inline(always)]
fn add_operand<const PART: usize>(
    scratch: &mut Scratch,
    session: &Session,
    path: &Path,
    act: Act,
) -> KernelAction {
    scratch.append_path(path);
    scratch.name.walked = scratch.length - scratch.part_start;
    let (table, root) = Stage::of(session.key).paths(session);
    let matched = MatchResult(scratch.match_part(table, root));
    scratch.end_operand::<PART>();
    match act {
        Act::Rename => matched.rename(),
        Act::MakeFolder if matched.leads_to_allowed_folder() => KernelAction::Report,
        _ => matched.write(),
    }
}
