//! Calls that open or change files.

use crate::kernel::{self, EACCES, EBUSY, EPERM, EROFS, EXDEV, File, Task};
use crate::records::Priority;
use crate::scratch::Scratch;
use crate::session::Session;
use fence_common::automaton::KernelAction;
use fence_common::maps::{Class, NO_ARGUMENT, SyscallSpec};
use fence_common::record::{RecordFlags, Subject};

const O_WRONLY: u32 = 0o1;
const O_RDWR: u32 = 0o2;
const O_CREAT: u32 = 0o100;
const O_TRUNC: u32 = 0o1000;
const O_PATH: u32 = 0o10000000;
const RENAME_EXCHANGE: u32 = 2;

#[inline(never)]
pub fn open(scratch: &mut Scratch, session: &mut Session, call: &SyscallSpec, descriptor: u32) {
    let flags = match (call.class, call.flags) {
        (_, NO_ARGUMENT) => O_WRONLY | O_CREAT | O_TRUNC,
        (Class::OPEN_HOW, how) => kernel::read_user(scratch.argument(how)),
        (_, flags) => scratch.argument(flags) as u32,
    };
    // Another thread may have closed the descriptor already; the string is then all there is.
    let file = if scratch.header.errno == 0 { Task::current().file(descriptor) } else { None };
    let (opens_nothing, writes) = match file.map(File::mode) {
        Some(mode) => (
            mode & File::MODE_PATH,
            mode & (File::MODE_WRITE | File::MODE_CREATED) | flags & O_TRUNC,
        ),
        None => (flags & O_PATH, flags & (O_WRONLY | O_RDWR | O_CREAT | O_TRUNC)),
    };
    if opens_nothing != 0 {
        return;
    }
    scratch.begin(
        session.key,
        kernel::pid(),
        if writes == 0 { Subject::READ } else { Subject::WRITE },
    );
    scratch.header.detail = flags;
    let matched = match file {
        Some(file) => {
            scratch.append_path(&file.path());
            scratch.flag(RecordFlags::RESOLVED);
            scratch.match_walked(session)
        }
        None => {
            scratch.append_operand(call.target);
            scratch.match_spelling(session)
        }
    };
    scratch.end_part::<0>();
    let action =
        if scratch.header.subject == Subject::READ { matched.read() } else { matched.write() };
    let action = qualified(scratch, session, action);
    if scratch.header.errno == 0 {
        scratch.trip(action);
    }
    send(scratch, session, action);
}

/// A call that changes one file, or an exec that failed.
#[inline(never)]
pub fn touch(scratch: &mut Scratch, session: &mut Session, call: &SyscallSpec, subject: Subject) {
    scratch.begin(session.key, kernel::pid(), subject);
    if call.flags != NO_ARGUMENT {
        scratch.header.detail = scratch.argument(call.flags) as u32;
    }
    scratch.append_operand(call.target);
    let matched = scratch.match_spelling(session);
    scratch.end_part::<0>();
    let action =
        if scratch.header.subject == Subject::WRITE { matched.write() } else { matched.read() };
    send(scratch, session, qualified(scratch, session, action));
}

/// A rename or a link, which can carry a denied file to a name that is allowed.
#[inline(never)]
pub fn give_name(scratch: &mut Scratch, session: &mut Session, call: &SyscallSpec) {
    scratch.begin(session.key, kernel::pid(), Subject::WRITE);
    if call.flags != NO_ARGUMENT {
        scratch.header.detail = scratch.argument(call.flags) as u32;
    }
    scratch.append_operand(call.target);
    let new = scratch.match_spelling(session);
    scratch.end_part::<0>();
    scratch.append_operand(call.source);
    let old = scratch.match_spelling(session);
    scratch.end_part::<1>();

    let renames = call.class == Class::RENAME;
    let actions = if renames { [new.rename(), old.rename()] } else { [new.write(), old.write()] };
    let action = match actions {
        [KernelAction::Stop, _] | [_, KernelAction::Stop] => KernelAction::Stop,
        [KernelAction::Allow, KernelAction::Allow] => KernelAction::Allow,
        _ => KernelAction::Report,
    };
    let action = qualified(scratch, session, action);
    if scratch.header.errno == 0 && action == KernelAction::Stop {
        scratch.trip(action);
        let exchanges = renames && scratch.header.detail & RENAME_EXCHANGE != 0;
        if old.read() == KernelAction::Stop || (exchanges && new.read() == KernelAction::Stop) {
            // No rule knows the file by its new name, so any process could now read it.
            session.set_must_kill();
            scratch.flag(RecordFlags::MUST_KILL);
        }
    }
    send(scratch, session, action);
}

/// A file with no path is the session's own. A walk that did not finish is never an allow.
#[inline(always)]
fn qualified(scratch: &Scratch, session: &Session, action: KernelAction) -> KernelAction {
    match scratch.header.flags {
        flags if flags.has(RecordFlags::UNFINISHED) => session.strictest(),
        flags if flags.has(RecordFlags::ANONYMOUS) && scratch.header.parts[1] == 0 => {
            KernelAction::Allow
        }
        _ => action,
    }
}

#[inline(always)]
fn send(scratch: &mut Scratch, session: &mut Session, action: KernelAction) {
    let refused = matches!(scratch.header.errno, EPERM | EACCES | EROFS | EBUSY | EXDEV);
    scratch.send(session, if refused { Priority::Now } else { Priority::of(action) });
}
