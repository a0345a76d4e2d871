//! A connection to the daemon that does not wait for ever.
//!
//! Some answers take long, so silence alone is no failure. It is one if `/healthz` is silent too.

use super::remote::{Remote, Stream};
use anyhow::Context;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// How long a daemon may give no sign of life.
pub const PATIENCE: Duration = Duration::from_secs(20);
const ANSWER_TIME: Duration = Duration::from_secs(300);
/// These take as long as their session's work or changes call for.
const LONG_ROUTES: [&str; 10] = [
    "/report",
    "/exec",
    "/files",
    "/archive",
    "/exports",
    "/diff",
    "/apply",
    "/discard",
    "/commands",
    "/stream",
];

/// Where a daemon is.
#[derive(Clone, Debug)]
pub enum Address {
    Socket(PathBuf),
    Remote(Arc<Remote>),
}

impl std::fmt::Display for Address {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Socket(socket) => socket.display().fmt(out),
            Self::Remote(remote) => remote.url.fmt(out),
        }
    }
}

impl Address {
    /// A request's line, and the headers that go with this address.
    pub(super) fn head(&self, method: &str, path: &str) -> String {
        match self {
            Self::Socket(_) => format!("{method} {path} HTTP/1.0\r\n"),
            Self::Remote(remote) => remote.head(method, path),
        }
    }

    fn open(&self, timeout: Duration) -> io::Result<Box<dyn Stream>> {
        match self {
            Self::Socket(socket) => Ok(Box::new(connect(socket, timeout)?)),
            Self::Remote(remote) => remote.connect(timeout),
        }
    }
}

pub struct Connection {
    stream: Box<dyn Stream>,
    address: Address,
    patience: Duration,
    deadline: Option<Instant>,
}

/// What a slow machine's user has set in place of fencectl's own patience.
pub fn chosen_patience() -> anyhow::Result<Option<Duration>> {
    const MAX: Duration = Duration::from_secs(24 * 3600);
    let parse = |text: String| {
        let time =
            humantime::parse_duration(&text).ok().filter(|it| it.as_secs() > 0 && *it <= MAX);
        time.with_context(|| format!("FENCE_TIMEOUT is `{text}`, and not a time from 1s to 24h"))
    };
    std::env::var("FENCE_TIMEOUT").ok().filter(|text| !text.is_empty()).map(parse).transpose()
}

/// Each call on the stream fails after `timeout`, and so does connecting to a full backlog.
pub fn connect(socket: &Path, timeout: Duration) -> io::Result<UnixStream> {
    let (family, flags) = (AddressFamily::UNIX, SocketFlags::CLOEXEC);
    let stream = rustix::net::socket_with(family, SocketType::STREAM, flags, None)?;
    set_socket_timeout(&stream, Timeout::Send, Some(timeout))?;
    set_socket_timeout(&stream, Timeout::Recv, Some(timeout))?;
    let address = SocketAddrUnix::new(socket)?;
    rustix::io::retry_on_intr(|| rustix::net::connect(&stream, &address))?;
    Ok(stream.into())
}

fn silence(time: Duration) -> io::Error {
    io::Error::new(ErrorKind::TimedOut, format!("it has not answered for {} s", time.as_secs()))
}

impl Connection {
    pub fn open(address: &Address, path: &str, patience: Duration) -> io::Result<Self> {
        let stream = address.open(patience / 2).map_err(|error| match error.kind() {
            ErrorKind::WouldBlock => silence(patience / 2),
            _ => error,
        })?;
        let route = path.split_once('?').map_or(path, |(route, _)| route);
        let is_long = LONG_ROUTES.iter().any(|end| route.ends_with(end));
        let deadline = (!is_long).then(|| Instant::now() + ANSWER_TIME.max(patience));
        Ok(Self { stream, address: address.clone(), patience, deadline })
    }

    fn check_health(&self) -> io::Result<()> {
        let mut probe = self.address.open(self.patience / 2)?;
        // A refusal that comes before the request is a sign of life too.
        let _ = probe.write_all((self.address.head("GET", "/healthz") + "\r\n").as_bytes());
        probe.read_exact(&mut [0])
    }

    fn patiently<T>(
        &mut self,
        mut call: impl FnMut(&mut dyn Stream) -> io::Result<T>,
    ) -> io::Result<T> {
        /// A machine that is gone closes no connection.
        const MAX_FAILED_PROBES: u32 = 3;
        let mut failed = 0;
        loop {
            match call(&mut self.stream) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                done => return done,
            }
            if self.deadline.is_some_and(|deadline| deadline <= Instant::now()) {
                return Err(silence(ANSWER_TIME.max(self.patience)));
            }
            match self.check_health() {
                Ok(()) => failed = 0,
                Err(error)
                    if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut) =>
                {
                    return Err(silence(self.patience));
                }
                // A daemon that is leaving may answer first.
                Err(_) => failed += u32::from(matches!(self.address, Address::Remote(_))),
            }
            if failed == MAX_FAILED_PROBES {
                return Err(silence(self.patience));
            }
        }
    }
}

impl Read for Connection {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.patiently(|stream| stream.read(buffer))
    }
}

impl Write for Connection {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.patiently(|stream| stream.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.patiently(|stream| stream.flush())
    }
}
