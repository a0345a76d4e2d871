//! The caller's terminal, mirrored on one of the session's own.
//!
//! A command that has the terminal to itself gets every key: the caller's is made raw, and the
//! session's does the editing and the signals. In a pipeline the terminal is shared with other
//! programs, so it is left alone unless the command changes its modes, and the command gets only
//! the lines that nobody else has read.

use super::console::Console;
use super::relay::is_same_file;
use fence_sandbox::protocol::Terminal;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{FileType, Mode, OFlags};
use rustix::io::Errno;
use rustix::stdio;
use rustix::termios::{self, LocalModes, OptionalActions, SpecialCodeIndex, Termios};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

/// Neither a change of modes nor a move to the foreground can be waited for.
const LOOK_AGAIN: Duration = Duration::from_millis(40);

pub struct CallerTerminal {
    input: Option<OwnedFd>,
    pub output: Arc<OwnedFd>,
    /// Which of stdin, stdout and stderr it is.
    pub streams: [bool; 3],
    is_shared: bool,
}

impl CallerTerminal {
    pub fn find() -> Option<Self> {
        let own = [stdio::stdin(), stdio::stdout(), stdio::stderr()];
        let first = own.into_iter().find(|&fd| termios::isatty(fd));
        let session = |fd| termios::tcgetsid(fd).ok();
        let is_it = |fd| {
            first.is_some_and(|first| {
                is_same_file(first, fd) || session(first).is_some_and(|id| Some(id) == session(fd))
            })
        };
        let streams = own.map(is_it);
        let stream = |index: usize| streams[index].then(|| own[index].try_clone_to_owned().ok())?;
        let controlling = || {
            let opened =
                rustix::fs::open("/dev/tty", OFlags::RDWR | OFlags::CLOEXEC, Mode::empty());
            opened.ok().filter(|_| first.is_none_or(|first| session(first).is_some()))
        };
        let output = stream(1).or_else(|| stream(2)).or_else(controlling).or_else(|| stream(0))?;
        let is_piped = |fd| {
            let kind = rustix::fs::fstat(fd).map(|stat| FileType::from_raw_mode(stat.st_mode));
            matches!(kind, Ok(FileType::Fifo | FileType::Socket))
        };
        let is_shared = !streams[0] || is_piped(own[1]) || is_piped(own[2]);
        Some(Self {
            input: stream(0).or_else(controlling),
            output: output.into(),
            streams,
            is_shared,
        })
    }

    pub fn describe(&self) -> io::Result<Terminal> {
        let mut wanted = Terminal::like(self.output.as_fd(), self.streams)?;
        if !self.is_ours() {
            // These modes are the shell's line editor's, not those that `fg` will bring.
            wanted.modes[0] |= libc::ICRNL;
            wanted.modes[3] |= libc::ICANON | libc::ECHO;
        }
        Ok(wanted)
    }

    /// We are in its foreground, or it has none to ask about.
    fn is_ours(&self) -> bool {
        !termios::tcgetpgrp(&self.output).is_ok_and(|group| group != rustix::process::getpgrp())
    }
}

pub struct Mirror {
    caller: CallerTerminal,
    master: Arc<OwnedFd>,
    console: Arc<Console>,
    /// The local modes that the command started with.
    first_modes: LocalModes,
    /// The caller's modes, while we have it raw.
    saved: Option<Termios>,
    /// Keys that the command's terminal has no room for yet.
    typed: Vec<u8>,
}

impl Mirror {
    pub fn new(
        caller: CallerTerminal,
        wanted: &Terminal,
        master: Arc<OwnedFd>,
        console: Arc<Console>,
    ) -> Self {
        let first_modes = LocalModes::from_bits_retain(wanted.modes[3]);
        Self { caller, master, console, first_modes, saved: None, typed: Vec::new() }
    }

    pub fn is_raw(&self) -> bool {
        self.saved.is_some()
    }

    /// What to wait for before the next `pump`, and for how long at most.
    pub fn interest(&self) -> (Option<PollFd<'_>>, Option<Duration>) {
        let fd = match &self.caller.input {
            None => return (None, None),
            Some(_) if !self.typed.is_empty() => Some(PollFd::new(&self.master, PollFlags::OUT)),
            Some(input) => self.is_raw().then(|| PollFd::new(input, PollFlags::IN)),
        };
        (fd, (self.caller.is_shared || !self.is_raw()).then_some(LOOK_AGAIN))
    }

    /// Takes or gives back the caller's terminal as need be, and passes keys on.
    pub fn pump(&mut self) {
        let Ok(inner) = termios::tcgetattr(&self.master) else { return };
        if self.caller.input.is_none() || !self.caller.is_ours() {
            // Whoever has it now has set their own modes.
            self.saved = None;
            return;
        }
        match !self.caller.is_shared || inner.local_modes != self.first_modes {
            true if !self.is_raw() => self.take(&inner),
            true => {}
            false => self.release(),
        }
        if self.typed.is_empty() {
            self.read(&inner);
        }
        match rustix::io::write(&self.master, &self.typed) {
            Ok(length) => drop(self.typed.drain(..length)),
            Err(Errno::AGAIN) => {}
            Err(_) => self.typed.clear(),
        }
    }

    fn take(&mut self, inner: &Termios) {
        // What was typed ahead was edited as lines, and an end of file would not survive the switch.
        while self.caller.streams[0] && self.read(inner) {}
        let Ok(saved) = termios::tcgetattr(&self.caller.output) else { return };
        let mut raw = saved.clone();
        raw.make_raw();
        if self.caller.is_shared {
            // The rest of the pipeline still prints ordinary lines.
            raw.output_modes = inner.output_modes;
        }
        let _ = termios::tcsetattr(&self.caller.output, OptionalActions::Drain, &raw);
        self.saved = Some(saved);
        self.resize();
    }

    pub fn release(&mut self) {
        // If it was raw before, it is another's to restore, and they may have done so since.
        let was_cooked = |saved: &Termios| {
            saved.local_modes.intersects(LocalModes::ICANON | LocalModes::ISIG | LocalModes::ECHO)
        };
        if let Some(saved) = self.saved.take().filter(was_cooked) {
            let _ = termios::tcsetattr(&self.caller.output, OptionalActions::Drain, &saved);
        }
    }

    /// Reads what has been typed, if anything has. False if nothing.
    fn read(&mut self, inner: &Termios) -> bool {
        let Some(input) = &self.caller.input else { return false };
        let outer =
            termios::tcgetattr(input).map_or(LocalModes::empty(), |modes| modes.local_modes);
        let by_lines = outer.contains(LocalModes::ICANON);
        if !(self.is_raw() || by_lines) || !is_readable(input.as_fd()) {
            return false;
        }
        let mut buffer = [0; 4096];
        let keys = match rustix::io::read(input, &mut buffer) {
            Err(Errno::AGAIN | Errno::INTR) => return false,
            Ok(length) if length > 0 || by_lines => &buffer[..length],
            _ => {
                // It has hung up.
                self.release();
                self.caller.input = None;
                return false;
            }
        };
        self.typed.extend(keys);
        if by_lines && !keys.ends_with(b"\n") {
            self.typed.push(inner.special_codes[SpecialCodeIndex::VEOF]);
        }
        if by_lines && (outer & inner.local_modes).contains(LocalModes::ECHO) {
            self.console.expect_echo(keys);
        }
        true
    }

    pub fn resize(&self) {
        if let Ok(size) = termios::tcgetwinsize(&self.caller.output) {
            let _ = termios::tcsetwinsize(&self.master, size);
        }
    }
}

impl Drop for Mirror {
    fn drop(&mut self) {
        self.release();
    }
}

fn is_readable(fd: BorrowedFd) -> bool {
    poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
}
