//! What is said on a supervisor's control socket.
//!
//! A message is a version and a length, both little-endian `u32`, and then that much JSON. Its
//! descriptors travel with its first byte. A connection serves one call, one watch or one follower.

use crate::status::Status;
use crate::transfer::Transfer;
use fence_model::{End, Reach, Time};
use fence_policy::Step;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use rustix::process::Resource;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::ffi::OsString;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

pub use fence_model::exit_status::{KILLED, NOT_FOUND, NOT_RUNNABLE, NOT_STARTED, TIMED_OUT};

/// Supervisors outlive an upgrade, so a newer daemon must keep speaking every older version.
pub const VERSION: u32 = 1;
/// In the session's folder: the socket, and the record of how the session ended.
pub const SOCKET_NAME: &str = "control";
pub const END_NAME: &str = "end.json";

const HEADER_BYTES: usize = 8;
/// The kernel takes 6 MiB of arguments at most, and a byte takes up to four in JSON.
const MAX_MESSAGE_BYTES: usize = 32 << 20;
pub const MAX_DESCRIPTORS: usize = 128;

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// With stdin, stdout and stderr. Answered by `Started`, any `Stopped`, then `Exited`.
    Call(Box<Call>),
    /// For the command that this connection started.
    Signal(i32),
    /// Answered by `Ended`, when the session has.
    Watch,
    /// Answered by `Ended`, which gives an earlier reason if there was one.
    End(End),
    /// End the session when this connection closes.
    Tie,
    /// With descriptors to keep open, in place of those held so far. For root only. No command
    /// starts before the first, by which the daemon says that it records the session.
    Hold,
    /// With descriptors to read and discard, so that their writers do not get SIGPIPE.
    Drain,
    /// Answered by `Status`, at once and after each change. For root only. A supervisor of the first
    /// release refuses it.
    Follow,
    /// From a follower: the faults up to this number are in the record.
    Acknowledge(u32),
    /// As `Call`, for one that [`Call::is_extended`]. An earlier supervisor would pass over the
    /// fields that it does not know, but refuses this.
    ExtendedCall(Box<Call>),
    /// Kill the call with this number, and all that it started.
    Cancel(u32),
    /// Answered with the open stdin of this background call.
    Input(u32),
    CloseInput(u32),
    /// For root only. With a step, the mounts are changed for it, and the answer is `Amended`. No
    /// command then starts until the next `Amend`, or the end of the connection. Without one, the
    /// answer is `Done`, once the mounts and the names of `/etc/hosts` are as the grants' log says.
    Amend(Option<Box<Step>>),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    /// With the master side of the terminal, if the call asked for one.
    Started {
        call: u32,
    },
    /// The command was suspended by this signal.
    Stopped(i32),
    Exited(i32),
    Ended(End),
    Done,
    Refused(String),
    Status(Box<Status>),
    /// Lines for the caller of a command, just before `Exited`, if the call asked for them.
    Notices(Vec<String>),
    /// In place of `Notices` and `Exited`, if the call asked for it.
    Outcome(Box<Outcome>),
    Declined(Declined),
    Amended(Reach),
}

/// A refusal that is the caller's to mend. Only the requests of later releases get one.
#[derive(Debug, Serialize, Deserialize)]
pub enum Declined {
    Invalid(String),
    Conflict(String),
    NotFound(String),
    /// A shell has a line, which may have been cut short already.
    Busy {
        why: String,
        is_ending: bool,
    },
}

impl std::fmt::Display for Declined {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        let (Self::Invalid(why)
        | Self::Conflict(why)
        | Self::NotFound(why)
        | Self::Busy { why, .. }) = self;
        out.write_str(why)
    }
}

impl std::error::Error for Declined {}

/// How a call ended.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Outcome {
    pub status: i32,
    pub ended: Time,
    pub timed_out: bool,
    pub cancelled: bool,
    pub start_error: Option<String>,
    /// Why a transfer failed, as an errno and in words.
    pub failure: Option<(i32, String)>,
    pub notices: Vec<String>,
}

/// What a background call's last file holds, once it has ended.
#[derive(Serialize, Deserialize)]
pub struct StoredOutcome {
    pub version: u32,
    pub outcome: Outcome,
}

/// One command to run. Each of its streams must be an unnamed pipe, `/dev/null` or the terminal.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Call {
    pub argv: Vec<OsString>,
    /// By default the work folder, from which a relative one starts.
    pub cwd: Option<PathBuf>,
    /// On top of the session's.
    pub env: Vec<(OsString, OsString)>,
    pub terminal: Option<Terminal>,
    pub timeout: Option<Duration>,
    /// It is one command in the record, rather than an agent whose commands are counted.
    pub tool_call: bool,
    /// Without it, the command starts as from a fresh login.
    pub inheritance: Option<Inheritance>,
    /// The caller understands [`Reply::Notices`].
    pub takes_notices: bool,
    /// The caller understands [`Reply::Outcome`], so a start's failure is not put on stderr.
    pub takes_outcome: bool,
    pub work: Work,
    /// A name or uid, in place of the session's user.
    pub user: Option<String>,
    /// It outlives its connection. For root only. The descriptors are then four files: its input,
    /// the [spools](crate::spool) of its two outputs, and one for its [`Outcome`].
    pub background: Option<Background>,
}

impl Call {
    pub fn is_extended(&self) -> bool {
        !matches!(self.work, Work::Program) || self.user.is_some() || self.background.is_some()
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub enum Work {
    /// Run `argv`.
    #[default]
    Program,
    /// Have the lasting shell of this name run a line.
    Line {
        shell: String,
        line: String,
    },
    Transfer(Transfer),
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Background {
    /// Its stdin stays open, for [`Request::Input`].
    pub has_open_input: bool,
}

/// A new terminal for a command, set up like the caller's.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Terminal {
    /// Which of stdin, stdout and stderr it stands for. Their descriptors are ignored.
    pub streams: [bool; 3],
    pub rows: u16,
    pub columns: u16,
    /// The input, output, control and local modes.
    pub modes: [u32; 4],
    pub special_codes: Vec<u8>,
}

/// What a child of the caller would have inherited.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Inheritance {
    pub umask: u32,
    /// The soft and hard limit of each resource, in the kernel's order.
    pub limits: Vec<(u64, u64)>,
    pub ignored_signals: Vec<i32>,
    pub niceness: i32,
}

impl Inheritance {
    /// This process's. It must have one thread, since reading the umask changes it for a moment.
    pub fn current() -> Self {
        let umask = rustix::process::umask(rustix::fs::Mode::empty());
        rustix::process::umask(umask);
        let limit = |resource| {
            let limit = rustix::process::getrlimit(resource);
            (limit.current.unwrap_or(u64::MAX), limit.maximum.unwrap_or(u64::MAX))
        };
        let is_ignored = |&signal: &i32| {
            let mut action = MaybeUninit::<libc::sigaction>::zeroed();
            // SAFETY: with no new action, this only fills in the old one.
            unsafe { libc::sigaction(signal, std::ptr::null(), action.as_mut_ptr()) };
            // SAFETY: zeros are a valid `sigaction`.
            unsafe { action.assume_init() }.sa_sigaction == libc::SIG_IGN
        };
        Self {
            umask: umask.bits(),
            limits: RESOURCES.map(limit).into(),
            // Rust itself ignores SIGPIPE.
            ignored_signals: (1..=libc::SIGRTMAX())
                .filter(|&s| s != libc::SIGPIPE)
                .filter(is_ignored)
                .collect(),
            niceness: rustix::process::getpriority_process(None).unwrap_or(0),
        }
    }
}

pub(super) const RESOURCES: [Resource; 15] = {
    use Resource::*;
    [
        Cpu, Fsize, Data, Stack, Core, Rss, Nproc, Nofile, Memlock, As, Locks, Sigpending,
        Msgqueue, Nice, Rtprio,
    ]
};

/// A name for the control socket that fits a socket address, however long the folder's path is.
pub fn short_path(folder: BorrowedFd, name: impl AsRef<std::path::Path>) -> PathBuf {
    PathBuf::from(format!("/proc/self/fd/{}", folder.as_raw_fd())).join(name)
}

/// One end of a connection.
#[derive(Debug)]
pub struct Channel {
    stream: UnixStream,
    /// The message so far.
    bytes: Vec<u8>,
    descriptors: Vec<OwnedFd>,
}

impl Channel {
    pub fn new(stream: UnixStream) -> Self {
        Self { stream, bytes: Vec::new(), descriptors: Vec::new() }
    }

    pub fn send(&self, message: &impl Serialize, descriptors: &[BorrowedFd]) -> io::Result<()> {
        let bytes = encode(message)?;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut attached = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() && !attached.push(SendAncillaryMessage::ScmRights(descriptors)) {
            return Err(too_many_descriptors());
        }
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            let sent = rustix::io::retry_on_intr(|| {
                let part = [IoSlice::new(rest)];
                rustix::net::sendmsg(&self.stream, &part, &mut attached, SendFlags::NOSIGNAL)
            })?;
            rest = &rest[sent..];
            attached.clear();
        }
        Ok(())
    }

    /// Reads one message and nothing past it, so that polling shows whether another waits.
    /// After `WouldBlock`, a later call goes on where this one stopped.
    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<(T, Vec<OwnedFd>)> {
        self.fill_to(HEADER_BYTES)?;
        let word = |at: usize| u32::from_le_bytes(std::array::from_fn(|i| self.bytes[at + i]));
        let (version, length) = (word(0), word(4));
        if version != VERSION {
            return Err(invalid(format!(
                "the peer speaks version {version} of the control protocol, not {VERSION}"
            )));
        }
        self.fill_to(HEADER_BYTES + checked_length(length as usize)?)?;
        let (bytes, descriptors) =
            (std::mem::take(&mut self.bytes), std::mem::take(&mut self.descriptors));
        let message = serde_json::from_slice(&bytes[HEADER_BYTES..])
            .map_err(|error| invalid(format!("cannot understand a control message: {error}")))?;
        Ok((message, descriptors))
    }

    fn fill_to(&mut self, length: usize) -> io::Result<()> {
        let mut chunk = [0; 8192];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        while self.bytes.len() < length {
            let wanted = chunk.len().min(length - self.bytes.len());
            let mut attached = RecvAncillaryBuffer::new(&mut space);
            let received = rustix::io::retry_on_intr(|| {
                let part = &mut [IoSliceMut::new(&mut chunk[..wanted])];
                rustix::net::recvmsg(&self.stream, part, &mut attached, RecvFlags::CMSG_CLOEXEC)
            })?;
            for message in attached.drain() {
                if let RecvAncillaryMessage::ScmRights(descriptors) = message {
                    self.descriptors.extend(descriptors);
                }
            }
            if received.flags.contains(ReturnFlags::CTRUNC)
                || self.descriptors.len() > MAX_DESCRIPTORS
            {
                return Err(too_many_descriptors());
            }
            if received.bytes == 0 {
                return Err(ErrorKind::UnexpectedEof.into());
            }
            self.bytes.extend_from_slice(&chunk[..received.bytes]);
        }
        Ok(())
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}

pub(crate) fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut bytes = [VERSION.to_le_bytes(), [0; 4]].concat();
    serde_json::to_writer(&mut bytes, message)?;
    let length = checked_length(bytes.len() - HEADER_BYTES)? as u32;
    bytes[4..HEADER_BYTES].copy_from_slice(&length.to_le_bytes());
    Ok(bytes)
}

fn checked_length(length: usize) -> io::Result<usize> {
    match length <= MAX_MESSAGE_BYTES {
        true => Ok(length),
        false => Err(invalid(format!("a message is over {} MiB", MAX_MESSAGE_BYTES >> 20))),
    }
}

fn too_many_descriptors() -> io::Error {
    invalid("a message has more descriptors than can be taken".into())
}

fn invalid(message: String) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, message)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::Write;
    use std::os::unix::ffi::OsStringExt;

    #[test]
    fn arguments_and_descriptors_arrive_exactly() {
        let (near, far) = UnixStream::pair().unwrap();
        let argv =
            vec![OsString::from_vec(b"\xff\n".to_vec()), "".into(), "x".repeat(1 << 20).into()];
        let call = Request::Call(Box::new(Call { argv: argv.clone(), ..Call::default() }));
        let sender = std::thread::spawn(move || {
            let channel = Channel::new(near);
            channel.send(&call, &[channel.as_fd(); 3]).unwrap();
            channel.send(&Request::Watch, &[]).unwrap();
        });
        let mut channel = Channel::new(far);
        let (Request::Call(call), descriptors) = channel.receive().unwrap() else { panic!() };
        assert_eq!((call.argv, descriptors.len()), (argv, 3));
        assert!(matches!(channel.receive().unwrap(), (Request::Watch, none) if none.is_empty()));
        sender.join().unwrap();
    }

    #[test]
    fn a_message_may_come_a_byte_at_a_time() {
        let (mut near, far) = UnixStream::pair().unwrap();
        far.set_nonblocking(true).unwrap();
        let mut channel = Channel::new(far);
        for byte in b"\x01\0\0\0\x07\0\0\0\"Watch\"" {
            assert_eq!(channel.receive::<Request>().unwrap_err().kind(), ErrorKind::WouldBlock);
            near.write_all(&[*byte]).unwrap();
        }
        assert!(matches!(channel.receive().unwrap().0, Request::Watch));
    }

    #[test]
    fn another_version_or_a_huge_length_is_refused_at_once() {
        for (header, cause) in
            [(b"\x02\0\0\0\0\0\0\0", "version 2"), (b"\x01\0\0\0\0\0\0\x7f", "MiB")]
        {
            let (mut near, far) = UnixStream::pair().unwrap();
            near.write_all(header).unwrap();
            let error = Channel::new(far).receive::<Request>().unwrap_err();
            assert!(error.to_string().contains(cause), "{error}");
        }
    }
}
