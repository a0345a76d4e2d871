//! The pinned maps, which pass from one daemon to the next.

use fence_common::sockets::{Attempt, Connection, SocketState};

use aya_ebpf::bindings::{BPF_F_MMAPABLE, BPF_F_NO_PREALLOC};
use aya_ebpf::helpers::generated as helper;
use aya_ebpf::macros::{btf_map, map};
use aya_ebpf::{btf_maps, maps};
use core::ffi::c_void;
use fence_common::amended::Amended;
use fence_common::attached::*;
use fence_common::automaton::MAX_CELLS;
use fence_common::gateway::{Gate, OriginKey};
use fence_common::maps::*;

/// For what the kernel can see is forbidden or refused, and for processes and commands.
#[map]
pub static URGENT: maps::RingBuf = maps::RingBuf::with_byte_size(4096, 0);
/// For the rest. The daemon sets the size of both.
#[map]
pub static BULK: maps::RingBuf = maps::RingBuf::with_byte_size(4096, 0);

#[map]
pub static CONTROL: maps::Array<Control> = maps::Array::with_max_entries(1, BPF_F_MMAPABLE);
/// Every live session's compiled policy, two cells to an entry since entries are 8 bytes apart.
#[map]
pub static CELLS: maps::Array<[u32; 2]> =
    maps::Array::with_max_entries(MAX_CELLS / 2, BPF_F_MMAPABLE);
/// The cells after those.
#[map]
pub static PAGES: Hash<u32, Page> = Hash::new(MAX_PAGES, BPF_F_NO_PREALLOC);

#[map]
pub static SESSIONS: Hash<u64, SessionRules> = Hash::new(MAX_SESSIONS, 0);
/// By session, for those that have had a grant or a revoke.
#[map]
pub static AMENDED: Hash<u64, Amended> = Hash::new(MAX_SESSIONS, BPF_F_NO_PREALLOC);
#[map]
pub static PROCESSES: Hash<u32, Process> = Hash::new(MAX_PROCESSES, 0);
#[map]
pub static SHELLS: Hash<u32, Shell> = Hash::new(4096, BPF_F_NO_PREALLOC);
/// By thread: an allowed `connect` or `bind` whose result is not known yet.
#[map]
pub static PENDING: Hash<u32, Attempt> = Hash::new(4096, 0);
/// The threads whose current event the outgoing generation has handled.
#[map]
pub static HANDLED: Hash<u32, u32> = Hash::new(4096, 0);
/// The grants. Each resolver keeps to its share, and the daemon removes a session's at its end.
#[map]
pub static HOSTS: Hash<GrantKey, Grant> = Hash::new(MAX_GRANTS, BPF_F_NO_PREALLOC);
/// The grants that the first release's programs made.
#[map]
pub static GRANTS: Hash<GrantKey, Grant> = Hash::new(16_384, BPF_F_NO_PREALLOC);
/// By session, for those for which a table has had no room.
#[map]
pub static OVERFLOWS: Hash<u64, Overflows> = Hash::new(2 * MAX_SESSIONS, BPF_F_NO_PREALLOC);
/// By session and source port: the process that sent a query to the resolver. One session has
/// too few ephemeral ports to fill it.
#[map]
pub static ASKERS: Hash<[u64; 2], u32> = Hash::lru(32_768);
#[map]
pub static GATES: Hash<u64, Gate> = Hash::new(MAX_SESSIONS, BPF_F_NO_PREALLOC);
/// An entry lasts from a connection's first packet until the gateway accepts it.
#[map]
pub static ORIGINS: Hash<OriginKey, Connection> = Hash::lru(4096);
#[map]
pub static ATTACHMENTS: Hash<u64, Attachment> = Hash::new(MAX_SESSIONS, BPF_F_NO_PREALLOC);
#[map]
pub static RESOLVERS: Hash<Network, Resolver> = Hash::new(MAX_RESOLVERS, BPF_F_NO_PREALLOC);
/// By pid: the processes that are stopped until the daemon has served their network namespace.
#[map]
pub static WAITERS: Hash<u32, Network> = Hash::new(MAX_WAITERS, BPF_F_NO_PREALLOC);
/// The pid of a daemon that would let them go on, or 0.
#[map]
pub static DAEMON: maps::Array<u32> = maps::Array::with_max_entries(1, 0);
#[btf_map]
pub static SOCKETS: btf_maps::SkStorage<SocketState> = btf_maps::SkStorage::new();
#[btf_map]
pub static CONNECTIONS: btf_maps::SkStorage<Connection> = btf_maps::SkStorage::new();

/// A hash map whose values can be changed in place.
#[repr(C)]
pub union Hash<K, V> {
    plain: core::mem::ManuallyDrop<maps::HashMap<K, V>>,
    lru: core::mem::ManuallyDrop<maps::LruHashMap<K, V>>,
}

impl<K, V> Hash<K, V> {
    const fn new(entries: u32, flags: u32) -> Self {
        Self {
            plain: core::mem::ManuallyDrop::new(maps::HashMap::with_max_entries(entries, flags)),
        }
    }

    /// When it is full, the entry that was used longest ago goes.
    pub const fn lru(entries: u32) -> Self {
        Self { lru: core::mem::ManuallyDrop::new(maps::LruHashMap::with_max_entries(entries, 0)) }
    }

    #[inline(always)]
    fn address(&self) -> *mut c_void {
        core::ptr::from_ref(self).cast_mut().cast()
    }

    /// Null if there is none. The memory stays valid until the program returns, even if the entry
    /// is removed, but other CPUs may change it meanwhile.
    #[inline(always)]
    pub fn pointer(&self, key: &K) -> *mut V {
        // SAFETY: the verifier checks the map and the key.
        unsafe { helper::bpf_map_lookup_elem(self.address(), core::ptr::from_ref(key).cast()) }
            .cast()
    }

    #[inline(always)]
    pub fn get(&self, key: &K) -> Option<&V> {
        // SAFETY: see `pointer`. Values are plain integers, and `get_mut`'s callers keep clear of this.
        unsafe { self.pointer(key).as_ref() }
    }

    /// # Safety
    /// While the result is in use, the program must use no other reference to that entry.
    #[inline(always)]
    #[expect(
        clippy::mut_from_ref,
        reason = "the value is the kernel's, and `self` only names the map"
    )]
    pub unsafe fn get_mut(&self, key: &K) -> Option<&mut V> {
        // SAFETY: see `pointer`; the caller holds the only reference.
        unsafe { self.pointer(key).as_mut() }
    }

    /// False if the map is full.
    #[inline(always)]
    pub fn put(&self, key: &K, value: &V) -> bool {
        let (key, value) = (core::ptr::from_ref(key).cast(), core::ptr::from_ref(value).cast());
        // SAFETY: the verifier checks the map, the key and the value.
        unsafe { helper::bpf_map_update_elem(self.address(), key, value, 0) == 0 }
    }

    /// False if it was not there.
    #[inline(always)]
    pub fn remove(&self, key: &K) -> bool {
        // SAFETY: the verifier checks the map and the key.
        unsafe { helper::bpf_map_delete_elem(self.address(), core::ptr::from_ref(key).cast()) == 0 }
    }
}

#[inline(always)]
pub fn control() -> Option<&'static Control> {
    CONTROL.get(0)
}
