//! Holding up a part of the daemon.

use super::{Fence, wait_for};
use std::fs;

/// One thread of the test's own daemon, stopped until this is dropped.
pub struct Stopped(libc::pid_t);

impl Stopped {
    /// It is stopped where it waits, so that it holds no lock.
    pub fn thread(fence: &Fence, name: &str) -> Self {
        let waits = [libc::SYS_futex, libc::SYS_epoll_pwait, libc::SYS_epoll_pwait2];
        let thread = thread_named(fence, name);
        let state = || fence.read(&format!("/proc/{thread}/syscall"));
        // arm64 forgets the call of a stopped thread, but its stack pointer still tells.
        let stack = |state: &str| state.split(' ').nth_back(1).map(str::to_owned);
        wait_for("the thread to wait", || {
            let before = state();
            waits.iter().find(|it| before.starts_with(&format!("{it} ")))?;
            let stopped = Self::anywhere(thread);
            (stack(&state()) == stack(&before)).then_some(stopped)
        })
    }

    fn anywhere(thread: libc::pid_t) -> Self {
        let stopped = Self(thread);
        stopped.ask(libc::PTRACE_SEIZE);
        stopped.ask(libc::PTRACE_INTERRUPT);
        // SAFETY: it may be given no place for the status.
        let waited = unsafe { libc::waitpid(stopped.0, std::ptr::null_mut(), libc::__WALL) };
        assert_eq!(waited, stopped.0);
        stopped
    }

    /// The thread does nothing more.
    pub fn kill_daemon(self, fence: &Fence) {
        fence.signal_daemon(rustix::process::Signal::KILL);
        // SAFETY: it may be given no place for the status.
        unsafe { libc::waitpid(self.0, std::ptr::null_mut(), libc::__WALL) };
        std::mem::forget(self);
    }

    fn ask(&self, request: libc::c_uint) {
        // SAFETY: these requests take no address.
        assert_eq!(unsafe { libc::ptrace(request, self.0, 0, 0) }, 0);
    }
}

impl Drop for Stopped {
    fn drop(&mut self) {
        self.ask(libc::PTRACE_DETACH);
    }
}

fn thread_named(fence: &Fence, name: &str) -> libc::pid_t {
    let threads = fs::read_dir(format!("/proc/{}/task", fence.daemon_pid().unwrap())).unwrap();
    let is_named = |it: &fs::DirEntry| {
        fs::read_to_string(it.path().join("comm")).is_ok_and(|comm| comm.trim() == name)
    };
    threads.flatten().find(is_named).unwrap().file_name().to_str().unwrap().parse().unwrap()
}
