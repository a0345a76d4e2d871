//! A command's stdin, stdout, stderr and terminal.

use super::protocol::Terminal;
use super::spec::Account;
use anyhow::{Context, Result, bail};
use rustix::fs::{FileType, Mode, OFlags, Uid};
use rustix::io::Errno;
use rustix::pty::OpenptFlags;
use rustix::termios::{self, OptionalActions, Winsize};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

const PIPEFS_MAGIC: u32 = 0x5049_5045;
const NAMES: [&str; 3] = ["stdin", "stdout", "stderr"];

/// Whether a stream may go to a command as it is. Any other would lead round the session's mounts
/// or hooks, and must be relayed.
pub fn passes(stream: BorrowedFd) -> bool {
    is_unnamed_pipe(stream) || is_null(stream)
}

fn is_unnamed_pipe(stream: BorrowedFd) -> bool {
    rustix::fs::fstatfs(stream).is_ok_and(|system| system.f_type as u32 == PIPEFS_MAGIC)
}

fn is_null(stream: BorrowedFd) -> bool {
    rustix::fs::fstat(stream).is_ok_and(|stat| {
        FileType::from_raw_mode(stat.st_mode) == FileType::CharacterDevice
            && stat.st_rdev == rustix::fs::makedev(1, 3)
    })
}

/// The descriptors that the command gets in place of those given. `uid` is its user's, if known.
pub(super) fn prepare(
    given: [OwnedFd; 3],
    terminal: Option<(&Terminal, &OwnedFd)>,
    uid: Option<u32>,
) -> Result<Vec<OwnedFd>> {
    let prepare = |(index, stream): (usize, OwnedFd)| match terminal {
        Some((wanted, slave)) if wanted.streams[index] => Ok(slave.try_clone()?),
        // The host's own node could have its mode or times changed.
        _ if is_null(stream.as_fd()) => {
            Ok(rustix::fs::open("/dev/null", OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())?)
        }
        _ if is_unnamed_pipe(stream.as_fd()) => {
            // Reopening /dev/stdout checks the pipe's mode. Its owner may need it still, and only
            // those who hold a pipe can name it, so open it to all rather than give it away.
            if Some(rustix::fs::fstat(&stream)?.st_uid) != uid {
                rustix::fs::fchmod(&stream, Mode::from_raw_mode(0o666))?;
            }
            Ok(stream)
        }
        _ => bail!("a command's {} must be a pipe, /dev/null or its terminal", NAMES[index]),
    };
    given.into_iter().enumerate().map(prepare).collect()
}

/// Makes a terminal in the session's own `/dev/pts`, as this process's controlling one.
/// Gives its master and slave sides.
pub(super) fn open_terminal(wanted: &Terminal, account: &Account) -> Result<(OwnedFd, OwnedFd)> {
    let open = || {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = rustix::pty::openpt(flags)?;
        rustix::pty::unlockpt(&master)?;
        let slave = rustix::pty::ioctl_tiocgptpeer(&master, flags)?;
        rustix::fs::fchown(&slave, Some(Uid::from_raw(account.uid)), None)?;
        rustix::process::ioctl_tiocsctty(&slave)?;
        wanted.apply(slave.as_fd())?;
        io::Result::Ok((master, slave))
    };
    open().context("cannot make a terminal for the command")
}

impl Terminal {
    /// One like the caller's.
    pub fn like(terminal: BorrowedFd, streams: [bool; 3]) -> io::Result<Self> {
        let (modes, size) = (modes_of(terminal)?, termios::tcgetwinsize(terminal)?);
        Ok(Self {
            streams,
            rows: size.ws_row,
            columns: size.ws_col,
            modes: [modes.c_iflag, modes.c_oflag, modes.c_cflag, modes.c_lflag],
            special_codes: modes.c_cc.into(),
        })
    }

    fn apply(&self, terminal: BorrowedFd) -> io::Result<()> {
        let mut modes = modes_of(terminal)?;
        [modes.c_iflag, modes.c_oflag, modes.c_cflag, modes.c_lflag] = self.modes;
        modes.c_cc.iter_mut().zip(&self.special_codes).for_each(|(code, given)| *code = *given);
        // SAFETY: `modes` is a whole `termios`. A terminal that refuses a mode keeps its default.
        unsafe { libc::tcsetattr(terminal.as_raw_fd(), OptionalActions::Now as i32, &modes) };
        let size = Winsize { ws_row: self.rows, ws_col: self.columns, ws_xpixel: 0, ws_ypixel: 0 };
        Ok(termios::tcsetwinsize(terminal, size)?)
    }
}

/// rustix gives the special codes only one by one, by name.
fn modes_of(terminal: BorrowedFd) -> io::Result<libc::termios> {
    // SAFETY: zeros are a valid `termios`.
    let mut modes = unsafe { std::mem::zeroed() };
    // SAFETY: `modes` is a whole `termios`.
    match unsafe { libc::tcgetattr(terminal.as_raw_fd(), &mut modes) } {
        0 => Ok(modes),
        _ => Err(io::Error::last_os_error()),
    }
}

/// False if it could be ready for ever, or could block a read.
pub(super) fn make_drainable(stream: &OwnedFd) -> bool {
    (is_unnamed_pipe(stream.as_fd()) || termios::isatty(stream))
        && rustix::io::ioctl_fionbio(stream, true).is_ok()
}

/// Reads some and throws it away. False at the end of the stream.
pub(super) fn discard(stream: BorrowedFd) -> bool {
    matches!(rustix::io::read(stream, &mut [0; 16 << 10]), Ok(1..) | Err(Errno::AGAIN))
}
