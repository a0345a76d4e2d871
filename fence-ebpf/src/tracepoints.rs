//! Where the kernel calls the programs on syscalls and processes.
//!
//! A raw tracepoint is the cheapest. But from Linux 7.0 its program can be preempted, and the other
//! tasks of that CPU then skip it. A perf event's program is never preempted, so those kernels get
//! the `perf` programs. `fence-daemon/src/kernel/hooks.rs` says which are attached together.

use crate::kernel::{self, PerfEntry, Registers, Task};
use crate::{exec, processes, session, syscalls};
use aya_ebpf::macros::btf_tracepoint;
use aya_ebpf::programs::BtfTracePointContext;

#[btf_tracepoint(function = "sys_exit")]
pub fn fence_sys_exit(context: BtfTracePointContext) -> u32 {
    let _ = syscalls::on_exit(Registers(context.arg::<*const u8>(0)));
    0
}

#[btf_tracepoint(function = "sched_process_exit")]
pub fn fence_exit(_: BtfTracePointContext) -> u32 {
    let _ = processes::on_exit();
    0
}

/// The kernel guards each program by itself, so a copy runs even where the first is skipped.
macro_rules! copies {
    ($point:literal, $($name:ident),+ => $handler:expr) => {$(
        #[btf_tracepoint(function = $point)]
        pub fn $name(context: BtfTracePointContext) -> u32 {
            let _ = $handler(context);
            0
        }
    )+};
}

copies!("sched_process_fork", fence_fork, fence_spare_fork => raw_fork);
copies!("sched_process_exec", fence_exec, fence_spare_exec, fence_last_exec => raw_exec);

#[inline(always)]
fn raw_fork(context: BtfTracePointContext) -> Option<()> {
    let child = Task(context.arg(1));
    let pid = Some(child.pid()).filter(|&pid| pid != kernel::pid())?;
    processes::on_fork(pid, child.memory() == Task::current().memory(), session::my_turn)
}

#[inline(always)]
fn raw_exec(context: BtfTracePointContext) -> Option<()> {
    exec::on_exec(kernel::exec_filename(context.arg(2)))
}

/// aya's own macro gives 0, which would hide the event from every other user of perf.
macro_rules! perf_programs {
    ($($name:ident($entry:pat) => $body:expr;)+) => {$(
        #[unsafe(no_mangle)]
        #[unsafe(link_section = "tracepoint")]
        pub fn $name(entry: *mut core::ffi::c_void) -> u32 {
            let $entry = PerfEntry(entry as u64);
            let _ = $body;
            1
        }
    )+};
}

perf_programs! {
    fence_perf_sys_exit(_) => syscalls::on_exit(Registers::current());
    fence_perf_exec(entry) => exec::on_exec(entry.exec_filename());
    fence_perf_exit(_) => processes::on_exit();
    // It comes before the raw tracepoint, so it leaves the marks of an upgrade to the spare.
    fence_perf_fork(entry) => (!entry.joins_process()).then(|| {
        let is_in_force = || crate::maps::control().is_some_and(session::in_force);
        processes::on_fork(entry.new_thread_id(), entry.shares_memory(), is_in_force)
    });
}
