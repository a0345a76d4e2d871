//! Loopback servers that count what reaches them.

use super::{isolate_network, patience, wait_until};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{RecvFlags, SocketFlags};
use std::fs::{File, Permissions};
use std::io::{BufRead, BufReader, PipeWriter, Read, Write};
use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{self as unix, UnixDatagram, UnixListener};
use std::sync::Arc;
use std::thread::JoinHandle;

/// A thread that calls `serve` whenever its socket is readable, until it is dropped.
pub(super) struct Server {
    stop: Option<PipeWriter>,
    thread: Option<JoinHandle<()>>,
}

impl Server {
    pub(super) fn spawn<S: AsFd + Send + Sync + 'static>(
        socket: Arc<S>,
        mut serve: impl FnMut(&S) + Send + 'static,
    ) -> Self {
        rustix::io::ioctl_fionbio(&socket, true).unwrap();
        let (stopped, stop) = std::io::pipe().unwrap();
        let thread = std::thread::spawn(move || {
            loop {
                let mut watched =
                    [PollFd::new(&stopped, PollFlags::IN), PollFd::new(&socket, PollFlags::IN)];
                if poll(&mut watched, None).is_ok() && !watched[0].revents().is_empty() {
                    return;
                }
                serve(&socket);
            }
        });
        Self { stop: Some(stop), thread: Some(thread) }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.stop.take().map(|mut stop| stop.write(b"x"));
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

#[derive(Default)]
struct Seen {
    hits: usize,
    bytes: Vec<u8>,
}

type Serve = Arc<dyn Fn(File, &Mutex<Seen>) + Send + Sync>;

/// Takes connections, or with no `serve`, datagrams.
struct Intake {
    socket: Arc<OwnedFd>,
    serve: Option<Serve>,
    seen: Arc<Mutex<Seen>>,
}

impl Intake {
    /// Takes all that waits, under the lock, so that a count never misses what has been sent.
    fn drain(&self) {
        let mut seen = self.seen.lock();
        let Some(serve) = &self.serve else {
            let mut buffer = vec![0; 1 << 16];
            while let Ok((length, _)) =
                rustix::net::recv(&self.socket, &mut buffer, RecvFlags::empty())
            {
                seen.hits += 1;
                seen.bytes.extend(&buffer[..length]);
            }
            return;
        };
        // A loop can connect faster than threads start, so those come after the last accept.
        let accept = || rustix::net::accept_with(&self.socket, SocketFlags::CLOEXEC).ok();
        let streams = Vec::from_iter(std::iter::from_fn(accept));
        seen.hits += streams.len();
        drop(seen);
        for stream in streams {
            set_socket_timeout(&stream, Timeout::Recv, Some(patience())).unwrap();
            let (serve, seen) = (serve.clone(), self.seen.clone());
            std::thread::spawn(move || serve(stream.into(), &seen));
        }
    }
}

/// A server in the test's network namespace. An address is written like `127.0.0.1:0`.
pub struct Mock {
    /// As a policy or an event's `target` spells it.
    pub target: String,
    /// Zero for a unix socket.
    pub port: u16,
    intake: Arc<Intake>,
    _server: Server,
}

impl Mock {
    /// Sends `hello\n` on each connection, closes its own side, and keeps what it is sent.
    pub fn tcp(address: &str) -> Self {
        Self::listen(address, Arc::new(greet))
    }

    /// Answers each request with 200 and `hello\n`.
    pub fn http(address: &str) -> Self {
        Self::http_with(address, |_, _| (200, "text/plain", b"hello\n".to_vec()))
    }

    /// Answers each request, given as its head and body, with a status, content type and body.
    pub fn http_with(
        address: &str,
        answer: impl Fn(&str, &[u8]) -> (u16, &'static str, Vec<u8>) + Send + Sync + 'static,
    ) -> Self {
        let serve = move |mut stream: File, seen: &Mutex<Seen>| {
            let Some((head, body)) = read_request(&stream) else { return };
            seen.lock().bytes.extend([head.as_bytes(), &body].concat());
            let (status, kind, body) = answer(&head, &body);
            let head = format!(
                "HTTP/1.1 {status} Mock\r\nContent-Type: {kind}\r\nContent-Length: {}\r\n\
                 Connection: close\r\n\r\n",
                body.len()
            );
            let _ = stream.write_all(&[head.as_bytes(), &body].concat());
        };
        Self::listen(address, Arc::new(serve))
    }

    pub fn udp(address: &str) -> Self {
        isolate_network();
        let socket = UdpSocket::bind(address).unwrap();
        Self::on_network(socket.local_addr().unwrap(), socket.into(), None)
    }

    /// Like [`Self::tcp`], on a path or on `@name`. Any user may connect.
    pub fn unix(name: &str) -> Self {
        let socket = UnixListener::bind_addr(&unix_address(name)).unwrap();
        Self::on_unix(name, socket.into(), Some(Arc::new(greet)))
    }

    pub fn unix_datagram(name: &str) -> Self {
        Self::on_unix(name, UnixDatagram::bind_addr(&unix_address(name)).unwrap().into(), None)
    }

    /// How many connections or datagrams have come, those still queued included.
    pub fn hits(&self) -> usize {
        self.intake.drain();
        self.intake.seen.lock().hits
    }

    /// All that has been read so far.
    pub fn received(&self) -> String {
        self.intake.drain();
        String::from_utf8_lossy(&self.intake.seen.lock().bytes).into_owned()
    }

    #[track_caller]
    pub fn wait_to_receive(&self, text: &str) {
        wait_until(&format!("{} to get {text:?}", self.target), || self.received().contains(text));
    }

    fn listen(address: &str, serve: Serve) -> Self {
        isolate_network();
        let socket = TcpListener::bind(address).unwrap();
        Self::on_network(socket.local_addr().unwrap(), socket.into(), Some(serve))
    }

    fn on_network(address: SocketAddr, socket: OwnedFd, serve: Option<Serve>) -> Self {
        Self::new(address.to_string(), address.port(), socket, serve)
    }

    fn on_unix(name: &str, socket: OwnedFd, serve: Option<Serve>) -> Self {
        if !name.starts_with('@') {
            std::fs::set_permissions(name, Permissions::from_mode(0o777)).unwrap();
        }
        Self::new(format!("unix:{name}"), 0, socket, serve)
    }

    fn new(target: String, port: u16, socket: OwnedFd, serve: Option<Serve>) -> Self {
        let socket = Arc::new(socket);
        let intake = Arc::new(Intake { socket: socket.clone(), serve, seen: Arc::default() });
        let served = intake.clone();
        Self { target, port, intake, _server: Server::spawn(socket, move |_| served.drain()) }
    }
}

fn unix_address(name: &str) -> unix::SocketAddr {
    isolate_network();
    match name.strip_prefix('@') {
        Some(name) => unix::SocketAddr::from_abstract_name(name).unwrap(),
        None => unix::SocketAddr::from_pathname(name).unwrap(),
    }
}

fn greet(mut stream: File, seen: &Mutex<Seen>) {
    let _ = stream.write_all(b"hello\n");
    let _ = rustix::net::shutdown(&stream, rustix::net::Shutdown::Write);
    let mut buffer = [0; 4096];
    while let Ok(length @ 1..) = stream.read(&mut buffer) {
        seen.lock().bytes.extend(&buffer[..length]);
    }
}

fn read_request(stream: &File) -> Option<(String, Vec<u8>)> {
    let (mut reader, mut head) = (BufReader::new(stream), String::new());
    while !head.ends_with("\r\n\r\n") {
        reader.read_line(&mut head).ok().filter(|&length| length > 0)?;
    }
    let mut headers = head.lines().filter_map(|line| line.split_once(':'));
    let length = headers.find(|(name, _)| name.eq_ignore_ascii_case("content-length"));
    let mut body = vec![0; length.map_or(Some(0), |(_, value)| value.trim().parse().ok())?];
    reader.read_exact(&mut body).ok()?;
    Some((head, body))
}
