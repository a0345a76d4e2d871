//! Unix sockets. No cgroup hook sees them before Linux 6.7, so they are judged as the call returns.

use crate::kernel::{self, AF_UNIX, Pid, Sock, Task};
use crate::records::Priority;
use crate::scratch::Scratch;
use crate::session::Session;
use crate::stage::Stage;
use crate::verifier::{below, repeat};
use fence_common::automaton::{KernelAction, MatchResult};
use fence_common::maps::{Class, NO_ARGUMENT, SessionFlags, SyscallSpec};
use fence_common::record::{RecordFlags, Subject};

/// Where the name starts in a `sockaddr_un`, and the most that it holds.
const NAME_OFFSET: u32 = 2;
const MAX_NAME: u32 = 108;

/// The size of an `mmsghdr`, and the most of them that one call sends.
const MESSAGE_BYTES: u64 = 64;
const MAX_MESSAGES: u32 = 1024;
const ENOTCONN: u16 = 107;

/// A `connect`, `bind` or send that may have had a unix address.
#[inline(always)]
pub fn addressed(scratch: &mut Scratch, session: &mut Session, call: &SyscallSpec, result: u32) {
    one_address(scratch, session, call.class);
    if call.flags != NO_ARGUMENT && scratch.header.errno == 0 {
        later_messages(scratch, session, result);
    }
}

/// The messages of a `sendmmsg` after its first, of which `sent` went, and the one that failed.
#[inline(never)]
fn later_messages(scratch: &mut Scratch, session: &mut Session, sent: u32) {
    let file = Task::current().file(scratch.arguments[0] as u32);
    if file.is_some_and(|file| file.sock().family() != AF_UNIX) {
        return;
    }
    let unrecorded = sent + u32::from(scratch.notes.is_recorded == 0);
    let tried = (scratch.arguments[2] as u32).min(MAX_MESSAGES).min(unrecorded);
    scratch.arguments[6] = sent.into();
    repeat(tried.saturating_sub(1), |index| {
        scratch.arguments[1] += MESSAGE_BYTES;
        // The kernel does not say why a later message failed.
        let has_failed = u64::from(index + 1) >= scratch.arguments[6];
        scratch.header.errno = if has_failed { ENOTCONN } else { 0 };
        one_address(scratch, session, Class::SEND_MESSAGE);
        true
    });
}

#[inline(never)]
fn one_address(scratch: &mut Scratch, session: &mut Session, class: Class) {
    let [descriptor, second, third, _, fifth, sixth, ..] = scratch.arguments;
    let [address, length] = match class {
        Class::SEND_TO => [fifth, sixth],
        // A `msghdr` starts with the same two.
        Class::SEND_MESSAGE => kernel::read_user(second),
        _ => [second, third],
    };
    let is_connected = class == Class::CONNECT && scratch.header.errno == 0;
    let socket = if is_connected {
        Task::current().file(descriptor as u32).map(|file| file.sock())
    } else {
        None
    };
    if let Some(socket) = socket {
        // Ask the socket, not the string, which another thread could have changed.
        if socket.family() == AF_UNIX && socket.unix_peer().0 != 0 {
            connected(scratch, session, socket);
        }
        return;
    }
    if length as u32 <= NAME_OFFSET || kernel::read_user::<u16>(address) != AF_UNIX {
        return;
    }
    let subject = if class == Class::BIND { Subject::UNIX_BIND } else { Subject::UNIX_CONNECT };
    scratch.begin(session.key, kernel::pid(), subject);
    let (name, length) =
        (address + u64::from(NAME_OFFSET), (length as u32 - NAME_OFFSET).min(MAX_NAME));
    if kernel::read_user::<u8>(name) == 0 {
        kernel::copy_user(scratch.string.as_mut_ptr(), below::<128>(length), name);
        append_abstract(scratch, scratch.string.as_ptr() as u64, length);
    } else {
        scratch.name.length =
            kernel::copy_user_string(scratch.string.as_mut_ptr(), below::<128>(length + 1), name)
                .unwrap_or(0);
        scratch.append_name();
        scratch.header.set_walked::<0>(scratch.name.walked);
    }
    let (table, root) = Stage::of(session.key).unix(session);
    let action = MatchResult(scratch.match_part(table, root)).stranger();
    scratch.end_part::<0>();
    scratch.send(
        session,
        if action == KernelAction::Allow { Priority::Ordinary } else { Priority::Now },
    );
}

#[inline(always)]
fn connected(scratch: &mut Scratch, session: &mut Session, socket: Sock) {
    let action = describe_peer(scratch, session, socket.unix_peer(), socket.peer_pid());
    scratch.trip(action);
    scratch.send(session, Priority::of(action));
}

/// Builds the record of reaching `peer`. `listener` is 0 for a datagram socket.
#[inline(always)]
pub fn describe_peer(
    scratch: &mut Scratch,
    session: &Session,
    peer: Sock,
    listener: Pid,
) -> KernelAction {
    let is_own = is_own_peer(session, peer, listener);
    scratch.begin(session.key, kernel::pid(), Subject::UNIX_CONNECT);
    scratch.flag(RecordFlags::RESOLVED);
    scratch.header.flags.set(RecordFlags::OWN, is_own);
    let path = peer.unix_path();
    if path.dentry.0 == 0 {
        let (address, length) = peer.unix_address();
        append_abstract(
            scratch,
            address + u64::from(NAME_OFFSET),
            length.saturating_sub(NAME_OFFSET),
        );
    } else {
        scratch.append_path(&path);
    }
    let stage = Stage::of(session.key);
    let (table, root) = stage.unix(session);
    let matched = MatchResult(scratch.match_part(table, root));
    scratch.end_part::<0>();
    let is_vouched = scratch.header.flags.has(RecordFlags::OWN)
        && stage.has(session, SessionFlags::REACHES_SELF);
    match scratch.header.flags.has(RecordFlags::UNFINISHED) {
        true => session.strictest(),
        false if is_vouched => matched.vouched(),
        false => matched.stranger(),
    }
}

/// Adds an abstract name, with `@` for the zero byte that it starts with.
#[inline(always)]
fn append_abstract(scratch: &mut Scratch, name: u64, length: u32) {
    scratch.append(name, length.clamp(1, MAX_NAME));
    scratch.set_byte(scratch.part_start, b'@');
}

#[inline(never)]
fn is_own_peer(session: &Session, peer: Sock, listener: Pid) -> bool {
    if listener.0 == 0 {
        // A datagram socket, whose peer is the very socket that was bound.
        return peer.cgroup().is_within(session.key);
    }
    if session.is(SessionFlags::ATTACHED) {
        return listener.task().cgroup().is_within(session.key)
            || (peer.is_listening() && peer.cgroup().is_within(session.key));
    }
    // The process that listened may have forked a server and gone.
    listener.namespace() == Task::current().pid_struct().namespace()
}
