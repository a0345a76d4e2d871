//! The policy of a session that has had a grant or a revoke.
//!
//! Its `SessionRules` stay as they are, since the programs count in them. The amended automata are
//! cells of their own, which never change, and one store in `AMENDED` switches to them. They begin
//! with a cell that is not used and a [`Stage`] for now and for after each of the next expiries, so
//! that a change ends on time without the daemon.

use crate::automaton::MatchResult;
use crate::maps::{Effect, SessionFlags};
use bytemuck::{Pod, Zeroable};

/// The last has no end.
pub const MAX_STAGES: u32 = 4;
pub const STAGE_CELLS: u32 = (size_of::<Stage>() / 4) as u32;

/// A value of `AMENDED`, by session.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Amended {
    /// The low half of the session's key, and below that the first cell. The kernel may give a
    /// value's memory to another session while a program that was preempted still points to it.
    pub pointer: u64,
    /// In cells, for the next daemon to know.
    pub length: u32,
    pub padding: u32,
}

impl Amended {
    pub const fn new(session: u64, start: u32, length: u32) -> Self {
        Self { pointer: session << 32 | start as u64, length, padding: 0 }
    }

    pub const fn start(&self) -> u32 {
        self.pointer as u32
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Stage {
    /// In nanoseconds since boot, the low half first.
    pub until: [u32; 2],
    /// Never 0, which is that of the policy that the session started with.
    pub generation: u32,
    /// Only `REACHES_SELF` and `NAMES_HOSTS` count.
    pub flags: SessionFlags,
    /// How many cells after this stage its table starts.
    pub table: u32,
    /// 0 if the session's own automaton still holds.
    pub paths: u32,
    pub connect: u32,
    pub listen: u32,
    pub unix: u32,
    /// Reads a port, big-endian, and then a host name from its end; gives a [`MatchResult`].
    pub names: u32,
}

/// What the automaton on names says of a port of a host.
#[inline(always)]
pub const fn effect_of(matched: MatchResult) -> Effect {
    if matched.denies_read() {
        Effect::CLOSES
    } else if matched.class() & MatchResult::ALLOWED != 0 {
        Effect::OPENS
    } else {
        Effect::NAMES
    }
}
