//! Copying between the caller's files or sockets and the pipes that the command gets for them.

use anyhow::{Context, Result};
use fence_sandbox::streams;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::SeekFrom;
use rustix::io::{Errno, ioctl_fionbio, retry_on_intr};
use rustix::stdio;
use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::thread::{Builder, JoinHandle};

const BUFFER_BYTES: usize = 64 << 10;
/// More than a pipe or terminal holds. Whatever follows is from a background job.
const MAX_BYTES_AFTER_END: usize = 4 << 20;

/// Gives its source, if a background job may still write to it.
type Relay = JoinHandle<io::Result<Option<Arc<OwnedFd>>>>;

pub struct Relays {
    /// Closed when the command has ended.
    running: PipeWriter,
    ended: Arc<PipeReader>,
    threads: Vec<Relay>,
}

impl Relays {
    pub fn new() -> Result<Self> {
        let (ended, running) = io::pipe()?;
        Ok(Self { running, ended: ended.into(), threads: Vec::new() })
    }

    /// The command's stdin, stdout and stderr. Those on the terminal are left to its relay.
    pub fn streams(&mut self, on_terminal: [bool; 3]) -> Result<[OwnedFd; 3]> {
        let own = [stdio::stdin(), stdio::stdout(), stdio::stderr()];
        let mut stream = |index: usize| match index {
            _ if on_terminal[index] => Ok(std::fs::File::open("/dev/null")?.into()),
            _ if streams::passes(own[index]) => own[index].try_clone_to_owned(),
            0 => self.input(own[index]),
            _ => self.output(own[index]),
        };
        let mut all = || {
            let (stdin, stdout) = (stream(0)?, stream(1)?);
            // One pipe for `>log 2>&1` keeps the two in order.
            let stderr = if is_same_file(own[1], own[2]) { stdout.try_clone() } else { stream(2) };
            io::Result::Ok([stdin, stdout, stderr?])
        };
        all().context("cannot relay the command's input and output")
    }

    fn input(&mut self, source: BorrowedFd<'static>) -> io::Result<OwnedFd> {
        let (reader, writer) = io::pipe()?;
        ioctl_fionbio(&writer, true)?;
        let (unread, ended) = (reader.try_clone()?, self.ended.clone());
        self.threads.push(Builder::new().spawn(move || {
            let unsent = feed(source, writer, &ended);
            wait(ended.as_fd(), PollFlags::IN, &ended);
            // Leave a file where the command stopped reading, for whoever reads it next.
            let ahead = unsent as u64 + rustix::io::ioctl_fionread(&unread)?;
            let _ = rustix::fs::seek(source, SeekFrom::Current(-(ahead as i64)));
            Ok(None)
        })?);
        Ok(reader.into())
    }

    fn output(&mut self, target: BorrowedFd<'static>) -> io::Result<OwnedFd> {
        let (reader, writer) = io::pipe()?;
        self.copy(Arc::new(reader.into()), move |bytes| write_all(target, bytes))?;
        Ok(writer.into())
    }

    /// Passes on all that the command writes to `source`. If that fails, `source` is closed, and
    /// the command finds out as it would from a closed pipe.
    pub fn copy(
        &mut self,
        source: Arc<OwnedFd>,
        deliver: impl Fn(&[u8]) -> io::Result<()> + Send + 'static,
    ) -> io::Result<()> {
        ioctl_fionbio(&source, true)?;
        let ended = self.ended.clone();
        self.threads.push(Builder::new().spawn(move || {
            let (mut buffer, mut after_end) = (vec![0; BUFFER_BYTES], 0);
            while after_end < MAX_BYTES_AFTER_END {
                let is_running = wait(source.as_fd(), PollFlags::IN, &ended);
                let length = match rustix::io::read(&source, &mut buffer) {
                    Err(Errno::AGAIN) if is_running => continue,
                    Err(Errno::AGAIN) => break,
                    // A terminal ends with EIO.
                    Ok(0) | Err(_) => return Ok(None),
                    Ok(length) => length,
                };
                deliver(&buffer[..length])?;
                after_end += if is_running { 0 } else { length };
            }
            Ok(Some(source))
        })?);
        Ok(())
    }

    /// Waits until all that the command wrote is delivered. Gives what background jobs still
    /// hold open, and the error by which output was lost, if any was.
    pub fn finish(self) -> (Vec<Arc<OwnedFd>>, Option<io::Error>) {
        drop(self.running);
        let (mut open, mut failure) = (Vec::new(), None);
        for result in self.threads.into_iter().flat_map(JoinHandle::join) {
            match result {
                Ok(source) => open.extend(source),
                Err(error) if is_closed(&error) => {}
                Err(error) => failure = Some(error),
            }
        }
        (open, failure)
    }
}

fn is_closed(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset)
}

pub fn is_same_file(one: BorrowedFd, other: BorrowedFd) -> bool {
    let identity = |fd| rustix::fs::fstat(fd).map(|stat| (stat.st_dev, stat.st_ino));
    identity(one).is_ok_and(|one| Ok(one) == identity(other))
}

/// Gives how much was read but not passed on.
fn feed(source: BorrowedFd, pipe: PipeWriter, ended: &PipeReader) -> usize {
    let mut buffer = vec![0; BUFFER_BYTES];
    while wait(source, PollFlags::IN, ended) {
        let mut rest = match rustix::io::read(source, &mut buffer) {
            Err(Errno::AGAIN | Errno::INTR) => continue,
            Ok(0) | Err(_) => break,
            Ok(length) => &buffer[..length],
        };
        while !rest.is_empty() {
            if !wait(pipe.as_fd(), PollFlags::OUT, ended) {
                return rest.len();
            }
            rest = &rest[rustix::io::write(&pipe, rest).unwrap_or(0)..];
        }
    }
    0
}

/// Waits until `fd` is ready. False if the command has ended.
fn wait(fd: BorrowedFd, readiness: PollFlags, ended: &PipeReader) -> bool {
    let mut fds = [PollFd::new(ended, PollFlags::IN), PollFd::new(&fd, readiness)];
    retry_on_intr(|| poll(&mut fds, None)).is_ok() && fds[0].revents().is_empty()
}

/// Also where the caller has made the descriptor non-blocking.
pub fn write_all(target: BorrowedFd, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match rustix::io::write(target, bytes) {
            Ok(length) => bytes = &bytes[length..],
            Err(Errno::AGAIN | Errno::INTR) => {
                let _ = poll(&mut [PollFd::new(&target, PollFlags::OUT)], None);
            }
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}
