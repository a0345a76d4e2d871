//! Telling an agent why it was refused, on the stderr of the shell command that it ran.
//!
//! A command is often gone by the time its refusal is read. So its stderr is held from its start
//! to its end, and whoever reads that stream sees the line before the stream ends.

use fence_model::Event;
use rustc_hash::FxHashMap;
use rustix::fs::{FileType, Mode, OFlags};
use rustix::net::{AddressFamily, SendFlags};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags};
use rustix::termios::LocalModes;
use std::os::fd::{AsRawFd, OwnedFd};

const MAX_HELD: usize = 64;
const MAX_LINES_FOR_A_COMMAND: u32 = 20;
const PSEUDO_TERMINALS: std::ops::RangeInclusive<u32> = 136..=143;
/// ext4, tmpfs, XFS, Btrfs and overlayfs. On others, such as procfs, a write by root can do more than one by the agent.
const PLAIN_FILE_SYSTEMS: [u32; 5] = [0xef53, 0x0102_1994, 0x5846_5342, 0x9123_683e, 0x794c_7630];

/// A device and an inode.
type Identity = (u64, u64);

#[derive(Default)]
pub struct Feedback {
    /// By command.
    held: FxHashMap<u32, Held>,
    /// By command, for those that a call started. Their caller already says what was refused.
    callers: FxHashMap<u32, Identity>,
}

struct Held {
    process: OwnedFd,
    identity: Identity,
    stream: Stream,
    lines: u32,
}

enum Stream {
    PipeOrFile(OwnedFd),
    Terminal(OwnedFd),
    Socket(OwnedFd),
}

/// A process's stderr, as it was when its command started.
pub struct StderrHandle {
    process: OwnedFd,
    stderr: OwnedFd,
    identity: Identity,
    cgroups: String,
}

impl StderrHandle {
    pub fn from_process(pid: u32) -> Option<Self> {
        let process =
            rustix::process::pidfd_open(Pid::from_raw(pid as i32)?, PidfdFlags::empty()).ok()?;
        let (stderr, identity) = stderr_of(&process)?;
        let cgroups = std::fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()?;
        Some(Self { process, stderr, identity, cgroups })
    }
}

impl Feedback {
    pub fn command_started(&mut self, event: &Event, handle: StderrHandle) -> Option<()> {
        let command = event.command.filter(|_| self.held.len() + self.callers.len() < MAX_HELD)?;
        let StderrHandle { process, stderr, identity, cgroups } = handle;
        // The pid can be reused before we open it, so the process must be in this session.
        cgroups.contains(&*event.session).then_some(())?;
        if event.details().parent.is_none() {
            self.callers.insert(command, identity);
        } else if !self.callers.values().any(|&callers| callers == identity) {
            self.held
                .insert(command, Held { process, identity, stream: Stream::of(stderr)?, lines: 0 });
        }
        Some(())
    }

    pub fn command_ended(&mut self, command: u32) {
        self.held.remove(&command);
        self.callers.remove(&command);
    }

    pub fn tell(&mut self, violation: &Event) {
        if let Some(held) = violation.command.and_then(|command| self.held.get_mut(&command))
            && held.lines < MAX_LINES_FOR_A_COMMAND
        {
            held.lines += 1;
            held.stream.write(format!("fence: {}\n", violation.refusal()).as_bytes());
        }
    }

    pub fn is_holding(&self) -> bool {
        !self.held.is_empty()
    }

    /// Closes each stream that its command has closed, or its reader would never see the end.
    pub fn release_abandoned(&mut self) {
        self.held.retain(|_, held| {
            stderr_of(&held.process).is_some_and(|(_, now)| now == held.identity)
        });
    }
}

fn stderr_of(process: &OwnedFd) -> Option<(OwnedFd, Identity)> {
    let stderr = rustix::process::pidfd_getfd(process, 2, PidfdGetfdFlags::empty()).ok()?;
    let found = rustix::fs::fstat(&stderr).ok()?;
    Some((stderr, (found.st_dev, found.st_ino)))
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
                PLAIN_FILE_SYSTEMS.contains(&file_system).then_some(Self::PipeOrFile(stderr))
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
