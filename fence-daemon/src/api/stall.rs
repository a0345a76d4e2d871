//! Dropping a client that has stopped reading.

use super::budget::Budget;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Instant, Interval};

const STALL_TIME: Duration = Duration::from_secs(30);
/// Also the time that a client gets while the budget is full.
const CHECK_PERIOD: Duration = Duration::from_secs(1);

/// A stream whose writes fail once they have made no progress for too long.
pub struct StallGuard<S> {
    stream: S,
    budget: Arc<Budget>,
    stall: Option<(Instant, Interval)>,
}

impl<S: Unpin> StallGuard<S> {
    pub fn new(stream: S, budget: Arc<Budget>) -> Self {
        Self { stream, budget, stall: None }
    }

    fn guard<T>(&mut self, task: &mut Context, write: Poll<io::Result<T>>) -> Poll<io::Result<T>> {
        if write.is_ready() {
            self.stall = None;
            return write;
        }
        let (since, checks) = self.stall.get_or_insert_with(|| {
            let now = Instant::now();
            (now, tokio::time::interval_at(now + CHECK_PERIOD, CHECK_PERIOD))
        });
        loop {
            ready!(checks.poll_tick(task));
            if since.elapsed() >= STALL_TIME || self.budget.is_full() {
                return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
            }
        }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for StallGuard<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        task: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(task, buffer)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for StallGuard<S> {
    fn poll_write(
        self: Pin<&mut Self>,
        task: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(task, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        task: &mut Context,
        parts: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let write = Pin::new(&mut self.stream).poll_write_vectored(task, parts);
        self.guard(task, write)
    }

    /// Otherwise hyper would copy each answer, and the copy would not be counted.
    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, task: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(task)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, task: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(task)
    }
}
