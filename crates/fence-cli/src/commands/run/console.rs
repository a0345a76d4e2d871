//! fence's own lines, fitted in between what the command shows on the terminal.

use super::relay::write_all;
use fence_model::text::printable;
use parking_lot::Mutex;
use rustix::termios::{self, LocalModes, OutputModes};
use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

#[derive(Default)]
pub struct Console(Mutex<Screen>);

#[derive(Default)]
struct Screen {
    /// The command's terminal, while it runs and our stderr shows on the same screen.
    shared_with: Option<Arc<OwnedFd>>,
    alternate: AlternateScreen,
    is_mid_line: bool,
    /// Typed text that the caller's terminal has shown, and the command's is about to show again.
    echoed: VecDeque<u8>,
    waiting: Vec<String>,
}

impl Console {
    /// One line on stderr: now, or once no full-screen program holds the terminal.
    pub fn say(&self, line: &str) {
        let mut screen = self.0.lock();
        screen.waiting.push(format!("fence: {}", printable(line)));
        screen.flush();
    }

    /// With `None`, the command has ended, and whatever waited is shown.
    pub fn share_with(&self, master: Option<Arc<OwnedFd>>) {
        let mut screen = self.0.lock();
        screen.shared_with = master;
        screen.flush();
    }

    pub fn expect_echo(&self, typed: &[u8]) {
        self.0.lock().echoed.extend(typed);
    }

    /// Passes the command's output on to the caller's terminal.
    pub fn show(&self, terminal: BorrowedFd, output: &[u8]) {
        let mut screen = self.0.lock();
        let mut output = output.to_vec();
        if adds_returns(terminal) {
            // Both terminals would add one.
            output = without_returns(&output);
        }
        let repeated = output.iter().zip(&screen.echoed).take_while(|(a, b)| a == b).count();
        let expected = if repeated == output.len() { repeated } else { screen.echoed.len() };
        screen.echoed.drain(..expected);
        // A terminal that has hung up must not block the command, so its output is dropped.
        let _ = write_all(terminal, &output[repeated..]);
        if screen.shared_with.is_some() {
            screen.alternate.feed(&output);
            screen.is_mid_line = output.last().is_some_and(|&last| last != b'\n');
            screen.flush();
        }
    }
}

impl Screen {
    fn flush(&mut self) {
        if self.waiting.is_empty() || self.is_taken() {
            return;
        }
        let stderr = rustix::stdio::stderr();
        let end = if termios::isatty(stderr) && !adds_returns(stderr) { "\r\n" } else { "\n" };
        let mut text = String::from(if std::mem::take(&mut self.is_mid_line) { end } else { "" });
        self.waiting.drain(..).for_each(|line| text.extend([&line, end]));
        let _ = write_all(stderr, text.as_bytes());
    }

    /// A program that redraws in place takes every key for itself. A line editor leaves Ctrl-C be.
    fn is_taken(&self) -> bool {
        self.shared_with.as_ref().is_some_and(|master| {
            let keys = LocalModes::ICANON | LocalModes::ISIG;
            let modes = termios::tcgetattr(master.as_fd());
            self.alternate.is_on || modes.is_ok_and(|modes| !modes.local_modes.intersects(keys))
        })
    }
}

fn adds_returns(terminal: BorrowedFd) -> bool {
    let both = OutputModes::OPOST | OutputModes::ONLCR;
    termios::tcgetattr(terminal).is_ok_and(|modes| modes.output_modes.contains(both))
}

fn without_returns(output: &[u8]) -> Vec<u8> {
    let is_kept = |&at: &usize| !output[at..].starts_with(b"\r\n");
    (0..output.len()).filter(is_kept).map(|at| output[at]).collect()
}

/// Follows the escape codes that switch to and from the terminal's second screen.
#[derive(Default)]
struct AlternateScreen {
    is_on: bool,
    /// The start of an escape code, which may end in the next piece of output.
    code: Vec<u8>,
}

impl AlternateScreen {
    fn feed(&mut self, output: &[u8]) {
        const LONGEST_CODE: usize = 32;
        for &byte in output {
            match byte {
                0x1b => self.code = vec![byte],
                _ if self.code.is_empty() => {}
                b'[' | b'?' | b';' | b'0'..=b'9' if self.code.len() < LONGEST_CODE => {
                    self.code.push(byte)
                }
                _ => {
                    let modes = self.code.strip_prefix(b"\x1b[?").unwrap_or_default();
                    let is_screen = |mode: &[u8]| matches!(mode, b"47" | b"1047" | b"1049");
                    if matches!(byte, b'h' | b'l') && modes.split(|&b| b == b';').any(is_screen) {
                        self.is_on = byte == b'h';
                    }
                    self.code.clear();
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_second_screen_is_noticed_however_the_output_is_cut() {
        let output = b"a\x1b[?25l\x1b[?1;1049hb\x1b[1049l";
        for cut in 0..output.len() {
            let mut screen = AlternateScreen::default();
            screen.feed(&output[..cut]);
            screen.feed(&output[cut..]);
            assert!(screen.is_on, "cut at {cut}");
            screen.feed(b"\x1b[?1049l");
            assert!(!screen.is_on);
        }
    }
}
