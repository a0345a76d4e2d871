//! The two cases that no address hook sees: data on a connected UDP socket, and a connection to a
//! socket that listens without a `bind`.

use crate::inet::{self, PASS, REFUSE, field};
use crate::kernel::EPERM;
use crate::maps::{self, ASKERS};
use crate::session::{self, Session};
use crate::verifier::verdict;
use aya_ebpf::bindings::bpf_sock;
use aya_ebpf::helpers::generated as helper;
use aya_ebpf::macros::cgroup_skb;
use aya_ebpf::programs::SkBuffContext;
use fence_common::record::RecordFlags;
use fence_common::sockets::SocketState;

const TCP_LISTEN: u32 = 10;

#[cgroup_skb(egress)]
pub fn fence_egress(context: SkBuffContext) -> i32 {
    // SAFETY: it is this run's only call.
    let Some((socket, state)) = (unsafe { session_socket(&context) }) else { return PASS };
    if state.asks != 0 {
        ASKERS.put(&[state.session, field!(socket, src_port).into()], &state.pid);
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

#[cgroup_skb(ingress)]
pub fn fence_ingress(context: SkBuffContext) -> i32 {
    // SAFETY: it is this run's only call.
    match unsafe { session_socket(&context) } {
        Some((socket, state)) if state.mute != 0 && field!(socket, state) == TCP_LISTEN => {
            if Session::by_key(state.session).is_some() {
                REFUSE
            } else {
                PASS
            }
        }
        _ => PASS,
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
