//! Ending the open connections that a change no longer allows.
//!
//! The kernel already drops the packets of those that the session opened. This tells both ends, and
//! also ends those that were accepted, are on a unix socket, or are older than the session.

use crate::kernel::Connections;
use crate::pipeline::Version;
use crate::sessions::Registry;
use crate::sessions::live::Live;
use fence_common::record::RecordFlags;
use fence_model::Mode;
use fence_policy::host::HostSymlinks;
use fence_policy::judge::{Act, Attempt, PeerKind, judge};
use rustc_hash::FxHashSet;
use rustix::net::sockopt::{socket_acceptconn, socket_peercred, socket_type};
use rustix::net::{Shutdown, SocketAddrUnix, SocketType, getpeername, getsockname};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;

const FIRST_EPHEMERAL_PORT: u16 = 32_768;

struct Review<'a> {
    registry: &'a Registry,
    live: &'a Live,
    old: &'a Version,
    new: &'a Version,
    connections: Connections,
    /// Where the session listens.
    listeners: Vec<SocketAddr>,
}

impl Registry {
    /// Gives how many it has cut.
    pub(super) fn cut_connections(&self, live: &Live, old: &Version, new: &Version) -> usize {
        if new.policy.bound().mode == Mode::Audit {
            return 0;
        }
        let warn = |error: &_| log::warn!("session {}: {error:#}", live.id);
        let Ok(connections) = self.kernel.connections().inspect_err(warn) else { return 0 };
        let listening = self.sockets_of(live).filter(|(_, it)| socket_acceptconn(it) == Ok(true));
        let listeners = listening.filter_map(|(_, it)| getsockname(it).ok()?.try_into().ok());
        let review =
            Review { registry: self, live, old, new, connections, listeners: listeners.collect() };
        let cuts = |(number, socket): &(i32, OwnedFd)| review.cut(*number, socket) == Some(true);
        self.sockets_of(live).filter(cuts).count()
    }

    /// Each once, with its number in a process that has it.
    fn sockets_of(&self, live: &Live) -> impl Iterator<Item = (i32, OwnedFd)> {
        let open = |pid: u32| {
            let process = pidfd_open(Pid::from_raw(pid as i32)?, PidfdFlags::empty()).ok()?;
            // In this order, since the pid may have been reused.
            self.is_within(pid, &live.agent).then_some((pid, process))
        };
        let mut seen = FxHashSet::default();
        live.agent.processes().into_iter().filter_map(open).flat_map(move |(pid, process)| {
            let entries = std::fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten();
            let number = |entry: std::fs::DirEntry| {
                let link = entry.path().read_link().ok()?;
                (link.as_os_str().as_bytes().starts_with(b"socket:") && seen.insert(link))
                    .then(|| entry.file_name().to_str()?.parse().ok())?
            };
            let copy = move |number| {
                Some((number, pidfd_getfd(&process, number, PidfdGetfdFlags::empty()).ok()?))
            };
            Vec::from_iter(entries.flatten().filter_map(number)).into_iter().filter_map(copy)
        })
    }
}

fn stops(version: &Version, act: Act) -> bool {
    let attempt = Attempt { act, errno: 0, killed: false, enforced: true, exe: b"" };
    judge(&version.policy, &attempt).stops
}

impl Review<'_> {
    fn cut(&self, number: i32, socket: &OwnedFd) -> Option<bool> {
        let peer = getpeername(socket).ok()??;
        let shut = || rustix::net::shutdown(socket, Shutdown::Both).is_ok();
        if let Ok(name) = SocketAddrUnix::try_from(peer.clone()) {
            // The standard streams may be the caller's, and lead to a log that no entry names.
            let may_be_callers = number <= 2 && self.old.policy.bound().any_unix;
            return Some(!may_be_callers && self.is_lost_socket(socket, &name)? && shut());
        }
        let is_lost = socket_type(socket) == Ok(SocketType::STREAM)
            && self.is_lost_peer(socket, peer.try_into().ok()?)?;
        // This sends a reset, and drops what is unsent.
        Some(is_lost && (rustix::net::connect_unspec(socket).is_ok() || shut()))
    }

    fn is_newly_stopped(&self, act: Act) -> bool {
        stops(self.new, act) && !stops(self.old, act)
    }

    fn is_lost_socket(&self, socket: &OwnedFd, peer: &SocketAddrUnix) -> Option<bool> {
        let name = match (peer.path_bytes(), peer.abstract_name()) {
            (Some(path), _) => fence_policy::resolve(&HostSymlinks, path, true),
            (_, name) => [b"@", name?].concat(),
        };
        let pid = socket_peercred(socket).ok()?.pid.as_raw_pid() as u32;
        let is_own = self.registry.is_within(pid, &self.live.agent);
        let standing = if is_own { PeerKind::Own } else { PeerKind::Stranger };
        Some(self.is_newly_stopped(Act::ConnectUnix { name: &name, standing }))
    }

    fn is_lost_peer(&self, socket: &OwnedFd, peer: SocketAddr) -> Option<bool> {
        let peer = SocketAddr::new(peer.ip().to_canonical(), peer.port());
        let made = self.connections.of(socket);
        let gated = made.filter(|made| made.flags.has(RecordFlags::GATED));
        let peer = gated.map_or(peer, |made| (*made.peer.endpoint()).into());
        let connect = |host, is_own| {
            let standing = if is_own { PeerKind::Own } else { PeerKind::Stranger };
            Act::Connect { peer, host, standing, sent: true }
        };
        if let Some(made) = made {
            let host = made.host.bytes.get(..made.host.length as usize).filter(|it| !it.is_empty());
            let is_own = made.flags.has(RecordFlags::OWN | RecordFlags::NOBODY);
            let act = connect(host.and_then(|host| str::from_utf8(host).ok()), is_own);
            return Some(made.is_lookup == 0 && stops(self.new, act));
        }
        let listener_at = |address: SocketAddr| {
            self.listeners.iter().copied().find(|it| {
                let ip = it.ip().to_canonical();
                it.port() == address.port()
                    && (ip.is_unspecified() || ip == address.ip().to_canonical())
            })
        };
        let local: SocketAddr = getsockname(socket).ok()?.try_into().ok()?;
        let admits = |version: &Version, address| {
            !stops(version, Act::Listen { address })
                && (peer.ip().is_loopback()
                    || !version.policy.match_listen(address).is_local_only())
        };
        if let Some(address) = listener_at(local) {
            return Some(admits(self.old, address) && !admits(self.new, address));
        }
        // Its listener has closed, unless it was opened before the session was attached.
        let every = [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into(), local.ip()];
        let is_open = |version| every.iter().any(|&ip| admits(version, (ip, local.port()).into()));
        let was_accepted = !self.live.is_attached || local.port() < FIRST_EPHEMERAL_PORT;
        if was_accepted && is_open(self.old) && !is_open(self.new) {
            return Some(true);
        }
        // Its host's name is unknown, so it may have been allowed where its address is not.
        let act = connect(None, peer.ip().is_loopback() && listener_at(peer).is_some());
        let is_revoked = self.new.deciding(&act).is_some_and(|change| change.revokes);
        let is_answer = peer.ip().is_loopback() && !self.live.is_attached;
        Some(self.is_newly_stopped(act) || (is_revoked && !is_answer && stops(self.new, act)))
    }
}
