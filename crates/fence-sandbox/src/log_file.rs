//! The log of a supervisor and its helpers. It is a file in the session's folder, since they
//! outlive the daemon and whatever that logs to.

use fence_model::text::printable;
use rustix::fs::SeekFrom;
use std::io::{self, Write};

pub const NAME: &str = "supervisor.log";
/// An agent can cause warnings at will, so the log stops growing at this size.
pub const MAX_BYTES: u64 = 256 << 10;

/// Logs to stderr, one line for each message.
pub(crate) fn install() {
    env_logger::Builder::new()
        .filter_level(log::LevelFilter::Warn)
        .format(|out, record| {
            let message = record.args().to_string();
            writeln!(out, "{} {} {}", fence_model::Time::now(), record.level(), printable(&message))
        })
        .target(env_logger::Target::Pipe(Box::new(BoundedStderr)))
        .init();
}

struct BoundedStderr;

impl Write for BoundedStderr {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        // Several processes append to the file, so only the file knows its size.
        let size = rustix::fs::seek(io::stderr(), SeekFrom::End(0)).unwrap_or(0);
        if size < MAX_BYTES { io::stderr().write(line) } else { Ok(line.len()) }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
