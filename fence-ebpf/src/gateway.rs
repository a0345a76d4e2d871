//! Turning connections to a session's gateway, and recording what that reports.

use crate::inet::field;
use crate::maps::{GATES, HOSTS, ORIGINS, PROCESSES};
use crate::records::Priority;
use crate::scratch::{MAX_STRING, Scratch};
use crate::session::Session;
use crate::verifier::{below, opaque};
use crate::{connections, kernel};
use aya_ebpf::bindings::bpf_sock;
use fence_common::gateway::{DIRECT, OriginKey};
use fence_common::maps::GrantKey;
use fence_common::message::Topic;
use fence_common::record::{RecordFlags, Subject};
use fence_common::sockets::{Peer, SocketState};

const TCP_SYN_SENT: u32 = 2;

/// The gateway's port if this peer is its business, or else 0.
#[inline(never)]
pub fn port_for(session: u64, peer: &Peer) -> u32 {
    let Some(gate) = GATES.get(&session) else { return 0 };
    // Without a branch for each, which the verifier would follow through all that comes after.
    let differs = |port: &u16| ((u32::from(*port) ^ peer.port & 0xffff) + 0xffff) >> 16;
    if opaque(gate.ports.iter().fold(1, |all, port| all & differs(port)).into()) != 0 {
        return 0;
    }
    let mut key = GrantKey { session, peer: *peer.endpoint(), padding: [DIRECT, 0, 0, 0, 0, 0] };
    key.peer.port = [0; 2];
    let is_direct = HOSTS.get(&key).is_some_and(|mark| mark.expires > kernel::now());
    if is_direct { 0 } else { gate.port }
}

/// As a connection's first packet leaves, since only then has it a port.
#[inline(never)]
pub fn note_origin(socket: *mut bpf_sock, state: &SocketState) {
    if field!(socket, state) != TCP_SYN_SENT {
        return;
    }
    // SAFETY: it is this run's only reference.
    let connection = unsafe { connections::connection_of(socket.cast(), false) };
    let Some(connection) = connection.filter(|it| it.flags.has(RecordFlags::GATED)) else { return };
    connection.pid = state.pid;
    if let Some(process) = PROCESSES.get(&state.pid) {
        (connection.command, connection.call) = (process.command, process.call);
    }
    let (address, port) = (field!(socket, src_ip4).to_ne_bytes(), field!(socket, src_port));
    ORIGINS.put(&OriginKey { session: state.session, address, port }, connection);
}

#[inline(always)]
pub fn is_sender(session: u64) -> bool {
    GATES.get(&session).is_some_and(|gate| gate.cgroup == kernel::cgroup_id())
}

#[inline(never)]
pub fn receive(scratch: &mut Scratch, session: &mut Session) {
    let message = &scratch.message;
    if message.topic == Topic::ACCEPTED {
        let [.., a, b, c, d] = message.peer.address;
        ORIGINS.remove(&OriginKey {
            session: session.key,
            address: [a, b, c, d],
            port: message.number,
        });
    } else if message.topic == Topic::REQUEST {
        let priority = if message.padding[0] == 0 { Priority::Ordinary } else { Priority::Now };
        let length = below::<{ 2 * MAX_STRING }>(message.name.length);
        // SAFETY: the name has more than eight bytes.
        let text = unsafe { message.name.bytes.as_ptr().cast::<u64>().read_unaligned() };
        (scratch.header.syscall, scratch.header.errno) = (u16::MAX, 0);
        scratch.begin(session.key, scratch.message.number, Subject::REQUEST);
        scratch.header.detail = scratch.message.effect.0;
        kernel::copy_user(scratch.at(scratch.length), length, text);
        scratch.length += length as u32;
        scratch.end_part::<0>();
        scratch.send(session, priority);
    }
}
