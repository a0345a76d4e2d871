//! The parent of one command. It stands where a shell would: it leads the terminal's session,
//! passes signals on, and notices when the command is suspended.

use super::agent::Agent;
use super::confine::Confinement;
use super::job::Job;
use super::messages::Messenger;
use super::process::{self, Signals};
use super::protocol::{Call, Channel, KILLED, NOT_STARTED, Reply, Request, TIMED_OUT, Work};
use super::report::{Note, Reporter};
use super::shell::{Line, Shell};
use super::spec::Spec;
use super::spool::Pump;
use super::{privileges, streams};
use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags};
use rustix::process::{Pid, Signal, WaitOptions, WaitStatus};
use std::io::ErrorKind;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

/// How long a line that is cut short gets to return to its shell's prompt.
const LINE_GRACE: Duration = Duration::from_secs(2);
/// A transfer ends by itself when its pipes do, but may first have to finish a file in place.
const TRANSFER_GRACE: Duration = Duration::from_secs(300);
const GRACE_PAUSE: Duration = Duration::from_millis(10);

pub struct Monitor<'a> {
    pub spec: &'a Spec,
    pub confinement: &'a Confinement,
    pub cgroup: BorrowedFd<'a>,
    /// The call is killed when this closes.
    pub channel: &'a mut Channel,
    /// The caller of a background call, who only hears whether it has started.
    pub starter: Option<&'a Channel>,
    pub caller_is_root: bool,
    pub call: &'a Call,
    pub number: u32,
    pub reporter: Reporter,
    pub pump: Option<Pump>,
    pub shell: Option<&'a Shell>,
}

impl Monitor<'_> {
    /// Exits with the command's status.
    ///
    /// # Safety
    /// As for [`process::fork`].
    pub unsafe fn run(mut self, streams: [OwnedFd; 3]) -> ! {
        let line = self.shell.map(Line::begin);
        // SAFETY: the caller has one thread.
        let job = unsafe { self.start(streams) }.unwrap_or_else(|error| {
            let _ = self.caller().send(&Reply::Refused(format!("{error:#}")), &[]);
            self.reporter.send(Note::StartError(format!("{error:#}")));
            process::exit(NOT_STARTED)
        });
        self.pump.iter_mut().for_each(|pump| pump.share_out(true));
        let mut needed = vec![self.channel.as_fd(), job.exits.0.as_fd(), self.reporter.as_fd()];
        needed.extend(job.terminal.as_ref().map(AsFd::as_fd));
        needed.extend(self.pump.iter().flat_map(Pump::descriptors));
        // SAFETY: the supervisor's descriptors are not used below, and `exit` drops nothing.
        let closed = unsafe { process::close_all_but(&needed) };
        if let Err(error) = closed.map_err(Into::into).and_then(|()| privileges::restrict_monitor())
        {
            job.kill();
            let why = format!(
                "the command was killed, since its monitor cannot drop its privileges: {error:#}"
            );
            log::error!("{why}");
            self.reporter.send(Note::Notice(why.clone()));
            let _ = self.channel.send(&Reply::Refused(why), &[]);
            process::exit(KILLED);
        }
        process::exit(self.follow(&job, line.as_ref()))
    }

    /// Makes this process fit to be a command's parent, and gives the news of its children.
    pub fn lead() -> Result<Signals> {
        rustix::thread::set_name(c"fence-command")?;
        let own = rustix::process::setsid()?;
        // Its orphans come to us, so that all it started can be found if it must be killed.
        rustix::process::set_child_subreaper(Some(own))?;
        Ok(Signals::new(&[libc::SIGCHLD])?)
    }

    fn caller(&self) -> &Channel {
        self.starter.unwrap_or(self.channel)
    }

    /// # Safety
    /// As for [`process::fork`].
    unsafe fn start(&self, given: [OwnedFd; 3]) -> Result<Job> {
        let (account, wanted) = (&self.spec.account, self.call.terminal.as_ref());
        let exits = Self::lead()?;
        let opened = wanted.map(|wanted| streams::open_terminal(wanted, account)).transpose()?;
        let (master, terminal) = opened.unzip();
        let uid = self.call.user.is_none().then_some(account.uid);
        let streams = streams::prepare(given, wanted.zip(terminal.as_ref()), uid)?;
        let mut agent = Agent::new(self.spec, self.confinement, self.call, self.caller_is_root)?;
        if let Some(shell) = self.shell {
            shell.make_stand_in(&mut agent, self.spec, self.call, self.number)?;
        }
        let reporter = Reporter(self.reporter.0.try_clone()?);

        let attached = Vec::from_iter(master.as_ref().map(AsFd::as_fd));
        self.caller().send(&Reply::Started { call: self.number }, &attached)?;
        drop(master);
        let messenger = Messenger(self.spec.key);
        match (self.shell, &self.call.work) {
            (Some(shell), _) => messenger.line(self.number, shell.host_pid),
            (None, Work::Transfer(_)) => messenger.transfer(self.number),
            (None, _) => messenger.call(self.number, self.call.tool_call),
        }
        // SAFETY: the caller has one thread.
        let forked =
            unsafe { process::fork_into(self.cgroup, 0) }.context("cannot start the command")?;
        let Some(leader) = forked else { agent.run(&streams, terminal.as_ref(), reporter) };
        // The child does this too; whichever is first, the group exists before it is signalled.
        let _ = rustix::process::setpgid(Some(leader), Some(leader));
        Ok(Job { leader, terminal, exits })
    }

    pub fn follow(&mut self, job: &Job, line: Option<&Line>) -> i32 {
        let deadline = self.call.timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        // A standby's command may have ended already.
        let mut first_look = Some(Instant::now());
        loop {
            let (mut fds, next_look) = self.pump.as_ref().map(Pump::poll_fds).unwrap_or_default();
            let own = [job.exits.0.as_fd(), self.channel.as_fd()];
            fds.extend(own.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)));
            let polled = process::poll_until(
                &mut fds,
                [deadline, next_look, first_look.take()].into_iter().flatten().min(),
            );
            let failures = self.pump.iter_mut().flat_map(Pump::turn);
            failures.for_each(|failure| self.reporter.send(Note::Notice(failure)));
            job.exits.take();
            if let Some(status) = self.reap(job.leader) {
                // Without its stand-in, the rest of a line would run with no caller and no timeout.
                line.filter(|_| status.signaled()).inspect(|line| line.kill_shell());
                job.leave_background_running();
                return process::exit_status(status);
            }
            let (status, note) = match self.channel.receive() {
                _ if process::has_passed(deadline) => (TIMED_OUT, Note::TimedOut),
                Ok((Request::Signal(signal), _)) => {
                    job.signal(signal);
                    continue;
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock && polled.is_ok() => continue,
                _ => (KILLED, Note::Killed),
            };
            self.reporter.send(note);
            self.cut_short(job, line);
            return status;
        }
    }

    fn cut_short(&self, job: &Job, line: Option<&Line>) {
        let grace = match self.call.work {
            Work::Program => Duration::ZERO,
            Work::Line { .. } => LINE_GRACE,
            Work::Transfer(_) => TRANSFER_GRACE,
        };
        let (deadline, mut is_done) = (Some(Instant::now() + grace), false);
        while !is_done && !process::has_passed(deadline) {
            line.inspect(|line| line.interrupt());
            let exits = &mut [PollFd::new(&job.exits.0, PollFlags::IN)];
            let _ = process::poll_until(exits, Some(Instant::now() + GRACE_PAUSE));
            job.exits.take();
            is_done = self.reap(job.leader).is_some();
        }
        // The pid of a leader that has been reaped may be another's.
        if !is_done {
            line.inspect(|line| line.kill_shell());
            job.kill();
        }
    }

    /// The leader's status, if it has ended.
    fn reap(&self, leader: Pid) -> Option<WaitStatus> {
        loop {
            let options = WaitOptions::NOHANG | WaitOptions::UNTRACED;
            let (pid, status) = rustix::process::wait(options).ok()??;
            match status.stopping_signal() {
                _ if pid != leader => {}
                // The session has stopped it, and nobody would wake it.
                Some(_) if !matches!(self.call.work, Work::Program) => {
                    let _ = rustix::process::kill_process(leader, Signal::KILL);
                }
                Some(signal) => drop(self.channel.send(&Reply::Stopped(signal), &[])),
                None => return Some(status),
            }
        }
    }
}
