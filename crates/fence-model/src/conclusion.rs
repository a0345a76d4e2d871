//! Whether a run was clean. Every command, format and page takes the answer from here.

use super::words::words;
use super::{Event, Session};

words! {
    /// What a record shows of a run, from best to worst.
    #[derive(Default)]
    Conclusion {
        /// It broke no rule, and fence saw all that it did.
        Clean = 0 "clean",
        /// No violation was seen, but one may have been missed.
        #[default]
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

/// What a session counted while one of its calls ran.
///
/// Events can be evicted and counts cannot, so a violation is the call's unless its event shows it
/// to be another call's.
pub struct CallTally {
    call: u32,
    meanwhile: Session,
}

impl CallTally {
    pub fn new(call: u32, before: &Session, after: &Session) -> Self {
        Self { call, meanwhile: after.since(before) }
    }

    /// Takes a violation that happened after the call began.
    pub fn attribute(&mut self, violation: &Event) {
        if violation.call.is_some_and(|call| call != self.call) {
            self.meanwhile.violations = self.meanwhile.violations.saturating_sub(violation.count);
        }
    }

    pub fn has_gaps(&self) -> bool {
        self.meanwhile.is_inconclusive()
    }

    pub fn conclusion(&self) -> Conclusion {
        self.meanwhile.conclusion()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_violation_is_the_calls_unless_its_event_names_another() {
        let before = Session { violations: 5, lost: 1, ..Session::default() };
        let after = Session { violations: 7, ..before.clone() };
        let conclusion = |calls: &[Option<u32>]| {
            let mut tally = CallTally::new(3, &before, &after);
            calls.iter().for_each(|&call| tally.attribute(&Event { call, ..Event::default() }));
            tally.conclusion()
        };
        assert_eq!(conclusion(&[Some(2), Some(4)]), Conclusion::Clean);
        for calls in [&[][..], &[Some(2)], &[Some(2), None], &[Some(2), Some(3)]] {
            assert_eq!(conclusion(calls), Conclusion::Violated, "{calls:?}");
        }
    }
}
