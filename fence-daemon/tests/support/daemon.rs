//! Starting, stopping and killing a test's daemon.

use super::wait::poll;
use super::{Fence, patience, wait_until};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use std::fs::{self, File};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitStatus, Stdio};

impl Fence {
    /// `fence-daemon` on this socket and state folder.
    pub fn daemon_command(&self) -> Command {
        let mut command = self.command(self.program("fence-daemon"));
        command.args(["--socket", &self.socket, "--state-dir", &self.state]).current_dir("/");
        command.envs(std::env::var("RUST_LOG").map(|level| ("RUST_LOG", level)));
        command
    }

    /// Starts the daemon and waits until it is ready. It is told to stop when this thread ends.
    #[track_caller]
    pub fn start_daemon(&self, arguments: &[&str]) {
        *self.daemon_args.lock() = arguments.iter().map(|&argument| argument.into()).collect();
        self.restart();
    }

    /// Stops the daemon if it runs, and starts it with the arguments that it last had.
    #[track_caller]
    pub fn restart(&self) {
        self.stop_daemon();
        self.spawn_daemon();
        wait_until("the daemon to be ready", || {
            let ended = self.daemon.lock().as_mut().and_then(|child| child.try_wait().unwrap());
            assert!(ended.is_none(), "the daemon ended with {ended:?}:\n{}", self.daemon_log());
            self.is_ready()
        });
    }

    /// Like [`Self::restart`] for a daemon that is gone, without the wait.
    pub fn spawn_daemon(&self) {
        let log = File::options().create(true).append(true).open(self.log_path()).unwrap();
        let mut command = self.daemon_command();
        command.args(self.daemon_args.lock().iter());
        command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log);
        let end_with_test =
            || Ok(rustix::process::set_parent_process_death_signal(Some(Signal::TERM))?);
        // SAFETY: the closure makes one syscall and allocates nothing.
        unsafe { command.pre_exec(end_with_test) };
        *self.daemon.lock() = Some(command.spawn().expect("cannot start fence-daemon"));
    }

    pub fn is_ready(&self) -> bool {
        self.try_http("GET", "/readyz", "").is_ok_and(|response| response.status == 200)
    }

    /// The daemon that this test started, or else the one that listens on its socket.
    pub fn daemon_pid(&self) -> Option<u32> {
        if let Some(child) = self.daemon.lock().as_mut()
            && child.try_wait().unwrap().is_none()
        {
            return Some(child.id());
        }
        let stream = UnixStream::connect(&self.socket).ok()?;
        Some(rustix::net::sockopt::socket_peercred(stream).ok()?.pid.as_raw_pid() as u32)
    }

    /// Sends a signal, such as SIGSTOP or SIGHUP, and does not wait.
    pub fn signal_daemon(&self, signal: Signal) {
        let pid = Pid::from_raw(self.daemon_pid().expect("no daemon runs") as i32).unwrap();
        rustix::process::kill_process(pid, signal).unwrap();
    }

    /// SIGTERM. Returns once the daemon is gone, with its status if this test started it.
    pub fn stop_daemon(&self) -> Option<ExitStatus> {
        self.end_daemon(Signal::TERM)
    }

    /// SIGKILL. Returns once the daemon is gone.
    pub fn kill_daemon(&self) {
        self.end_daemon(Signal::KILL);
    }

    fn end_daemon(&self, signal: Signal) -> Option<ExitStatus> {
        let pid = self.daemon_pid().and_then(|pid| Pid::from_raw(pid as i32));
        if let Some(Ok(process)) = pid.map(|pid| pidfd_open(pid, PidfdFlags::empty())) {
            let _ = pidfd_send_signal(&process, signal);
            let _ = pidfd_send_signal(&process, Signal::CONT);
            let limit = Timespec::try_from(patience()).unwrap();
            let wait =
                || rustix::event::poll(&mut [PollFd::new(&process, PollFlags::IN)], Some(&limit));
            if rustix::io::retry_on_intr(wait) != Ok(1) {
                let _ = pidfd_send_signal(&process, Signal::KILL);
                assert!(std::thread::panicking(), "the daemon outlived {signal:?}");
            }
        }
        self.daemon.lock().take()?.wait().ok()
    }

    /// What every daemon that this test started has printed.
    pub fn daemon_log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.log_path()).unwrap_or_default()).into_owned()
    }

    fn log_path(&self) -> String {
        format!("{}/daemon.log", self.root)
    }

    fn end_sessions(&self) {
        if self.daemon_pid().is_some() {
            self.signal_daemon(Signal::CONT);
        } else if !self.leftovers().is_empty() {
            // A killed daemon leaves its rules in force, for the next one to take back.
            self.spawn_daemon();
            let is_settled = || self.is_ready() || self.daemon_pid().is_none();
            poll(patience(), || is_settled().then_some(()));
        }
        let Ok(listing) = self.try_http("GET", "/v1/sessions", "") else { return };
        let listing: serde_json::Value = serde_json::from_str(&listing.body).unwrap_or_default();
        let sessions = listing.as_array().or(listing["sessions"].as_array());
        for session in sessions.into_iter().flatten().filter(|s| s["state"] != "ended") {
            let id = session["id"].as_str().unwrap_or_default();
            let _ = self.try_http("DELETE", &format!("/v1/sessions/{id}"), "");
        }
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        self.end_sessions();
        self.stop_daemon();
        poll(patience() / 12, || self.leftovers().is_empty().then_some(()));
        let (leftovers, log) = (self.leftovers(), self.daemon_log());
        leftovers.iter().for_each(|leftover| leftover.remove());
        if std::thread::panicking() {
            eprintln!("--- the daemon's log\n{log}");
            return;
        }
        assert!(leftovers.is_empty(), "fence left {leftovers:#?}\n{log}");
        assert!(!log.contains("panicked"), "the daemon or a supervisor panicked:\n{log}");
    }
}
