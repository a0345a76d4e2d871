//! An answer's body: the gateway's own text, or the server's stream without the secrets.

use super::link::Permit;
use super::scrub::Scrubber;
use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use std::collections::VecDeque;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use tokio::sync::OwnedSemaphorePermit;

pub struct Answer {
    /// These come first.
    ready: VecDeque<Frame<Bytes>>,
    /// `None` once it has ended.
    stream: Option<Incoming>,
    scrubber: Option<Scrubber>,
    length: Option<u64>,
    permit: Option<Permit>,
    /// Among the session's open requests.
    _turn: Option<OwnedSemaphorePermit>,
}

impl Answer {
    pub fn text(text: String) -> Self {
        let length = Some(text.len() as u64);
        let ready = [Frame::data(text.into())].into();
        Self { ready, stream: None, scrubber: None, length, permit: None, _turn: None }
    }

    /// It states no length, so one in the head stays.
    pub fn nothing() -> Self {
        Self { ready: VecDeque::new(), length: None, ..Self::text(String::new()) }
    }

    pub fn relayed(
        stream: Incoming,
        scrubber: Option<Scrubber>,
        permit: Permit,
        _turn: Option<OwnedSemaphorePermit>,
    ) -> Self {
        let (length, stream) =
            (stream.size_hint().exact(), Some(stream).filter(|it| !it.is_end_stream()));
        Self { ready: VecDeque::new(), stream, scrubber, length, permit: Some(permit), _turn }
    }

    fn push(&mut self, data: Bytes) {
        self.ready.extend((!data.is_empty()).then(|| Frame::data(data)));
    }

    fn end(&mut self) {
        let rest = self.scrubber.as_mut().map(Scrubber::finish).unwrap_or_default();
        self.push(rest);
        self.stream = None;
    }
}

impl Body for Answer {
    type Data = Bytes;
    type Error = Box<dyn std::error::Error + Send + Sync>;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        task: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        let own = &mut *self;
        while let (true, Some(stream)) = (own.ready.is_empty(), &mut own.stream) {
            match ready!(Pin::new(stream).poll_frame(task)).transpose()?.map(Frame::into_data) {
                Some(_) if own.permit.as_mut().is_some_and(|it| !it.holds()) => {
                    return Poll::Ready(Some(Err("it is revoked".into())));
                }
                Some(Ok(data)) => {
                    let data = if let Some(it) = &mut own.scrubber { it.feed(data) } else { data };
                    own.push(data);
                }
                Some(Err(mut trailers)) => {
                    own.end();
                    if let Some((it, all)) = own.scrubber.as_ref().zip(trailers.trailers_mut()) {
                        it.clean_headers(all);
                    }
                    own.ready.push_back(trailers);
                }
                None => own.end(),
            }
        }
        Poll::Ready(own.ready.pop_front().map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.ready.is_empty() && self.stream.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        self.length.map(SizeHint::with_exact).unwrap_or_default()
    }
}
