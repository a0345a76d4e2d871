//! A blocking client of a supervisor.

use super::protocol::{
    Call, Channel, Declined, END_NAME, KILLED, Outcome, Reply, Request, short_path,
};
use super::status::Status;
use anyhow::{Context, Result, anyhow, bail, ensure};
use fence_model::{End, Reach, Time};
use fence_policy::Step;
use rustix::fs::{Mode, OFlags};
use serde::{Deserialize, Serialize};
use std::io::ErrorKind;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// A connection to a supervisor. A call, a watch or an ending uses it up.
pub struct SupervisorClient(Channel);

impl SupervisorClient {
    pub fn connect(socket: &Path) -> Result<Self> {
        let connect = || {
            let (folder, name) =
                socket.parent().zip(socket.file_name()).ok_or(ErrorKind::InvalidInput)?;
            let folder = rustix::fs::open(folder, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
            UnixStream::connect(short_path(folder.as_fd(), name))
        };
        let stream = connect()
            .with_context(|| format!("cannot reach the supervisor at {}", socket.display()))?;
        Ok(Self(Channel::new(stream)))
    }

    /// Starts a command with this stdin, stdout and stderr.
    pub fn call(self, call: Call, streams: [BorrowedFd; 3]) -> Result<Running> {
        self.start(call, &streams)
    }

    /// Starts a [background](Call::background) call with its four files, and gives its number.
    pub fn call_in_background(self, call: Call, files: [BorrowedFd; 4]) -> Result<u32> {
        let running = self.start(call, &files)?;
        ensure!(running.call != 0, Declined::Conflict("the session has ended".into()));
        Ok(running.call)
    }

    fn start(mut self, call: Call, descriptors: &[BorrowedFd]) -> Result<Running> {
        let request = if call.is_extended() { Request::ExtendedCall } else { Request::Call };
        let call = request(Box::new(Call { takes_notices: true, ..call }));
        let (reply, mut attached) = self.ask(&call, descriptors)?;
        let (channel, terminal) = (self.0, attached.pop());
        let mut running =
            Running { channel, call: 0, terminal, has_ended: false, outcome: Outcome::default() };
        let mut progress = running.take(reply)?;
        // A standby's monitor can speak before the supervisor has.
        while matches!(progress, Some(Progress::Stopped(_))) {
            let (reply, _) = running.channel.receive().context("the supervisor did not answer")?;
            progress = running.take(reply)?;
        }
        Ok(running)
    }

    /// Has the call with this number killed. It ends soon after.
    pub fn cancel(&mut self, call: u32) -> Result<()> {
        self.ask(&Request::Cancel(call), &[]).map(drop)
    }

    /// The writing end of a background call's open stdin.
    pub fn input(&mut self, call: u32) -> Result<OwnedFd> {
        self.ask(&Request::Input(call), &[])?.1.pop().context("the supervisor sent no pipe")
    }

    pub fn close_input(&mut self, call: u32) -> Result<()> {
        self.ask(&Request::CloseInput(call), &[]).map(drop)
    }

    /// Has the mounts changed for a step that is not in the log yet. Drop this to take that back.
    pub fn prepare(&mut self, step: Step) -> Result<Reach> {
        match self.amend(Some(Box::new(step)))? {
            Reply::Amended(reach) => Ok(reach),
            other => Err(unexpected(&other)),
        }
    }

    /// Returns once the supervisor has taken up all that is in the log.
    pub fn follow_log(&mut self) -> Result<()> {
        self.amend(None).map(drop)
    }

    fn amend(&mut self, step: Option<Box<Step>>) -> Result<Reply> {
        const PATIENCE: Duration = Duration::from_secs(20);
        for direction in [rustix::net::sockopt::Timeout::Send, rustix::net::sockopt::Timeout::Recv]
        {
            rustix::net::sockopt::set_socket_timeout(&self.0, direction, Some(PATIENCE))?;
        }
        Ok(self.ask(&Request::Amend(step), &[])?.0)
    }

    /// Blocks until the session has ended.
    pub fn watch(self) -> End {
        self.start_watch().wait()
    }

    /// For callers that wait for the descriptor themselves.
    pub fn start_watch(self) -> EndWaiter {
        // A failure shows as the end of the stream.
        let _ = self.0.send(&Request::Watch, &[]);
        EndWaiter(self.0)
    }

    /// Returns once every process is gone, with the earlier reason if it had already ended.
    pub fn end(mut self, reason: End) -> Result<End> {
        match self.ask(&Request::End(reason), &[])?.0 {
            Reply::Ended(end) => Ok(end),
            other => Err(unexpected(&other)),
        }
    }

    /// Makes the session end when this connection is dropped, or its process dies.
    pub fn tie(&mut self) -> Result<()> {
        self.ask(&Request::Tie, &[]).map(drop)
    }

    /// Has the supervisor keep these open, in place of those that it held before.
    pub fn hold(&mut self, descriptors: &[BorrowedFd]) -> Result<()> {
        self.ask(&Request::Hold, descriptors).map(drop)
    }

    /// Has the supervisor discard what a command's background jobs still write to these.
    pub fn drain(&mut self, descriptors: &[BorrowedFd]) -> Result<()> {
        self.ask(&Request::Drain, descriptors).map(drop)
    }

    fn ask(&mut self, request: &Request, with: &[BorrowedFd]) -> Result<(Reply, Vec<OwnedFd>)> {
        match self.0.send(request, with) {
            // It may have refused us before it read anything, and then it said why.
            Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
            sent => sent.context("cannot write to the supervisor")?,
        }
        match self.0.receive().context("the supervisor did not answer")? {
            (Reply::Refused(why), _) if why.contains("unknown variant") => {
                bail!(Declined::Conflict(
                "an earlier release started this session, and it cannot do that; start a new one"
                    .into()
            ))
            }
            (Reply::Refused(why), _) => bail!(why),
            (Reply::Declined(declined), _) => bail!(declined),
            answer => Ok(answer),
        }
    }
}

/// Runs `start` again while its shell is busy with a line that is being cut short, or whose caller
/// may only just have hung up.
pub fn once_shell_is_free<T>(mut start: impl FnMut() -> Result<T>) -> Result<T> {
    const NEWS_TIME: Duration = Duration::from_millis(200);
    const ENDING_TIME: Duration = Duration::from_secs(10);
    let began = Instant::now();
    loop {
        let started = start();
        let patience = match started.as_ref().err().and_then(|error| error.downcast_ref()) {
            Some(Declined::Busy { is_ending: true, .. }) => ENDING_TIME,
            Some(Declined::Busy { .. }) => NEWS_TIME,
            _ => return started,
        };
        if began.elapsed() > patience {
            return started;
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// A wait for a session's end. Its descriptor turns readable when `wait` would return.
pub struct EndWaiter(Channel);

impl EndWaiter {
    pub fn wait(mut self) -> End {
        match self.0.receive() {
            Ok((Reply::Ended(end), _)) => end,
            _ => End::Broken,
        }
    }
}

impl AsFd for EndWaiter {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The daemon's connection to a supervisor, for as long as the session lasts. Its descriptor turns
/// readable when `receive` would return.
pub struct Follower {
    channel: Channel,
    /// Where to ask again if the supervisor does not know `Follow`.
    socket: Option<PathBuf>,
    is_silent: bool,
}

impl Follower {
    pub fn connect(socket: &Path) -> Result<Self> {
        let channel = Self::open(socket, &Request::Follow)?;
        Ok(Self { channel, socket: Some(socket.into()), is_silent: false })
    }

    fn open(socket: &Path, request: &Request) -> Result<Channel> {
        let SupervisorClient(channel) = SupervisorClient::connect(socket)?;
        channel.send(request, &[]).context("cannot write to the supervisor")?;
        Ok(channel)
    }

    /// The next status. A supervisor of the first release reports nothing but its end.
    pub fn receive(&mut self) -> Result<Status> {
        let (reply, _) = self.channel.receive().context("cannot hear from the supervisor")?;
        match (reply, self.socket.take()) {
            (Reply::Status(status), _) => Ok(*status),
            (Reply::Ended(end), _) => Ok(Status { end: Some(end), ..Status::default() }),
            (Reply::Refused(_), Some(socket)) => {
                self.channel = Self::open(&socket, &Request::Watch)?;
                self.is_silent = true;
                Ok(Status::default())
            }
            (other, _) => Err(unexpected(&other)),
        }
    }

    /// Whether the supervisor has turned out to be of the first release.
    pub fn is_silent(&self) -> bool {
        self.is_silent
    }

    /// Lets the supervisor forget the faults up to this number.
    pub fn acknowledge(&self, number: u32) {
        // If it has gone, `receive` says so.
        let _ = self.channel.send(&Request::Acknowledge(number), &[]);
    }
}

impl AsFd for Follower {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}

/// A command that has started. Dropping it kills the command and all that it started.
/// Its descriptor turns readable when `progress` would return.
pub struct Running {
    channel: Channel,
    /// The `call` of its events.
    pub call: u32,
    /// The master side of its terminal, on which the caller also sets the window's size.
    pub terminal: Option<OwnedFd>,
    has_ended: bool,
    outcome: Outcome,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// Suspended by this signal.
    Stopped(i32),
    /// With its own status, or 124 to 127, or 128 plus a signal.
    Exited(i32),
}

impl Running {
    pub fn progress(&mut self) -> Result<Progress> {
        if self.has_ended {
            return Ok(Progress::Exited(self.outcome.status));
        }
        match self.channel.receive() {
            Ok((reply, _)) => self.take(reply)?.map_or_else(|| self.progress(), Ok),
            // The kernel kills a PID namespace along with its first process.
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset
                ) =>
            {
                Ok(self.end_with(KILLED))
            }
            Err(error) => Err(error).context("cannot read from the supervisor"),
        }
    }

    fn take(&mut self, reply: Reply) -> Result<Option<Progress>> {
        Ok(match reply {
            Reply::Started { call } => {
                self.call = call;
                None
            }
            Reply::Stopped(signal) => Some(Progress::Stopped(signal)),
            Reply::Exited(status) => Some(self.end_with(status)),
            Reply::Outcome(outcome) => {
                (self.outcome, self.has_ended) = (*outcome, true);
                Some(Progress::Exited(self.outcome.status))
            }
            Reply::Notices(notices) => {
                self.outcome.notices = notices;
                None
            }
            Reply::Refused(why) => bail!(why),
            other => return Err(unexpected(&other)),
        })
    }

    fn end_with(&mut self, status: i32) -> Progress {
        (self.outcome.status, self.outcome.ended, self.has_ended) = (status, Time::now(), true);
        Progress::Exited(status)
    }

    /// What the supervisor had to say when the command ended, such as a change that it could not save.
    pub fn notices(&self) -> &[String] {
        &self.outcome.notices
    }

    /// Once it has ended. A supervisor of an earlier release gives only the status and the notices.
    pub fn outcome(&self) -> &Outcome {
        &self.outcome
    }

    /// Blocks until the command has ended, and gives its exit status.
    pub fn wait(&mut self) -> Result<i32> {
        loop {
            if let Progress::Exited(status) = self.progress()? {
                return Ok(status);
            }
        }
    }

    /// Signals that a terminal would send go to the command's whole job; others to it alone.
    pub fn signal(&self, signal: i32) {
        // If it has gone, `progress` says so.
        let _ = self.channel.send(&Request::Signal(signal), &[]);
    }
}

impl AsFd for Running {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}

fn unexpected(reply: &Reply) -> anyhow::Error {
    anyhow!("the supervisor answered out of turn: {reply:?}")
}

/// What a supervisor leaves in its folder, for a daemon that was away when the session ended.
#[derive(Serialize, Deserialize)]
pub(super) struct EndRecord {
    pub version: u32,
    pub end: End,
}

pub fn recorded_end(folder: &Path) -> Option<End> {
    let text = std::fs::read(folder.join(END_NAME)).ok()?;
    serde_json::from_slice::<EndRecord>(&text).ok().map(|record| record.end)
}
