//! The log of a supervisor and its helpers. It is a file in the session's folder, since they
//! outlive the daemon and whatever that logs to.

use fence_model::text::{printable, shortened};
use log::Level;
use rustix::fs::SeekFrom;
use std::io::{self, Write};

pub const NAME: &str = "supervisor.log";
/// An agent can cause warnings at will, so the log stops growing at this size.
pub const MAX_BYTES: u64 = 256 << 10;
/// Warnings stop here, which leaves room for the error that ends a session.
const MAX_WARNING_BYTES: u64 = MAX_BYTES / 2;
const MAX_MESSAGE_CHARS: usize = 1000;

/// Logs to stderr, one line for each message.
pub(crate) fn install() {
    env_logger::Builder::new()
        .filter_level(Level::Warn.to_level_filter())
        .format(|out, record| {
            // Several processes append to the file, so only the file knows its size.
            let size = rustix::fs::seek(io::stderr(), SeekFrom::End(0)).unwrap_or(0);
            out.write_all(entry(size, record.level(), &record.args().to_string()).as_bytes())
        })
        .init();
}

/// What to add to a log of `size` bytes.
fn entry(size: u64, level: Level, message: &str) -> String {
    let limit = if level == Level::Error { MAX_BYTES } else { MAX_WARNING_BYTES };
    let line = |text: &str| format!("{} {level} {text}\n", fence_model::Time::now());
    let entry = line(&printable(&shortened(message, MAX_MESSAGE_CHARS)));
    match size {
        _ if size >= limit => String::new(),
        _ if size + entry.len() as u64 >= limit => {
            entry + &line("the log is full, so later lines of this level are dropped")
        }
        _ => entry,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_warnings_is_marked_and_leaves_room_for_an_error() {
        let mut log = String::new();
        (0..10_000).for_each(|_| log += &entry(log.len() as u64, Level::Warn, "again\n"));
        log += &entry(log.len() as u64, Level::Error, "fatal");
        let last: Vec<_> = log.lines().rev().take(2).collect();
        assert!(last[0].ends_with("ERROR fatal") && last[1].contains("the log is full"));
        assert!((log.len() as u64) < MAX_BYTES);
    }
}
