//! What the cgroup hooks keep about sockets.

use crate::automaton::Endpoint;
use crate::maps::Name;
use crate::message::RESOLVER_ADDRESS;
use crate::record::{RecordFlags, Subject};
use bytemuck::{Pod, Zeroable};

/// Words are as they lie in memory, in the network's byte order.
pub const V4_MAPPED: u32 = 0xffffu32.to_be();
pub const RESOLVER: u32 = u32::from_ne_bytes(RESOLVER_ADDRESS);

/// An address in the words that the hooks use, laid out to be read as an [`Endpoint`].
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
pub struct Peer {
    pub words: [u32; 4],
    /// Big-endian, in the first two bytes.
    pub port: u32,
}

impl Peer {
    #[inline(always)]
    pub fn endpoint(&self) -> &Endpoint {
        bytemuck::cast_ref(
            bytemuck::cast_ref::<_, [u8; 20]>(self).first_chunk::<18>().unwrap_or(&[0; 18]),
        )
    }

    #[inline(always)]
    pub fn is_v4(&self) -> bool {
        self.words[0] | self.words[1] == 0 && self.words[2] == V4_MAPPED
    }

    #[inline(always)]
    pub fn is_unspecified(&self) -> bool {
        self.words[3] == 0 && (self.is_v4() || self.words[0] | self.words[1] | self.words[2] == 0)
    }

    #[inline(always)]
    pub fn is_loopback(&self) -> bool {
        match self.is_v4() {
            true => self.words[3] & 0xff == 127,
            false => {
                self.words[0] | self.words[1] | self.words[2] == 0 && self.words[3] == 1u32.to_be()
            }
        }
    }

    #[inline(always)]
    pub fn is_resolver(&self, port: u32) -> bool {
        self.is_v4() && self.words[3] == RESOLVER && self.port == port
    }
}

/// A value of `PENDING`, by thread: a connect, send or bind that is not recorded yet.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Attempt {
    pub peer: Peer,
    pub subject: Subject,
    pub flags: RecordFlags,
    /// The lowest bit is set if the policy forbids or flags it. The rest is that policy's generation.
    pub notable: u32,
}

impl Attempt {
    #[inline(always)]
    pub fn is_notable(&self) -> bool {
        self.notable & 1 != 0
    }

    #[inline(always)]
    pub fn set_notable(&mut self, is_notable: bool) {
        self.notable = self.notable & !1 | u32::from(is_notable);
    }

    #[inline(always)]
    pub fn generation(&self) -> u32 {
        self.notable >> 1
    }
}

/// A value of `CONNECTIONS`: what a socket's last `connect` was allowed by, so that it can be judged
/// again when the policy changes.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Connection {
    pub peer: Peer,
    pub flags: RecordFlags,
    /// It leads to the session's resolver.
    pub is_lookup: u8,
    /// The policy of `generation` forbids it, so its packets are dropped.
    pub is_cut: u8,
    /// Of the amended policy that has last judged it, or 0.
    pub generation: u32,
    /// For a gateway: the process that has connected, with its command and call.
    pub pid: u32,
    pub command: u32,
    pub call: u32,
    /// Empty unless the address was looked up.
    pub host: Name,
}

/// A value of `SOCKETS`: what is known of an IP socket that a session made.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct SocketState {
    pub session: u64,
    /// The process that last gave it an address.
    pub pid: u32,
    /// Which packets to it are dropped while it listens: none, [`Self::MUTE`] or [`Self::LOCAL`].
    pub mute: u8,
    /// 1 if it talks to the session's resolver, and [`Self::GATED`] if to its gateway.
    pub asks: u8,
    /// It is connected to `last`, which is not allowed: sending will be reported, or stopped.
    pub reports: u8,
    pub stops: u8,
    /// The last peer, so that a stream of datagrams is recorded once.
    pub last: Attempt,
    /// The port on which it may listen for every machine, or 0.
    pub padding: u32,
}

impl SocketState {
    pub const GATED: u8 = 2;
    /// All, since it was never bound.
    pub const MUTE: u8 = 1;
    /// Those from other machines, if it is bound to every address.
    pub const LOCAL: u8 = 2;
}
