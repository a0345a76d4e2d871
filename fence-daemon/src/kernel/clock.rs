//! The clock by which the programs stamp records and expire grants.

use rustix::time::{ClockId, clock_gettime};

pub const SECOND: u64 = 1_000_000_000;

/// In nanoseconds since boot.
pub fn now() -> u64 {
    let now = clock_gettime(ClockId::Boottime);
    now.tv_sec as u64 * SECOND + now.tv_nsec as u64
}
