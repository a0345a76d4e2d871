//! A command's processes, as its monitor signals and kills them.

use super::process::Signals;
use rustix::process::{Pid, Signal, WaitOptions};
use std::os::fd::OwnedFd;

/// The signals that a terminal or a shell sends to a whole job.
const JOB_SIGNALS: [Signal; 6] =
    [Signal::HUP, Signal::INT, Signal::QUIT, Signal::TSTP, Signal::CONT, Signal::WINCH];

pub struct Job {
    pub leader: Pid,
    pub terminal: Option<OwnedFd>,
    pub exits: Signals,
}

impl Job {
    pub fn signal(&self, number: i32) {
        let Some(signal) = Signal::from_named_raw(number) else { return };
        if !JOB_SIGNALS.contains(&signal) {
            let _ = rustix::process::kill_process(self.leader, signal);
            return;
        }
        // A shell inside may have given the terminal to a job of its own.
        let is_from_keyboard = ![Signal::CONT, Signal::HUP].contains(&signal);
        let terminal = self.terminal.as_ref().filter(|_| is_from_keyboard);
        let group = terminal.and_then(|terminal| rustix::termios::tcgetpgrp(terminal).ok());
        if rustix::process::kill_process_group(group.unwrap_or(self.leader), signal).is_err() {
            let _ = rustix::process::kill_process(self.leader, signal);
        }
    }

    /// When we exit, the kernel hangs up on whichever group has the terminal. Let that be ours.
    pub fn leave_background_running(&self) {
        if let Some(terminal) = &self.terminal {
            let _ = rustix::termios::tcsetpgrp(terminal, rustix::process::getpid());
        }
    }

    /// Kills every descendant, a generation at a time.
    pub fn kill(&self) {
        let _ = rustix::process::kill_process_group(self.leader, Signal::KILL);
        loop {
            for child in children(rustix::process::getpid()) {
                let _ = rustix::process::kill_process(child, Signal::KILL);
            }
            if rustix::process::wait(WaitOptions::empty()).is_err() {
                return;
            }
            while let Ok(Some(_)) = rustix::process::wait(WaitOptions::NOHANG) {}
        }
    }
}

pub fn children(parent: Pid) -> impl Iterator<Item = Pid> {
    let processes = std::fs::read_dir("/proc");
    let processes = processes.inspect_err(|error| log::error!("cannot list processes: {error}"));
    processes.into_iter().flatten().flatten().filter_map(move |entry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        (state_and_parent(pid)?.1 == parent.as_raw_pid()).then_some(pid)
    })
}

/// The letter that `ps` shows.
pub fn state(process: Pid) -> Option<u8> {
    state_and_parent(process).map(|(state, _)| state)
}

fn state_and_parent(process: Pid) -> Option<(u8, i32)> {
    let stat = std::fs::read(format!("/proc/{process}/stat")).ok()?;
    // The program's name, in brackets, may hold anything. Its state and parent follow.
    let rest = str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?;
    let mut fields = rest.split_ascii_whitespace();
    Some((fields.next()?.bytes().next()?, fields.next()?.parse().ok()?))
}
