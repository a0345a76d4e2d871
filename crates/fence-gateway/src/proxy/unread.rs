//! Counts the HTTP/2 requests that the library refuses by itself, since it tells nobody of them.

use parking_lot::Mutex;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

// RFC 9113, sections 3.4, 4.1 and 6.2.
const PREFACE_BYTES: usize = 24;
const FRAME_HEAD_BYTES: usize = 9;
const HEADERS: u8 = 1;
const CONTINUATION: u8 = 9;
const END_HEADERS: u8 = 4;

#[derive(Clone, Default)]
pub struct Unread(Arc<Mutex<Tally>>);

#[derive(Default)]
struct Tally {
    frames: Frames,
    /// The requests that have been handed to the gateway, or counted as refused.
    settled: u64,
    /// The library has asked for more than has come, so it has dealt with all that has.
    is_drained: bool,
}

/// Follows where the client's frames start and end. It reads none of their content.
struct Frames {
    head: Vec<u8>,
    /// What is left of the preface, or of the present frame's content.
    to_skip: usize,
    ends_request_head: bool,
    last_stream: u32,
    requests: u64,
    /// Of the last request's head, as it was sent.
    head_bytes: usize,
}

impl Default for Frames {
    fn default() -> Self {
        let (head, to_skip) = (Vec::new(), PREFACE_BYTES);
        Self { head, to_skip, ends_request_head: false, last_stream: 0, requests: 0, head_bytes: 0 }
    }
}

impl Frames {
    fn feed(&mut self, mut bytes: &[u8]) {
        loop {
            let skipped = self.to_skip.min(bytes.len());
            (bytes, self.to_skip) = (&bytes[skipped..], self.to_skip - skipped);
            if self.to_skip > 0 {
                return;
            }
            self.requests += u64::from(std::mem::take(&mut self.ends_request_head));
            let (more, rest) = bytes.split_at(bytes.len().min(FRAME_HEAD_BYTES - self.head.len()));
            self.head.extend(more);
            let [l0, l1, l2, kind, flags, s0, s1, s2, s3] = self.head[..] else { return };
            self.head.clear();
            (bytes, self.to_skip) = (rest, u32::from_be_bytes([0, l0, l1, l2]) as usize);
            // Trailers are on a stream that is known.
            let stream = u32::from_be_bytes([s0 & 0x7f, s1, s2, s3]);
            let ends_head = matches!(kind, HEADERS | CONTINUATION) && flags & END_HEADERS != 0;
            match kind {
                HEADERS => self.head_bytes = self.to_skip,
                CONTINUATION => self.head_bytes += self.to_skip,
                _ => {}
            }
            if ends_head && stream > self.last_stream {
                (self.ends_request_head, self.last_stream) = (true, stream);
            }
        }
    }
}

impl Unread {
    pub fn watch(&self, stream: impl AsyncRead + AsyncWrite) -> impl AsyncRead + AsyncWrite {
        let (reader, writer) = tokio::io::split(stream);
        tokio::io::join(Watched { reader, unread: self.clone(), end: None }, writer)
    }

    pub fn note_request(&self) {
        self.0.lock().settled += 1;
    }

    /// How many were never handed over or counted, once the connection has ended.
    pub fn left(&self) -> u64 {
        let tally = self.0.lock();
        tally.frames.requests.saturating_sub(tally.settled)
    }

    pub fn head_bytes(&self) -> usize {
        self.0.lock().frames.head_bytes
    }

    /// How many were refused since the last call. Ask while the connection waits.
    pub fn take(&self) -> u64 {
        let mut tally = self.0.lock();
        let refused = tally.frames.requests.saturating_sub(tally.settled);
        let refused = if tally.is_drained { refused } else { 0 };
        tally.settled += refused;
        refused
    }
}

struct Watched<R> {
    reader: R,
    unread: Unread,
    end: Option<io::Result<()>>,
}

impl<R: AsyncRead + Unpin> AsyncRead for Watched<R> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        task: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let own = &mut *self;
        let mut tally = own.unread.0.lock();
        if own.end.is_some() {
            // The end waits until what came before it is counted, or a client could send and leave.
            if tally.settled < tally.frames.requests {
                task.waker().wake_by_ref();
                return Poll::Pending;
            }
            return Poll::Ready(own.end.replace(Ok(())).unwrap_or(Ok(())));
        }
        let known = buffer.filled().len();
        let polled = Pin::new(&mut own.reader).poll_read(task, buffer);
        tally.frames.feed(&buffer.filled()[known..]);
        tally.is_drained = buffer.filled().len() == known;
        match polled {
            Poll::Ready(end) if tally.is_drained => {
                own.end = Some(end);
                task.waker().wake_by_ref();
                Poll::Pending
            }
            other => other,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn frame(kind: u8, flags: u8, stream: u32, length: usize) -> Vec<u8> {
        let head = [&(length as u32).to_be_bytes()[1..], &[kind, flags], &stream.to_be_bytes()];
        [head.concat(), vec![HEADERS; length]].concat()
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(20),
            ..ProptestConfig::default()
        })]

        #[test]
        fn each_request_counts_once_however_it_is_cut(
            requests in prop::collection::vec((0..40usize, any::<[bool; 2]>()), 0..8),
            piece in 1..50usize,
        ) {
            let mut bytes = vec![0; PREFACE_BYTES];
            for (stream, (length, [is_continued, has_trailers])) in (1..).step_by(2).zip(&requests) {
                if *is_continued {
                    bytes.extend(frame(HEADERS, 0, stream, *length));
                }
                let kind = if *is_continued { CONTINUATION } else { HEADERS };
                bytes.extend(frame(kind, END_HEADERS, stream, *length));
                bytes.extend(frame(0, END_HEADERS, stream, *length));
                if *has_trailers {
                    bytes.extend(frame(HEADERS, END_HEADERS, stream, *length));
                }
            }
            bytes.extend(&frame(HEADERS, END_HEADERS, 99, 5)[..13]);
            let mut frames = Frames::default();
            bytes.chunks(piece).for_each(|it| frames.feed(it));
            prop_assert_eq!(frames.requests, requests.len() as u64);
        }
    }
}
