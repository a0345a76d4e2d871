//! Holding the scratch trees to their bound. Few file systems have quotas on, so they are measured.

use super::walk::walk;
use anyhow::Result;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

const LEAST_DEFAULT_BYTES: u64 = 256 << 20;
/// No disk takes more, so the bound cannot be passed before the next look.
const BYTES_A_SECOND: f64 = 2e9;
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// What a file counts for at least, since inodes run out too.
const FILE_BYTES: u64 = 512;

pub struct Usage {
    /// All on one file system.
    folders: Vec<OwnedFd>,
    pub limit: u64,
    /// The last measure, and all that the disk has lost since, to anyone.
    at_most: u64,
    free: u64,
    pub next_look: Instant,
}

impl Usage {
    pub fn new(folders: Vec<OwnedFd>, limit: Option<u64>) -> Result<Self> {
        let disk = rustix::fs::fstatvfs(&folders[0])?;
        let limit = limit.unwrap_or((disk.f_bavail * disk.f_frsize / 2).max(LEAST_DEFAULT_BYTES));
        let mut usage = Self { folders, limit, at_most: 0, free: 0, next_look: Instant::now() };
        usage.is_exceeded();
        Ok(usage)
    }

    pub fn is_exceeded(&mut self) -> bool {
        let started = Instant::now();
        let free = rustix::fs::fstatvfs(&self.folders[0]).map_or(0, |it| it.f_bfree * it.f_frsize);
        self.at_most += std::mem::replace(&mut self.free, free).saturating_sub(free);
        if self.at_most > self.limit {
            self.at_most = self.measure();
        }
        let pause = Duration::from_secs_f64(
            self.limit.saturating_sub(self.at_most) as f64 / BYTES_A_SECOND,
        );
        self.next_look =
            Instant::now() + pause.clamp(SHORTEST_PAUSE, LONGEST_PAUSE).max(started.elapsed() * 4);
        self.at_most > self.limit
    }

    fn measure(&self) -> u64 {
        let mut total = 0;
        for folder in &self.folders {
            let walked = walk(folder, |_, _, found| {
                let names = if u32::from(found.stx_mode) & libc::S_IFMT == libc::S_IFDIR {
                    1
                } else {
                    found.stx_nlink
                };
                total += (found.stx_blocks * 512 / u64::from(names.max(1))).max(FILE_BYTES);
                Ok(())
            });
            walked.unwrap_or_else(|error| {
                log::warn!("cannot measure all of a scratch tree: {error}")
            });
        }
        total
    }
}
