//! The table-driven automaton (DFA) behind every rule: paths, addresses, programs and arguments.
//!
//! A policy compiles to one array of 32-bit cells, which user space and the kernel both read
//! through [`step`]. The states are interleaved (a "double array"): the edge of state `s` on
//! symbol `c` is the cell at `s + c`, if that cell is labelled `c`.

use bytemuck::{Pod, Zeroable};

// The released names.
#[doc(hidden)]
pub use {DfaTable as Cells, KernelAction as Stance, MatchResult as Ruling};

/// The symbol of the edge that a state takes when it has none for a byte. Every state has one.
pub const OTHERWISE: u32 = 256;
/// The symbol of the cell that holds a state's result. Every state has one.
pub const VALUE: u32 = 257;

const PAYLOAD_BITS: u32 = 23;
pub const PAYLOAD_MASK: u32 = (1 << PAYLOAD_BITS) - 1;
/// Set in a state from which no input can change the value, so that a reader may stop early.
pub const SETTLED: u32 = 1 << 22;
/// The most cells that a table can address.
pub const MAX_CELLS: u32 = SETTLED;

/// A compiled table, wherever it is kept.
pub trait DfaTable {
    /// The cell at `index`, or 0 past the end.
    fn cell(&self, index: u32) -> u32;
}

impl DfaTable for [u32] {
    fn cell(&self, index: u32) -> u32 {
        self.get(index as usize).copied().unwrap_or(0)
    }
}

/// Where each automaton of a table starts.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Roots {
    /// Reads a resolved absolute path; gives a [`MatchResult`].
    pub paths: u32,
    /// Reads an [`Endpoint`]; gives a [`MatchResult`].
    pub connect: u32,
    /// Reads an [`Endpoint`]; gives a [`MatchResult`].
    pub listen: u32,
    /// Reads a unix socket's resolved path, or `@` and an abstract name; gives a [`MatchResult`].
    pub unix: u32,
    /// Reads a program's absolute path; gives the index of a list of [`crate::command::Term`]s.
    pub programs: u32,
    /// Reads one argument; gives the index of the list of words that it matches.
    pub words: u32,
}

/// The cell for an edge on `symbol`, or for a [`VALUE`].
pub const fn pack(symbol: u32, payload: u32) -> u32 {
    ((symbol + 1) << PAYLOAD_BITS) | (payload & PAYLOAD_MASK)
}

#[inline(always)]
pub fn step<T: DfaTable + ?Sized>(table: &T, state: u32, byte: u8) -> u32 {
    let base = state & !SETTLED;
    let edge = table.cell(base + u32::from(byte));
    if edge >> PAYLOAD_BITS == u32::from(byte) + 1 {
        edge & PAYLOAD_MASK
    } else {
        table.cell(base + OTHERWISE) & PAYLOAD_MASK
    }
}

#[inline(always)]
pub fn value<T: DfaTable + ?Sized>(table: &T, state: u32) -> u32 {
    table.cell((state & !SETTLED) + VALUE) & PAYLOAD_MASK
}

#[inline(always)]
pub const fn is_settled(state: u32) -> bool {
    state & SETTLED != 0
}

/// The state after all of `input`.
pub fn run<T: DfaTable + ?Sized>(table: &T, mut state: u32, input: &[u8]) -> u32 {
    for &byte in input {
        if is_settled(state) {
            break;
        }
        state = step(table, state, byte);
    }
    state
}

/// What the kernel does about an act. The session's mode is already taken into account.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum KernelAction {
    Allow = 1,
    /// Let it happen, and record it on the ring that a flood cannot fill.
    Report = 2,
    /// Refuse it, or kill the caller if it has happened. Zero, so that an empty table stops all.
    Stop = 0,
}

/// The value of a path or address: three actions for the kernel, and a class by which user space
/// finds the rules behind them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MatchResult(pub u32);

impl MatchResult {
    pub const MAX_CLASSES: u32 = 1 << (PAYLOAD_BITS - 6);

    pub const fn for_path(
        read: KernelAction,
        write: KernelAction,
        rename: KernelAction,
        class: u32,
    ) -> Self {
        Self(read as u32 | (write as u32) << 2 | (rename as u32) << 4 | class << 6)
    }

    /// The bits of a path's class that say that a deny rule stops reading, writing and renaming it.
    pub const DENIES: [u32; 3] = [1 << 0, 1 << 2, 1 << 5];

    /// Whether a deny rule stops reading the path, and not just the lack of an allow entry.
    pub const fn denies_read(self) -> bool {
        self.class() & Self::DENIES[0] != 0
    }

    pub const fn denies_write(self) -> bool {
        self.denies_read() || self.class() & Self::DENIES[1] != 0
    }

    pub const fn denies_rename(self) -> bool {
        self.denies_write() || self.class() & Self::DENIES[2] != 0
    }

    /// The bit of a path's class that says that an entry such as `~/a/b/` lies below it.
    pub const ABOVE_ALLOWED_FOLDER: u32 = 1 << 11;

    /// Whether it may be made as a folder, though nothing else may be done to it.
    pub const fn leads_to_allowed_folder(self) -> bool {
        self.class() & Self::ABOVE_ALLOWED_FOLDER != 0 && !self.denies_write()
    }

    /// The bits of an address's class that say that it may be listened on: for all, or for this machine.
    pub const ALLOWED: u32 = 1 << 7;
    pub const PRIVATE: u32 = 1 << 9;

    /// For a listener that is not refused: whether it is open to this machine alone.
    pub const fn is_local_only(self) -> bool {
        self.class() & (Self::ALLOWED | Self::PRIVATE) == Self::PRIVATE
    }

    pub const fn for_peer(stranger: KernelAction, vouched: KernelAction, class: u32) -> Self {
        Self::for_path(stranger, vouched, KernelAction::Stop, class)
    }

    #[inline(always)]
    const fn slot(self, slot: u32) -> KernelAction {
        match (self.0 >> (2 * slot)) & 3 {
            1 => KernelAction::Allow,
            2 => KernelAction::Report,
            _ => KernelAction::Stop,
        }
    }

    #[inline(always)]
    pub const fn read(self) -> KernelAction {
        self.slot(0)
    }

    #[inline(always)]
    pub const fn write(self) -> KernelAction {
        self.slot(1)
    }

    /// As [`Self::write`], but a folder above a denied path may not be renamed either.
    #[inline(always)]
    pub const fn rename(self) -> KernelAction {
        self.slot(2)
    }

    /// The action on an address that only the rules on addresses apply to.
    #[inline(always)]
    pub const fn stranger(self) -> KernelAction {
        self.slot(0)
    }

    /// The action on an address that is the session's own or an allowed host name's.
    #[inline(always)]
    pub const fn vouched(self) -> KernelAction {
        self.slot(1)
    }

    pub const fn class(self) -> u32 {
        self.0 >> 6
    }
}

/// An IP address and port as the automata read them: IPv4 as `::ffff:a.b.c.d`, all big-endian.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Endpoint {
    pub address: [u8; 16],
    pub port: [u8; 2],
}

impl From<core::net::SocketAddr> for Endpoint {
    fn from(peer: core::net::SocketAddr) -> Self {
        let address = match peer.ip() {
            core::net::IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            core::net::IpAddr::V6(ip) => ip,
        };
        Self { address: address.octets(), port: peer.port().to_be_bytes() }
    }
}

impl From<Endpoint> for core::net::SocketAddr {
    fn from(endpoint: Endpoint) -> Self {
        let ip = core::net::Ipv6Addr::from(endpoint.address).to_canonical();
        Self::new(ip, u16::from_be_bytes(endpoint.port))
    }
}
