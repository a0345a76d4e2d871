//! Accepting connections, and limiting how many there are and how slow they may be.

use super::App;
use super::access::Peer;
use super::peer_groups::PeerGroups;
use super::stall::StallGuard;
use crate::service::Caller;
use anyhow::{Context, Result};
use axum::http::StatusCode;
use axum::{Extension, Router};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio::sync::{Notify, watch};
use tokio_rustls::TlsAcceptor;
use tower::Layer;

/// Also how long an idle connection is kept.
const HEADER_TIME: Duration = Duration::from_secs(10);
const MAX_HEADER_BYTES: usize = 64 << 10;
const SHUTDOWN_TIME: Duration = Duration::from_secs(2);
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
const MAX_FOR_ROOT: usize = 2048;
const MAX_FOR_A_USER: usize = 512;
const MAX_FOR_ALL_USERS: usize = 2048;
/// TCP connections that have not shown the token. A new one pushes the oldest out.
const MAX_STRANGERS: usize = 512;

/// Whether anyone is using the API.
pub struct Activity {
    open: Mutex<Open>,
    all_closed: Notify,
}

struct Open {
    by_age: BTreeMap<u64, Entry>,
    last_id: u64,
    last_closed: Instant,
}

struct Entry {
    /// `None` on TCP.
    uid: Option<u32>,
    trusted: Arc<AtomicBool>,
    evict: Arc<Notify>,
}

impl Default for Activity {
    fn default() -> Self {
        let open = Open { by_age: BTreeMap::new(), last_id: 0, last_closed: Instant::now() };
        Self { open: Mutex::new(open), all_closed: Notify::new() }
    }
}

impl Activity {
    pub fn open_connections(&self) -> usize {
        self.open.lock().by_age.len()
    }

    /// Zero while a connection is open.
    pub fn idle_for(&self) -> Duration {
        let open = self.open.lock();
        if open.by_age.is_empty() { open.last_closed.elapsed() } else { Duration::ZERO }
    }

    fn admit(self: &Arc<Self>, uid: Option<u32>) -> Option<Ticket> {
        let mut open = self.open.lock();
        let count = |is: &dyn Fn(&Entry) -> bool| open.by_age.values().filter(|e| is(e)).count();
        let own = count(&|entry| entry.uid == uid);
        let is_full = match uid {
            None | Some(0) => own >= MAX_FOR_ROOT,
            Some(_) => own >= MAX_FOR_A_USER || count(&|e| e.uid > Some(0)) >= MAX_FOR_ALL_USERS,
        };
        let is_stranger = |e: &Entry| e.uid.is_none() && !e.trusted.load(Ordering::Relaxed);
        if uid.is_none() && count(&is_stranger) >= MAX_STRANGERS {
            let oldest = open.by_age.iter().find(|(_, entry)| is_stranger(entry)).map(|e| *e.0)?;
            open.by_age.remove(&oldest)?.evict.notify_one();
        } else if is_full {
            return None;
        }
        open.last_id += 1;
        let (id, trusted, evict) = (open.last_id, Arc::default(), Arc::default());
        let entry = Entry { uid, trusted: Arc::clone(&trusted), evict: Arc::clone(&evict) };
        open.by_age.insert(id, entry);
        Some(Ticket { activity: self.clone(), id, trusted, evict })
    }
}

/// One connection's place among the open ones.
struct Ticket {
    activity: Arc<Activity>,
    id: u64,
    trusted: Arc<AtomicBool>,
    evict: Arc<Notify>,
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let mut open = self.activity.open.lock();
        open.by_age.remove(&self.id);
        open.last_closed = Instant::now();
        if open.by_age.is_empty() {
            self.activity.all_closed.notify_one();
        }
    }
}

#[derive(Clone)]
pub(super) struct Acceptor {
    app: Arc<App>,
    router: Router,
    activity: Arc<Activity>,
}

impl Acceptor {
    pub fn new(app: Arc<App>, router: Router, activity: Arc<Activity>) -> Self {
        Self { app, router, activity }
    }

    pub async fn run(
        self,
        unix: std::os::unix::net::UnixListener,
        [tcp, metrics]: [Option<std::net::TcpListener>; 2],
        shutdown: impl Future,
        stop: watch::Sender<bool>,
    ) -> Result<()> {
        let unix = unix.set_nonblocking(true).and_then(|()| UnixListener::from_std(unix));
        let unix = unix.context("cannot serve the unix socket")?;
        let serve = |tcp: Option<std::net::TcpListener>| {
            let tcp =
                tcp.map(|tcp| tcp.set_nonblocking(true).and_then(|()| TcpListener::from_std(tcp)));
            tcp.transpose().context("cannot serve the TCP socket")
        };
        let (tcp, metrics) = (serve(tcp)?, serve(metrics)?);
        let mut shutdown = std::pin::pin!(shutdown);
        loop {
            let accepted = tokio::select! {
                _ = &mut shutdown => break,
                next = unix.accept() => next.and_then(|(stream, _)| self.take_local(stream)),
                Some(next) = async { Some(tcp.as_ref()?.accept().await) } => {
                    next.and_then(|(stream, _)| self.take_remote(stream, false))
                }
                Some(next) = async { Some(metrics.as_ref()?.accept().await) } => {
                    next.and_then(|(stream, _)| self.take_remote(stream, true))
                }
            };
            if let Err(error) = accepted {
                // Most likely out of descriptors, which trying again at once would not mend.
                log::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
        drop((unix, tcp, metrics));
        stop.send_replace(true);
        let closed = async {
            while self.activity.open_connections() > 0 {
                self.activity.all_closed.notified().await;
            }
        };
        let _ = tokio::time::timeout(SHUTDOWN_TIME, closed).await;
        Ok(())
    }

    fn take_local(&self, stream: UnixStream) -> std::io::Result<()> {
        let (peer, groups) = (stream.peer_cred()?, PeerGroups::of(&stream)?);
        let Some(ticket) = self.activity.admit(Some(peer.uid())) else {
            return stream.into_std().map(turn_away);
        };
        let (this, sessions) = (self.clone(), self.app.sessions.clone());
        tokio::spawn(async move {
            let pid = peer.pid().unwrap_or(0) as u32;
            let peer = match tokio::task::spawn_blocking(move || sessions.holds_process(pid)).await
            {
                Ok(false) => Peer::Local(Caller { uid: peer.uid(), gid: peer.gid() }, groups),
                _ => Peer::Confined,
            };
            this.converse(stream, peer, ticket).await;
        });
        Ok(())
    }

    fn take_remote(&self, stream: TcpStream, is_for_metrics: bool) -> std::io::Result<()> {
        let Some(ticket) = self.activity.admit(None) else {
            return stream.into_std().map(turn_away);
        };
        let _ = stream.set_nodelay(true);
        let (this, peer) = (self.clone(), Peer::Remote(ticket.trusted.clone()));
        match self.app.tls.current() {
            _ if is_for_metrics => tokio::spawn(this.converse(stream, Peer::Scraper, ticket)),
            Some(tls) => tokio::spawn(this.converse_securely(stream, tls.into(), peer, ticket)),
            None => tokio::spawn(this.converse(stream, peer, ticket)),
        };
        Ok(())
    }

    async fn converse_securely(
        self,
        mut stream: TcpStream,
        tls: TlsAcceptor,
        peer: Peer,
        ticket: Ticket,
    ) {
        let handshake = async {
            let mut start = [0; 1024];
            stream.peek(&mut start).await.ok()?;
            if !start[0].is_ascii_uppercase() {
                return tls.accept(stream).await.ok();
            }
            // To close with the request unread would discard the answer.
            let _ = stream.read(&mut start).await;
            refuse(
                stream.into_std().ok()?,
                StatusCode::BAD_REQUEST,
                "this port speaks TLS; use https://",
            );
            None
        };
        let secured = tokio::select! {
            secured = tokio::time::timeout(HEADER_TIME, handshake) => secured.ok().flatten(),
            () = ticket.evict.notified() => None,
        };
        if let Some(stream) = secured {
            self.converse(stream, peer, ticket).await;
        }
    }

    async fn converse(
        self,
        stream: impl AsyncRead + AsyncWrite + Unpin,
        peer: Peer,
        ticket: Ticket,
    ) {
        let service = TowerToHyperService::new(Extension(peer).layer(self.router));
        let connection = hyper::server::conn::http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(HEADER_TIME)
            .max_header_size(MAX_HEADER_BYTES)
            .max_buf_size(MAX_HEADER_BYTES + 1)
            .serve_connection(
                TokioIo::new(StallGuard::new(stream, self.app.budget.clone())),
                service,
            );
        let mut connection = std::pin::pin!(connection);
        let mut stopping = self.app.stopping.clone();
        tokio::select! {
            _ = &mut connection => return,
            () = ticket.evict.notified() => return,
            _ = stopping.wait_for(|&stopping| stopping) => {}
        }
        connection.as_mut().graceful_shutdown();
        let _ = tokio::time::timeout(SHUTDOWN_TIME, connection).await;
    }
}

/// Answers without reading, so that a connection over the limit costs nothing to keep.
fn turn_away(stream: impl Write) {
    refuse(stream, StatusCode::TOO_MANY_REQUESTS, "too many open connections");
}

fn refuse(mut stream: impl Write, status: StatusCode, why: &str) {
    let body = serde_json::json!(super::Problem::new(status, why));
    let (body, media_type) = (body.to_string(), super::problem::MEDIA_TYPE);
    let head = format!("content-type: {media_type}\r\ncontent-length: {}", body.len());
    let reply = format!("HTTP/1.1 {status}\r\nconnection: close\r\n{head}\r\n\r\n{body}");
    let _ = stream.write_all(reply.as_bytes());
}
