//! What is known of the traced processes' sockets as a whole.

use super::dns::{self, Hosts};
use super::record::Origin;
use super::socket::Socket;
use fence_policy::judge::PeerKind;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

/// A `connect` whose outcome is not known yet.
pub struct Waiting {
    pub origin: Origin,
    pub peer: SocketAddr,
    pub is_datagram: bool,
    /// Its own address was asked for, which is why resolvers connect without sending.
    pub is_probe: bool,
}

#[derive(Default)]
pub struct Network {
    pub sockets_made: u64,
    pub waiting: BTreeMap<u64, Waiting>,
    /// Where the traced processes listen or have listened, by port and whether it is UDP.
    pub own_ports: FxHashMap<(u16, bool), Vec<IpAddr>>,
    pub own_names: FxHashSet<Vec<u8>>,
    pub hosts: Hosts,
}

impl Network {
    pub fn awaits_traffic(&self, socket: &Socket) -> bool {
        socket.peer.get().is_some_and(|peer| peer.port() == dns::PORT)
            || self.waiting.contains_key(&socket.id)
    }

    pub fn forget_socket(&mut self, path: &[u8]) {
        self.own_names.remove(path);
    }

    pub fn note_listener(&mut self, socket: &Socket) {
        let local = socket.local.get();
        if socket.listens.get() && local.port() != 0 {
            let addresses = self.own_ports.entry((local.port(), socket.is_datagram)).or_default();
            if !addresses.contains(&local.ip()) && addresses.len() < 16 {
                addresses.push(local.ip());
            }
        }
    }

    pub fn peer_kind(&self, peer: SocketAddr, is_datagram: bool, errno: Option<i32>) -> PeerKind {
        let mut own = self.own_ports.get(&(peer.port(), is_datagram)).into_iter().flatten();
        match peer.ip().is_loopback() {
            true if errno == Some(libc::ECONNREFUSED) => PeerKind::Nobody,
            true if own.any(|ip| ip.is_unspecified() || *ip == peer.ip()) => PeerKind::Own,
            _ => PeerKind::Stranger,
        }
    }
}
