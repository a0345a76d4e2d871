//! Bounding the time that one backlog of a session may take.

use std::time::Duration;

/// Once slow lookups have taken this long, the rest of the backlog gets none.
const ALLOWANCE: Duration = Duration::from_secs(5);
/// An ordinary one takes microseconds.
const SLOW: Duration = Duration::from_millis(1);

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

    /// True if this lookup has used it up.
    pub fn spend(&mut self, took: Duration) -> bool {
        let was_spent = self.is_spent();
        self.spent += if took >= SLOW { took } else { Duration::ZERO };
        self.is_spent() && !was_spent
    }

    pub fn is_spent(&self) -> bool {
        self.spent >= ALLOWANCE
    }
}
