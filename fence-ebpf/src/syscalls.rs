//! The `sys_exit` tracepoint: sorts each syscall by the daemon's table, and hands it on.
//!
//! At exit the result is known, and the kernel has paged in the call's strings.

use crate::kernel::{self, AF_INET, AF_INET6, EPERM, Registers};
use crate::lsm::notes;
use crate::maps::{self, PROCESSES};
use crate::records::Priority;
use crate::scratch::Scratch;
use crate::session::{self, Session};
use crate::verifier::below;
use crate::{commands, files, inet, messages, processes, runtime, sidecar, unix};
use fence_common::automaton::KernelAction;
use fence_common::calls::{self, AF_PACKET, AF_VSOCK, SOCK_PACKET, is_among};
use fence_common::maps::{Class, MAX_SYSCALLS, ProcessFlags, SessionFlags, SyscallSpec};
use fence_common::message::PRCTL_MESSAGE;
use fence_common::record::Subject;

const X32_CALL: u32 = 0x4000_0000;
const ENOSYS: i64 = 38;

#[inline(always)]
pub fn on_exit(registers: Registers) -> Option<()> {
    let (number, result) = (registers.number(), registers.result());
    if (kernel::in_compat_call() || number & X32_CALL != 0) && number != u32::MAX {
        return foreign_call();
    }
    if number == u32::MAX {
        return None;
    }
    // The table's last entry stands for all later numbers too.
    let number = number.min(MAX_SYSCALLS as u32 - 1);
    let call = &maps::control()?.calls[below::<MAX_SYSCALLS>(number)];
    if call.named == 0 && !matters(call.class, registers, result) {
        return None;
    }
    if call.class == Class::PRCTL && registers.argument::<0>() as u32 == PRCTL_MESSAGE {
        return messages::receive(registers.argument::<1>(), registers.argument::<2>());
    }
    let mut session = Session::current()?;
    if !session::my_turn() {
        return None;
    }
    let scratch = &mut *Scratch::claim_for(&mut session)?;
    scratch.arguments[0] = registers.argument::<0>();
    scratch.arguments[1] = registers.argument::<1>();
    scratch.arguments[2] = registers.argument::<2>();
    scratch.arguments[3] = registers.argument::<3>();
    scratch.arguments[4] = registers.argument::<4>();
    scratch.arguments[5] = registers.argument::<5>();
    scratch.header.syscall = number as u16;
    scratch.header.errno = if (-4095..0).contains(&result) { -result as u16 } else { 0 };
    if session.must_kill() {
        kernel::kill_current();
    }
    if processes::make_known(scratch, session.key) {
        sidecar::call(&mut session, Subject::UNSERVED, false);
    }
    if runtime::is_setting_up(&session, matches!(call.class, Class::DANGEROUS | Class::CLONE)) {
        return None;
    }

    let named =
        session.rules().syscalls[below::<{ MAX_SYSCALLS / 64 }>(number / 64)] >> (number % 64) & 1;
    if named != 0 && (call.class == Class::EXEC || !is_fences_own()) {
        record(scratch, &mut session, Subject::SYSCALL, scratch.arguments[1]);
        if scratch.header.errno == EPERM {
            return None;
        }
    }
    if (named == 0 || call.class != Class::DANGEROUS) && matters(call.class, registers, result) {
        dispatch(scratch, &mut session, call, registers, result as u32);
    }
    None
}

/// Until its exec, the first process of a call runs fence's code.
#[inline(always)]
fn is_fences_own() -> bool {
    PROCESSES.get(&kernel::pid()).is_some_and(|process| process.flags.has(ProcessFlags::NEWBORN))
}

/// The cheap tests, made before the session is looked up since every task pays for them.
#[inline(always)]
fn matters(class: Class, registers: Registers, result: i64) -> bool {
    match class {
        Class::IGNORED => false,
        Class::READ => registers.argument::<0>() as u32 == 0 && result > 0,
        Class::EXEC => result < 0,
        Class::WAIT => result > 0,
        Class::CLONE => {
            result != 0 && registers.argument::<0>() & u64::from(calls::NEW_NAMESPACES) != 0
        }
        Class::SEND_TO => registers.argument::<4>() != 0,
        Class::PRCTL => registers.argument::<0>() as u32 == PRCTL_MESSAGE,
        Class::IO_URING => result >= 0,
        Class::IOCTL => {
            let request = registers.argument::<1>() as u32;
            calls::is_refused_ioctl(request)
                || is_among(calls::CHANGING_IOCTLS, request)
                || calls::subvolume_name_offset(request).is_some()
        }
        Class::SET_OPTION => {
            let (level, name) = (registers.argument::<1>(), registers.argument::<2>());
            calls::is_routing_option(level as u32, name as u32)
                && registers.argument::<4>() as u32 != 0
        }
        Class::UNKNOWN => result != -ENOSYS,
        _ => true,
    }
}

#[inline(always)]
fn dispatch(
    scratch: &mut Scratch,
    session: &mut Session,
    call: &SyscallSpec,
    registers: Registers,
    result: u32,
) {
    if notes::take(scratch, session, call.class) {
        return;
    }
    let [first, second, ..] = scratch.arguments;
    match call.class {
        Class::OPEN | Class::OPEN_HOW => files::open(scratch, session, call, result),
        Class::IOCTL if calls::is_refused_ioctl(second as u32) => {
            record(scratch, session, Subject::SYSCALL, second)
        }
        Class::CHANGE | Class::IOCTL | Class::EXEC => {
            let subject =
                if call.class == Class::EXEC { Subject::FAILED_EXEC } else { Subject::WRITE };
            files::touch(scratch, session, call, subject);
        }
        Class::RENAME | Class::LINK => files::give_name(scratch, session, call),
        Class::CONNECT | Class::BIND | Class::SEND_TO | Class::SEND_MESSAGE => {
            let was_inet = inet::finish(session, &scratch.header);
            if !was_inet {
                unix::addressed(scratch, session, call, result);
            }
        }
        Class::LISTEN => inet::listened(scratch, session),
        Class::SOCKET if session.is(SessionFlags::ATTACHED) && first as u32 != AF_VSOCK => {
            attached_socket(scratch, session)
        }
        // For want of a capability, the kernel refuses these before any hook sees them.
        Class::SOCKET if is_refused_raw_socket(scratch) => {
            record(scratch, session, Subject::RAW_SOCKET, 0)
        }
        Class::SOCKET if is_among(calls::WATCHED_FAMILIES, first as u32) => {}
        Class::SOCKET if first as u32 != AF_VSOCK => {
            record(scratch, session, Subject::OTHER_FAMILY, first)
        }
        Class::SOCKET | Class::CLONE | Class::DANGEROUS | Class::IO_URING | Class::SET_OPTION => {
            record(scratch, session, Subject::SYSCALL, second)
        }
        Class::UNKNOWN => {
            record(scratch, session, Subject::UNKNOWN_SYSCALL, registers.number().into())
        }
        Class::READ => commands::input(scratch, session, result),
        Class::WAIT => commands::waited(scratch.arguments[1]),
        _ => {}
    }
}

#[inline(always)]
fn is_refused_raw_socket(scratch: &Scratch) -> bool {
    const SOCK_RAW: u32 = 3;
    let (family, kind) = (scratch.arguments[0] as u32, scratch.arguments[1] as u32 & 0xf);
    (family == AF_INET.into() || family == AF_INET6.into())
        && kind == SOCK_RAW
        && scratch.header.errno == kernel::EPERM
}

/// No filter of fence's keeps an attached session from packet sockets, and it may have no resolver yet.
#[inline(never)]
fn attached_socket(scratch: &mut Scratch, session: &mut Session) {
    const SOCK_DGRAM: u32 = 2;
    let (family, kind) = (scratch.arguments[0] as u32, scratch.arguments[1] as u32 & 0xf);
    let is_ip = family == AF_INET.into() || family == AF_INET6.into();
    if family == AF_PACKET || (family == AF_INET.into() && kind == SOCK_PACKET) {
        scratch.begin(session.key, kernel::pid(), Subject::RAW_SOCKET);
        if scratch.header.errno == 0 {
            scratch.trip(session.strictest());
        }
        scratch.send(session, Priority::Now);
    } else if is_ip && (kind == SOCK_DGRAM || session.is(SessionFlags::NAMES_HOSTS)) {
        sidecar::call(session, Subject::UNSERVED, true);
    } else if !is_among(calls::WATCHED_FAMILIES, family) {
        record(scratch, session, Subject::OTHER_FAMILY, family.into());
    }
}

#[inline(always)]
fn record(scratch: &mut Scratch, session: &mut Session, subject: Subject, detail: u64) {
    scratch.begin(session.key, kernel::pid(), subject);
    scratch.header.detail = detail as u32;
    scratch.send(session, Priority::Now);
}

/// The table does not describe other ABIs, so a process that uses one cannot be followed.
#[inline(never)]
fn foreign_call() -> Option<()> {
    let mut session = Session::current()?;
    if !session::my_turn() {
        return None;
    }
    let scratch = &mut *Scratch::claim_for(&mut session)?;
    processes::make_known(scratch, session.key);
    // SAFETY: nothing in the block looks the process up again.
    if let Some(process) = unsafe { PROCESSES.get_mut(&kernel::pid()) } {
        if process.flags.has(ProcessFlags::FOREIGN) {
            return None;
        }
        process.flags.set(ProcessFlags::FOREIGN, true);
    }
    (scratch.header.syscall, scratch.header.errno) = (u16::MAX, 0);
    scratch.begin(session.key, kernel::pid(), Subject::FOREIGN_ABI);
    scratch.trip(if session.is(SessionFlags::ATTACHED) {
        session.strictest()
    } else {
        KernelAction::Stop
    });
    scratch.send(&mut session, Priority::Now);
    None
}
