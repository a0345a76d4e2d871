//! Bounding the time that one backlog of a session may take.

use std::time::Duration;

/// Once its costly records have taken this long, the rest of the backlog gets no lookups.
const ALLOWANCE: Duration = Duration::from_secs(5);
/// A record is costly past either. On a slow or busy machine, an ordinary one is still far below.
const MANY_LOOKUPS: u32 = 100;
const SLOW: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Allowance {
    /// The backlog is the records before these positions.
    pub ends: [u64; 2],
    spent: Duration,
}

impl Allowance {
    pub fn until(ends: [u64; 2]) -> Self {
        Self { ends, spent: Duration::ZERO }
    }

    /// True if this record has used it up.
    pub fn spend(&mut self, took: Duration, lookups: u32) -> bool {
        let was_spent = self.is_spent();
        self.spent += if took >= SLOW || lookups >= MANY_LOOKUPS { took } else { Duration::ZERO };
        self.is_spent() && !was_spent
    }

    pub fn is_spent(&self) -> bool {
        self.spent >= ALLOWANCE
    }
}
