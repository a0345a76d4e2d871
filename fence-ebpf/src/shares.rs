//! Keeping room in the rings for every session.
//!
//! The first half of a ring is anyone's. Past that, a session may add as much as is still free, so
//! one that floods stops at three quarters, and there is always room for one that does not.

use crate::maps::Hash;
use crate::verifier::below;
use aya_ebpf::bindings::{BPF_RB_CONS_POS, BPF_RB_PROD_POS, BPF_RB_RING_SIZE};
use aya_ebpf::macros::map;
use aya_ebpf::maps::RingBuf;
use fence_common::maps::MAX_SESSIONS;

/// Each record has one.
const FRAME_BYTES: u64 = 8;

/// What a session has added to the second half of a ring.
#[repr(C)]
#[derive(Clone, Copy)]
struct Excess {
    /// The position of its first such record. Once that is freed, the count starts again.
    since: u64,
    bytes: u64,
}

/// By session, for the urgent ring and the bulk one. To forget an entry only forgives it.
#[map]
static EXCESS: Hash<u64, [Excess; 2]> = Hash::lru(MAX_SESSIONS);

/// In the program's data, since its callers have little stack to spare.
static NONE: [Excess; 2] = [Excess { since: 0, bytes: 0 }; 2];

/// `number` tells the ring from the other. CPUs that count at once may miss a record.
#[inline(always)]
pub fn admits(session: u64, ring: &RingBuf, number: u32, held: u64, length: u32) -> bool {
    let size = ring.query(BPF_RB_RING_SIZE.into());
    if held < size / 2 {
        return true;
    }
    if EXCESS.get(&session).is_none() {
        EXCESS.put(&session, &NONE);
    }
    // SAFETY: it is this run's only reference.
    let Some(both) = (unsafe { EXCESS.get_mut(&session) }) else { return true };
    let excess = &mut both[below::<2>(number)];
    if excess.since <= ring.query(BPF_RB_CONS_POS.into()) {
        *excess = Excess { since: ring.query(BPF_RB_PROD_POS.into()), bytes: 0 };
    }
    let is_within = excess.bytes + held < size;
    if is_within {
        excess.bytes += u64::from(length) + FRAME_BYTES;
    }
    is_within
}
