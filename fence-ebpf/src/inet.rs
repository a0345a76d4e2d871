//! Address rules: the cgroup hooks on making, connecting, binding and sending from IP sockets.

use crate::kernel::{self, AF_INET, AF_INET6, ECONNREFUSED, EPERM, Sock, Task};
use crate::maps::{PENDING, SOCKETS};
use crate::records::{Priority, Small};
use crate::scratch::Scratch;
use crate::session::{self, Session};
use crate::stage::Stage;
use crate::verifier::verdict;
use crate::{connections, gateway, grants, overflows, sidecar};
use aya_ebpf::bindings::{bpf_sock_addr, bpf_sock_tuple};
use aya_ebpf::helpers::generated as helper;
use aya_ebpf::macros::{cgroup_sock, cgroup_sock_addr};
use aya_ebpf::programs::{SockAddrContext, SockContext};
use core::ffi::c_void;
use fence_common::automaton::{Endpoint, KernelAction};
use fence_common::gateway::GATEWAY_ADDRESS;
use fence_common::maps::{Effect, FullTable, SessionFlags};
use fence_common::record::{Header, RecordFlags, Subject};
use fence_common::sockets::{Attempt, Peer, RESOLVER, SocketState, V4_MAPPED};

pub const PASS: i32 = 1;
pub const REFUSE: i32 = 0;

const SOCK_STREAM: u32 = 1;
pub const SOCK_DGRAM: u32 = 2;
const IPPROTO_TCP: u32 = 6;
const IPPROTO_UDP: u32 = 17;
const IPPROTO_MPTCP: u32 = 262;
const DNS_PORT: u32 = 53u16.to_be() as u32;

/// # Safety
/// While the result is in use, the program must use no other reference to that socket's state.
#[inline(always)]
pub unsafe fn socket_state(socket: *mut c_void, create: bool) -> Option<&'static mut SocketState> {
    let map = (&raw const SOCKETS).cast_mut().cast();
    // SAFETY: the verifier checks the map and the socket.
    let state =
        unsafe { helper::bpf_sk_storage_get(map, socket, core::ptr::null_mut(), create.into()) };
    // SAFETY: the value lives as long as the socket, and the caller holds the only reference.
    unsafe { state.cast::<SocketState>().as_mut() }
}

/// The hooks' context. Each field must be read by a load of its own, at a constant offset.
#[derive(Clone, Copy)]
struct Hook(*mut bpf_sock_addr);

macro_rules! field {
    ($context:expr, $($field:tt)+) => {
        // SAFETY: the kernel passes a valid context, and the verifier checks each field.
        unsafe { (&raw const (*$context).$($field)+).read_volatile() }
    };
}
pub(crate) use field;

impl Hook {
    #[inline(always)]
    fn peer4(self) -> Peer {
        Peer { words: [0, 0, V4_MAPPED, field!(self.0, user_ip4)], port: field!(self.0, user_port) }
    }

    #[inline(always)]
    fn peer6(self) -> Peer {
        let words = [
            field!(self.0, user_ip6[0]),
            field!(self.0, user_ip6[1]),
            field!(self.0, user_ip6[2]),
            field!(self.0, user_ip6[3]),
        ];
        Peer { words, port: field!(self.0, user_port) }
    }

    #[inline(always)]
    fn is_datagram(self) -> bool {
        field!(self.0, type_) == SOCK_DGRAM
    }

    /// # Safety
    /// As for [`socket_state`].
    #[inline(always)]
    unsafe fn state(self, create: bool) -> Option<&'static mut SocketState> {
        let socket = field!(self.0, __bindgen_anon_1.sk).cast();
        // SAFETY: the caller holds no other reference.
        unsafe { socket_state(socket, create) }
    }

    #[inline(always)]
    fn set_peer<const IS_V6: bool>(self, peer: &Peer) {
        // SAFETY: as for `field`.
        unsafe {
            if IS_V6 {
                (&raw mut (*self.0).user_ip6[0]).write_volatile(peer.words[0]);
                (&raw mut (*self.0).user_ip6[1]).write_volatile(peer.words[1]);
                (&raw mut (*self.0).user_ip6[2]).write_volatile(peer.words[2]);
                (&raw mut (*self.0).user_ip6[3]).write_volatile(peer.words[3]);
            } else {
                (&raw mut (*self.0).user_ip4).write_volatile(peer.words[3]);
            }
        }
        self.set_port(peer.port);
    }

    #[inline(always)]
    fn set_port(self, port: u32) {
        // SAFETY: as for `field`.
        unsafe { (&raw mut (*self.0).user_port).write_volatile(port) };
    }
}

macro_rules! hooks {
    ($($name:ident($kind:ident) = $handler:ident$(::<$is_v6:literal>)?($peer:ident $(, $more:expr)?);)+) => {$(
        #[cgroup_sock_addr($kind)]
        pub fn $name(context: SockAddrContext) -> i32 {
            let hook = Hook(context.sock_addr);
            verdict($handler$(::<$is_v6>)?(hook, &mut hook.$peer() $(, $more)?))
        }
    )+};
}

hooks! {
    fence_connect4(connect4) = reach::<false>(peer4, false);
    fence_connect6(connect6) = reach::<true>(peer6, false);
    fence_sendmsg4(sendmsg4) = reach::<false>(peer4, true);
    fence_sendmsg6(sendmsg6) = reach::<true>(peer6, true);
    fence_bind4(bind4) = bind(peer4);
    fence_bind6(bind6) = bind(peer6);
    fence_recvmsg4(recvmsg4) = receive::<false>(peer4);
    fence_recvmsg6(recvmsg6) = receive::<true>(peer6);
}

#[cgroup_sock(sock_create)]
pub fn fence_socket(context: SockContext) -> i32 {
    verdict(create(context))
}

/// Only TCP and UDP pass through the address hooks, so no other kind of IP socket may be made.
#[inline(always)]
fn create(context: SockContext) -> i32 {
    let Some(mut session) = Session::current().filter(|_| session::my_turn()) else { return PASS };
    let (kind, protocol) = (field!(context.sock, type_), field!(context.sock, protocol));
    if matches!((kind, protocol), (SOCK_STREAM, IPPROTO_TCP) | (SOCK_DGRAM, IPPROTO_UDP)) {
        // SAFETY: it is this run's only reference.
        let Some(state) = (unsafe { socket_state(context.sock.cast(), true) }) else {
            return refuse_stateless(&session);
        };
        state.session = session.key;
        state.mute = session.is(SessionFlags::MUTES_UNBOUND).into();
        return PASS;
    }
    let stops = session.strictest() == KernelAction::Stop;
    // Go asks for multipath TCP first, and takes plain TCP when that fails.
    if protocol == IPPROTO_MPTCP {
        return if session.is(SessionFlags::ATTACHED) && !stops { PASS } else { REFUSE };
    }
    Small::send(&mut session, kernel::pid(), Subject::RAW_SOCKET, Priority::Now, |record| {
        record.header.errno = if stops { EPERM } else { 0 };
    });
    if stops { REFUSE } else { PASS }
}

/// A socket that cannot be given its state cannot be followed, and its refusal has no record.
#[inline(always)]
fn refuse_stateless(session: &Session) -> i32 {
    overflows::count(session.key, FullTable::Sockets);
    REFUSE
}

/// A `connect`, or with `sends` a datagram that carries its own address.
#[inline(always)]
fn reach<const IS_V6: bool>(hook: Hook, peer: &mut Peer, sends: bool) -> i32 {
    let Some(mut session) = Session::current().filter(|_| session::my_turn()) else { return PASS };
    // SAFETY: its last use is before `listener`, which may find this very socket.
    let Some(state) = (unsafe { hook.state(true) }) else { return refuse_stateless(&session) };
    (state.session, state.pid) = (session.key, kernel::pid());
    if !sends {
        (state.reports, state.stops) = (0, 0);
    }
    let stage = Stage::of(session.key);
    if peer.is_unspecified() {
        // The kernel takes 0.0.0.0 and :: to mean this machine.
        peer.words[3] =
            if peer.is_v4() { u32::from_ne_bytes([127, 0, 0, 1]) } else { 1u32.to_be() };
    }
    let notable = stage.generation() << 1;
    let mut attempt =
        Attempt { peer: *peer, subject: Subject::CONNECT, flags: RecordFlags::NONE, notable };
    if session.rules().resolver_port != 0 && peer.is_resolver(DNS_PORT) {
        (attempt.subject, attempt.peer.port) = (Subject::LOOKUP, session.rules().resolver_port);
        hook.set_port(attempt.peer.port);
        state.asks = 1;
        return pass(hook, &session, stage, &attempt, sends);
    }
    let is_datagram = hook.is_datagram();
    attempt.flags = listener(hook, &session, peer);
    // SAFETY: nothing below looks a socket up.
    let Some(state) = (unsafe { hook.state(true) }) else { return refuse_stateless(&session) };
    let effect = grants::effect_on(session.key, stage, peer);
    let (mut action, mut by_default) = action_on(&session, stage, &mut attempt, effect);
    if is_lookup(&session, stage, &attempt, action) {
        let port = sidecar::resolver_port(session.key);
        // The kernel does not let this hook turn an IPv6 datagram to an IPv4 address.
        if port != 0 && !(IS_V6 && sends) {
            (state.asks, state.last.peer) = (1, *peer);
            attempt.subject = Subject::LOOKUP;
            attempt.peer = Peer { words: [0, 0, V4_MAPPED, RESOLVER], port };
            hook.set_peer::<IS_V6>(&attempt.peer);
            return pass(hook, &session, stage, &attempt, sends);
        }
        attempt.flags.set(RecordFlags::LOOKUP_UNSEEN, true);
    }
    let is_anothers = action != KernelAction::Stop && !attempt.flags.has(RecordFlags::OWN);
    let port = if is_anothers { gateway::port_for(session.key, peer) } else { 0 };
    attempt.flags.set(RecordFlags::GATED, port != 0);
    if port != 0 && is_datagram {
        // QUIC would go round the gateway. Its clients fall back to TCP.
        (action, by_default) = (KernelAction::Stop, true);
    } else if port != 0 {
        state.asks = SocketState::GATED;
        hook.set_peer::<IS_V6>(&Peer {
            words: [0, 0, V4_MAPPED, u32::from_ne_bytes(GATEWAY_ADDRESS)],
            port,
        });
    }
    attempt.set_notable(action != KernelAction::Allow);
    attempt.flags.set(RecordFlags::UNSENT, is_datagram && !sends);

    let is_empty_port = by_default && attempt.flags.has(RecordFlags::NOBODY);
    if is_empty_port || (by_default && attempt.flags.has(RecordFlags::UNSENT)) {
        attempt.set_notable(false);
        if !is_datagram && action == KernelAction::Stop {
            // Not left to the kernel, since a NAT rule or a new listener might still answer.
            report(&mut session, kernel::pid(), &attempt, ECONNREFUSED, u16::MAX);
            // SAFETY: the helper checks the value.
            unsafe { helper::bpf_set_retval(-i32::from(ECONNREFUSED)) };
            return REFUSE;
        }
        if !is_empty_port {
            // Programs connect a UDP socket just to learn a route, so wait for it to send.
            (state.reports, state.stops) = (1, (action == KernelAction::Stop).into());
            state.last = attempt;
            state.last.set_notable(true);
        }
    } else if action == KernelAction::Stop {
        report(&mut session, kernel::pid(), &attempt, EPERM, u16::MAX);
        return REFUSE;
    }
    if !sends {
        await_result(&mut session, &attempt);
    } else if attempt.is_notable() || state.reports != 0 || state.last.peer != *peer {
        report(&mut session, kernel::pid(), &attempt, 0, u16::MAX);
        if state.reports == 0 {
            state.last = attempt;
        }
    }
    pass(hook, &session, stage, &attempt, sends)
}

#[inline(always)]
fn pass(hook: Hook, session: &Session, stage: Stage, attempt: &Attempt, sends: bool) -> i32 {
    let socket = field!(hook.0, __bindgen_anon_1.sk).cast();
    match sends || connections::remember(socket, session.key, stage, attempt) {
        true => PASS,
        false => refuse_stateless(session),
    }
}

/// An attached session has its own `resolv.conf`, so its lookups go to any address. A policy of
/// addresses alone may allow a name server.
#[inline(always)]
fn is_lookup(session: &Session, stage: Stage, attempt: &Attempt, action: KernelAction) -> bool {
    attempt.peer.port == DNS_PORT
        && session.is(SessionFlags::HAS_SIDECARS)
        && !attempt.flags.has(RecordFlags::OWN)
        && (action != KernelAction::Allow || stage.has(session, SessionFlags::NAMES_HOSTS))
}

/// The action on a peer whose name has this effect, and whether it is forbidden only because nothing
/// allows it.
#[inline(always)]
pub fn action_on(
    session: &Session,
    stage: Stage,
    attempt: &mut Attempt,
    effect: Effect,
) -> (KernelAction, bool) {
    let matched = stage.match_connect(session, attempt.peer.endpoint());
    attempt.flags.set(RecordFlags::NAMED, effect == Effect::OPENS);
    let is_own =
        attempt.flags.has(RecordFlags::OWN) && stage.has(session, SessionFlags::REACHES_SELF);
    if effect == Effect::CLOSES {
        (KernelAction::Stop, false)
    } else if is_own || effect == Effect::OPENS {
        (matched.vouched(), false)
    } else {
        (matched.stranger(), matched.stranger() != matched.vouched())
    }
}

/// Who listens at an address: `OWN`, `NOBODY` if it is loopback, or neither for another's socket.
#[inline(never)]
fn listener(hook: Hook, session: &Session, peer: &Peer) -> RecordFlags {
    const CURRENT_NAMESPACE: u64 = u64::MAX;
    let (is_datagram, own) = (hook.is_datagram(), field!(hook.0, __bindgen_anon_1.sk));
    let port = u32::from((field!(own, src_port) as u16).to_be());
    // Source then destination, for addresses and then for ports.
    let mut tuple = [0u32; 9];
    let size = if peer.is_v4() {
        (tuple[1], tuple[2]) = (peer.words[3], peer.port << 16);
        12
    } else {
        (tuple[4], tuple[5], tuple[6]) = (peer.words[0], peer.words[1], peer.words[2]);
        (tuple[7], tuple[8]) = (peer.words[3], peer.port << 16);
        36
    };
    if is_datagram && !peer.is_loopback() {
        // An answer to a connected socket is found only with its source, which here is its destination.
        if peer.is_v4() {
            (tuple[0], tuple[2]) = (tuple[1], tuple[2] | port);
        } else {
            (tuple[0], tuple[1], tuple[2], tuple[3]) = (tuple[4], tuple[5], tuple[6], tuple[7]);
            tuple[8] |= port;
        }
    }
    let (context, tuple) = (hook.0.cast(), tuple.as_mut_ptr().cast::<bpf_sock_tuple>());
    let socket = if is_datagram {
        // SAFETY: the verifier checks the context and the tuple.
        unsafe { helper::bpf_sk_lookup_udp(context, tuple, size, CURRENT_NAMESPACE, 0) }
    } else {
        // SAFETY: as above.
        unsafe { helper::bpf_sk_lookup_tcp(context, tuple, size, CURRENT_NAMESPACE, 0) }
    };
    if socket.is_null() {
        return if peer.is_loopback() { RecordFlags::NOBODY } else { RecordFlags::NONE };
    }
    let sock = Sock(kernel::address_of(socket));
    // SAFETY: the caller has no reference in use.
    let is_own = match unsafe { socket_state(socket.cast(), false) } {
        Some(state) if state.session == session.key => true,
        // It may be from before the attach.
        _ => sock.cgroup().is_within(session.key),
    };
    // SAFETY: the lookup took this reference.
    unsafe { helper::bpf_sk_release(socket.cast()) };
    // A socket that is bound to every address is found for another machine's too.
    let is_here = || {
        peer.is_loopback()
            || Scratch::claim().is_some_and(|mut it| sock.is_beside(peer, &mut it.arguments))
    };
    if is_own && is_here() { RecordFlags::OWN } else { RecordFlags::NONE }
}

#[inline(always)]
fn bind(hook: Hook, address: &mut Peer) -> i32 {
    let Some(mut session) = Session::current().filter(|_| session::my_turn()) else { return PASS };
    if hook.is_datagram() && address.port == 0 && address.is_unspecified() {
        // What sending would do by itself; resolvers ask for it outright.
        return PASS;
    }
    let stage = Stage::of(session.key);
    let matched = stage.match_listen(&session, address.endpoint());
    let (action, is_local) =
        (matched.stranger(), matched.is_local_only() && session.is(SessionFlags::ENFORCING));
    let notable = stage.generation() << 1 | u32::from(action != KernelAction::Allow);
    let attempt =
        Attempt { peer: *address, subject: Subject::LISTEN, flags: RecordFlags::NONE, notable };
    if action == KernelAction::Stop {
        report(&mut session, kernel::pid(), &attempt, EPERM, u16::MAX);
        return REFUSE;
    }
    // SAFETY: it is this run's only reference.
    let Some(state) = (unsafe { hook.state(true) }) else { return refuse_stateless(&session) };
    // It gets a cookie, by which `listened` can tell that it was bound.
    // SAFETY: the verifier checks the context.
    unsafe { helper::bpf_get_socket_cookie(hook.0.cast()) };
    // The bind may yet fail, so it opens no more than its own port.
    let opens = address.is_unspecified() && !is_local;
    let is_open = !is_local && (state.mute == 0 || (opens && address.port == 0));
    (state.session, state.mute) = (session.key, if is_open { 0 } else { SocketState::LOCAL });
    if opens {
        state.padding = u16::from_be(address.port as u16).into();
    }
    await_result(&mut session, &attempt);
    PASS
}

/// Makes the resolver's answers come from where the question was sent to.
#[inline(always)]
fn receive<const IS_V6: bool>(hook: Hook, sender: &mut Peer) -> i32 {
    if sender.words[3] != RESOLVER {
        return PASS;
    }
    let Some(session) = Session::current() else { return PASS };
    if sender.is_resolver(session.rules().resolver_port) {
        hook.set_port(DNS_PORT);
    } else if session.is(SessionFlags::HAS_SIDECARS)
        && sender.is_resolver(sidecar::resolver_port(session.key))
        // SAFETY: it is this run's only reference.
        && let Some(state) = unsafe { hook.state(false) }.filter(|state| state.asks != 0)
    {
        hook.set_peer::<IS_V6>(&state.last.peer);
    }
    PASS
}

#[inline(always)]
fn await_result(session: &mut Session, attempt: &Attempt) {
    if !PENDING.put(&kernel::thread_id(), attempt) {
        // The act is recorded, but not its result.
        overflows::count(session.key, FullTable::Pending);
        report(session, kernel::pid(), attempt, 0, u16::MAX);
    }
}

/// At a syscall's exit, records what a hook let through; false if no hook ran.
#[inline(never)]
pub fn finish(session: &mut Session, call: &Header) -> bool {
    let thread = kernel::thread_id();
    let Some(attempt) = PENDING.get(&thread) else { return false };
    report(session, kernel::pid(), attempt, call.errno, call.syscall);
    PENDING.remove(&thread);
    true
}

#[inline(never)]
pub fn report(session: &mut Session, pid: u32, attempt: &Attempt, errno: u16, syscall: u16) {
    let priority = if attempt.is_notable() { Priority::Now } else { Priority::Ordinary };
    let grant = grants::for_peer(session.key, Stage::of(session.key), &attempt.peer);
    Small::send(session, pid, attempt.subject, priority, |record| {
        (record.header.flags, record.header.errno, record.header.syscall) =
            (attempt.flags, errno, syscall);
        record.header.detail = attempt.generation();
        record.set_peer(attempt.peer.endpoint(), grant.map(|grant| &grant.name));
    });
}

/// `listen` binds a socket that has no address yet, and passes no hook in doing so.
#[inline(never)]
pub fn listened(scratch: &mut Scratch, session: &mut Session) {
    let file =
        Task::current().file(scratch.arguments[0] as u32).filter(|_| scratch.header.errno == 0);
    let Some(socket) = file.map(|file| file.sock()) else { return };
    if !matches!(socket.family(), AF_INET | AF_INET6) {
        return;
    }
    let address = socket.local();
    let stage = Stage::of(session.key);
    let matched = stage.match_listen(session, &address);
    let is_unbound = matched.is_local_only() && !socket.has_cookie();
    let action = if is_unbound { session.strictest() } else { matched.stranger() };
    scratch.begin(session.key, kernel::pid(), Subject::LISTEN);
    scratch.header.detail = stage.generation();
    scratch.header.flags.set(RecordFlags::UNBOUND, is_unbound);
    scratch.append(&raw const address as u64, size_of::<Endpoint>() as u32);
    scratch.end_part::<0>();
    scratch.trip(action);
    scratch.send(session, Priority::of(action));
}
