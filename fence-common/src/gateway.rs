//! How a session's connections find their way to its gateway, and how that learns where they were bound.

use bytemuck::{Pod, Zeroable};

/// Where a gateway listens.
pub const GATEWAY_ADDRESS: [u8; 4] = [127, 70, 69, 79];
pub const MAX_GATED_PORTS: usize = 16;
/// In a `GrantKey`'s first byte of padding: no host of the gateway's has this address.
pub const DIRECT: u8 = 1;

/// A value of `GATES`, by session. A TCP connection to one of these ports goes to the gateway, unless
/// the resolver has marked its address as [`DIRECT`].
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Gate {
    /// The gateway's, from which alone requests are reported.
    pub cgroup: u64,
    /// The gateway's. All are in the network's byte order.
    pub port: u32,
    pub padding: u32,
    /// Filled up with zeros.
    pub ports: [u16; MAX_GATED_PORTS],
}

/// A key of `ORIGINS`, whose values are the `Connection`s that a gateway has yet to accept.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct OriginKey {
    pub session: u64,
    /// The client's.
    pub address: [u8; 4],
    pub port: u32,
}
