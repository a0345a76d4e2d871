//! The cases that no address hook sees: data on a connected UDP socket, a packet with a route of its
//! own, a connection to a listener that is not open to all, and a socket that is older than a revoke.

use crate::inet::{self, PASS, REFUSE, field};
use crate::kernel::EPERM;
use crate::maps::{self, ASKERS};
use crate::records::{Priority, Small};
use crate::session::{self, Session};
use crate::stage::Stage;
use crate::verifier::verdict;
use crate::{connections, gateway};
use aya_ebpf::bindings::bpf_sock;
use aya_ebpf::helpers::generated as helper;
use aya_ebpf::macros::cgroup_skb;
use aya_ebpf::programs::SkBuffContext;
use fence_common::maps::SessionFlags;
use fence_common::record::{RecordFlags, Subject};
use fence_common::sockets::{Peer, SocketState};

const CONNECTED: u32 = 1;
const TCP_CLOSE: u32 = 7;
const TCP_LISTEN: u32 = 10;
/// The number of that device, in every network namespace.
const LOOPBACK: u32 = 1;

#[cgroup_skb(egress)]
pub fn fence_egress(context: SkBuffContext) -> i32 {
    // SAFETY: it is this run's only call.
    let Some((socket, state)) = (unsafe { session_socket(&context) }) else { return PASS };
    if has_own_route(&context) {
        return verdict(refuse_route(state));
    }
    if state.asks == SocketState::GATED {
        gateway::note_origin(socket, state);
    } else if state.asks != 0 {
        ASKERS.put(&[state.session, field!(socket, src_port).into()], &state.pid);
    }
    let stage = Stage::of(state.session);
    if stage.is_amended() && connections::is_cut(socket, state, stage) {
        // A closed socket sends only the reset that tells its peer.
        return verdict(if field!(socket, state) == TCP_CLOSE { PASS } else { REFUSE });
    }
    if state.reports == 0 {
        return PASS;
    }
    let Some(mut session) = Session::by_key(state.session) else { return PASS };
    let stops = state.stops != 0;
    state.last.flags.set(RecordFlags::UNSENT, false);
    inet::report(&mut session, state.pid, &state.last, if stops { EPERM } else { 0 }, u16::MAX);
    state.reports = state.stops;
    verdict(if stops { REFUSE } else { PASS })
}

/// A source route or routing header takes a packet to an address that no hook has judged. seccomp
/// refuses the socket options, but cannot see the same in a message's control data.
#[inline(always)]
fn has_own_route(context: &SkBuffContext) -> bool {
    const IPV4_WITHOUT_OPTIONS: u8 = 0x45;
    const CIPSO: u8 = 0x86;
    const ROUTING_HEADER: u8 = 43;
    const DESTINATION_OPTIONS: u8 = 60;
    // The first option of IPv4 is its 21st byte. With TCP's or UDP's header, no packet is shorter.
    let Ok(header) = context.load::<[u8; 21]>(0) else { return false };
    match header[0] >> 4 {
        // The kernel adds a CIPSO label itself, on networks that have them.
        4 => header[0] != IPV4_WITHOUT_OPTIONS && header[20] != CIPSO,
        _ => matches!(header[6], ROUTING_HEADER | DESTINATION_OPTIONS),
    }
}

#[inline(always)]
fn refuse_route(state: &SocketState) -> i32 {
    let Some(mut session) = Session::by_key(state.session) else { return PASS };
    let stops = !session.is(SessionFlags::ATTACHED) || session.is(SessionFlags::ENFORCING);
    Small::send(&mut session, state.pid, Subject::RAW_SOCKET, Priority::Now, |record| {
        record.header.errno = if stops { EPERM } else { 0 };
    });
    if stops { REFUSE } else { PASS }
}

#[cgroup_skb(ingress)]
pub fn fence_ingress(context: SkBuffContext) -> i32 {
    // SAFETY: it is this run's only call.
    let Some((socket, state)) = (unsafe { session_socket(&context) }) else { return PASS };
    let listens = field!(socket, state) == TCP_LISTEN;
    let stage = Stage::of(state.session);
    let is_unwanted = match state.mute {
        _ if stage.is_amended() => is_revoked(&context, socket, state, stage),
        SocketState::MUTE => listens,
        SocketState::LOCAL if field!(context.skb.skb, ingress_ifindex) == LOOPBACK => false,
        SocketState::LOCAL if field!(socket, src_ip4) != 0 => false,
        SocketState::LOCAL if field!(socket, src_port) == state.padding => false,
        SocketState::LOCAL if field!(socket, type_) == inet::SOCK_DGRAM => {
            field!(socket, state) != CONNECTED && !is_from(&context, &state.last.peer)
        }
        SocketState::LOCAL => listens,
        _ => false,
    };
    verdict(if is_unwanted && Session::by_key(state.session).is_some() { REFUSE } else { PASS })
}

/// For an amended session, whose sockets may have been opened under another policy.
#[inline(always)]
fn is_revoked(
    context: &SkBuffContext,
    socket: *mut bpf_sock,
    state: &mut SocketState,
    stage: Stage,
) -> bool {
    let is_local = field!(context.skb.skb, ingress_ifindex) == LOOPBACK;
    let is_datagram = field!(socket, type_) == inet::SOCK_DGRAM;
    if field!(socket, dst_port) != 0 {
        return connections::is_cut(socket, state, stage) || (is_datagram && state.stops != 0);
    }
    let is_answer = || (is_local && state.asks != 0) || is_from(context, &state.last.peer);
    if is_datagram && (state.mute == SocketState::MUTE || is_answer()) {
        return false;
    }
    match connections::muting(socket, state, stage) {
        SocketState::LOCAL => !is_local,
        muting => muting == SocketState::MUTE,
    }
}

/// A datagram socket still gets answers from the last peer that it was allowed to send to.
#[inline(always)]
fn is_from(context: &SkBuffContext, peer: &Peer) -> bool {
    let Ok(header) = context.load::<[u32; 6]>(0) else { return false };
    let [a, b, c, d] = peer.words;
    peer.port != 0
        && match header[0].to_ne_bytes()[0] >> 4 {
            4 => peer.is_v4() && header[3] == d,
            _ => (header[2] ^ a) | (header[3] ^ b) | (header[4] ^ c) | (header[5] ^ d) == 0,
        }
}

/// # Safety
/// A run of a program may call this once.
#[inline(always)]
unsafe fn session_socket(
    context: &SkBuffContext,
) -> Option<(*mut bpf_sock, &'static mut SocketState)> {
    let socket = field!(context.skb.skb, __bindgen_anon_2.sk);
    if socket.is_null() {
        return None;
    }
    // SAFETY: the verifier checks the socket.
    let socket = unsafe { helper::bpf_sk_fullsock(socket) };
    if socket.is_null() {
        return None;
    }
    // SAFETY: it is this run's only reference.
    let state = unsafe { inet::socket_state(socket.cast(), false) }?;
    session::in_force(maps::control()?).then_some((socket, state))
}
