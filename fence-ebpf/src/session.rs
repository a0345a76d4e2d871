//! Which session the current task is in, and that session's compiled policy.

use crate::kernel;
use crate::maps::{self, CELLS, CONTROL, HANDLED, PAGES, SESSIONS};
use crate::verifier::{below, increment, opaque};
use aya_ebpf::Global;
use core::ptr::NonNull;
use fence_common::automaton::{self, DfaTable, Endpoint, KernelAction, MatchResult};
use fence_common::maps::{Control, MAX_CGROUP_DEPTH, PAGE_CELLS, SessionFlags, SessionRules};

#[unsafe(no_mangle)]
static GENERATION: Global<u32> = Global::new(0);

pub struct Session {
    pub key: u64,
    /// Not a reference, since other CPUs count in it too.
    rules: NonNull<SessionRules>,
}

impl Session {
    #[inline(always)]
    pub fn by_key(key: u64) -> Option<Self> {
        Some(Self { key, rules: NonNull::new(SESSIONS.pointer(&key))? })
    }

    #[inline(always)]
    pub fn rules(&self) -> &SessionRules {
        // SAFETY: a map's value is valid until the program returns, and changing it takes `&mut self`.
        unsafe { self.rules.as_ref() }
    }

    #[inline(always)]
    pub fn next_command_number(&mut self) -> u32 {
        // SAFETY: as in `rules`.
        unsafe { increment(&raw mut (*self.rules.as_ptr()).commands) }
    }

    #[inline(always)]
    pub fn count_lost_record(&mut self) {
        // SAFETY: as in `rules`.
        unsafe { increment(&raw mut (*self.rules.as_ptr()).lost) };
        if let Some(control) = CONTROL.get_ptr_mut(0) {
            // SAFETY: an array's values live as long as the map.
            unsafe { increment(&raw mut (*control).losses) };
        }
    }

    /// Whether each of its processes is to be killed at its next watched syscall.
    #[inline(always)]
    pub fn must_kill(&self) -> bool {
        self.rules().doomed != 0
    }

    #[inline(always)]
    pub fn set_must_kill(&mut self) {
        // SAFETY: as in `rules`.
        unsafe { (*self.rules.as_ptr()).doomed = 1 };
    }

    #[inline(always)]
    pub fn set_has_grants(&mut self) {
        // SAFETY: as in `rules`. No other flag changes while the session runs.
        unsafe { (*self.rules.as_ptr()).flags.set(SessionFlags::HAS_GRANTS, true) };
    }

    /// The session whose cgroup holds the current task, however far below.
    #[inline(always)]
    pub fn current() -> Option<Self> {
        // A session of fence's own lies within no other, and mostly has no cgroup below it.
        let own = Self::by_key(kernel::cgroup_id()).filter(|own| !own.is(SessionFlags::ATTACHED));
        own.or_else(|| Self::by_key(current_key()))
    }

    #[inline(always)]
    pub fn is(&self, flags: SessionFlags) -> bool {
        self.rules().flags.has(flags)
    }

    #[inline(always)]
    pub fn table(&self) -> PolicyTable {
        PolicyTable(self.rules().table)
    }

    /// The action on what cannot be judged, or is forbidden by no rule in particular.
    #[inline(always)]
    pub fn strictest(&self) -> KernelAction {
        if self.is(SessionFlags::ENFORCING) { KernelAction::Stop } else { KernelAction::Report }
    }
}

/// 0 outside every session. Kept apart so that the verifier checks the callers once, not per level.
#[inline(never)]
fn current_key() -> u64 {
    for level in 1..=MAX_CGROUP_DEPTH {
        let id = kernel::ancestor_cgroup_id(level);
        if id == 0 || SESSIONS.get(&id).is_some() {
            return opaque(id);
        }
    }
    0
}

/// A compiled policy, by where it starts.
#[derive(Clone, Copy)]
pub struct PolicyTable(pub u32);

impl DfaTable for PolicyTable {
    #[inline(always)]
    fn cell(&self, index: u32) -> u32 {
        let index = self.0.wrapping_add(index);
        match CELLS.get(index / 2) {
            Some(pair) => pair[below::<2>(index)],
            None => paged_cell(index.wrapping_sub(automaton::MAX_CELLS)),
        }
    }
}

#[inline(always)]
fn paged_cell(index: u32) -> u32 {
    let Some(page) = PAGES.get(&(index / PAGE_CELLS)) else { return 0 };
    page.get(opaque((index % PAGE_CELLS).into()) as usize).copied().unwrap_or(0)
}

impl PolicyTable {
    #[inline(never)]
    pub fn match_endpoint(self, mut state: u32, endpoint: &Endpoint) -> MatchResult {
        for &byte in &endpoint.address {
            state = automaton::step(&self, state, byte);
        }
        for &byte in &endpoint.port {
            state = automaton::step(&self, state, byte);
        }
        MatchResult(automaton::value(&self, state))
    }
}

/// Whether these programs are the ones in force.
#[inline(always)]
pub fn in_force(control: &Control) -> bool {
    control.generation == GENERATION.load()
}

/// Whether these programs should handle the current thread's event.
///
/// During an upgrade the old programs run first and the new ones after. If the generation flips
/// between the two, both are in force for one event, so the old ones leave a mark.
#[inline(always)]
pub fn my_turn() -> bool {
    let Some(control) = maps::control() else { return false };
    let in_force = in_force(control);
    if control.handover == 0 {
        return in_force;
    }
    let thread = kernel::thread_id();
    if GENERATION.load() == control.handover {
        return !HANDLED.remove(&thread) && in_force;
    }
    if in_force {
        HANDLED.put(&thread, &1);
    }
    in_force
}
