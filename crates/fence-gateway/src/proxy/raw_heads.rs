//! The bytes of the HTTP/1 request that is being read.
//!
//! hyper drops a `Content-Length` that comes with a `Transfer-Encoding`, and keeps nothing of a request
//! that it cannot parse. Both are safe, since only what it has parsed is sent on; these bytes let them
//! be refused and recorded too.

use parking_lot::Mutex;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

#[derive(Clone)]
pub struct RawHeads {
    /// `None` while a request is being answered.
    bytes: Arc<Mutex<Option<Vec<u8>>>>,
    limit: usize,
}

pub struct Watched<S>(S, RawHeads);

impl RawHeads {
    pub fn new(limit: usize) -> Self {
        Self { bytes: Arc::new(Mutex::new(Some(Vec::new()))), limit }
    }

    pub fn watch<S>(&self, stream: S) -> Watched<S> {
        Watched(stream, self.clone())
    }

    pub fn take(&self) -> Vec<u8> {
        self.bytes.lock().take().unwrap_or_default()
    }

    pub fn await_next(&self) {
        *self.bytes.lock() = Some(Vec::new());
    }
}

/// Whether the head that starts with this line has a `Content-Length`.
pub fn states_length(bytes: &[u8], first_line: &str) -> bool {
    let start = memchr::memmem::find(bytes, first_line.as_bytes()).unwrap_or(bytes.len());
    let mut lines = bytes[start..].split(|&byte| byte == b'\n').take_while(|line| line.len() > 1);
    lines.any(|line| {
        line.get(..15).is_some_and(|name| name.eq_ignore_ascii_case(b"content-length:"))
    })
}

impl<S: AsyncRead + Unpin> AsyncRead for Watched<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        task: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let known = buffer.filled().len();
        ready!(Pin::new(&mut self.0).poll_read(task, buffer))?;
        if let Some(bytes) = &mut *self.1.bytes.lock() {
            let new = &buffer.filled()[known..];
            bytes.extend_from_slice(&new[..new.len().min(self.1.limit - bytes.len())]);
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Watched<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        task: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(task, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        task: &mut Context,
        parts: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write_vectored(task, parts)
    }

    fn is_write_vectored(&self) -> bool {
        self.0.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, task: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(task)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, task: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(task)
    }
}
