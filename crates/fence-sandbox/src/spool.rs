//! A background call's streams, which go through files so that they need no daemon.
//!
//! A spool is a sparse file that holds one output at its true offsets. The writer punches out all
//! but [`END_BYTES`] at each end. A reader that must miss nothing locks what it has yet to read,
//! and the writer then stops taking from the command.

use crate::excerpt::Excerpt;
use crate::process::checked;
use rustix::event::{PollFd, PollFlags};
use rustix::fs::FallocateFlags;
use rustix::io::Errno;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

pub const END_BYTES: u64 = 16 << 20;
/// The most that a pipe holds, and so the most that is taken from it at once.
const TURN_BYTES: u64 = 1 << 20;
const CHUNK_BYTES: usize = 64 << 10;
/// How often a writer that waits for a reader looks again.
const HELD_PAUSE: Duration = Duration::from_millis(5);

/// Between a command's pipes and its files.
pub(crate) struct Pump {
    /// `None` once it is closed.
    pub stdin: Option<OwnedFd>,
    /// What is to be written there, and how much has been.
    input: Option<(File, u64)>,
    writers: [Writer; 2],
}

struct Writer {
    /// `None` once it has ended.
    pipe: Option<File>,
    /// Opened for appending.
    spool: File,
    is_held: bool,
    failure: Option<io::Error>,
}

impl Pump {
    /// Without an `input`, stdin stays open.
    pub fn new(pipes: [OwnedFd; 3], input: Option<OwnedFd>, spools: [OwnedFd; 2]) -> Self {
        let ([stdin, stdout, stderr], [first, second]) = (pipes, spools);
        let writers = [(stdout, first), (stderr, second)].map(|(pipe, spool)| Writer {
            pipe: Some(pipe.into()),
            spool: spool.into(),
            is_held: false,
            failure: None,
        });
        Self { stdin: Some(stdin), input: input.map(|file| (file.into(), 0)), writers }
    }

    /// After the fork. The monitor holds stdin if there is an input, and otherwise the supervisor.
    pub fn share_out(&mut self, is_monitor: bool) {
        if is_monitor != self.input.is_some() {
            (self.stdin, self.input) = (None, None);
        }
    }

    pub fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        let files = self.writers.iter().flat_map(|it| it.pipe.iter().chain([&it.spool]));
        let files = files.chain(self.input.as_ref().map(|(file, _)| file)).map(AsFd::as_fd);
        files.chain(self.stdin.as_ref().map(AsFd::as_fd)).collect()
    }

    /// What to wait for before the next [`Self::turn`], and until when.
    pub fn poll_fds(&self) -> (Vec<PollFd<'_>>, Option<Instant>) {
        let free = self.writers.iter().filter(|it| !it.is_held).flat_map(|it| &it.pipe);
        let fds = free.map(|pipe| PollFd::new(pipe, PollFlags::IN));
        let fds = fds.chain(self.stdin.iter().map(|pipe| PollFd::new(pipe, PollFlags::OUT)));
        let is_held = self.writers.iter().any(|it| it.is_held);
        (fds.collect(), is_held.then(|| Instant::now() + HELD_PAUSE))
    }

    /// Gives a line to tell the caller, for each spool that has just failed.
    pub fn turn(&mut self) -> Vec<String> {
        self.feed();
        self.writers.iter_mut().for_each(|it| it.is_held = it.has_late_reader());
        self.take()
    }

    /// For the supervisor, once the command has ended. Also gives the pipes that its jobs still hold.
    pub fn finish(mut self, is_whole: bool) -> (Vec<String>, Vec<OwnedFd>) {
        let notices = if is_whole { self.take() } else { Vec::new() };
        (notices, self.writers.into_iter().filter_map(|it| Some(it.pipe?.into())).collect())
    }

    fn take(&mut self) -> Vec<String> {
        let writers = self.writers.iter_mut().zip(["stdout", "stderr"]);
        let failed = writers.filter(|(it, _)| !it.is_held).filter_map(|(writer, name)| {
            let was_sound = writer.failure.is_none();
            writer.take();
            let failure = writer.failure.as_ref().filter(|_| was_sound)?;
            Some(format!("{UNKEPT} {name}: {failure}"))
        });
        failed.collect()
    }

    fn feed(&mut self) {
        let (Some(pipe), Some((file, offset))) = (&self.stdin, &mut self.input) else { return };
        let mut chunk = vec![0; CHUNK_BYTES];
        let length = file.read_at(&mut chunk, *offset).unwrap_or(0);
        match rustix::io::write(pipe, &chunk[..length]) {
            Ok(written @ 1..) => *offset += written as u64,
            Err(Errno::AGAIN | Errno::INTR) => {}
            _ => self.stdin = None,
        }
    }
}

/// How the notice of a spool's failure begins.
pub const UNKEPT: &str = "the state folder could not keep the rest of";

impl Writer {
    fn take(&mut self) {
        let Some(pipe) = &self.pipe else { return };
        let mut bytes = Vec::new();
        match pipe.take(TURN_BYTES).read_to_end(&mut bytes) {
            Ok(length) if length as u64 == TURN_BYTES => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            _ => self.pipe = None,
        }
        if self.failure.is_none() && !bytes.is_empty() {
            self.failure = self.append(&bytes).err();
        }
    }

    fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        let middle = |length: u64| length.saturating_sub(2 * END_BYTES) / TURN_BYTES * TURN_BYTES;
        let length = self.spool.metadata()?.len();
        self.spool.write_all(bytes)?;
        let (before, now) = (middle(length), middle(length + bytes.len() as u64));
        if now > before {
            let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            rustix::fs::fallocate(&self.spool, punch, END_BYTES + before, now - before)?;
        }
        Ok(())
    }

    /// Whether another turn, and the supervisor's last, could cost a reader some bytes.
    fn has_late_reader(&self) -> bool {
        let length = self.spool.metadata().map_or(0, |about| about.len());
        let at_risk = (length + 2 * TURN_BYTES).saturating_sub(2 * END_BYTES);
        let is_locked = |found: libc::flock| i32::from(found.l_type) != libc::F_UNLCK;
        self.pipe.is_some()
            && at_risk > 0
            && lock(&self.spool, libc::F_OFD_GETLK, libc::F_WRLCK, END_BYTES, at_risk)
                .is_ok_and(is_locked)
    }
}

/// A `length` of 0 reaches past the end.
fn lock(file: &File, command: i32, kind: i32, start: u64, length: u64) -> io::Result<libc::flock> {
    let mut range = libc::flock {
        l_type: kind as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: start as i64,
        l_len: length as i64,
        l_pid: 0,
    };
    // SAFETY: these commands take a pointer to one `flock`.
    checked(unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut range) }.into())?;
    Ok(range)
}

pub struct Reader {
    spool: File,
    offset: u64,
    holds_writer: bool,
}

impl Reader {
    /// With `holds_writer`, the command waits for this reader rather than outrun it.
    pub fn new(spool: File, offset: u64, holds_writer: bool) -> io::Result<Self> {
        if holds_writer {
            lock(&spool, libc::F_OFD_SETLK, libc::F_RDLCK, offset, 0)?;
        }
        Ok(Self { spool, offset, holds_writer })
    }

    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// The next bytes that are kept, and their offset. There are none if it has caught up.
    pub fn read(&mut self, most: usize) -> io::Result<(u64, Vec<u8>)> {
        let is_kept = |offset, length: u64| offset < END_BYTES || offset + END_BYTES >= length;
        loop {
            let length = self.spool.metadata()?.len();
            // Not to the very edge, which a busy writer would have passed already.
            let start = match is_kept(self.offset, length) {
                true => self.offset,
                false => length - END_BYTES + TURN_BYTES,
            };
            let end = if start < END_BYTES { length.min(END_BYTES) } else { length };
            let mut bytes = vec![0; end.saturating_sub(start).min(most as u64) as usize];
            self.spool.read_exact_at(&mut bytes, start)?;
            if bytes.is_empty() {
                return Ok((start, bytes));
            } else if is_kept(start, self.spool.metadata()?.len()) {
                self.offset = start + bytes.len() as u64;
                if self.holds_writer {
                    lock(&self.spool, libc::F_OFD_SETLK, libc::F_UNLCK, 0, self.offset)?;
                }
                return Ok((start, bytes));
            }
        }
    }
}

/// Of a spool that is finished. `limit` is at most twice [`END_BYTES`].
pub fn excerpt(spool: &File, limit: usize) -> io::Result<Excerpt> {
    let (length, half) = (spool.metadata()?.len(), limit as u64 / 2);
    let head = length.min(half);
    let tail = length.saturating_sub(half).max(head);
    let mut excerpt = Excerpt::new(limit);
    excerpt.skip(tail - head);
    for (start, end) in [(0, head), (tail, length)] {
        let mut bytes = vec![0; (end - start) as usize];
        spool.read_exact_at(&mut bytes, start)?;
        excerpt.push(&bytes);
    }
    Ok(excerpt)
}
