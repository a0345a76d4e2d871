//! What the patterns say of a path or a peer, and the actions that follow from it.
//!
//! The automata do not tell which rule matched: to track that for many `**/name` rules would take
//! a number of states that grows with their square. The judge looks the rule up when there is one.

use super::nfa::{FIRST_OWN_LABEL, Label, Nfa, Reach, bit};
use crate::BoundRule;
use fence_common::automaton::{KernelAction, MatchResult};
use fence_model::Mode;

/// The labels that all patterns share. For a peer, "read" is to connect or listen.
pub mod label {
    use super::Label;

    pub const READ_STOPPED: Label = 0;
    pub const READ_REPORTED: Label = 1;
    pub const WRITE_STOPPED: Label = 2;
    pub const WRITE_REPORTED: Label = 3;
    /// Never a fact: it lifts the four above within one group of rules.
    pub const EXCEPTED: Label = 4;
    pub const RENAME_STOPPED: Label = 5;
    pub const RENAME_REPORTED: Label = 6;
    pub const READ_ALLOWED: Label = 7;
    pub const WRITE_ALLOWED: Label = 8;
    /// A path in a temp folder, or an address that only this machine may reach.
    pub const PRIVATE: Label = 9;
    pub const NOT_PRIVATE: Label = 10;
    pub const ABOVE_ALLOWED_FOLDER: Label = 11;
}
use label::*;

// The programs read these from a class.
const _: () = {
    let [read, write, rename] = MatchResult::DENIES;
    assert!(read == 1 << READ_STOPPED && write == 1 << WRITE_STOPPED);
    assert!(rename == 1 << RENAME_STOPPED);
    assert!(MatchResult::ABOVE_ALLOWED_FOLDER == 1 << ABOVE_ALLOWED_FOLDER);
    assert!(MatchResult::ALLOWED == 1 << READ_ALLOWED && MatchResult::PRIVATE == 1 << PRIVATE);
};

/// Rules with the same exceptions share a group of this many labels.
const GROUP_LABELS: Label = EXCEPTED + 1;

/// The labels for one rule's patterns.
pub struct RuleLabels {
    pub read: Label,
    pub write: Label,
    pub rename: Label,
    pub except: Label,
}

impl RuleLabels {
    /// `group` numbers the rule's list of exceptions, if it has any.
    pub fn new(nfa: &mut Nfa, rule: &BoundRule, mode: Mode, group: Option<usize>) -> Self {
        let (read, write, rename) = match rule.stops(mode) {
            true => (READ_STOPPED, WRITE_STOPPED, RENAME_STOPPED),
            false => (READ_REPORTED, WRITE_REPORTED, RENAME_REPORTED),
        };
        let first = group.map_or(0, |group| FIRST_OWN_LABEL + group as Label * GROUP_LABELS);
        if group.is_some() {
            nfa.promote(first + read, first + EXCEPTED, read);
            nfa.promote(first + write, first + EXCEPTED, write);
        }
        Self { read: first + read, write: first + write, rename, except: first + EXCEPTED }
    }
}

/// The labels that no longer matter once those in `certain` hold.
pub fn moot(certain: Reach) -> Reach {
    if certain & bit(READ_STOPPED) != 0 {
        !bit(READ_STOPPED)
    } else if certain & bit(WRITE_ALLOWED) != 0 {
        bit(READ_ALLOWED) | bit(PRIVATE) | bit(NOT_PRIVATE)
    } else {
        0
    }
}

/// The class of a [`MatchResult`]. Where a rule stops reading, the other facts may be left out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Facts(u32);

impl From<MatchResult> for Facts {
    fn from(result: MatchResult) -> Self {
        Self(result.class())
    }
}

impl Facts {
    /// `labels` is sorted.
    pub(super) fn of(labels: &[Label]) -> Self {
        let fact = |&label: &Label| match label.checked_sub(FIRST_OWN_LABEL) {
            None => Some(label),
            Some(own) => {
                let fact = own % GROUP_LABELS;
                labels.binary_search(&(label - fact + EXCEPTED)).is_err().then_some(fact)
            }
        };
        Self(labels.iter().filter_map(fact).fold(0, |facts, fact| facts | 1 << fact))
    }

    fn has(self, fact: Label) -> bool {
        self.0 >> fact & 1 != 0
    }

    /// An allow entry covers reading the path, or reaching the peer.
    pub fn is_allowed(self) -> bool {
        self.has(READ_ALLOWED) || self.is_writable()
    }

    /// An allow entry covers writing the path.
    pub fn is_writable(self) -> bool {
        self.has(WRITE_ALLOWED) || (self.has(PRIVATE) && !self.has(NOT_PRIVATE))
    }

    /// A deny rule names reading the path, or reaching the peer.
    pub fn is_denied(self) -> bool {
        self.has(READ_STOPPED) || self.has(READ_REPORTED)
    }

    pub fn is_write_denied(self) -> bool {
        self.is_denied() || self.has(WRITE_STOPPED) || self.has(WRITE_REPORTED)
    }

    pub fn is_rename_denied(self) -> bool {
        self.is_write_denied() || self.has(RENAME_STOPPED) || self.has(RENAME_REPORTED)
    }

    pub(super) fn path_result(self, mode: Mode) -> MatchResult {
        let read_stopped = self.has(READ_STOPPED);
        let write_stopped = read_stopped || self.has(WRITE_STOPPED);
        let rename_stopped = write_stopped || self.has(RENAME_STOPPED);
        MatchResult::for_path(
            action(mode, self.is_allowed(), self.is_denied(), read_stopped),
            action(mode, self.is_writable(), self.is_write_denied(), write_stopped),
            action(mode, self.is_writable(), self.is_rename_denied(), rename_stopped),
            self.0,
        )
    }

    pub(super) fn peer_result(self, mode: Mode) -> MatchResult {
        let action = |allowed| action(mode, allowed, self.is_denied(), self.has(READ_STOPPED));
        MatchResult::for_peer(action(self.is_allowed()), action(true), self.0)
    }
}

fn action(mode: Mode, allowed: bool, denied: bool, stopped: bool) -> KernelAction {
    if stopped || (!allowed && mode != Mode::Audit) {
        KernelAction::Stop
    } else if denied || !allowed {
        KernelAction::Report
    } else {
        KernelAction::Allow
    }
}
