//! Who each process of a session is, from its fork to its exit.

use crate::kernel::{self, Task};
use crate::maps::PROCESSES;
use crate::records::{Priority, Small};
use crate::scratch::Scratch;
use crate::session::{self, Session};
use crate::verifier::below;
use crate::{commands, overflows, runtime, sidecar};
use core::ptr::NonNull;
use fence_common::maps::{FullTable, Name, Process, ProcessFlags};
use fence_common::record::Subject;

/// To do this twice for one child does no harm. `applies` is asked only within a session.
#[inline(always)]
pub fn on_fork(child_pid: u32, shares_memory: bool, applies: impl FnOnce() -> bool) -> Option<()> {
    let parent_pid = kernel::pid();
    let Some(parent) = PROCESSES.get(&parent_pid) else {
        runtime::on_fork_of_stranger(child_pid, shares_memory);
        return None;
    };
    applies().then_some(())?;
    if !PROCESSES.put(&child_pid, parent) {
        aya_log_ebpf::warn!(
            &(),
            "the process table is full, so the events of pid {} will not name its program",
            child_pid
        );
        overflows::count(parent.session, FullTable::Processes);
        return None;
    }
    // SAFETY: the child's entry is not the parent's.
    if let Some(child) = unsafe { PROCESSES.get_mut(&child_pid) } {
        child.parent = parent_pid;
        child.leads = 0;
        child.flags.set(ProcessFlags::NEWBORN, parent.flags.has(ProcessFlags::SPAWNER));
        child.flags.set(
            ProcessFlags::SPAWNER | ProcessFlags::READS_COMMANDS | ProcessFlags::FOREIGN,
            false,
        );
        child.flags.set(ProcessFlags::SPAWNED | ProcessFlags::NEWCOMER, false);
    }
    None
}

#[inline(always)]
pub fn on_exit() -> Option<()> {
    let pid = kernel::pid();
    sidecar::on_exit(pid);
    if pid == kernel::thread_id() {
        runtime::forget(pid);
    }
    let process = NonNull::new(PROCESSES.pointer(&pid))?.as_ptr();
    let status = Task::current().final_status()?;
    // Two last threads may both get here; only the first to count itself goes on.
    // SAFETY: it points to the entry, which is valid until the program returns.
    if !session::my_turn() || unsafe { crate::verifier::increment(&raw mut (*process).exits) } != 1
    {
        return None;
    }
    // SAFETY: as above, and it is only read from here on.
    let process = unsafe { &*process };
    let mut session = Session::by_key(process.session);
    if let Some(session) = &mut session
        && !process.flags.has(ProcessFlags::SPAWNER | ProcessFlags::NEWBORN | ProcessFlags::RUNTIME)
    {
        // The next command may remove what this one's strings led through.
        let hurries = process.flags.has(ProcessFlags::AWAITS_NAMING);
        let priority = if hurries { Priority::Now } else { Priority::Kept };
        Small::send(session, pid, Subject::EXIT, priority, |record| record.header.detail = status);
        commands::process_ended(session, process, status);
    }
    commands::forget_shell(pid);
    PROCESSES.remove(&pid);
    None
}

/// Enters a process that was not born in the session: one that was there when its cgroup was
/// attached, or was moved in. True if it is new to the session, and no runtime's.
#[inline(always)]
pub fn make_known(scratch: &mut Scratch, session: u64) -> bool {
    PROCESSES.get(&kernel::pid()).is_none_or(|process| process.session != session)
        && enter(scratch, session)
}

#[inline(never)]
fn enter(scratch: &mut Scratch, session: u64) -> bool {
    let task = Task::current();
    scratch.walk(&task.memory().exe().path());
    let (address, length) = scratch.walked();
    let process = &mut scratch.process;
    kernel::clear(process);
    process.session = session;
    process.parent = task.parent().pid();
    runtime::standing(session, false).give_to(process);
    process.flags.set(ProcessFlags::NEWCOMER, !task.parent().cgroup().is_within(session));
    set_exe(process, address, length);
    if !PROCESSES.put(&kernel::pid(), process) {
        overflows::count(session, FullTable::Processes);
    }
    !process.flags.has(ProcessFlags::RUNTIME)
}

#[inline(always)]
pub fn set_exe(process: &mut Process, address: u64, length: u32) {
    let kept = length.min(Name::CAPACITY as u32 - 1);
    let from = crate::verifier::opaque(address)
        + below::<{ fence_common::record::MAX_PATH }>(length - kept) as u64;
    kernel::copy(process.exe.bytes.as_mut_ptr(), below::<{ Name::CAPACITY }>(kept), from);
    process.exe.length = kept;
    process.flags.set(ProcessFlags::EXE_CUT, kept < length);
}
