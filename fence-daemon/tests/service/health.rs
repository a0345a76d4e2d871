//! `/readyz` and the metrics say when the daemon can take on no more.

use crate::support::{Fence, wait_until};
use std::fs;

/// One thread of the test's own daemon, stopped until this is dropped.
struct Stopped(libc::pid_t);

impl Stopped {
    fn thread(fence: &Fence, name: &str) -> Self {
        let threads = fs::read_dir(format!("/proc/{}/task", fence.daemon_pid().unwrap())).unwrap();
        let is_named = |it: &fs::DirEntry| {
            fs::read_to_string(it.path().join("comm")).is_ok_and(|comm| comm.trim() == name)
        };
        let thread = threads.flatten().find(is_named).unwrap().file_name();
        let stopped = Self(thread.to_str().unwrap().parse().unwrap());
        stopped.ask(libc::PTRACE_SEIZE);
        stopped.ask(libc::PTRACE_INTERRUPT);
        // SAFETY: it may be given no place for the status.
        let waited = unsafe { libc::waitpid(stopped.0, std::ptr::null_mut(), libc::__WALL) };
        assert_eq!(waited, stopped.0);
        stopped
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

#[test]
fn a_stuck_pipeline_or_journal_shows_until_it_goes_on() {
    let fence = Fence::start();
    for thread in ["pipeline", "journal"] {
        let stopped = Stopped::thread(&fence, thread);
        fence.get("/readyz").assert_problem(503, "pipeline is stuck");
        assert_eq!(fence.metric("fence_pipeline_healthy"), 0.0);
        drop(stopped);
        wait_until("the daemon to be ready", || fence.is_ready());
        assert_eq!(fence.metric("fence_pipeline_healthy"), 1.0);
    }
}
