//! Judging sockets that are open already by a policy that has changed since.

use crate::grants;
use crate::inet::{self, SOCK_DGRAM, field};
use crate::kernel::{self, AF_INET6};
use crate::maps::CONNECTIONS;
use crate::session::Session;
use crate::stage::Stage;
use aya_ebpf::bindings::bpf_sock;
use aya_ebpf::helpers::generated as helper;
use core::ffi::c_void;
use fence_common::automaton::KernelAction;
use fence_common::maps::{Effect, SessionFlags};
use fence_common::record::{RecordFlags, Subject};
use fence_common::sockets::{Attempt, Connection, Peer, SocketState, V4_MAPPED};

/// # Safety
/// While the result is in use, the program must use no other reference to that socket's connection.
#[inline(always)]
pub unsafe fn connection_of(socket: *mut c_void, create: bool) -> Option<&'static mut Connection> {
    let map = (&raw const CONNECTIONS).cast_mut().cast();
    // SAFETY: the verifier checks the map and the socket.
    let found =
        unsafe { helper::bpf_sk_storage_get(map, socket, core::ptr::null_mut(), create.into()) };
    // SAFETY: the value lives as long as the socket, and the caller holds the only reference.
    unsafe { found.cast::<Connection>().as_mut() }
}

/// Notes a `connect` that is let through. The host's name is kept, since a connection may outlast its
/// lookup. False if there is no room.
#[inline(never)]
pub fn remember(socket: *mut c_void, session: u64, stage: Stage, attempt: &Attempt) -> bool {
    // SAFETY: it is this run's only reference.
    let Some(connection) = (unsafe { connection_of(socket, true) }) else { return false };
    (connection.peer, connection.flags) = (attempt.peer, attempt.flags);
    connection.is_lookup = (attempt.subject == Subject::LOOKUP).into();
    (connection.generation, connection.is_cut, connection.host.length) = (0, 0, 0);
    if let Some(grant) = grants::for_peer(session, stage, &attempt.peer) {
        kernel::assign(&mut connection.host, &grant.name);
    }
    true
}

// Every field is read before the choice: the verifier takes no load from a computed offset here.
macro_rules! address {
    ($socket:expr, $v4:ident, $v6:ident) => {{
        let v4 = [0, 0, V4_MAPPED, field!($socket, $v4)];
        let v6 = [
            field!($socket, $v6[0]),
            field!($socket, $v6[1]),
            field!($socket, $v6[2]),
            field!($socket, $v6[3]),
        ];
        if field!($socket, family) == u32::from(AF_INET6) { v6 } else { v4 }
    }};
}

/// For an amended session: whether a socket is connected to a peer that it may no longer reach.
/// A datagram socket is left to `state`, by which each send is reported.
#[inline(never)]
pub fn is_cut(socket: *mut bpf_sock, state: &mut SocketState, stage: Stage) -> bool {
    // SAFETY: it is this run's only reference.
    let Some(connection) = (unsafe { connection_of(socket.cast(), false) }) else { return false };
    let (generation, port) = (stage.generation(), u32::from(field!(socket, dst_port)));
    if connection.generation == generation || port == 0 {
        return connection.is_cut != 0 && port != 0;
    }
    let Some(session) = Session::by_key(state.session) else { return false };
    let is_gated = connection.flags.has(RecordFlags::GATED);
    let is_datagram = field!(socket, type_) == SOCK_DGRAM;
    let peer = match is_gated && !is_datagram {
        true => connection.peer,
        false => Peer { words: address!(socket, dst_ip4, dst_ip6), port },
    };
    let mut attempt = Attempt {
        peer,
        subject: Subject::CONNECT,
        flags: RecordFlags::NONE,
        notable: generation << 1,
    };
    let mut effect = Effect::NAMES;
    // A datagram socket keeps its old peer if a later `connect` fails.
    if connection.peer == peer {
        if connection.is_lookup != 0 {
            connection.generation = generation;
            return false;
        }
        // Whoever has bound an empty port since is likely to be the session itself.
        let is_own = connection.flags.has(RecordFlags::OWN | RecordFlags::NOBODY);
        attempt.flags.set(RecordFlags::OWN, is_own);
        if connection.host.length != 0 {
            effect = stage.effect_on(&connection.host, peer.port);
        }
    }
    let (action, _) = inet::action_on(&session, stage, &mut attempt, effect);
    let stops = action == KernelAction::Stop;
    if is_datagram && is_gated {
        // It stays refused.
    } else if is_datagram {
        attempt.set_notable(true);
        state.last = attempt;
        (state.reports, state.stops) = ((action != KernelAction::Allow).into(), stops.into());
    } else {
        connection.is_cut = stops.into();
    }
    connection.generation = generation;
    connection.is_cut != 0
}

/// For an amended session: which packets to a listener are dropped, as [`SocketState::mute`].
#[inline(never)]
pub fn muting(socket: *mut bpf_sock, state: &SocketState, stage: Stage) -> u8 {
    let Some(session) = Session::by_key(state.session) else { return 0 };
    let port = u32::from((field!(socket, src_port) as u16).to_be());
    let address = Peer { words: address!(socket, src_ip4, src_ip6), port };
    let matched = stage.match_listen(&session, address.endpoint());
    let is_local = matched.is_local_only() && session.is(SessionFlags::ENFORCING);
    if matched.stranger() == KernelAction::Stop || (is_local && state.mute == SocketState::MUTE) {
        SocketState::MUTE
    } else if is_local {
        SocketState::LOCAL
    } else {
        0
    }
}
