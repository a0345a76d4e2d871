//! A monitor that stays for one plain tool call after another, with a [`spawner`] as its child.
//!
//! Two forks of the supervisor and two syscall filters cost several times what a short command does.
//! So a session that makes such calls pays for them once. The pair leaves as soon as a call has left a
//! job behind, or the session has touched the spawner; the next call then has a monitor of its own.

use crate::calls::Session;
use crate::job::{Job, children, state};
use crate::messages::Messenger;
use crate::monitor::Monitor;
use crate::process::{self, Signals};
use crate::protocol::{self, Call, Channel, KILLED, NOT_STARTED, TIMED_OUT};
use crate::report::{self, Note, Report, Reporter};
use crate::spec::Spec;
use crate::{agent, privileges, spawner, streams};
use anyhow::{Context, Result, anyhow, ensure};
use rustix::event::{PollFd, PollFlags};
use rustix::process::{Pid, Signal, WaitOptions};
use std::io::{self, ErrorKind, PipeReader, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

const IDLE_TIME: Duration = Duration::from_secs(120);
/// The spawner counts towards a limit on processes, and would be missed under a lower one.
pub const MIN_PID_LIMIT: u64 = 64;
/// A larger call might not fit its socket at once.
const MAX_CALL_BYTES: usize = 64 << 10;

/// The supervisor's handle. Both processes leave when it is dropped, after any call in progress.
pub struct Standby {
    pub monitor: Pid,
    pub expires: Instant,
    /// The monitor sends its spawner's pid whenever it is free.
    to_monitor: Channel,
    to_spawner: Channel,
    spawner_on_host: Option<u32>,
    /// As the spawner's copy of the confinement has it.
    has_lookalikes: bool,
}

/// Whether a process that was confined with no call in mind can make this one.
pub fn suits(spec: &Spec, call: &Call) -> bool {
    let mut named = spec.bound.denies.iter().flat_map(|rule| &rule.syscalls);
    call.tool_call
        && call.takes_outcome
        && !call.is_extended()
        && call.terminal.is_none()
        && call.inheritance.is_none()
        && !named.any(|name| spawner::NEEDS.contains(&&**name))
        && protocol::encode(call).is_ok_and(|message| message.len() <= MAX_CALL_BYTES)
}

impl Standby {
    pub fn start(session: Session) -> Result<Self> {
        let ((to_monitor, monitors), (to_spawner, spawners)) =
            (UnixStream::pair()?, UnixStream::pair()?);
        [&to_monitor, &to_spawner].iter().try_for_each(|ours| ours.set_nonblocking(true))?;
        let fork = move || {
            // SAFETY: any other thread of the supervisor's is waiting, and holds no lock.
            if let Some(monitor) = unsafe { process::fork() }? {
                return io::Result::Ok(monitor);
            }
            // SAFETY: the child of a fork has one thread.
            let status = unsafe { stand_by(session, [monitors, spawners].map(Channel::new)) };
            process::exit(status.unwrap_or(KILLED))
        };
        Ok(Self {
            monitor: session.1.fork_for_command(fork)??,
            expires: Instant::now() + IDLE_TIME,
            to_monitor: Channel::new(to_monitor),
            to_spawner: Channel::new(to_spawner),
            spawner_on_host: None,
            has_lookalikes: session.1.has_lookalikes(),
        })
    }

    /// For a call that it [`suits`]. `None` if it is busy. After an error the call has not begun, and
    /// the standby is of no more use.
    pub fn hand_over(
        &mut self,
        (spec, confinement, host): Session,
        (call, number, given): (&Call, u32, &[OwnedFd; 3]),
        caller: &Channel,
    ) -> Result<Option<Report>> {
        ensure!(self.has_lookalikes == confinement.has_lookalikes());
        let spawner = match self.to_monitor.receive() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
            free => Pid::from_raw(free?.0).context("no pid")?,
        };
        // The session can renice its own user's processes, and each later call would inherit that.
        ensure!(heritage(spawner)? == heritage(self.monitor)? && is_well(spawner));
        let on_host = self.spawner_on_host.map_or_else(|| host.pid_of(spawner), Ok)?;
        (self.spawner_on_host, self.expires) = (Some(on_host), Instant::now() + IDLE_TIME);
        let [stdin, stdout, stderr] = given.each_ref().map(OwnedFd::try_clone);
        let streams = streams::prepare([stdin?, stdout?, stderr?], None, Some(spec.account.uid))?;
        let (report, reporter) = report::pipe()?;
        let descriptors = Vec::from_iter(streams.iter().map(AsFd::as_fd).chain([reporter.as_fd()]));
        Messenger(spec.key).spawn(number, on_host);
        // The monitor hears first, so that no command runs without it.
        self.to_monitor.send(&call.timeout, &[caller.as_fd(), reporter.as_fd()])?;
        self.to_spawner.send(call, &descriptors).inspect_err(|_| {
            // It must not read from a caller who gets another monitor.
            let _ = rustix::process::kill_process(self.monitor, Signal::KILL);
        })?;
        Ok(Some(report))
    }
}

/// The monitor's life. Gives its exit status, which is that of its last call.
///
/// # Safety
/// As for [`process::fork`].
unsafe fn stand_by(
    (spec, confinement, host): Session,
    [mut link, spawners]: [Channel; 2],
) -> Result<i32> {
    let (exits, (mut births, announcer)) = (Monitor::lead()?, io::pipe()?);
    agent::inherit_from_login();
    Messenger(spec.key).call(0, true);
    // SAFETY: the caller has one thread.
    let Some(spawner) = unsafe { process::fork_into(host.agent_cgroup.as_fd(), 0) }? else {
        let _ = spawner::serve(spec, confinement, spawners, announcer);
        process::exit(NOT_STARTED)
    };
    drop((spawners, announcer));
    let mut job = Job { leader: spawner, terminal: None, exits };
    // SAFETY: the supervisor's descriptors are not used below, and `exit` drops nothing.
    let closed =
        unsafe { process::close_all_but(&[link.as_fd(), job.exits.0.as_fd(), births.as_fd()]) };
    let mut serve = || {
        privileges::restrict_monitor()?;
        loop {
            link.send(&spawner.as_raw_pid(), &[])?;
            ensure!(await_input(&link, None, (spawner, &job.exits), None)?);
            let (timeout, given): (Option<Duration>, _) = link.receive()?;
            let [caller, reporter] = given.try_into().map_err(|_| anyhow!("no caller"))?;
            let (mut channel, reporter) = (Channel::new(caller.into()), Reporter(reporter));
            let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
            // Its folder can hang.
            let awaited = await_input(&births, Some(&channel), (spawner, &job.exits), deadline);
            let born =
                awaited.and_then(|is_born| is_born.then(|| read_birth(&mut births)).transpose());
            let Ok(born) = born else {
                let why = "the process that was to start it has been stopped or killed; try again";
                reporter.send(Note::StartError(why.into()));
                job.kill();
                return Ok(NOT_STARTED);
            };
            let Some(leader) = born else {
                let is_late = process::has_passed(deadline);
                reporter.send(if is_late { Note::TimedOut } else { Note::Killed });
                job.kill();
                return Ok(if is_late { TIMED_OUT } else { KILLED });
            };
            job.leader = leader;
            let timeout =
                deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            let mut monitor = Monitor {
                cgroup: host.agent_cgroup.as_fd(),
                channel: &mut channel,
                call: &Call { timeout, ..Call::default() },
                starter: None,
                caller_is_root: false,
                number: 0,
                pump: None,
                shell: None,
                spec,
                confinement,
                reporter,
            };
            let status = monitor.follow(&job, None);
            monitor.reporter.send(Note::Status(status));
            drop(monitor);
            job.leader = spawner;
            let left: Vec<_> = children(rustix::process::getpid()).collect();
            if left != [spawner] || !is_well(spawner) {
                left.contains(&spawner)
                    .then(|| rustix::process::kill_process(spawner, Signal::KILL));
                return Ok(status);
            }
        }
    };
    let served = closed.map_err(Into::into).and_then(|()| serve());
    served.inspect_err(|_| job.kill())
}

/// False if the caller hangs up or the deadline passes first. It fails if the spawner dies or stops.
fn await_input(
    source: &impl AsFd,
    caller: Option<&Channel>,
    (spawner, exits): (Pid, &Signals),
    deadline: Option<Instant>,
) -> Result<bool> {
    loop {
        let mut fds =
            vec![PollFd::new(source, PollFlags::IN), PollFd::new(&exits.0, PollFlags::IN)];
        fds.extend(caller.map(|caller| PollFd::new(caller, PollFlags::RDHUP)));
        process::poll_until(&mut fds, deadline)?;
        let is_ready = |place: usize| fds.get(place).is_some_and(|fd| !fd.revents().is_empty());
        if is_ready(0) || is_ready(2) || process::has_passed(deadline) {
            return Ok(is_ready(0));
        }
        exits.take();
        let news =
            rustix::process::waitpid(Some(spawner), WaitOptions::NOHANG | WaitOptions::UNTRACED)?;
        ensure!(news.is_none(), "the session has stopped or killed the spawner");
    }
}

fn read_birth(births: &mut PipeReader) -> Result<Pid> {
    let mut pid = [0; 4];
    births.read_exact(&mut pid)?;
    Pid::from_raw(i32::from_ne_bytes(pid)).context("the spawner has failed")
}

fn is_well(spawner: Pid) -> bool {
    state(spawner).is_some_and(|state| !b"TZ".contains(&state))
}

/// What a child gets from this process, and another of its user can change.
fn heritage(process: Pid) -> Result<impl PartialEq> {
    const IOPRIO_WHO_PROCESS: i32 = 1;
    let pid = process.as_raw_pid();
    // SAFETY: it takes a plain number.
    let policy = unsafe { libc::sched_getscheduler(pid) };
    // SAFETY: it takes plain numbers.
    let io_priority = unsafe { libc::syscall(libc::SYS_ioprio_get, IOPRIO_WHO_PROCESS, pid) };
    Ok((
        std::fs::read(format!("/proc/{pid}/limits"))?,
        rustix::process::getpriority_process(Some(process))?,
        rustix::thread::sched_getaffinity(Some(process))?,
        (policy, io_priority),
    ))
}
