//! Connections to the real servers.

use super::body::Upload;
use super::link::{Link, Way};
use fence_policy::requests::Fault;
use futures_util::future::select_ok;
use http::Uri;
use hyper_util::client::legacy::connect::{Connected, Connection};
use hyper_util::client::legacy::{self, Error};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, RootCertStore};
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;

const CONNECT_TIME: Duration = Duration::from_secs(30);
/// The client's own choice of address has this start on the name's others.
const HEAD_START: Duration = Duration::from_millis(300);
const MAX_ADDRESSES: usize = 4;
/// What a server may send ahead of a slow client, on one stream and on all.
const WINDOW_BYTES: [u32; 2] = [1 << 20, 4 << 20];

pub type Client = legacy::Client<Connector, Upload>;

/// For HTTP/1, and for either version.
pub struct Verifier([Arc<ClientConfig>; 2]);

impl Verifier {
    pub fn new(roots: RootCertStore) -> Result<Self, rustls::Error> {
        let config = ClientConfig::builder_with_provider(super::provider());
        let config = config.with_safe_default_protocol_versions()?;
        let config = config.with_root_certificates(roots).with_no_client_auth();
        let offering = |protocols: &[&str]| {
            let mut config = config.clone();
            config.alpn_protocols = protocols.iter().map(|it| it.as_bytes().into()).collect();
            Arc::new(config)
        };
        Ok(Self([offering(&["http/1.1"]), offering(&["h2", "http/1.1"])]))
    }
}

/// It has its own connections, which end with the session's.
pub fn client(link: Arc<Link>, is_tls: bool, is_http2: bool) -> Client {
    let tls = is_tls.then(|| link.shared.verifier.0[usize::from(is_http2)].clone());
    legacy::Client::builder(TokioExecutor::new())
        .timer(TokioTimer::new())
        .pool_timer(TokioTimer::new())
        .http1_preserve_header_case(true)
        .http2_initial_stream_window_size(WINDOW_BYTES[0])
        .http2_initial_connection_window_size(WINDOW_BYTES[1])
        .build(Connector { link, tls })
}

pub fn fault_of(error: &Error) -> Fault {
    let causes = std::iter::successors(Some(error as &dyn std::error::Error), |it| it.source());
    let mut inner =
        causes.filter_map(|it| it.downcast_ref::<io::Error>()?.get_ref()?.downcast_ref());
    match inner.any(|it| matches!(it, rustls::Error::InvalidCertificate(_))) {
        true => Fault::Certificate,
        false => Fault::Unreachable,
    }
}

/// To the client every address seems to answer, so it cannot find one that does. That is done here.
pub async fn connect(link: &Link, host: &str) -> io::Result<TcpStream> {
    let peer = SocketAddr::new(link.origin.peer.ip().to_canonical(), link.origin.peer.port());
    let (request, (bound, _)) = (link.request_to(host, true), link.shared.session.policy());
    let others = async {
        let addresses = match request.address() {
            Some(_) if host == "localhost" => {
                vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()]
            }
            None if link.way_to(&request, &bound).await.is_ok() => {
                link.look_up(host).await.unwrap_or_default()
            }
            _ => Vec::new(),
        };
        let is_denied = |it: &SocketAddr| {
            bound.denies.iter().any(|rule| rule.stops(bound.mode) && rule.names_peer(*it))
        };
        let peers = addresses.into_iter().map(|it| SocketAddr::new(it, peer.port()));
        let peers = peers.filter(|it| *it != peer && !is_denied(it)).take(MAX_ADDRESSES);
        match Vec::from_iter(peers.map(|it| Box::pin(TcpStream::connect(it)))) {
            none if none.is_empty() => Err(io::ErrorKind::HostUnreachable.into()),
            tries => select_ok(tries).await.map(|(first, _)| first),
        }
    };
    let either = async {
        if link.known_way(host) == Way::Fresh {
            return others.await;
        }
        let mut own = Box::pin(TcpStream::connect(peer));
        let mut others = Box::pin(others);
        tokio::select! {
            first = &mut own => return if first.is_ok() { first } else { others.await },
            () = sleep(HEAD_START) => {}
        }
        tokio::select! {
            first = &mut own => if first.is_ok() { first } else { others.await },
            first = &mut others => if first.is_ok() { first } else { own.await },
        }
    };
    let stream = timeout(CONNECT_TIME, either).await??;
    stream.set_nodelay(true).map(|()| stream)
}

#[derive(Clone)]
pub struct Connector {
    link: Arc<Link>,
    tls: Option<Arc<ClientConfig>>,
}

impl tower::Service<Uri> for Connector {
    type Response = TokioIo<Server>;
    type Error = io::Error;
    type Future = futures_util::future::BoxFuture<'static, io::Result<Self::Response>>;

    fn poll_ready(&mut self, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        let Self { link, tls } = self.clone();
        Box::pin(async move {
            let host = uri.host().unwrap_or_default();
            let stream = connect(&link, host).await?;
            let Some(tls) = tls else { return Ok(TokioIo::new(Server(Box::pin(stream), false))) };
            let name = ServerName::try_from(host.trim_matches(['[', ']']).to_owned())
                .map_err(io::Error::other)?;
            let stream =
                timeout(CONNECT_TIME, TlsConnector::from(tls).connect(name, stream)).await??;
            let is_http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
            Ok(TokioIo::new(Server(Box::pin(stream), is_http2)))
        })
    }
}

trait Stream: AsyncRead + AsyncWrite + Send {}

impl<S: AsyncRead + AsyncWrite + Send> Stream for S {}

/// With whether it speaks HTTP/2.
pub struct Server(Pin<Box<dyn Stream>>, bool);

impl Connection for Server {
    fn connected(&self) -> Connected {
        if self.1 { Connected::new().negotiated_h2() } else { Connected::new() }
    }
}

impl AsyncRead for Server {
    fn poll_read(
        mut self: Pin<&mut Self>,
        task: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        // rustls gives one record at a time, and each would cost a write of its own.
        loop {
            let known = buffer.filled().len();
            return match self.0.as_mut().poll_read(task, buffer) {
                Poll::Ready(Ok(())) if buffer.filled().len() > known && buffer.remaining() > 0 => {
                    continue;
                }
                // Many servers just close. A body that is cut short is still noticed, by its length.
                Poll::Ready(Err(error)) if error.kind() == io::ErrorKind::UnexpectedEof => {
                    Poll::Ready(Ok(()))
                }
                _ if buffer.filled().len() > before => Poll::Ready(Ok(())),
                other => other,
            };
        }
    }
}

impl AsyncWrite for Server {
    fn poll_write(
        mut self: Pin<&mut Self>,
        task: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.0.as_mut().poll_write(task, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, task: &mut Context) -> Poll<io::Result<()>> {
        self.0.as_mut().poll_flush(task)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, task: &mut Context) -> Poll<io::Result<()>> {
        self.0.as_mut().poll_shutdown(task)
    }
}
