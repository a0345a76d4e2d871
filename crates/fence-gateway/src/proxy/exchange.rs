//! One request and its answer.

use super::body::{Answer, REVOKED, Upload, drain};
use super::link::Permit;
use super::raw_heads::{self, RawHeads};
use super::scrub::Scrubber;
use super::upstream::{self, Client};
use super::{Link, Policy, head};
use fence_model::{Event, Kind, Verdict};
use fence_policy::judge::Judgement;
use fence_policy::requests::{Fault, HttpRequest, MAX_PATH_BYTES, judge_request};
use http::header::{self, HeaderValue};
use http::request::Parts;
use http::{Request, Response, StatusCode, Uri, Version};
use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use std::convert::Infallible;
use std::sync::Arc;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

const MAX_METHOD_BYTES: usize = 32;

/// Those of one connection.
#[derive(Clone)]
pub struct Exchanges {
    link: Arc<Link>,
    /// `None` for plain HTTP.
    tls_name: Option<Arc<str>>,
    client: Client,
}

/// It is recorded when this is dropped, so also if the client leaves before its answer comes.
struct Exchange<'a> {
    link: &'a Link,
    request: HttpRequest,
    policy: Policy,
    judgement: Judgement,
    fault: Option<Fault>,
    status: u16,
}

impl Drop for Exchange<'_> {
    fn drop(&mut self) {
        let is_refusal = self.judgement.rule.is_some();
        self.request.path.truncate(self.request.path.floor_char_boundary(MAX_PATH_BYTES));
        self.request.method.truncate(self.request.method.floor_char_boundary(MAX_METHOD_BYTES));
        self.link.record(&self.request, self.fault, self.status, (self.policy.1, is_refusal));
    }
}

impl Exchange<'_> {
    fn note(&mut self, fault: Fault) {
        self.judgement = fault.judge(self.policy.0.mode, std::mem::take(&mut self.judgement));
        // The record has room for one, and must keep a violation.
        self.fault = self.fault.or(Some(fault));
    }

    /// Judges it anew if the policy has changed.
    fn renew(&mut self) {
        let policy = self.link.shared.session.policy();
        if !Arc::ptr_eq(&policy.0, &self.policy.0) {
            self.judgement = judge_request(&policy.0, &self.request, None);
            self.policy = policy;
            self.fault.into_iter().for_each(|fault| self.note(fault));
        }
    }

    fn refuse(mut self, status: StatusCode) -> Response<Answer> {
        let (session, target) = (self.link.shared.session.id().into(), self.request.to_string());
        let mut event = Event { session, kind: Kind::Http, target, ..Event::default() };
        self.judgement.clone().apply(&mut event);
        event.details_mut().grantable = self.judgement.grantable.take();
        let mut response = Response::new(Answer::text(format!("fence: {}\n", event.feedback())));
        (*response.status_mut(), self.status) = (status, status.as_u16());
        let text = HeaderValue::from_static("text/plain; charset=utf-8");
        response.headers_mut().insert(header::CONTENT_TYPE, text);
        response
    }

    fn fail(mut self, fault: Fault) -> Response<Answer> {
        self.note(fault);
        self.refuse(StatusCode::BAD_GATEWAY)
    }
}

impl Exchanges {
    pub fn new(link: Arc<Link>, tls_name: Option<String>, is_http2: bool) -> Self {
        let client = upstream::client(link.clone(), tls_name.is_some(), is_http2);
        Self { link, tls_name: tls_name.map(Into::into), client }
    }

    fn request_for(&self, method: &str, path: &str) -> HttpRequest {
        let host = self.tls_name.as_deref().map_or_else(|| self.link.usual_host(), Into::into);
        let request = self.link.request_to(&host, self.tls_name.is_some());
        let path = if path.starts_with('/') { path.into() } else { format!("/{path}") };
        HttpRequest { method: method.into(), path, ..request }
    }

    fn begin(&self, request: HttpRequest) -> Exchange<'_> {
        let policy = self.link.shared.session.policy();
        let judgement = judge_request(&policy.0, &request, None);
        Exchange { link: &self.link, request, policy, judgement, fault: None, status: 0 }
    }

    /// For a head that hyper has refused.
    pub fn record_unparsed(&self, bytes: &[u8], fault: Fault) {
        let text = String::from_utf8_lossy(bytes);
        let mut words = text.split([' ', '\r', '\n', '?', '#']);
        let is_method = |it: &&str| !it.is_empty() && it.bytes().all(|it| it.is_ascii_alphabetic());
        let method = words.next().filter(is_method);
        let path = words.next().filter(|it| method.is_some() && it.starts_with('/'));
        let mut exchange = self
            .begin(self.request_for(path.and(method).unwrap_or("CONNECT"), path.unwrap_or("/")));
        exchange.note(fault);
        exchange.status = if fault == Fault::TooLarge { 431 } else { 400 };
    }

    pub fn record_dropped(&self) {
        self.link.refuse_connection(&self.request_for("", "").host, true, Fault::Dropped);
    }

    pub async fn answer(
        self,
        request: Request<Incoming>,
        heads: Option<RawHeads>,
    ) -> Result<Response<Answer>, Infallible> {
        let (head, body) = request.into_parts();
        let raw = heads.as_ref().map(RawHeads::take).unwrap_or_default();
        let has_two_lengths = head.headers.contains_key(header::TRANSFER_ENCODING)
            && raw_heads::states_length(&raw, &format!("{} {}", head.method, head.uri));
        let exchange = self.examine(&head, has_two_lengths).await;
        let (is_head, mut unread) = (head.method == http::Method::HEAD, Some(body));
        let mut response = self.forward(exchange, head, &mut unread).await;
        // HTTP/2 would reset the stream for a body, and curl would then lose the answer.
        if is_head {
            *response.body_mut() = Answer::nothing();
        }
        unread.filter(|_| heads.is_none()).into_iter().for_each(drain);
        heads
            .filter(|_| response.status() != StatusCode::SWITCHING_PROTOCOLS)
            .inspect(RawHeads::await_next);
        Ok(response)
    }

    async fn examine(&self, head: &Parts, has_two_lengths: bool) -> Exchange<'_> {
        let (link, mut request) =
            (&self.link, self.request_for(head.method.as_str(), head.uri.path()));
        let named = head::authority(head, request.is_tls, request.port);
        let is_named = named
            .as_ref()
            .is_some_and(|(host, _)| self.tls_name.as_deref().is_none_or(|it| it == host))
            || (head.version == Version::HTTP_10 && !head.headers.contains_key(header::HOST));
        if let Some((host, port)) = named {
            (request.host, request.port) = (host, port);
        }
        let mut exchange = self.begin(request);
        let (request, bound) = (&exchange.request, &exchange.policy.0);
        let is_gated = link.is_gated(request);
        let agreement = match is_gated {
            _ if !is_named || request.port != link.origin.peer.port() => Err(Fault::Host),
            true => link.way_to(request, bound).await.map(drop),
            false => link.admit_bystander(request, bound).await,
        };
        let fault = match request.fault().or(head::fault(&head.headers)) {
            _ if agreement == Err(Fault::Host) => Some(Fault::Host),
            _ if has_two_lengths => Some(Fault::Framing),
            _ if !head.uri.path().starts_with('/') => request.fault().or(Some(Fault::Path)),
            fault => fault.filter(|&fault| is_gated || fault == Fault::Tunnel),
        };
        fault.or(agreement.err()).into_iter().for_each(|fault| exchange.note(fault));
        exchange
    }

    async fn forward(
        &self,
        mut exchange: Exchange<'_>,
        mut head: Parts,
        body: &mut Option<Incoming>,
    ) -> Response<Answer> {
        let credentials = &self.link.shared.credentials;
        if exchange.fault == Some(Fault::Unreachable)
            && exchange.judgement.verdict == Verdict::Quiet
        {
            return exchange.refuse(StatusCode::BAD_GATEWAY);
        } else if exchange.judgement.stops {
            return exchange.refuse(StatusCode::FORBIDDEN);
        }
        let upgrades = head.version == Version::HTTP_11 && head::asks_for_websocket(&head.headers);
        let upgrade = head.extensions.remove::<OnUpgrade>().filter(|_| upgrades);
        head::end_hop(&mut head.headers, upgrade.is_some());
        head::join_cookies(&mut head.headers);
        let (scrubber, fault) = credentials.present(&exchange.request, &mut head);
        fault.into_iter().for_each(|fault| exchange.note(fault));
        if exchange.judgement.stops {
            return exchange.refuse(StatusCode::FORBIDDEN);
        }
        if scrubber.is_some() {
            head.headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
            head.headers.remove(header::SEC_WEBSOCKET_EXTENSIONS);
        }
        head.headers.remove(header::HOST);
        let scheme = if exchange.request.is_tls { "https" } else { "http" };
        let uri = Uri::builder().scheme(scheme).authority(exchange.request.authority());
        let path = head.uri.path_and_query().map_or("/", |it| it.as_str());
        let Ok(uri) = uri.path_and_query(path).build() else { return exchange.fail(Fault::Path) };
        (head.uri, head.version) = (uri, Version::HTTP_11);

        let turn = self.link.shared.turns.clone().acquire_owned().await.ok();
        exchange.renew();
        if exchange.judgement.stops {
            return exchange.refuse(StatusCode::FORBIDDEN);
        }
        let permit = || Permit {
            link: self.link.clone(),
            request: exchange.request.clone(),
            bound: exchange.policy.0.clone(),
        };
        let permits = [permit(), permit()];
        let request = Request::from_parts(head, Upload { stream: body.take(), permit: permit() });
        let mut response = match self.client.request(request).await {
            Ok(response) => response,
            // Its start was allowed, and may have been sent. So each part has an event.
            Err(_) if !permit().holds() => {
                let rest = self.begin(exchange.request.clone());
                drop(exchange);
                return rest.refuse(StatusCode::FORBIDDEN);
            }
            Err(error) => return exchange.fail(upstream::fault_of(&error)),
        };
        let switches = response.status() == StatusCode::SWITCHING_PROTOCOLS;
        let is_packed = head::is_compressed(response.headers())
            || response.headers().contains_key(header::SEC_WEBSOCKET_EXTENSIONS);
        if scrubber.is_some() && is_packed {
            return exchange.fail(Fault::Compressed);
        }
        let far = switches.then(|| hyper::upgrade::on(&mut response));
        let (mut head, body) = response.into_parts();
        credentials.note_cookies(&exchange.request, &head.headers);
        head::end_hop(&mut head.headers, switches);
        // It would invite QUIC, which is refused.
        head.headers.remove(header::ALT_SVC);
        if let Some(scrubber) = &scrubber {
            scrubber.clean_headers(&mut head.headers);
            head.extensions = Default::default();
        }
        let body = match (upgrade, far) {
            (Some(near), Some(far)) => {
                tokio::spawn(relay(near, far, scrubber, permits));
                Answer::nothing()
            }
            (None, Some(_)) => return exchange.fail(Fault::Unreachable),
            _ => {
                let [permit, _] = permits;
                Answer::relayed(body, scrubber, permit, turn)
            }
        };
        (exchange.status, head.version) = (head.status.as_u16(), Version::HTTP_11);
        Response::from_parts(head, body)
    }
}

/// A WebSocket's bytes, until either end closes it or its request is no longer allowed.
async fn relay(
    near: OnUpgrade,
    far: OnUpgrade,
    scrubber: Option<Scrubber>,
    [up, down]: [Permit; 2],
) -> anyhow::Result<()> {
    let (from_near, to_near) = tokio::io::split(TokioIo::new(near.await?));
    let (from_far, to_far) = tokio::io::split(TokioIo::new(far.await?));
    tokio::try_join!(copy(from_near, to_far, None, up), copy(from_far, to_near, scrubber, down))
        .map(drop)
}

async fn copy(
    mut from: impl AsyncReadExt + Unpin,
    mut to: impl AsyncWriteExt + Unpin,
    mut scrubber: Option<Scrubber>,
    mut permit: Permit,
) -> anyhow::Result<()> {
    loop {
        let mut piece = bytes::BytesMut::with_capacity(16 << 10);
        let is_end = from.read_buf(&mut piece).await? == 0;
        anyhow::ensure!(permit.holds(), REVOKED);
        let piece = match &mut scrubber {
            Some(scrubber) if is_end => scrubber.finish(),
            Some(scrubber) => scrubber.feed(piece.freeze()),
            None => piece.freeze(),
        };
        to.write_all(&piece).await?;
        to.flush().await?;
        if is_end {
            return Ok(to.shutdown().await?);
        }
    }
}
