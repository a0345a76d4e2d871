//! The policy that holds for a session now, after its grants and revokes.

use crate::kernel;
use crate::maps::AMENDED;
use crate::session::{PolicyTable, Session};
use crate::verifier::{below, opaque, repeat};
use core::mem::offset_of;
use fence_common::amended::{self, MAX_STAGES, STAGE_CELLS, effect_of};
use fence_common::automaton::{self, DfaTable, Endpoint, MatchResult};
use fence_common::maps::{Effect, Name, SessionFlags};

/// Past every table, so its cells are 0 and stop all.
const NOWHERE: u32 = 1 << 30;

/// By its first cell; 0 for the policy that the session started with.
#[derive(Clone, Copy)]
pub struct Stage(u32);

macro_rules! cell {
    ($field:ident) => {
        (offset_of!(amended::Stage, $field) / 4) as u32
    };
}

#[inline(never)]
fn read(stage: u32, cell: u32) -> u32 {
    opaque(PolicyTable(stage).cell(cell).into()) as u32
}

/// The key comes by value, as for `records::admit`.
#[inline(never)]
fn current(session: u64) -> u32 {
    let pointer = || {
        let amended = AMENDED.pointer(&session);
        // SAFETY: see `Hash::pointer`. It is one load, since the daemon may replace the value.
        (!amended.is_null()).then(|| unsafe { amended.cast::<u64>().read_volatile() })
    };
    let is_own = |pointer: u64| pointer >> 32 == session & 0xffff_ffff;
    let start = match pointer() {
        None => return 0,
        Some(first) if is_own(first) => first as u32,
        Some(_) => pointer().filter(|&second| is_own(second)).map_or(NOWHERE, |it| it as u32),
    };
    let (now, mut stage) = (kernel::now(), start + 1);
    for _ in 1..MAX_STAGES {
        let [low, high] = [0, 1].map(|half| u64::from(read(stage, cell!(until) + half)));
        if now < high << 32 | low {
            break;
        }
        stage += STAGE_CELLS;
    }
    opaque(stage.into()) as u32
}

/// A table, and below it a root. Kept apart so that the verifier checks the callers once.
#[inline(never)]
fn choose(stage: u32, cell: u32, own: u64) -> u64 {
    let root = if stage == 0 { 0 } else { read(stage, cell) };
    if stage == 0 || (root == 0 && cell == cell!(paths)) {
        return opaque(own);
    }
    opaque(u64::from(stage + read(stage, cell!(table))) << 32 | u64::from(root))
}

impl Stage {
    #[inline(always)]
    pub fn of(session: u64) -> Self {
        Self(current(session))
    }

    #[inline(always)]
    pub fn is_amended(self) -> bool {
        self.0 != 0
    }

    #[inline(always)]
    pub fn generation(self) -> u32 {
        (choose(self.0, cell!(generation), 0)) as u32
    }

    #[inline(always)]
    pub fn has(self, session: &Session, flag: SessionFlags) -> bool {
        SessionFlags(choose(self.0, cell!(flags), session.rules().flags.0.into()) as u32).has(flag)
    }

    #[inline(always)]
    fn automaton(self, session: &Session, cell: u32, own: u32) -> (PolicyTable, u32) {
        let both = choose(self.0, cell, u64::from(session.table().0) << 32 | u64::from(own));
        (PolicyTable((both >> 32) as u32), both as u32)
    }

    #[inline(always)]
    pub fn paths(self, session: &Session) -> (PolicyTable, u32) {
        self.automaton(session, cell!(paths), session.rules().roots.paths)
    }

    #[inline(always)]
    pub fn unix(self, session: &Session) -> (PolicyTable, u32) {
        self.automaton(session, cell!(unix), session.rules().roots.unix)
    }

    #[inline(always)]
    pub fn match_connect(self, session: &Session, peer: &Endpoint) -> MatchResult {
        let (table, root) = self.automaton(session, cell!(connect), session.rules().roots.connect);
        table.match_endpoint(root, peer)
    }

    #[inline(always)]
    pub fn match_listen(self, session: &Session, address: &Endpoint) -> MatchResult {
        let (table, root) = self.automaton(session, cell!(listen), session.rules().roots.listen);
        table.match_endpoint(root, address)
    }

    /// For an amended policy: what it says of this port of a host. `port` is as in a `Peer`.
    #[inline(never)]
    pub fn effect_on(self, host: &Name, port: u32) -> Effect {
        let table = PolicyTable(self.0 + read(self.0, cell!(table)));
        // It starts unknown to the verifier, so `repeat` may change it though it is on the stack.
        let mut state = read(self.0, cell!(names));
        repeat(2 + below::<{ Name::CAPACITY }>(host.length) as u32, |index| {
            let byte = match index {
                0 | 1 => (port >> (8 * index)) as u8,
                _ => host.bytes[below::<{ Name::CAPACITY }>((host.length + 1).wrapping_sub(index))],
            };
            state = automaton::step(&table, state, byte);
            true
        });
        Effect(opaque(effect_of(MatchResult(automaton::value(&table, state))).0.into()) as u32)
    }
}
