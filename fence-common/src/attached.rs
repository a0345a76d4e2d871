//! What the programs and the daemon keep about attached sessions alone.

use crate::maps::{ProcessFlags, template_key};
use bytemuck::{Pod, Zeroable};

pub const MAX_RESOLVERS: u32 = 16_384;
pub const MAX_WAITERS: u32 = 16_384;

/// A value of `ATTACHMENTS`, by session.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Attachment {
    /// In nanoseconds since boot. A process that started its program earlier is the agent's.
    pub since: u64,
    /// The id of the cgroup of its resolvers, from which alone messages are taken.
    pub sidecars: u64,
}

/// A key of `RESOLVERS`, and a value of `WAITERS`: one of a session's network namespaces.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
pub struct Network {
    pub session: u64,
    /// The namespace's inode.
    pub namespace: u32,
    /// In `WAITERS`, the subject of its record, once the process has been sent SIGSTOP. Else 0.
    pub stopped_for: u32,
}

/// A value of `RESOLVERS`.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Resolver {
    /// Big-endian; 0 if the namespace gets none.
    pub port: u32,
    pub pid: u32,
}

/// A value of `MARKS`, by pid: what a process outside every session would be on entering one.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Mark {
    /// In nanoseconds since boot.
    pub time: u64,
    /// These two tell it from a later process with that pid.
    pub execs: u64,
    pub program: u64,
    pub flags: ProcessFlags,
    /// As [`crate::maps::Process::padding`].
    pub origin: u32,
}

pub const PATH_HASH_START: u64 = 0xcbf2_9ce4_8422_2325;

/// A step of FNV-1a.
#[inline(always)]
pub const fn hash_path_byte(hash: u64, byte: u8) -> u64 {
    (hash ^ byte as u64).wrapping_mul(0x100_0000_01b3)
}

/// The key in `SESSIONS` of the rules that the cgroup with this hash of its path starts from. No
/// other key is as high as `followed_key(0)`.
#[inline(always)]
pub const fn followed_key(path_hash: u64) -> u64 {
    template_key(0) | 1 << 62 | path_hash >> 2
}
