//! The calls on sockets.
//!
//! What a `connect` came to may show only later: a UDP socket may never send, and a non-blocking
//! one may find nobody. Such a call waits here until its socket tells, or is closed.

use super::address::{self, Address};
use super::dns::{self, Query};
use super::machine::{CLOSE_ON_EXEC, Machine};
use super::peers::Waiting;
use super::record::Origin;
use super::socket::Socket;
use super::syntax::{self, Fd, Names, TracedCall, Values, member};
use super::syscalls::Syscall;
use super::tasks::{Opened, Task};
use crate::offline::{Gap, is_violation};
use fence_policy::judge::{Act, Change, PeerKind, UNSENT_CONNECT};

use std::cell::Cell;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::rc::Rc;

const MAX_WAITING: usize = 1024;
const MAX_OWN_SOCKETS: usize = 65_536;

const DATAGRAM: u64 = 2;
const TYPES: &Names = &[
    ("SOCK_STREAM", 1),
    ("SOCK_DGRAM", DATAGRAM),
    ("SOCK_RAW", 3),
    ("SOCK_SEQPACKET", 5),
    ("SOCK_CLOEXEC", CLOSE_ON_EXEC),
];
/// The protocols that the rules on addresses hold for.
const PLAIN_PROTOCOLS: &Names =
    &[("IPPROTO_IP", 0), ("IPPROTO_TCP", 6), ("IPPROTO_UDP", 17), ("IPPROTO_MPTCP", 262)];

impl Machine<'_, '_> {
    pub fn socket_at(&self, task: &Task, fd: i32) -> Option<Rc<Socket>> {
        match &task.descriptors.borrow().get(&fd)?.opened {
            Opened::Socket(socket) => Some(socket.clone()),
            _ => None,
        }
    }

    fn socket_of(&self, origin: &Origin, call: &TracedCall) -> Option<Rc<Socket>> {
        self.socket_at(&origin.task, call.fd(0)?.number)
    }

    pub fn socket(&mut self, origin: &Origin, call: &TracedCall, syscall: Syscall) {
        let kind = syntax::flags(call.args[1], TYPES);
        let any: IpAddr = match address::family(call.args[0]) {
            Some(address::INET) => Ipv4Addr::UNSPECIFIED.into(),
            Some(address::INET6) => Ipv6Addr::UNSPECIFIED.into(),
            family => {
                match family {
                    Some(address::VSOCK) => self.dangerous(origin, syscall),
                    Some(address::PACKET) if call.succeeded() => {
                        self.recorder.record(origin, Act::RawSocket);
                    }
                    None if call.errno() == 0 => self.recorder.gap(Gap::Undecoded, origin.mark),
                    Some(address::UNIX | address::NETLINK | address::ALG) => {}
                    _ if call.succeeded() => self.recorder.gap(Gap::OtherFamily, origin.mark),
                    _ => {}
                }
                return self.keep(origin, call, Some(Opened::Nameless), kind & CLOSE_ON_EXEC != 0);
            }
        };
        let protocol = syntax::constant(call.args[2], PLAIN_PROTOCOLS);
        let is_plain = PLAIN_PROTOCOLS.iter().any(|&(_, plain)| Some(plain) == protocol);
        if (!is_plain || kind & 0xf > DATAGRAM) && call.succeeded() {
            self.recorder.record(origin, Act::RawSocket);
        }
        self.network.sockets_made += 1;
        let socket = Socket {
            id: self.network.sockets_made,
            is_datagram: kind & 0xf == DATAGRAM,
            local: SocketAddr::new(any, 0).into(),
            peer: Cell::default(),
            is_judged: Cell::default(),
            listens: Cell::default(),
        };
        self.keep(origin, call, Some(Opened::Socket(Rc::new(socket))), kind & CLOSE_ON_EXEC != 0);
    }

    fn address(&mut self, origin: &Origin, value: &[u8]) -> Address {
        Address::parse(value).unwrap_or_else(|| {
            if !matches!(origin.errno, Some(libc::EFAULT | libc::EINVAL | libc::EBADF)) {
                self.recorder.gap(Gap::Undecoded, origin.mark);
            }
            Address::Other
        })
    }

    pub fn connect(&mut self, origin: &Origin, call: &TracedCall) {
        let address = self.address(origin, call.args[1]);
        let socket = self.socket_of(origin, call);
        let Address::Ip(peer) = address else { return self.reach_unix(origin, address) };
        let peer = as_the_kernel_reads(peer);
        let Some(socket) = socket else {
            let is_datagram =
                call.fd(0).and_then(|fd| fd.note).is_some_and(|n| n.starts_with(b"UDP"));
            return self.reach(origin, peer, is_datagram, origin.errno);
        };
        if !socket.is_datagram && self.network.waiting.contains_key(&socket.id) {
            // The program asks how its first `connect` went.
            return self.conclude(&socket, origin.errno);
        }
        self.settle(&socket);
        socket.peer.set(Some(peer));
        let is_open = match socket.is_datagram {
            true => call.succeeded(),
            false => call.errno() == libc::EINPROGRESS && peer.ip().is_loopback(),
        };
        if !is_open && socket.is_datagram {
            return self.reach_unsent(origin, peer);
        } else if !is_open {
            return self.reach(origin, peer, false, origin.errno);
        }
        let (origin, is_datagram) = (origin.clone(), socket.is_datagram);
        self.network
            .waiting
            .insert(socket.id, Waiting { origin, peer, is_datagram, is_probe: false });
        if self.network.waiting.len() > MAX_WAITING {
            // Whether it will send can no longer be followed, so take it that it does.
            if let Some((_, Waiting { origin, peer, is_datagram, .. })) =
                self.network.waiting.pop_first()
            {
                self.reach(&origin, peer, is_datagram, origin.errno);
            }
        }
    }

    /// Judges a socket's waiting `connect`, of which the log will say no more.
    pub fn settle(&mut self, socket: &Socket) {
        if let Some(waiting) = self.network.waiting.remove(&socket.id) {
            self.mark_broken(waiting);
        }
    }

    pub fn settle_oldest(&mut self) -> bool {
        self.network.waiting.pop_first().map(|(_, waiting)| self.mark_broken(waiting)).is_some()
    }

    fn mark_broken(&mut self, Waiting { origin, peer, is_datagram, is_probe }: Waiting) {
        match is_datagram && (is_probe || self.shows_writes) {
            true => self.reach_unsent(&origin, peer),
            false => self.reach(&origin, peer, is_datagram, origin.errno),
        }
    }

    /// Judges a socket's waiting `connect`, now that it is known to have ended with `errno`.
    fn conclude(&mut self, socket: &Socket, errno: Option<i32>) {
        if let Some(Waiting { origin, peer, is_datagram, .. }) =
            self.network.waiting.remove(&socket.id)
        {
            self.reach(&origin, peer, is_datagram, errno.filter(|_| !is_datagram));
        }
    }

    fn reach(&mut self, origin: &Origin, peer: SocketAddr, is_datagram: bool, errno: Option<i32>) {
        let standing = self.network.peer_kind(peer, is_datagram, errno);
        let host = self.network.hosts.name_of(peer.ip());
        self.recorder
            .record(origin, Act::Connect { peer, host: host.as_deref(), standing, sent: true });
    }

    fn reach_unsent(&mut self, origin: &Origin, peer: SocketAddr) {
        let (origin, host) = (
            Origin { op: UNSENT_CONNECT, ..origin.clone() },
            self.network.hosts.name_of(peer.ip()),
        );
        let standing = self.network.peer_kind(peer, true, None);
        self.recorder
            .record(&origin, Act::Connect { peer, host: host.as_deref(), standing, sent: false });
    }

    fn reach_unix(&mut self, origin: &Origin, address: Address) {
        let name = match address {
            Address::Path(path) => self.locate_name(origin, Some(Fd::CWD), path, true),
            Address::Abstract(name) => Some(name),
            _ => None,
        };
        let Some(name) = name else { return };
        let standing = match origin.errno {
            _ if self.network.own_names.contains(&name) => PeerKind::Own,
            Some(libc::ENOENT | libc::ECONNREFUSED) => PeerKind::Nobody,
            _ => PeerKind::Stranger,
        };
        self.recorder.record(origin, Act::ConnectUnix { name: &name, standing });
    }

    pub fn bind(&mut self, origin: &Origin, call: &TracedCall) {
        let name = match self.address(origin, call.args[1]) {
            Address::Ip(local) => return self.bind_ip(origin, call, local),
            Address::Abstract(name) => name,
            Address::Path(path) => {
                let Some(path) = self.locate_name(origin, Some(Fd::CWD), path, false) else {
                    return;
                };
                self.recorder
                    .record(origin, Act::Write { path: &path, from: None, change: Change::Other });
                path
            }
            // An IP socket reads `AF_UNSPEC` as any address, on a port that strace does not show.
            Address::Other if call.succeeded() && self.socket_of(origin, call).is_some() => {
                return self.recorder.gap(Gap::Undecoded, origin.mark);
            }
            Address::Absent | Address::Other => return,
        };
        if call.succeeded() && self.network.own_names.len() < MAX_OWN_SOCKETS {
            self.network.own_names.insert(name);
        }
    }

    fn bind_ip(&mut self, origin: &Origin, call: &TracedCall, address: SocketAddr) {
        let socket = self.socket_of(origin, call);
        // Sending would give a UDP socket the same address by itself.
        let is_implied = address.port() == 0 && address.ip().is_unspecified();
        if !is_implied || socket.as_ref().is_some_and(|socket| !socket.is_datagram) {
            self.recorder.record(origin, Act::Listen { address });
        }
        if let Some(socket) = socket.filter(|_| call.succeeded()) {
            socket.local.set(address);
            socket.is_judged.set(true);
            socket.listens.set(socket.is_datagram);
            self.network.note_listener(&socket);
        }
    }

    pub fn listen(&mut self, origin: &Origin, call: &TracedCall) {
        let Some(socket) = self.socket_of(origin, call) else { return };
        if !socket.is_judged.replace(true) {
            self.recorder.record_unbound(origin, socket.local.get());
        }
        socket.listens.set(call.succeeded());
        self.network.note_listener(&socket);
    }

    pub fn learn_name(&mut self, origin: &Origin, call: &TracedCall) {
        let Some(socket) = self.socket_of(origin, call) else { return };
        if let Some(waiting) = self.network.waiting.get_mut(&socket.id) {
            waiting.is_probe = true;
        } else if let Some(Address::Ip(local)) = Address::parse(call.args[1]) {
            socket.local.set(local);
            self.network.note_listener(&socket);
        }
    }

    pub fn learn_error(&mut self, origin: &Origin, call: &TracedCall) {
        let is = |index: usize, name, value| {
            syntax::constant(call.args[index], &[(name, value)]) == Some(value)
        };
        if let Some(socket) = self.socket_of(origin, call).filter(|socket| !socket.is_datagram)
            && is(1, "SOL_SOCKET", 1)
            && is(2, "SO_ERROR", 4)
            && let Some(error) = call.args[3].strip_prefix(b"[")
        {
            let errno = syntax::number(error)
                .map_or_else(|| syntax::errno(syntax::word(error)), |n| n as i32);
            self.conclude(&socket, Some(errno));
        }
    }

    /// `to` is the address that the call gives, and `data` a string or a list of `iovec`.
    pub fn send(&mut self, origin: &Origin, call: &TracedCall, to: &[u8], data: &[u8]) {
        let socket = self.socket_of(origin, call);
        let addressed = match self.address(origin, to) {
            Address::Ip(peer) => Some(as_the_kernel_reads(peer)),
            Address::Absent => None,
            // An IP socket reads `AF_UNSPEC` as `AF_INET`, which strace does not.
            Address::Other if socket.is_some() && call.errno() == 0 => {
                return self.recorder.gap(Gap::Undecoded, origin.mark);
            }
            other => return self.reach_unix(origin, other),
        };
        let is_datagram = socket.as_ref().is_none_or(|socket| socket.is_datagram);
        let peer = addressed.or_else(|| socket.as_ref()?.peer.get());
        if is_datagram
            && peer.is_some_and(|peer| peer.port() == dns::PORT)
            && self.look_up(origin, data)
        {
            // In a session, the query would have gone to fence's own resolver.
            socket.map(|socket| self.network.waiting.remove(&socket.id));
        } else if let Some(peer) = addressed {
            self.reach(origin, peer, is_datagram, origin.errno);
        } else if let Some(socket) = socket {
            self.conclude(&socket, origin.errno);
        }
    }

    pub fn send_message(&mut self, origin: &Origin, call: &TracedCall, header: &[u8]) {
        let to = member(header, "msg_name=").unwrap_or(header);
        self.send(origin, call, to, member(header, "msg_iov=").unwrap_or_default());
    }

    pub fn send_messages(&mut self, origin: &Origin, call: &TracedCall) {
        let Some(messages) = Values::within(call.args[1]) else {
            return self.send_message(origin, call, call.args[1]);
        };
        for message in messages {
            // An old strace does not name the members.
            let first = || Values::within(message)?.next().filter(|first| first.starts_with(b"{"));
            match member(message, "msg_hdr=").or_else(first) {
                Some(header) => self.send_message(origin, call, header),
                None => self.recorder.gap(Gap::CutArguments, origin.mark),
            }
        }
    }

    /// Returns whether the data is a DNS query for a name that the log shows whole.
    fn look_up(&mut self, origin: &Origin, data: &[u8]) -> bool {
        match dns::query(&payload(data)) {
            Some(Query::Name(name)) => {
                let act = Act::Lookup { name: &name };
                let (judgement, pid) =
                    (self.recorder.judge(origin, act), origin.task.process.pid.get());
                if self.network.hosts.is_new_lookup(pid, &name, is_violation(&judgement)) {
                    self.recorder.record_as(origin, act, judgement, |_| {});
                }
                return true;
            }
            Some(Query::Cut) => self.recorder.gap(Gap::CutArguments, origin.mark),
            None => {}
        }
        false
    }

    pub fn receive(&mut self, call: &TracedCall) {
        self.network
            .hosts
            .learn(&payload(member(call.args[1], "msg_iov=").unwrap_or(call.args[1])));
    }
}

fn payload(data: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    let pieces = Values::within(data).into_iter().flatten();
    let bases = pieces.filter_map(|piece| Values::within(piece)?.next().map(syntax::unnamed));
    for piece in bases.chain([data]) {
        syntax::string(piece, &mut bytes);
    }
    bytes
}

/// As a peer, `0.0.0.0` and `::` mean this machine.
fn as_the_kernel_reads(peer: SocketAddr) -> SocketAddr {
    match peer.ip() {
        IpAddr::V4(ip) if ip.is_unspecified() => (Ipv4Addr::LOCALHOST, peer.port()).into(),
        IpAddr::V6(ip) if ip.is_unspecified() => (Ipv6Addr::LOCALHOST, peer.port()).into(),
        _ => peer,
    }
}
