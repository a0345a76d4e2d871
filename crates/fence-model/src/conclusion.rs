//! Whether a run was clean. Every command, format and page takes the answer from here.

use super::words::words;
use super::{Counts, Event, Kind, Session};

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
/// Events can be evicted and counts cannot, so a violation is the call's unless the record shows it
/// to be another call's.
#[derive(Clone)]
pub struct CallTally {
    call: u32,
    meanwhile: Session,
    /// The violations on record that name another call, and the rest.
    others: u64,
    own: u64,
    is_thinned: bool,
}

impl CallTally {
    pub fn new(call: u32, before: &Session, after: &Session) -> Self {
        Self { call, meanwhile: after.since(before), others: 0, own: 0, is_thinned: false }
    }

    /// Takes every violation since the call began, and then every `lost` event since then.
    pub fn attribute(&mut self, event: &Event) {
        if event.kind == Kind::Lost {
            self.is_thinned |= matches!(&*event.op, "retention" | "store");
        } else if event.call.is_some_and(|call| call != self.call) {
            self.others += event.count;
        } else {
            self.own += event.count;
        }
    }

    pub fn call(&self) -> u32 {
        self.call
    }

    /// The violations that have been shown to be another call's.
    pub fn others(&self) -> u64 {
        self.others
    }

    /// Whether the session has counted more violations than these, which are the call's.
    pub fn has_more_than(&self, own: &[Event]) -> bool {
        self.meanwhile.violations > own.iter().map(|event| event.count).sum()
    }

    pub fn counts(&self) -> Counts {
        let Session { events, violations, lost, unresolved, .. } = self.meanwhile;
        // The record is read after the counts, so it may hold violations that they lack. Those must
        // not cancel one that is the call's, or one whose event is gone.
        let violations = match self.is_thinned {
            true => violations,
            false => violations.saturating_sub(self.others).max(self.own.min(violations)),
        };
        Counts { events, violations, lost, unresolved }
    }

    pub fn has_gaps(&self) -> bool {
        self.meanwhile.is_inconclusive()
    }

    pub fn conclusion(&self) -> Conclusion {
        Conclusion::of(self.counts().violations, self.has_gaps())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tally(calls: &[Option<u32>]) -> CallTally {
        let before = Session { violations: 5, lost: 1, ..Session::default() };
        let mut tally = CallTally::new(3, &before, &Session { violations: 7, ..before.clone() });
        calls.iter().for_each(|&call| tally.attribute(&Event { call, ..Event::default() }));
        tally
    }

    #[test]
    fn a_violation_is_the_calls_unless_its_event_names_another() {
        assert_eq!(tally(&[Some(2), Some(4)]).conclusion(), Conclusion::Clean);
        for calls in [&[][..], &[Some(2)], &[Some(2), None], &[Some(2), Some(3)]] {
            assert_eq!(tally(calls).conclusion(), Conclusion::Violated, "{calls:?}");
        }
    }

    #[test]
    fn a_violation_after_the_counts_cancels_none_of_the_calls() {
        for own in [None, Some(3)] {
            assert_eq!(tally(&[own, Some(2), Some(2)]).conclusion(), Conclusion::Violated);
        }
        let mut busy = tally(&[Some(2); 3]);
        assert_eq!(busy.conclusion(), Conclusion::Clean);
        busy.attribute(&Event { kind: Kind::Lost, op: "retention".into(), ..Event::default() });
        assert_eq!(busy.conclusion(), Conclusion::Violated);
    }
}
