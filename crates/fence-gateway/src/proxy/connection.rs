//! What one connection from the session turns out to be: TLS for a host of the gateway's, TLS for
//! another host on the same port, or plain HTTP.

use super::exchange::Exchanges;
use super::raw_heads::RawHeads;
use super::unread::Unread;
use super::{Link, upstream};
use fence_policy::requests::{Fault, split_authority};
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rustls::server::Acceptor;
use std::error::Error;
use std::io::{self, Cursor, ErrorKind};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

const TLS_HANDSHAKE: u8 = 0x16;
/// For a connection's first bytes, and for its handshake.
const PATIENCE: Duration = Duration::from_secs(60);
const SILENCE: Duration = Duration::from_millis(200);
const MAX_HEAD_BYTES: usize = 64 << 10;
const MAX_HEADERS: usize = 128;
const MAX_STREAMS: u32 = 100;
const TUNNEL_BUFFER_BYTES: usize = 32 << 10;

pub async fn serve(link: Link, mut stream: TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let (link, mut first) = (Arc::new(link), [0]);
    let (bound, _) = link.shared.session.policy();
    // In another protocol, the server may speak first.
    let peeked = timeout(SILENCE, stream.peek(&mut first)).await.is_ok();
    if first != [TLS_HANDSHAKE] && link.is_surely_apart(&bound).await {
        return tunnel(&link, &link.usual_host(), stream).await;
    } else if !peeked {
        timeout(PATIENCE, stream.peek(&mut first)).await??;
    }
    if first != [TLS_HANDSHAKE] {
        serve_http1(Exchanges::new(link, None, false), stream).await;
        return Ok(());
    }
    let (name, hello) = match timeout(PATIENCE, read_hello(&mut stream)).await? {
        Err(error) if error.kind() == ErrorKind::InvalidData => {
            link.refuse_connection(&link.usual_host(), true, Fault::Framing);
            return Err(error);
        }
        other => other?,
    };
    let name = name.and_then(|name| split_authority(&name, true));
    let host = name.map_or_else(|| link.address_as_host(), |(host, _)| host);
    let (reader, writer) = stream.into_split();
    let stream = tokio::io::join(Cursor::new(hello).chain(reader), writer);

    let request = link.request_to(&host, true);
    if !link.is_gated(&request) {
        return match link.admit_bystander(&request, &bound).await {
            Ok(()) => tunnel(&link, &host, stream).await,
            Err(fault) => {
                link.refuse_connection(&host, true, fault);
                Ok(())
            }
        };
    }
    let config = link.shared.authority.server_for(&host).map_err(io::Error::other)?;
    let accepted = timeout(PATIENCE, TlsAcceptor::from(config).accept(stream)).await?;
    let stream =
        accepted.inspect_err(|_| link.refuse_connection(&host, true, Fault::Distrusted))?;
    if stream.get_ref().1.alpn_protocol() != Some(b"h2") {
        serve_http1(Exchanges::new(link, Some(host), false), stream).await;
        return Ok(());
    }
    serve_http2(Exchanges::new(link, Some(host), true), stream).await;
    Ok(())
}

async fn tunnel(
    link: &Link,
    host: &str,
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
) -> io::Result<()> {
    let (mut server, size) = (upstream::connect(link, host).await?, TUNNEL_BUFFER_BYTES);
    tokio::io::copy_bidirectional_with_sizes(&mut stream, &mut server, size, size).await.map(drop)
}

/// The server's name in a ClientHello, and all that was read.
async fn read_hello(stream: &mut TcpStream) -> io::Result<(Option<String>, Vec<u8>)> {
    let (mut acceptor, mut hello) = (Acceptor::default(), Vec::with_capacity(2048));
    loop {
        let known = hello.len();
        if stream.read_buf(&mut hello).await? == 0 {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        let mut new = &hello[known..];
        while !new.is_empty() {
            acceptor.read_tls(&mut new)?;
            if let Some(accepted) = acceptor.accept().map_err(|_| ErrorKind::InvalidData)? {
                return Ok((accepted.client_hello().server_name().map(Into::into), hello));
            }
        }
        if hello.len() > MAX_HEAD_BYTES {
            return Err(ErrorKind::InvalidData.into());
        }
    }
}

async fn serve_http1(
    exchanges: Exchanges,
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) {
    let heads = RawHeads::new(MAX_HEAD_BYTES);
    let mut server = http1::Builder::new();
    server.timer(TokioTimer::new()).header_read_timeout(None).max_buf_size(2 * MAX_HEAD_BYTES);
    server.max_headers(2 * MAX_HEADERS).preserve_header_case(true).auto_date_header(false);
    let service = service_fn(|request| exchanges.clone().answer(request, Some(heads.clone())));
    let served =
        server.serve_connection(TokioIo::new(heads.watch(stream)), service).with_upgrades().await;
    if let Some(error) = served.err().filter(hyper::Error::is_parse) {
        let fault = if error.is_parse_too_large() { Fault::TooLarge } else { Fault::Framing };
        exchanges.record_unparsed(&heads.take(), fault);
    }
}

async fn serve_http2(
    exchanges: Exchanges,
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) {
    let unread = Unread::default();
    let mut server = http2::Builder::new(TokioExecutor::new());
    // Twice the limit, so that a head which is over it is still recorded with its path.
    server.max_concurrent_streams(MAX_STREAMS).max_header_list_size(2 * MAX_HEAD_BYTES as u32);
    server.max_pending_accept_reset_streams(MAX_STREAMS as usize).auto_date_header(false);
    let service = service_fn(|request| {
        unread.note_request();
        exchanges.clone().answer(request, None)
    });
    let mut serving = pin!(server.serve_connection(TokioIo::new(unread.watch(stream)), service));
    let served = std::future::poll_fn(|task| {
        let polled = serving.as_mut().poll(task);
        if polled.is_pending() {
            (0..unread.take()).for_each(|_| exchanges.record_unparsed(&[], Fault::Unread));
        }
        polled
    });
    let error = served.await.err();
    let cause = error.as_ref().and_then(|it| it.source()?.downcast_ref::<h2::Error>());
    // Past the library's limits on cancelled streams and small frames, a client may mean no harm.
    let is_hasty = |it: &h2::Error| {
        it.reason() == Some(h2::Reason::ENHANCE_YOUR_CALM) && unread.head_bytes() <= MAX_HEAD_BYTES
    };
    let is_invalid = cause.is_some_and(|it| it.is_library() && !is_hasty(it));
    if is_invalid {
        exchanges.record_unparsed(&[], Fault::Unread);
    }
    (is_invalid.into()..unread.left()).for_each(|_| exchanges.record_dropped());
}

pub fn is_too_large(headers: &http::HeaderMap) -> bool {
    let bytes: usize = headers.iter().map(|(name, value)| name.as_str().len() + value.len()).sum();
    bytes > MAX_HEAD_BYTES || headers.len() > MAX_HEADERS
}
