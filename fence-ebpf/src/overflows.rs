//! Counting what a full table kept out of a session's record.

use crate::maps::{CONTROL, OVERFLOWS};
use crate::session::Session;
use crate::verifier::{below, increment};
use fence_common::maps::{FullTable, Overflows};

/// In the program's data, since its callers have little stack to spare.
static NONE: Overflows = [0; _];

/// The daemon turns the count into a `lost` event.
#[inline(never)]
pub fn count(session: u64, table: FullTable) {
    if OVERFLOWS.get(&session).is_none() {
        OVERFLOWS.put(&session, &NONE);
    }
    let counts = OVERFLOWS.pointer(&session).cast::<u32>();
    if counts.is_null() {
        if let Some(mut session) = Session::by_key(session) {
            session.count_lost_record();
        }
        return;
    }
    let place = below::<{ size_of::<Overflows>() / size_of::<u32>() }>(table as u32);
    // SAFETY: the place is within the entry, which is valid until the program returns.
    unsafe { increment(counts.wrapping_add(place)) };
    if let Some(control) = CONTROL.get_ptr_mut(0) {
        // SAFETY: an array's values live as long as the map.
        unsafe { increment(&raw mut (*control).losses) };
    }
}
