//! A terminal with a person at it.

use crate::support::{patience, wait_for};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, LocalModes, Winsize};
use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

pub struct Pty {
    master: File,
    child: Child,
    /// All that has been shown.
    pub screen: String,
    /// How much of it `expect` has gone past.
    seen: usize,
}

impl Pty {
    /// Starts a command as a login would, with a new terminal of 24 by 80 for all its streams.
    pub fn start(command: &mut Command) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = pty::openpt(flags).unwrap();
        pty::unlockpt(&master).unwrap();
        termios::tcsetwinsize(&master, size(24, 80)).unwrap();
        let slave = || pty::ioctl_tiocgptpeer(&master, flags).unwrap();
        command.stdin(slave()).stdout(slave()).stderr(slave());
        let take_terminal = || {
            // A test run in the background inherits these ignored.
            for signal in [libc::SIGINT, libc::SIGQUIT, libc::SIGTSTP, libc::SIGHUP] {
                // SAFETY: the default action runs no code of ours.
                unsafe { libc::signal(signal, libc::SIG_DFL) };
            }
            rustix::process::setsid()?;
            Ok(rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?)
        };
        // SAFETY: the closure makes only system calls.
        let child = unsafe { command.pre_exec(take_terminal) }.spawn().unwrap();
        command.stdin(File::open("/dev/null").unwrap());
        command.stdout(std::process::Stdio::null()).stderr(std::process::Stdio::null());
        Self { master: master.into(), child, screen: String::new(), seen: 0 }
    }

    pub fn send(&mut self, keys: &str) -> &mut Self {
        self.master.write_all(keys.as_bytes()).unwrap();
        self
    }

    /// Waits for this text to be shown, after whatever was last waited for.
    #[track_caller]
    pub fn expect(&mut self, text: &str) -> &mut Self {
        loop {
            if let Some(at) = self.screen[self.seen..].find(text) {
                self.seen += at + text.len();
                return self;
            }
            assert!(
                self.read(),
                "expected {text:?} after byte {} of\n{:?}",
                self.seen,
                self.screen
            );
        }
    }

    fn read(&mut self) -> bool {
        let limit = Timespec::try_from(patience()).unwrap();
        let mut buffer = [0; 4096];
        let ready = poll(&mut [PollFd::new(&self.master, PollFlags::IN)], Some(&limit)) == Ok(1);
        let length = if ready { self.master.read(&mut buffer).unwrap_or(0) } else { 0 };
        self.screen += &String::from_utf8_lossy(&buffer[..length]);
        length > 0
    }

    pub fn resize(&mut self, rows: u16, columns: u16) -> &mut Self {
        termios::tcsetwinsize(&self.master, size(rows, columns)).unwrap();
        self
    }

    pub fn is_cooked(&self) -> bool {
        let cooked = LocalModes::ICANON | LocalModes::ECHO | LocalModes::ISIG;
        termios::tcgetattr(&self.master).unwrap().local_modes.contains(cooked)
    }

    /// Reads to the end, and gives the exit status.
    #[track_caller]
    pub fn finish(&mut self) -> i32 {
        while self.read() {}
        let status = wait_for("the command to end", || self.child.try_wait().unwrap());
        status.code().unwrap_or_else(|| panic!("{status}\n{}", self.screen))
    }
}

fn size(rows: u16, columns: u16) -> Winsize {
    Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 }
}

impl Drop for Pty {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
