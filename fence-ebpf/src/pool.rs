//! Lending scratch memory to one run of a program at a time.
//!
//! Memory that belonged to a CPU would be shared with every task that preempts the program.

use crate::scratch::Scratch;
use crate::session::Session;
use crate::verifier::{count_turns, exchange};
use crate::{kernel, overflows};
use aya_ebpf::Global;
use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use core::ops::{Deref, DerefMut};
use core::ptr::NonNull;
use fence_common::maps::{FullTable, SCRATCH_OWNERS};

#[map]
static SCRATCH: Array<Scratch> = Array::with_max_entries(1, 0);

#[unsafe(no_mangle)]
static SCRATCH_SLOTS: Global<u32> = Global::new(1);

pub struct Claim(NonNull<Scratch>);

impl Scratch {
    /// `None` if every slot is in use.
    #[inline(always)]
    pub fn claim() -> Option<Claim> {
        NonNull::new(SCRATCH.get_ptr_mut(claim_slot())?).map(Claim)
    }

    /// As [`Self::claim`], but a failure is one of the session's losses.
    #[inline(always)]
    pub fn claim_for(session: &mut Session) -> Option<Claim> {
        let claim = Self::claim();
        if claim.is_none() {
            overflows::count(session.key, FullTable::Scratch);
        }
        claim
    }
}

/// Past the end if none is free. The search starts at this CPU's slots, which are in its cache.
#[inline(never)]
fn claim_slot() -> u32 {
    let (slots, first) = (SCRATCH_SLOTS.load(), kernel::cpu() * SCRATCH_OWNERS);
    if try_claim(first) {
        return crate::verifier::opaque(first.into()) as u32;
    }
    let slot = move |turn: u32| (first + 1 + turn).checked_rem(slots).unwrap_or(0);
    let turns = count_turns(slots + 1, move |turn| turn < slots && !try_claim(slot(turn)));
    if (1..=slots).contains(&turns) { slot(turns - 1) } else { u32::MAX }
}

#[inline(always)]
fn try_claim(slot: u32) -> bool {
    // SAFETY: an array's values live as long as the map.
    SCRATCH
        .get_ptr_mut(slot)
        .is_some_and(|it| unsafe { exchange(&raw mut (*it).is_claimed, 1) } == 0)
}

impl Deref for Claim {
    type Target = Scratch;

    #[inline(always)]
    fn deref(&self) -> &Scratch {
        // SAFETY: the slot is ours until we are dropped.
        unsafe { self.0.as_ref() }
    }
}

impl DerefMut for Claim {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Scratch {
        // SAFETY: as above.
        unsafe { self.0.as_mut() }
    }
}

impl Drop for Claim {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: as above.
        unsafe { exchange(&raw mut (*self.0.as_ptr()).is_claimed, 0) };
    }
}
