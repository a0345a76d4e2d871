//! Judging a connect or a datagram by the unix socket that it has reached.

use crate::kernel::{Sock, Task};
use crate::scratch::Scratch;
use crate::session::Session;
use crate::unix;
use fence_common::automaton::KernelAction;

#[inline(always)]
pub fn reach(scratch: &mut Scratch, session: &Session, peer: Sock) -> bool {
    scratch.notes.lengths = [0; 2];
    // Only a pair of sockets has no name, and a rule has no way to speak of it.
    // The socket that takes core dumps is the kernel's choice.
    peer.has_unix_address()
        && !Task::current().is_dumping_core()
        && unix::describe_peer(scratch, session, peer, peer.peer_pid()) == KernelAction::Stop
}
