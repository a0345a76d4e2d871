//! The session's name server. It forwards only allowed names, and opens their addresses.

mod answer;
pub(crate) mod gated;
mod share;
mod system;
mod upstream;

pub use answer::Reporter;
pub use system::System;

use answer::{Answerer, Plan};
use fence_common::message::RESOLVER_ADDRESS;
use fence_policy::HostRules;
use hickory_proto::op::{Message, ResponseCode};
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::Scope;
use std::time::Duration;

/// Lookups that wait for the upstream, and TCP connections. Past it, lookups fail at once.
const MAX_WORKERS: usize = 256;
const WORKER_STACK_BYTES: usize = 512 << 10;
const TCP_IDLE_TIME: Duration = Duration::from_secs(10);
const BIND_TRIES: usize = 32;

pub struct Resolver {
    /// None where loopback is down, and so nothing could ask.
    sockets: Option<(UdpSocket, TcpListener)>,
    answerer: Answerer,
    workers: AtomicUsize,
}

impl Resolver {
    /// Reads the host's files, so it comes before the session's mounts.
    /// `upstream` takes the place of the host's name servers.
    pub fn open(
        rules: HostRules,
        upstream: Option<SocketAddr>,
        reporter: Box<dyn Reporter>,
    ) -> io::Result<Self> {
        Self::with_system(rules, System::read(upstream)?, reporter)
    }

    /// For a session that has a `resolv.conf` and a `hosts` of its own.
    pub fn with_system(
        rules: HostRules,
        system: System,
        reporter: Box<dyn Reporter>,
    ) -> io::Result<Self> {
        let answerer = Answerer::new(rules, system, reporter);
        Ok(Self { sockets: bind()?, answerer, workers: AtomicUsize::new(0) })
    }

    pub fn set_system(&mut self, system: System) {
        self.answerer.system = system;
    }

    pub fn port(&self) -> u16 {
        self.sockets.as_ref().and_then(|(udp, _)| udp.local_addr().ok()).map_or(0, |own| own.port())
    }

    /// When one turns readable, it is time to [`Self::serve`].
    pub fn sockets(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.sockets.iter().flat_map(|(udp, tcp)| [udp.as_fd(), tcp.as_fd()])
    }

    /// Programs find the names of `/etc/hosts` without asking, so their rules are set beforehand.
    pub fn grant_listed_hosts(&self) {
        self.answerer.grant_listed_hosts();
    }

    /// Datagrams are recorded in order, so this sends one that has no question, and awaits the reply.
    pub fn await_earlier_lookups(&self, patience: Duration) -> io::Result<()> {
        const NO_QUESTION: [u8; 12] = [0; _];
        let Some((udp, _)) = &self.sockets else { return Ok(()) };
        let asker = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?;
        asker.set_read_timeout(Some(patience))?;
        asker.connect(udp.local_addr()?)?;
        asker.send(&NO_QUESTION)?;
        asker.recv(&mut [0; 512]).map(drop)
    }

    /// Answers lookups for as long as the process lives.
    pub fn serve(&self) -> io::Result<()> {
        let Some((udp, tcp)) = &self.sockets else { return Ok(()) };
        std::thread::scope(|scope| {
            let takes_streams = self.work(scope, move || {
                for stream in tcp.incoming().flatten() {
                    self.work(scope, move || drop(self.serve_stream(stream)));
                }
            });
            if !takes_streams {
                return Err(io::Error::other("cannot start the thread for lookups over TCP"));
            }
            let mut packet = [0; 4096];
            loop {
                if let Ok((length, asker)) = udp.recv_from(&mut packet) {
                    self.serve_datagram(scope, udp, &packet[..length], asker);
                }
            }
        })
    }

    fn serve_datagram<'scope>(
        &'scope self,
        scope: &'scope Scope<'scope, '_>,
        udp: &'scope UdpSocket,
        packet: &[u8],
        asker: SocketAddr,
    ) {
        let Some(question) = answer::parse(packet) else { return };
        let room = question.max_payload().into();
        let send = move |reply: Message| drop(udp.send_to(&answer::encode(&reply, room), asker));
        match self.answerer.plan(&question, asker) {
            Plan::Reply(reply) => send(reply),
            Plan::Forward(lookup) => {
                let busy = answer::reply_to(&question, ResponseCode::ServFail);
                if !self.work(scope, move || send(self.answerer.forward(&question, &lookup))) {
                    send(busy);
                }
            }
        }
    }

    fn serve_stream(&self, mut stream: TcpStream) -> io::Result<()> {
        stream.set_read_timeout(Some(TCP_IDLE_TIME))?;
        stream.set_write_timeout(Some(TCP_IDLE_TIME))?;
        let asker = stream.peer_addr()?;
        while let Some(question) = answer::parse(&upstream::read_framed(&mut stream)?) {
            let reply = match self.answerer.plan(&question, asker) {
                Plan::Reply(reply) => reply,
                Plan::Forward(lookup) => self.answerer.forward(&question, &lookup),
            };
            upstream::write_framed(&mut stream, &answer::encode(&reply, u16::MAX.into()))?;
        }
        Ok(())
    }

    /// Runs a job on a thread of its own. False if there is no room for one.
    fn work<'scope>(
        &'scope self,
        scope: &'scope Scope<'scope, '_>,
        job: impl FnOnce() + Send + 'scope,
    ) -> bool {
        let release = || self.workers.fetch_sub(1, Ordering::Relaxed);
        let thread = std::thread::Builder::new().stack_size(WORKER_STACK_BYTES);
        let run = move || {
            job();
            release();
        };
        let started = self.workers.fetch_add(1, Ordering::Relaxed) < MAX_WORKERS
            && thread.spawn_scoped(scope, run).is_ok();
        if !started {
            release();
        }
        started
    }
}

/// Finds a port that is free for both TCP and UDP.
fn bind() -> io::Result<Option<(UdpSocket, TcpListener)>> {
    for _ in 0..BIND_TRIES {
        let tcp = match TcpListener::bind((Ipv4Addr::from(RESOLVER_ADDRESS), 0)) {
            Err(error) if error.kind() == ErrorKind::AddrNotAvailable => return Ok(None),
            bound => bound?,
        };
        match UdpSocket::bind(tcp.local_addr()?) {
            Err(error) if error.kind() == ErrorKind::AddrInUse => {}
            bound => return Ok(Some((bound?, tcp))),
        }
    }
    Err(ErrorKind::AddrInUse.into())
}
