//! Telling an agent why it was refused, on the stderr of the shell command that it ran.
//!
//! A command is often gone by the time its refusal is read. So its stderr is held from its start
//! to its end, and whoever reads that stream sees the line before the stream ends.

use super::stderr::{self, Identity, PLAIN_FILE_SYSTEMS, StderrHandle};
use fence_model::{Event, Session, Suspects, Time};
use rustc_hash::FxHashMap;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::{FileType, Mode, OFlags};
use rustix::net::{AddressFamily, SendFlags};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use rustix::termios::LocalModes;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

const MAX_HELD: usize = 64;
const MAX_LINES_FOR_A_COMMAND: u32 = 20;
const PSEUDO_TERMINALS: std::ops::RangeInclusive<u32> = 136..=143;

pub struct Feedback {
    cgroup: PathBuf,
    /// Then no caller says what was refused, and a process may be older than every command.
    is_attached: bool,
    /// The last process that was told without a command, and how often.
    older: (u32, u32),
    /// By command.
    held: FxHashMap<u32, Held>,
    /// By command, for those that a call started. Their caller already says what was refused.
    callers: FxHashMap<u32, Identity>,
}

struct Held {
    pid: u32,
    identity: Identity,
    stream: Stream,
    lines: u32,
    suspects: Suspects,
}

enum Stream {
    PipeOrFile(OwnedFd),
    Terminal(OwnedFd),
    Socket(OwnedFd),
}

impl Feedback {
    pub fn of(session: &Session) -> Self {
        let (cgroup, is_attached) = (session.cgroup.clone().into(), session.attached);
        let (held, callers) = Default::default();
        Self { cgroup, is_attached, older: (0, 0), held, callers }
    }

    /// The pid can be reused before it is opened, so the process must be in this session.
    fn is_own(&self, handle: &StderrHandle) -> bool {
        let cgroup = handle.cgroups.lines().find_map(|line| line.strip_prefix("0::/"));
        let mut above = cgroup.into_iter().flat_map(|cgroup| Path::new(cgroup).ancestors());
        above.any(|it| it != "" && self.cgroup.ends_with(it))
    }

    pub fn command_started(&mut self, event: &Event, handle: StderrHandle) -> Option<()> {
        let command = event.command.filter(|_| self.held.len() + self.callers.len() < MAX_HELD)?;
        let StderrHandle { pid, stderr, identity, .. } = self.is_own(&handle).then_some(handle)?;
        if event.details().parent.is_none() && !self.is_attached {
            self.callers.insert(command, identity);
        } else if !self.callers.values().any(|&callers| callers == identity) {
            self.held.insert(
                command,
                Held {
                    pid,
                    identity,
                    stream: Stream::of(stderr)?,
                    lines: 0,
                    suspects: Suspects::default(),
                },
            );
        }
        Some(())
    }

    /// Keeps a quiet refusal, in case its command fails.
    pub fn suspect(&mut self, event: &Event) {
        if let Some(held) = event.command.and_then(|command| self.held.get_mut(&command)) {
            held.suspects.add(event);
        }
    }

    pub fn command_ended(&mut self, command: u32, has_failed: bool) {
        if let Some(held) = self.held.remove(&command).filter(|_| has_failed) {
            let mut lines = String::new();
            held.suspects.append_to(&mut lines);
            (!lines.is_empty()).then(|| held.stream.write(lines.as_bytes()));
        }
        self.callers.remove(&command);
    }

    /// With `waits`, the refused program first gets a moment for its own message.
    pub fn tell(&mut self, violation: &Event, waits: bool) {
        let line = || {
            waits.then(|| await_exit(violation));
            format!("fence: {}\n", violation.feedback())
        };
        match violation.command.and_then(|command| self.held.get_mut(&command)) {
            Some(held) if held.lines < MAX_LINES_FOR_A_COMMAND => {
                held.lines += 1;
                held.stream.write(line().as_bytes());
            }
            None if self.is_attached => {
                self.stream_near(violation).inspect(|stream| stream.write(line().as_bytes()));
            }
            _ => {}
        }
    }

    /// The stderr of the process if it still runs, or else its parent's.
    fn stream_near(&mut self, violation: &Event) -> Option<Stream> {
        let told = if self.older.0 == violation.pid { self.older.1 } else { 0 };
        self.older = (violation.pid, told.saturating_add(1));
        (told < MAX_LINES_FOR_A_COMMAND).then_some(())?;
        let mut handles =
            [violation.pid, violation.ppid].into_iter().filter_map(StderrHandle::from_process);
        Stream::of(handles.find(|handle| self.is_own(handle))?.stderr)
    }

    pub fn is_holding(&self) -> bool {
        !self.held.is_empty()
    }

    /// The commands that have closed their stream. Its reader sees no end until it is released.
    pub fn abandoned(&self) -> Vec<u32> {
        let is_open = |held: &Held| stderr::identity_for(held.pid) == Some(held.identity);
        self.held.iter().filter(|(_, held)| !is_open(held)).map(|(&command, _)| command).collect()
    }

    pub fn release(&mut self, commands: &[u32]) {
        self.held.retain(|command, _| !commands.contains(command));
    }
}

/// Programs write an error in pieces, and fence's line must not land between two.
fn await_exit(violation: &Event) -> Option<()> {
    const MESSAGE_NANOS: i64 = 10_000_000;
    let left = (violation.time.0 + MESSAGE_NANOS - Time::now().0).min(MESSAGE_NANOS);
    let left = Timespec { tv_sec: 0, tv_nsec: Some(left).filter(|&left| left > 0)? };
    let process = pidfd_open(Pid::from_raw(violation.pid as i32)?, PidfdFlags::empty()).ok()?;
    rustix::event::poll(&mut [PollFd::new(&process, PollFlags::IN)], Some(&left)).ok().map(drop)
}

impl Stream {
    /// Only what can be written without waiting, and with no more effect than the agent's own write.
    fn of(stderr: OwnedFd) -> Option<Self> {
        let found = rustix::fs::fstat(&stderr).ok()?;
        let is_writable =
            rustix::fs::fcntl_getfl(&stderr).ok()?.intersects(OFlags::WRONLY | OFlags::RDWR);
        // Opened anew, so that O_NONBLOCK is not set on the agent's own descriptor.
        let reopened = || {
            let flags = OFlags::WRONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
            rustix::fs::open(format!("/proc/self/fd/{}", stderr.as_raw_fd()), flags, Mode::empty())
                .ok()
        };
        match FileType::from_raw_mode(found.st_mode) {
            _ if !is_writable => None,
            FileType::Fifo => reopened().map(Self::PipeOrFile),
            FileType::CharacterDevice
                if PSEUDO_TERMINALS.contains(&rustix::fs::major(found.st_rdev)) =>
            {
                reopened().map(Self::Terminal)
            }
            FileType::Socket => {
                let is_unix =
                    rustix::net::sockopt::socket_domain(&stderr) == Ok(AddressFamily::UNIX);
                // A socket pair, as node gives its children. A named peer could trust a message because root sent it.
                let peer = rustix::net::getpeername(&stderr).ok()??;
                let is_pair = peer.addr_len() as usize == size_of::<libc::sa_family_t>();
                (is_unix && is_pair).then_some(Self::Socket(stderr))
            }
            FileType::RegularFile if found.st_mode & (libc::S_ISUID | libc::S_ISGID) == 0 => {
                let file_system = rustix::fs::fstatfs(&stderr).ok()?.f_type as u32;
                let is_plain = PLAIN_FILE_SYSTEMS.iter().any(|&(_, magic)| magic == file_system);
                is_plain.then_some(Self::PipeOrFile(stderr))
            }
            _ => None,
        }
    }

    fn write(&self, line: &[u8]) {
        let is_full_screen = |terminal| {
            !rustix::termios::tcgetattr(terminal)
                .is_ok_and(|it| it.local_modes.contains(LocalModes::ICANON))
        };
        let _ = match self {
            Self::Terminal(terminal) if is_full_screen(terminal) => return,
            Self::PipeOrFile(stream) | Self::Terminal(stream) => rustix::io::write(stream, line),
            Self::Socket(socket) => {
                rustix::net::send(socket, line, SendFlags::DONTWAIT | SendFlags::NOSIGNAL)
            }
        };
    }
}
