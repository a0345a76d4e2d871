//! The supervisor's calls and lasting shells, from their start to their outcome.

use crate::confine::Confinement;
use crate::host_handles::HostHandles;
use crate::monitor::Monitor;
use crate::protocol::{
    Call, Channel, Declined, KILLED, Outcome, Reply, StoredOutcome, TIMED_OUT, Work,
};
use crate::report::{self, Report};
use crate::shell::Shell;
use crate::spec::Spec;
use crate::spool::{self, Pump};
use crate::standby::{self, Standby};
use crate::{accounts, capture, process};
use anyhow::{Context, Result, anyhow, bail, ensure};
use fence_model::Time;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::net::Shutdown;
use rustix::process::Pid;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Instant;

const MAX_SHELLS: usize = 64;

/// What it takes to start a process in the session.
pub type Session<'a> = (&'a Spec, &'a Confinement, &'a HostHandles);

/// A shell's name, and its user unless that is the session's.
type ShellKey = (String, Option<String>);

#[derive(Default)]
pub struct Calls {
    running: Vec<MonitoredCall>,
    shells: BTreeMap<ShellKey, Shell>,
    standby: Option<Standby>,
    wants_standby: bool,
    /// The number of the last call.
    pub started: u32,
}

/// Its monitor reads the channel. The supervisor gives the outcome, once staged files are saved.
struct MonitoredCall {
    monitor: Pid,
    number: u32,
    channel: Channel,
    report: Report,
    status: Option<i32>,
    notices: Vec<String>,
    shell: Option<ShellKey>,
    recipient: Recipient,
}

enum Recipient {
    Caller {
        takes_notices: bool,
        takes_outcome: bool,
    },
    /// The daemon has locked `outcome`, and knows by that lock that the call is running.
    Files {
        pump: Pump,
        outcome: File,
        _other_end: UnixStream,
    },
}

/// Who asks for a call.
pub struct Caller {
    pub channel: Channel,
    pub is_root: bool,
}

impl Calls {
    pub fn count(&self) -> usize {
        self.running.len()
    }

    /// It takes the caller if it succeeds. `in_monitor` drops what the monitor must not hold.
    pub fn start(
        &mut self,
        session: Session,
        caller: &mut Option<Caller>,
        (call, descriptors): (&Call, Vec<OwnedFd>),
        in_monitor: impl FnOnce(),
    ) -> Result<()> {
        let (spec, confinement, host) = session;
        let Caller { channel, is_root } = caller.as_mut().context("the caller has gone")?;
        let number =
            self.started.checked_add(1).context("the session has run out of call numbers")?;
        let user = call.user.clone().filter(|user| !accounts::is_own(spec, user));
        if let Some(user) = user.as_ref().filter(|_| !spec.bound.sudo) {
            bail!(Declined::Invalid(format!(
                "this session's only user is {}; to run as `{user}`, it needs a policy with `sudo`, such as `machine`",
                spec.account.name
            )));
        }
        let (streams, mut pump, mut files) = open_streams(call, descriptors, *is_root)?;
        let mut notices = Vec::new();
        let key = match &call.work {
            Work::Line { shell, .. } => Some((shell.clone(), user)),
            _ => None,
        };
        if let Some(key) = &key
            && self.needs_shell(key, confinement.domains, &mut notices)?
        {
            let outdated = self.shells.remove(key).filter(|it| it.status.is_none());
            let shell = Shell::start(session, (call, number), *is_root, outdated);
            self.shells.insert(key.clone(), shell.context("cannot start the lasting shell")?);
        }
        let mut handed = None;
        if standby::suits(spec, call) {
            let standby = self.standby.as_mut();
            let hand_over = |it: &mut Standby| {
                let report = it.hand_over(session, (call, number, &streams), channel)?;
                anyhow::Ok(report.map(|report| (it.monitor, report)))
            };
            match standby.map(hand_over) {
                Some(Ok(taken)) => handed = taken,
                _ => (self.standby, self.wants_standby) = (None, true),
            }
        }
        let fork = |reporter| {
            // SAFETY: any other thread of the supervisor's is waiting, and holds no lock.
            if let Some(monitor) = unsafe { process::fork() }? {
                return io::Result::Ok(monitor);
            }
            // Others must see their connections close when the supervisor closes them.
            self.running.clear();
            in_monitor();
            let (channel, starter) = match &mut files {
                Some((own, ..)) => (own, Some(&*channel)),
                None => (channel, None),
            };
            let monitor = Monitor {
                spec,
                confinement,
                cgroup: host.agent_cgroup.as_fd(),
                caller_is_root: *is_root,
                pump: pump.take(),
                shell: key.as_ref().and_then(|key| self.shells.get(key)),
                channel,
                starter,
                call,
                number,
                reporter,
            };
            // SAFETY: the child of a fork has one thread.
            unsafe { monitor.run(streams) }
        };
        let is_handed = handed.is_some();
        let (monitor, report) = handed.map_or_else(
            || {
                let (report, reporter) = report::pipe()?;
                let monitor = confinement.fork_for_command(|| fork(reporter))?;
                anyhow::Ok((monitor.context("cannot start the command's monitor")?, report))
            },
            Ok,
        )?;
        self.started = number;
        let Call { takes_notices, takes_outcome, .. } = *call;
        let caller = caller.take().context("the caller has gone")?;
        if is_handed {
            let _ = caller.channel.send(&Reply::Started { call: number }, &[]);
        }
        let (channel, recipient) = match pump.zip(files) {
            Some((mut pump, (channel, _other_end, outcome))) => {
                pump.share_out(false);
                (channel, Recipient::Files { pump, outcome, _other_end })
            }
            None => (caller.channel, Recipient::Caller { takes_notices, takes_outcome }),
        };
        let (status, shell) = (None, key);
        let call =
            MonitoredCall { monitor, number, channel, report, status, notices, shell, recipient };
        self.running.push(call);
        Ok(())
    }

    /// Starts a standby after a call that could have used one, or lets an idle one go.
    pub fn tend_standby(&mut self, session: Session) {
        self.standby.take_if(|standby| process::has_passed(Some(standby.expires)));
        if std::mem::take(&mut self.wants_standby)
            && session.2.pid_limit().is_none_or(|limit| limit >= standby::MIN_PID_LIMIT)
        {
            // Without it, a call is only slower.
            self.standby = Standby::start(session).ok();
        }
    }

    /// It has a copy of the session's policy.
    pub fn dismiss_standby(&mut self) {
        self.standby = None;
    }

    /// They hang up when a call has ended, or is about to.
    pub fn poll_fds(&self) -> impl Iterator<Item = PollFd<'_>> {
        let pipes = self.running.iter().filter_map(|call| call.report.pipe());
        pipes.map(|pipe| PollFd::from_borrowed_fd(pipe, PollFlags::empty()))
    }

    /// True if one of them has given its status.
    pub fn read_reports(&mut self, is_ready: impl Fn(&dyn AsFd) -> bool) -> bool {
        let has_news =
            |call: &&mut MonitoredCall| call.report.pipe().is_some_and(|it| is_ready(&it));
        for call in self.running.iter_mut().filter(has_news) {
            call.status = call.status.or(call.report.read());
        }
        self.done().next().is_some()
    }

    pub fn next_look(&self) -> Option<Instant> {
        self.standby.as_ref().map(|standby| standby.expires)
    }

    fn needs_shell(
        &mut self,
        key: &ShellKey,
        domain: u32,
        notices: &mut Vec<String>,
    ) -> Result<bool> {
        if let Some(busy) = self.running.iter().find(|call| call.shell.as_ref() == Some(key)) {
            let why = format!(
                "the shell `{}` is busy with call {}; wait for that, cancel it, or name another shell",
                key.0, busy.number
            );
            let mut fds = [PollFd::new(&busy.channel, PollFlags::RDHUP)];
            let is_ending = rustix::event::poll(&mut fds, Some(&Timespec::default())) == Ok(1);
            bail!(Declined::Busy { why, is_ending });
        }
        match self.shells.get(key).map(|shell| (shell.status, shell.domain == domain)) {
            Some((None, true)) => return Ok(false),
            Some((None, false)) => notices.push(
                "the session's allowed paths have changed, so this line ran in a new shell, with the \
                 old one's folder, variables and functions. Its jobs go on, but are not this shell's"
                    .into(),
            ),
            Some((Some(status), _)) => notices.push(format!(
                "the shell had ended with status {status}, so this line ran in a new one"
            )),
            None if self.shells.len() >= MAX_SHELLS => {
                self.shells.retain(|_, it| it.status.is_none())
            }
            None => {}
        }
        let why = format!("the session already has {MAX_SHELLS} shells; end one with `exit`");
        ensure!(
            self.shells.contains_key(key) || self.shells.len() < MAX_SHELLS,
            Declined::Conflict(why)
        );
        Ok(true)
    }

    fn find(&mut self, number: u32) -> Result<&mut MonitoredCall> {
        let found = self.running.iter_mut().find(|call| call.number == number);
        found.ok_or_else(|| Declined::NotFound(format!("call {number} is not running")).into())
    }

    /// To its monitor, the caller then seems to have hung up.
    pub fn cancel(&mut self, number: u32) -> Result<()> {
        Ok(rustix::net::shutdown(&self.find(number)?.channel, Shutdown::Read)?)
    }

    pub fn input(&mut self, number: u32) -> Result<&mut Option<OwnedFd>> {
        match &mut self.find(number)?.recipient {
            Recipient::Files { pump, .. } if pump.stdin.is_some() => Ok(&mut pump.stdin),
            _ => bail!(Declined::Conflict(format!(
                "the stdin of call {number} is closed; start a background call with `open_stdin`"
            ))),
        }
    }

    /// A child of the supervisor's has exited. `status` is `None` if the session's end killed it.
    pub fn note_exit(&mut self, pid: Pid, status: Option<i32>) {
        self.standby.take_if(|standby| standby.monitor == pid);
        if let Some(call) = self.running.iter_mut().find(|call| call.monitor == pid) {
            call.status = call.status.or(status);
        }
        let is_it = |(_, shell): &(_, &mut Shell)| shell.pid == pid && shell.status.is_none();
        if let Some((key, shell)) = self.shells.iter_mut().find(is_it) {
            shell.status = status;
            let line = self.running.iter().find(|call| call.shell.as_ref() == Some(key));
            line.zip(status).inspect(|(line, status)| shell.report_exit(line.number, *status));
        }
    }

    /// The numbers of the calls that only await their outcome.
    pub fn done(&self) -> impl Iterator<Item = u32> {
        self.running.iter().filter(|call| call.status.is_some()).map(|call| call.number)
    }

    /// Gives each call that is done its outcome, and with `cut_short`, a status and a line, all the
    /// others too. Returns the pipes that their background jobs still write to.
    pub fn conclude(&mut self, notices: &[String], cut_short: Option<(i32, &str)>) -> Vec<OwnedFd> {
        let ended =
            self.running.extract_if(.., |call| call.status.is_some() || cut_short.is_some());
        let conclude = |mut call: MonitoredCall| {
            let has_ended =
                |key: &ShellKey| self.shells.get(key).is_some_and(|it| it.status.is_some());
            if let Some(key) = call.shell.take().filter(has_ended) {
                self.shells.remove(&key);
                call.notices
                    .push("the shell has ended, so the next line will start a new one".into());
            }
            call.notices.extend_from_slice(notices);
            call.conclude(cut_short)
        };
        ended.flat_map(conclude).collect()
    }
}

impl MonitoredCall {
    /// A caller that has gone needs no answer.
    fn conclude(mut self, cut_short: Option<(i32, &str)>) -> Vec<OwnedFd> {
        self.status = self.report.read().or(self.status);
        let cut_short = cut_short.filter(|_| self.status.is_none());
        let mut outcome = Outcome {
            status: self.status.or(cut_short.map(|(status, _)| status)).unwrap_or(KILLED),
            ended: Time::now(),
            timed_out: cut_short.is_some_and(|(status, _)| status == TIMED_OUT),
            notices: self.notices,
            ..Outcome::default()
        };
        self.report.add_to(&mut outcome);
        let send = |reply: Reply| drop(self.channel.send(&reply, &[]));
        if let Recipient::Caller { takes_notices, takes_outcome: false } = self.recipient {
            if takes_notices && !outcome.notices.is_empty() {
                send(Reply::Notices(outcome.notices));
            }
            send(Reply::Exited(outcome.status));
            return Vec::new();
        }
        outcome.notices.extend(cut_short.map(|(_, why)| why.to_owned()));
        let Recipient::Files { pump, outcome: mut file, .. } = self.recipient else {
            send(Reply::Outcome(Box::new(outcome)));
            return Vec::new();
        };
        let is_whole = !outcome.notices.iter().any(|it| it.starts_with(spool::UNKEPT));
        let (failures, pipes) = pump.finish(is_whole);
        outcome.notices.extend(failures);
        let stored = serde_json::json!(StoredOutcome { version: 1, outcome });
        if let Err(error) = file.write_all(stored.to_string().as_bytes()) {
            log::warn!("cannot store how call {} ended: {error}", self.number);
        }
        pipes
    }
}

/// A background call's own channel, that channel's other end, and the file for its outcome.
type Files = (Channel, UnixStream, File);

fn open_streams(
    call: &Call,
    given: Vec<OwnedFd>,
    is_root: bool,
) -> Result<([OwnedFd; 3], Option<Pump>, Option<Files>)> {
    let Some(background) = call.background else {
        return Ok((
            given.try_into().map_err(|_| anyhow!("a call needs three streams"))?,
            None,
            None,
        ));
    };
    // Another user's files could hang the supervisor.
    ensure!(is_root, "only root may start a background call");
    let [input, stdout, stderr, outcome] =
        given.try_into().map_err(|_| anyhow!("a background call needs four files"))?;
    let ((theirs, ours), (near, far)) = (capture::pipes()?, UnixStream::pair()?);
    near.set_nonblocking(true)?;
    let pump = Pump::new(ours, (!background.has_open_input).then_some(input), [stdout, stderr]);
    Ok((theirs, Some(pump), Some((Channel::new(near), far, outcome.into()))))
}
