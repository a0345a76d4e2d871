//! Bodies on their way, which a revoke may end.

use super::link::Permit;
use super::scrub::Scrubber;
use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;
use tokio::sync::OwnedSemaphorePermit;

const GATHERED_BYTES: usize = 64 << 10;
const DRAINING_TIME: Duration = Duration::from_secs(10);
pub const REVOKED: &str = "it is revoked";

type Error = Box<dyn std::error::Error + Send + Sync>;

pub struct Upload {
    /// `None` once it is revoked.
    pub stream: Option<Incoming>,
    pub permit: Permit,
}

impl Body for Upload {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        task: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        let Self { stream, permit } = self.get_mut();
        if let Some(open) = stream {
            let frame = std::task::ready!(Pin::new(open).poll_frame(task));
            if frame.is_none() || permit.holds() {
                return Poll::Ready(frame.map(|it| Ok(it?)));
            }
        }
        stream.take().into_iter().for_each(drain);
        Poll::Ready(Some(Err(REVOKED.into())))
    }

    fn is_end_stream(&self) -> bool {
        self.stream.as_ref().is_some_and(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.stream.as_ref().map(Body::size_hint).unwrap_or_default()
    }
}

/// HTTP/2 would reset a stream whose body is not read, and curl would then lose the answer.
pub fn drain(mut body: Incoming) {
    let all = async move {
        while let Some(Ok(_)) = poll_fn(|task| Pin::new(&mut body).poll_frame(task)).await {}
    };
    tokio::spawn(tokio::time::timeout(DRAINING_TIME, all));
}

/// The gateway's own text, or the server's stream without the secrets.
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

enum Next {
    More,
    Wait,
    /// With its trailers.
    End(Option<http::HeaderMap>),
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

    /// All that has come, as one piece. Some servers send small frames, and each would cost a write.
    fn gather(&mut self, task: &mut Context) -> hyper::Result<(Bytes, Next)> {
        let (mut pieces, mut length) = (Vec::<Bytes>::new(), 0);
        let next = loop {
            let Some(stream) = self.stream.as_mut().filter(|_| length < GATHERED_BYTES) else {
                break Next::More;
            };
            let Poll::Ready(frame) = Pin::new(stream).poll_frame(task) else { break Next::Wait };
            match frame.transpose()?.map(Frame::into_data) {
                Some(Ok(data)) => length += pieces.push_mut(data).len(),
                Some(Err(trailers)) => break Next::End(trailers.into_trailers().ok()),
                None => break Next::End(None),
            }
        };
        Ok((if pieces.len() == 1 { pieces.remove(0) } else { pieces.concat().into() }, next))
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
    type Error = Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        task: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        let own = &mut *self;
        while own.ready.is_empty() && own.stream.is_some() {
            let (data, next) = own.gather(task)?;
            if !data.is_empty() && own.permit.as_mut().is_some_and(|it| !it.holds()) {
                return Poll::Ready(Some(Err(REVOKED.into())));
            }
            let data = if let Some(it) = &mut own.scrubber { it.feed(data) } else { data };
            own.push(data);
            match next {
                Next::More => {}
                Next::Wait if own.ready.is_empty() => return Poll::Pending,
                Next::Wait => {}
                Next::End(trailers) => {
                    own.end();
                    own.ready.extend(trailers.map(|mut all| {
                        own.scrubber.iter().for_each(|it| it.clean_headers(&mut all));
                        Frame::trailers(all)
                    }));
                }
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
