//! The parent of one command. It stands where a shell would: it leads the terminal's session,
//! passes signals on, and notices when the command is suspended.

use super::agent::Agent;
use super::confine::Confinement;
use super::messages::Messenger;
use super::privileges;
use super::process::{self, Signals};
use super::protocol::{Call, Channel, KILLED, NOT_STARTED, Reply, Request, TIMED_OUT};
use super::spec::Spec;
use super::streams;
use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags};
use rustix::process::{Pid, Signal, WaitOptions};
use std::io::ErrorKind;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Instant;

/// The signals that a terminal or a shell sends to a whole job.
const JOB_SIGNALS: [Signal; 6] =
    [Signal::HUP, Signal::INT, Signal::QUIT, Signal::TSTP, Signal::CONT, Signal::WINCH];

pub struct Monitor<'a> {
    pub spec: &'a Spec,
    pub confinement: &'a Confinement,
    pub cgroup: BorrowedFd<'a>,
    pub channel: &'a mut Channel,
    pub caller_is_root: bool,
    pub call: &'a Call,
    pub number: u32,
}

struct Job {
    leader: Pid,
    terminal: Option<OwnedFd>,
    exits: Signals,
}

impl Monitor<'_> {
    /// Exits with the command's status.
    ///
    /// # Safety
    /// As for [`process::fork`].
    pub unsafe fn run(mut self, streams: [OwnedFd; 3]) -> ! {
        // SAFETY: the caller has one thread.
        let job = unsafe { self.start(streams) }.unwrap_or_else(|error| {
            let _ = self.channel.send(&Reply::Refused(format!("{error:#}")), &[]);
            process::exit(NOT_STARTED)
        });
        let mut needed = vec![self.channel.as_fd(), job.exits.0.as_fd()];
        needed.extend(job.terminal.as_ref().map(AsFd::as_fd));
        // SAFETY: the supervisor's descriptors are not used below, and `exit` drops nothing.
        let closed = unsafe { process::close_all_but(&needed) };
        if let Err(error) = closed.map_err(Into::into).and_then(|()| privileges::restrict_monitor())
        {
            job.kill();
            let why = format!(
                "the command was killed, since its monitor cannot drop its privileges: {error:#}"
            );
            log::error!("{why}");
            let _ = self.channel.send(&Reply::Refused(why), &[]);
            process::exit(KILLED);
        }
        process::exit(self.follow(&job))
    }

    /// # Safety
    /// As for [`process::fork`].
    unsafe fn start(&self, given: [OwnedFd; 3]) -> Result<Job> {
        let (account, wanted) = (&self.spec.account, self.call.terminal.as_ref());
        rustix::thread::set_name(c"fence-command")?;
        let own = rustix::process::setsid()?;
        // Its orphans come to us, so that all it started can be found if it must be killed.
        rustix::process::set_child_subreaper(Some(own))?;
        let exits = Signals::new(&[libc::SIGCHLD])?;
        let opened = wanted.map(|wanted| streams::open_terminal(wanted, account)).transpose()?;
        let (master, terminal) = opened.unzip();
        let streams = streams::prepare(given, wanted.zip(terminal.as_ref()), account)?;
        let agent = Agent::new(self.spec, self.confinement, self.call, self.caller_is_root)?;

        let attached = Vec::from_iter(master.as_ref().map(AsFd::as_fd));
        self.channel.send(&Reply::Started { call: self.number }, &attached)?;
        drop(master);
        Messenger(self.spec.key).call(self.number, self.call.tool_call);
        // SAFETY: the caller has one thread.
        let forked =
            unsafe { process::fork_into(self.cgroup, 0) }.context("cannot start the command")?;
        let Some(leader) = forked else { agent.exec(&streams, terminal.as_ref()) };
        // The child does this too; whichever is first, the group exists before it is signalled.
        let _ = rustix::process::setpgid(Some(leader), Some(leader));
        Ok(Job { leader, terminal, exits })
    }

    fn follow(&mut self, job: &Job) -> i32 {
        let deadline = self.call.timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        loop {
            let fds = [job.exits.0.as_fd(), self.channel.as_fd()];
            let mut fds = fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            let polled = process::poll_until(&mut fds, deadline);
            job.exits.take();
            if let Some(status) = self.reap(job.leader) {
                job.leave_background_running();
                return status;
            }
            let cut_short = match self.channel.receive() {
                _ if process::has_passed(deadline) => TIMED_OUT,
                Ok((Request::Signal(signal), _)) => {
                    job.signal(signal);
                    continue;
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock && polled.is_ok() => continue,
                _ => KILLED,
            };
            job.kill();
            return cut_short;
        }
    }

    /// The leader's status, if it has ended.
    fn reap(&self, leader: Pid) -> Option<i32> {
        loop {
            let options = WaitOptions::NOHANG | WaitOptions::UNTRACED;
            let (pid, status) = rustix::process::wait(options).ok()??;
            match status.stopping_signal() {
                _ if pid != leader => {}
                Some(signal) => drop(self.channel.send(&Reply::Stopped(signal), &[])),
                None => return Some(process::exit_status(status)),
            }
        }
    }
}

impl Job {
    fn signal(&self, number: i32) {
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
    fn leave_background_running(&self) {
        if let Some(terminal) = &self.terminal {
            let _ = rustix::termios::tcsetpgrp(terminal, rustix::process::getpid());
        }
    }

    /// Kills every descendant, a generation at a time.
    fn kill(&self) {
        let _ = rustix::process::kill_process_group(self.leader, Signal::KILL);
        loop {
            for child in children() {
                let _ = rustix::process::kill_process(child, Signal::KILL);
            }
            if rustix::process::wait(WaitOptions::empty()).is_err() {
                return;
            }
            while let Ok(Some(_)) = rustix::process::wait(WaitOptions::NOHANG) {}
        }
    }
}

fn children() -> impl Iterator<Item = Pid> {
    let own = rustix::process::getpid().as_raw_pid().to_string();
    let processes = std::fs::read_dir("/proc");
    let processes = processes.inspect_err(|error| log::error!("cannot list processes: {error}"));
    processes.into_iter().flatten().flatten().filter_map(move |entry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let stat = std::fs::read(entry.path().join("stat")).ok()?;
        // The program's name, in brackets, may hold anything. Its state and parent follow.
        let parent =
            stat.rsplit(|&byte| byte == b')').next()?.split(|&byte| byte == b' ').nth(2)?;
        (parent == own.as_bytes()).then_some(pid)
    })
}
