//! Attaching a program to a tracepoint's perf event, and keeping the daemon out of its way.

use super::hooks::Tracepoints;
use super::{settings, sys};
use anyhow::{Context, Result};
use fence_sandbox::origins::ORDINARY_POLICIES;
use std::io;
use std::os::fd::{FromRawFd, OwnedFd};
use std::path::Path;
use std::sync::Once;

const NO_PRIORITY: &str = "on a busy CPU the kernel may skip fence's programs, which makes sessions \
                           inconclusive, since fence cannot take real-time priority";

/// Pins the link at `link`. aya would need tracefs mounted, and would have the event count each hit.
pub fn attach(program: &Path, tracepoint: &str, link: &Path) -> Result<()> {
    let id = event_id(tracepoint).context("cannot read its id in tracefs")?;
    let event = open_event(id).context("cannot open its perf event")?;
    Ok(sys::pin(sys::link_to_perf_event(sys::open_pin(program)?, event)?, link)?)
}

fn event_id(tracepoint: &str) -> Result<u64> {
    Ok(settings::in_tracefs(&format!("events/{tracepoint}/id"))?.trim().parse()?)
}

/// The event stays disabled, on one CPU. A program that is linked to it runs on all of them.
fn open_event(id: u64) -> io::Result<OwnedFd> {
    /// The first version of `perf_event_attr`.
    #[repr(C)]
    struct Attributes {
        kind: u32,
        size: u32,
        config: u64,
        sampling: [u64; 3],
        flags: u64,
        rest: [u64; 2],
    }
    const TRACEPOINT: u32 = 2;
    const DISABLED: u64 = 1;
    const CLOEXEC: libc::c_ulong = 8;
    let size = size_of::<Attributes>() as u32;
    let attributes = Attributes {
        kind: TRACEPOINT,
        size,
        config: id,
        sampling: [0; _],
        flags: DISABLED,
        rest: [0; _],
    };
    let (any_task, cpu, no_group) = (-1, rustix::thread::sched_getcpu(), -1);
    // SAFETY: the attributes are as long as they say, and outlive the call.
    match unsafe {
        libc::syscall(
            libc::SYS_perf_event_open,
            &raw const attributes,
            any_task,
            cpu,
            no_group,
            CLOEXEC,
        )
    } {
        -1 => Err(io::Error::last_os_error()),
        // SAFETY: the kernel has just opened it for us.
        descriptor => Ok(unsafe { OwnedFd::from_raw_fd(descriptor as i32) }),
    }
}

/// Runs `work`, which reads or changes maps, so that no session's task can preempt it.
///
/// A CPU skips every perf event's program while one of its tasks is within such a syscall, even if
/// that task has been preempted. Where real-time scheduling is not allowed, those skips are counted.
pub fn unpreempted<T>(work: impl FnOnce() -> T) -> T {
    let set = |policy, sched_priority| {
        // SAFETY: it only reads the parameters, and 0 is this thread.
        unsafe { libc::sched_setscheduler(0, policy, &libc::sched_param { sched_priority }) == 0 }
    };
    let raise = |_: &i32| {
        static WARNING: Once = Once::new();
        let is_raised = set(libc::SCHED_FIFO, 1);
        if !is_raised {
            let why = io::Error::last_os_error();
            WARNING.call_once(|| log::warn!("{NO_PRIORITY}: {why}"));
        }
        is_raised
    };
    let is_needed = Tracepoints::of_this_kernel() == Tracepoints::Perf;
    // SAFETY: it has no precondition.
    let policy = is_needed.then(|| unsafe { libc::sched_getscheduler(0) });
    let is_ordinary = |it: &i32| ORDINARY_POLICIES.contains(&(it & !libc::SCHED_RESET_ON_FORK));
    let raised_from = policy.filter(is_ordinary).filter(raise);
    let result = work();
    if let Some(policy) = raised_from {
        set(policy, 0);
    }
    result
}
