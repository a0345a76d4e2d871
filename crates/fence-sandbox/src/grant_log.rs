//! `grants.jsonl` in a session's folder: each step in the changing of its policy, one to a line.
//!
//! Only the daemon writes it. A step counts once its line is whole, and the supervisor and the
//! resolvers read it for themselves, so that a change ends on time without the daemon.

use fence_policy::{History, Step};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;

const VERSION: u32 = 1;
const FILE_NAME: &str = "grants.jsonl";
/// In nanoseconds. A path is closed this much before its grant ends, and opened this much after its
/// revoke does, so that a call on it is refused and not killed.
pub const LEAD: u64 = 50_000_000;

#[derive(Serialize, Deserialize)]
struct Line<S> {
    version: u32,
    step: S,
}

pub struct GrantLog {
    file: Arc<File>,
    /// Of the lines that have been read or written.
    length: u64,
}

/// In nanoseconds since boot, as the eBPF programs count.
pub fn now() -> u64 {
    let now = clock_gettime(ClockId::Boottime);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

impl GrantLog {
    /// Before the session's first resolver starts.
    pub fn create(folder: &Path) -> io::Result<()> {
        File::options().append(true).create(true).mode(0o600).open(folder.join(FILE_NAME)).map(drop)
    }

    /// `None` for a session that has none, and so cannot be changed.
    pub fn open(folder: &Path, to_write: bool) -> io::Result<Option<Self>> {
        match File::options().read(true).write(to_write).open(folder.join(FILE_NAME)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            file => Ok(Some(Self { file: file?.into(), length: 0 })),
        }
    }

    pub fn file(&self) -> Arc<File> {
        self.file.clone()
    }

    pub fn length(&self) -> u64 {
        self.length
    }

    /// Adds the steps that are new. False if there is none.
    pub fn read_into(&mut self, history: &mut History) -> io::Result<bool> {
        let (mut text, mut chunk) = (Vec::new(), [0; 8192]);
        while let length @ 1.. = self.file.read_at(&mut chunk, self.length + text.len() as u64)? {
            text.extend_from_slice(&chunk[..length]);
        }
        let whole = text.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1);
        if whole == 0 {
            return Ok(false);
        }
        let step = |line: &[u8]| {
            let Line { version, step } = serde_json::from_slice(line)?;
            let unknown = || io::Error::other(format!("it has version {version}"));
            (version == VERSION).then_some(step).ok_or_else(unknown)
        };
        let steps: io::Result<Vec<_>> =
            text[..whole].split_inclusive(|&byte| byte == b'\n').map(step).collect();
        history.extend(steps.map_err(|error| io::Error::other(format!("{FILE_NAME}: {error}")))?);
        self.length += whole as u64;
        Ok(true)
    }

    /// Once all is read. It writes over what an interrupted writer has left.
    pub fn append(&mut self, step: &Step) -> io::Result<()> {
        let mut line = serde_json::to_vec(&Line { version: VERSION, step })?;
        line.push(b'\n');
        self.file.write_all_at(&line, self.length)?;
        self.length += line.len() as u64;
        Ok(())
    }
}
