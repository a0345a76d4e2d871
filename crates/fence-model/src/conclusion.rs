//! Whether a run was clean. Every command, format and page takes the answer from here.

use super::words::words;

words! {
    /// What a record shows of a run, from best to worst.
    Conclusion {
        /// It broke no rule, and fence saw all that it did.
        Clean = 0 "clean",
        /// No violation was seen, but one may have been missed.
        Inconclusive = 1 "inconclusive",
        /// It broke a rule.
        Violated = 2 "violated",
    }
}

impl Conclusion {
    /// A violation stands whatever else is missing from the record.
    pub fn of(violations: u64, has_gaps: bool) -> Self {
        match violations {
            0 if has_gaps => Self::Inconclusive,
            0 => Self::Clean,
            _ => Self::Violated,
        }
    }

    pub fn exit_status(self) -> i32 {
        match self {
            Self::Clean => 0,
            Self::Inconclusive => crate::exit_status::INCONCLUSIVE,
            Self::Violated => 1,
        }
    }
}
