//! A session's next call, forked and confined before it is asked for.
//!
//! Two forks and a syscall filter are most of what a short call costs. So after a plain tool call,
//! a monitor and its first process are made ready, and wait for the next one's words and streams.

use crate::agent::Agent;
use crate::confine::Confinement;
use crate::host_handles::HostHandles;
use crate::job::Job;
use crate::messages::Messenger;
use crate::monitor::Monitor;
use crate::process::{self, Signals};
use crate::protocol::{self, Call, Channel, NOT_STARTED};
use crate::report::{self, Report, Reporter};
use crate::spec::Spec;
use crate::{privileges, streams};
use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags};
use rustix::process::{Pid, Signal};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

const IDLE_TIME: Duration = Duration::from_secs(120);
/// A larger call might not fit its socket at once.
const MAX_CALL_BYTES: usize = 64 << 10;

/// Both processes leave when it is dropped.
pub struct Standby {
    pub monitor: Pid,
    pub expires: Instant,
    to_monitor: Channel,
    to_agent: Channel,
    report: Report,
    /// As the agent's copy of the confinement has it.
    has_lookalikes: bool,
}

/// Whether a process that was confined with no call in mind can make this one.
pub fn suits(spec: &Spec, call: &Call) -> bool {
    let mut named = spec.bound.denies.iter().flat_map(|rule| &rule.syscalls);
    call.tool_call
        && !call.is_extended()
        && call.terminal.is_none()
        && call.inheritance.is_none()
        && !named.any(|name| name == "recvmsg")
}

impl Standby {
    /// For the call with this number.
    pub fn start(
        (spec, confinement, host): (&Spec, &Confinement, &HostHandles),
        number: u32,
    ) -> Result<Self> {
        let ((to_monitor, monitors), (to_agent, agents)) =
            (UnixStream::pair()?, UnixStream::pair()?);
        to_agent.set_nonblocking(true)?;
        let (report, reporter) = report::pipe()?;
        let fork = move || {
            // SAFETY: any other thread of the supervisor's is waiting, and holds no lock.
            if let Some(monitor) = unsafe { process::fork() }? {
                return io::Result::Ok(monitor);
            }
            let ends = [monitors, agents].map(Channel::new);
            // SAFETY: the child of a fork has one thread.
            let status = unsafe { stand_by((spec, confinement, host), number, ends, reporter) };
            process::exit(status.unwrap_or(NOT_STARTED))
        };
        Ok(Self {
            monitor: confinement.fork_for_command(fork)??,
            expires: Instant::now() + IDLE_TIME,
            to_monitor: Channel::new(to_monitor),
            to_agent: Channel::new(to_agent),
            has_lookalikes: confinement.has_lookalikes(),
            report,
        })
    }

    /// If this fails, the call has not begun. Gives its monitor and its report.
    pub fn hand_over(
        self,
        (spec, confinement): (&Spec, &Confinement),
        (call, given): (&Call, &[OwnedFd; 3]),
        caller: &Channel,
    ) -> Result<(Pid, Report)> {
        ensure!(suits(spec, call) && self.has_lookalikes == confinement.has_lookalikes());
        ensure!(protocol::encode(call)?.len() <= MAX_CALL_BYTES);
        Agent::new(spec, confinement, call, false)?;
        let [stdin, stdout, stderr] = given.each_ref().map(OwnedFd::try_clone);
        let streams = streams::prepare([stdin?, stdout?, stderr?], None, Some(spec.account.uid))?;
        // The monitor hears first, or it would take a short command's end for the session's doing.
        self.to_monitor.send(&call.timeout, &[caller.as_fd()])?;
        let streams = Vec::from_iter(streams.iter().map(AsFd::as_fd));
        self.to_agent.send(call, &streams).inspect_err(|_| {
            // It must not read from a caller who gets another monitor.
            let _ = rustix::process::kill_process(self.monitor, Signal::KILL);
        })?;
        Ok((self.monitor, self.report))
    }
}

/// The monitor's life. Gives its exit status.
///
/// # Safety
/// As for [`process::fork`].
unsafe fn stand_by(
    (spec, confinement, host): (&Spec, &Confinement, &HostHandles),
    number: u32,
    [mut link, mut agents_link]: [Channel; 2],
    reporter: Reporter,
) -> Result<i32> {
    let exits = Monitor::lead()?;
    Messenger(spec.key).call(number, true);
    // SAFETY: the caller has one thread.
    let Some(leader) = unsafe { process::fork_into(host.agent_cgroup.as_fd(), 0) }? else {
        rustix::thread::set_name(c"fence-standby")?;
        Agent::confine_plainly(spec, confinement)?;
        // SAFETY: this process ends in an exec or in `exit`, and so drops nothing.
        unsafe { process::close_all_but(&[agents_link.as_fd(), reporter.as_fd()]) }?;
        let (call, streams): (Call, _) = agents_link.receive()?;
        let mut agent = Agent::new(spec, confinement, &call, false)?;
        agent.is_confined = true;
        agent.run(&streams, None, reporter)
    };
    let _ = rustix::process::setpgid(Some(leader), Some(leader));
    std::mem::forget(agents_link);
    let job = Job { leader, terminal: None, exits };
    // SAFETY: the supervisor's descriptors are not used below, and `exit` drops nothing.
    let closed =
        unsafe { process::close_all_but(&[link.as_fd(), job.exits.0.as_fd(), reporter.as_fd()]) };
    let ready = closed.map_err(Into::into).and_then(|()| privileges::restrict_monitor());
    let (timeout, mut channel) =
        ready.and_then(|()| await_call(&mut link, &job.exits)).inspect_err(|_| job.kill())?;
    let monitor = Monitor {
        cgroup: host.agent_cgroup.as_fd(),
        channel: &mut channel,
        call: &Call { timeout, ..Call::default() },
        starter: None,
        caller_is_root: false,
        pump: None,
        shell: None,
        spec,
        confinement,
        number,
        reporter,
    };
    Ok({ monitor }.follow(&job, None))
}

/// Gives the call's timeout and its caller. It fails if the session has stopped or killed the child.
fn await_call(link: &mut Channel, exits: &Signals) -> Result<(Option<Duration>, Channel)> {
    let sources = [link.as_fd(), exits.0.as_fd()];
    let mut fds = sources.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
    process::poll_until(&mut fds, None)?;
    ensure!(!fds[0].revents().is_empty());
    let (timeout, mut caller) = link.receive()?;
    Ok((timeout, Channel::new(caller.pop().context("no caller")?.into())))
}
