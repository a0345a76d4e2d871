//! Calls that open or change files.

use crate::kernel::{self, EACCES, EBUSY, EPERM, EROFS, EXDEV, File, Task};
use crate::maps::PROCESSES;
use crate::records::Priority;
use crate::scratch::{MAX_STRING, Scratch};
use crate::session::Session;
use fence_common::automaton::KernelAction;
use fence_common::calls;
use fence_common::maps::{Class, NO_ARGUMENT, ProcessFlags, SessionFlags, SyscallSpec};
use fence_common::record::{RecordFlags, Subject};

const O_WRONLY: u32 = 0o1;
const O_RDWR: u32 = 0o2;
const O_CREAT: u32 = 0o100;
pub const O_TRUNC: u32 = 0o1000;
const O_PATH: u32 = 0o10000000;
const AT_SYMLINK_FOLLOW: u32 = 0x400;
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
            scratch.header.set_walked::<0>(scratch.name.walked);
            scratch.match_spelling(session)
        }
    };
    scratch.end_part::<0>();
    let action =
        if scratch.header.subject == Subject::READ { matched.read() } else { matched.write() };
    let action = qualified(scratch, session, action);
    let is_copy =
        || scratch.header.subject == Subject::READ && file.is_some_and(File::is_redacted_copy);
    if scratch.header.errno == 0 && action == KernelAction::Stop && !is_copy() {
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
    let mut target = call.target;
    if call.class == Class::IOCTL
        && let Some(offset) = calls::subvolume_name_offset(scratch.arguments[1] as u32)
    {
        scratch.arguments[2] += u64::from(offset);
        target.name = 2;
    }
    scratch.append_object::<0>(target);
    let matched = scratch.match_spelling(session);
    let is_checked = call.may_follow() && session.is(SessionFlags::CHECKS_LINKS);
    if is_checked && scratch.header.errno == 0 && scratch.name.length != 0 && scratch.has_no_link()
    {
        scratch.name.walked = scratch.length - scratch.part_start;
    }
    scratch.end_operand::<0>();
    if call.source.name != NO_ARGUMENT && scratch.header.errno == 0 {
        append_link_text(scratch, scratch.argument(call.source.name));
    }
    let action =
        if scratch.header.subject == Subject::WRITE { matched.write() } else { matched.read() };
    await_naming(scratch);
    send(scratch, session, qualified(scratch, session, action));
}

#[inline(always)]
fn await_naming(scratch: &Scratch) {
    if scratch.header.errno == 0
        && scratch.name.length != 0
        // SAFETY: nothing in the block looks the process up again.
        && let Some(process) = unsafe { PROCESSES.get_mut(&kernel::pid()) }
    {
        process.flags.set(ProcessFlags::AWAITS_NAMING, true);
    }
}

/// The daemon needs it to follow a symlink that is gone.
#[inline(never)]
fn append_link_text(scratch: &mut Scratch, address: u64) {
    let length = kernel::copy_user_string(scratch.string.as_mut_ptr(), MAX_STRING, address);
    scratch.append(scratch.string.as_ptr() as u64, length.unwrap_or(0));
    scratch.end_part::<2>();
}

/// A rename or a link, which can carry a denied file to a name that is allowed.
#[inline(never)]
pub fn give_name(scratch: &mut Scratch, session: &mut Session, call: &SyscallSpec) {
    scratch.begin(session.key, kernel::pid(), Subject::WRITE);
    if call.flags != NO_ARGUMENT {
        scratch.header.detail = scratch.argument(call.flags) as u32;
    }
    let renames = call.class == Class::RENAME;
    scratch.append_object::<0>(call.target);
    let new = Proof::of(scratch, session, renames);
    scratch.end_operand::<0>();
    scratch.append_object::<1>(call.source);
    let old = Proof::of(scratch, session, renames);
    scratch.end_operand::<1>();

    await_naming(scratch);

    let both = new.0 | old.0;
    let action = match both {
        _ if both & Proof::FORBIDDEN != 0 => KernelAction::Stop,
        0 => KernelAction::Allow,
        _ => KernelAction::Report,
    };
    let action = qualified(scratch, session, action);
    if scratch.header.errno == 0 && action == KernelAction::Stop {
        scratch.trip(action);
        let exchanges = renames && scratch.header.detail & RENAME_EXCHANGE != 0;
        if (if exchanges { both } else { old.0 }) & Proof::UNREADABLE != 0 {
            // No rule knows the file by its new name, so any process could now read it.
            session.set_must_kill();
            scratch.flag(RecordFlags::MUST_KILL);
        }
    }
    send(scratch, session, action);
}

/// What the spelling of one operand of a rename or link proves, as bits.
///
/// A spelling that no entry allows may lead through a symlink to a place that is allowed. That is
/// for the daemon to find out, and no ground for a kill.
struct Proof(u32);

impl Proof {
    const SUSPECT: u32 = 1;
    const FORBIDDEN: u32 = 2;
    const UNREADABLE: u32 = 4;

    /// For the part being filled.
    #[inline(never)]
    fn of(scratch: &mut Scratch, session: &Session, renames: bool) -> Self {
        let matched = scratch.match_spelling(session);
        let (action, is_denied) = match renames {
            true => (matched.rename(), matched.denies_rename()),
            false => (matched.write(), matched.denies_write()),
        };
        let follows = !renames && scratch.header.detail & AT_SYMLINK_FOLLOW != 0;
        let is_exact = scratch.normalising.given_names <= u32::from(!follows);
        let is_proven = is_exact || (is_denied && scratch.normalising.has_dot_dot == 0);
        Self(match action {
            KernelAction::Allow => 0,
            KernelAction::Stop if is_proven => {
                let is_unreadable =
                    matched.denies_read() || (is_exact && matched.read() == KernelAction::Stop);
                Self::FORBIDDEN | if is_unreadable { Self::UNREADABLE } else { 0 }
            }
            _ => Self::SUSPECT,
        })
    }
}

/// A file with no path is the session's own. A walk that did not finish is never an allow.
#[inline(always)]
pub fn qualified(scratch: &Scratch, session: &Session, action: KernelAction) -> KernelAction {
    match scratch.header.flags {
        flags if flags.has(RecordFlags::UNFINISHED) => session.strictest(),
        flags if flags.has(RecordFlags::DETACHED) => KernelAction::Report,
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
