//! Folding a flood of like refusals into counts.

use super::super::record::{self, Record};
use crate::kernel::clock::SECOND;
use fence_common::record::Header;
use fence_model::{Event, Kind, Outcome};
use std::sync::Arc;

/// A session has this many refusals recorded one by one, and earns more at this rate.
const BURST: u64 = 20_000;
const EACH_SECOND: u64 = 1000;
const COST: u64 = SECOND / EACH_SECOND;
/// How many different refusals are looked through for one that is like the next.
const MAX_OPEN: usize = 16;

#[derive(Default)]
pub struct Folder {
    /// When, since boot, the session will have earned back all that it has spent.
    repaid_at: u64,
    is_flooded: bool,
    /// The refusals that later ones may join: each one's record, and its event's place.
    open: Vec<(Arc<[u8]>, usize)>,
}

impl Folder {
    pub fn is_flooded(&self) -> bool {
        self.is_flooded
    }

    /// Counts a record of the urgent ring. True if it is a refusal that is to be folded, as each is
    /// while the session is so far behind that it would otherwise lose some.
    pub fn meter(&mut self, header: &Header, is_behind: bool) -> bool {
        if header.errno == 0 {
            return false;
        }
        let repaid_at = self.repaid_at.max(header.time) + COST;
        self.is_flooded = is_behind || repaid_at > header.time + BURST * COST;
        if !self.is_flooded {
            self.repaid_at = repaid_at;
        }
        self.is_flooded
    }

    /// Counts a record that says the same as an earlier violation's, with no need to judge it.
    pub fn fold_repeat(&self, bytes: &[u8], events: &mut [Event]) -> bool {
        let is_repeat = |(earlier, place): &&(Arc<[u8]>, usize)| {
            repeats(earlier, bytes) && is_forbidden_as_spelt(bytes, &events[*place])
        };
        let earlier = self.open.iter().find(is_repeat);
        earlier.map(|&(_, place)| events[place].count += 1).is_some()
    }

    /// Counts `event` in a like one of `events`, or else gives it back to be their next.
    pub fn fold(&mut self, bytes: Arc<[u8]>, event: Event, events: &mut [Event]) -> Option<Event> {
        if !matches!(event.outcome, Outcome::Blocked | Outcome::Failed) {
            return Some(event);
        }
        let like =
            self.open.iter().map(|&(_, place)| place).find(|&at| is_like(&events[at], &event));
        let Some(like) = like.map(|place| &mut events[place]) else {
            if self.open.len() < MAX_OPEN {
                self.open.push((bytes, events.len()));
            }
            return Some(event);
        };
        like.count += 1;
        // Another policy might judge the targets that are left out otherwise.
        like.unresolved |= event.unresolved || !has_same_target(like, &event);
        None
    }

    /// The events have been taken away.
    pub fn forget(&mut self) {
        self.open.clear();
    }
}

fn repeats(earlier: &[u8], bytes: &[u8]) -> bool {
    let act = |bytes| Some(Header { time: 0, pid: 0, parent: 0, ..record::header(bytes)? });
    let body = size_of::<Header>()..;
    earlier.get(body.clone()) == bytes.get(body)
        && act(earlier).zip(act(bytes)).is_some_and(|(earlier, later)| {
            bytemuck::bytes_of(&earlier) == bytemuck::bytes_of(&later)
        })
}

/// Any other string may lead elsewhere the next time, by a symlink.
fn is_forbidden_as_spelt(bytes: &[u8], event: &Event) -> bool {
    let record = record::header(bytes).and_then(|header| Record::parse(header, bytes));
    event.is_violation()
        && matches!(event.kind, Kind::Read | Kind::Write)
        && record.is_some_and(|it| it.parts == [event.target.as_bytes(), b"", b""])
}

/// Only violations may differ in their targets, since their session is not clean either way.
fn is_like(a: &Event, b: &Event) -> bool {
    (a.kind, a.verdict, a.outcome, a.command, a.call)
        == (b.kind, b.verdict, b.outcome, b.command, b.call)
        && (&a.op, &a.rule, &a.result, &a.exe) == (&b.op, &b.rule, &b.result, &b.exe)
        && (a.is_violation() || has_same_target(a, b))
}

fn has_same_target(a: &Event, b: &Event) -> bool {
    a.target == b.target && a.details == b.details
}

#[cfg(test)]
mod tests {
    use super::*;
    use fence_model::Verdict;

    #[test]
    fn folding_starts_after_the_burst_and_ends_with_the_flood() {
        let mut folder = Folder::default();
        let mut folded = |time, errno, count| {
            let header = Header { time, errno, ..bytemuck::Zeroable::zeroed() };
            (0..count).filter(|_| folder.meter(&header, false)).count()
        };
        assert_eq!(folded(SECOND, 13, BURST + 5), 5);
        assert_eq!(folded(SECOND, 0, 5), 0, "these calls had an effect");
        assert_eq!(folded(2 * SECOND, 13, EACH_SECOND + 7), 7);
        assert_eq!(folded(60 * SECOND, 13, BURST), 0);
    }

    #[test]
    fn no_rule_and_no_act_that_happened_is_hidden() {
        let (mut folder, mut events) = (Folder::default(), Vec::new());
        for (rule, target, verdict, outcome) in [
            ("keys", "/a", Verdict::Violation, Outcome::Blocked),
            ("keys", "/b", Verdict::Violation, Outcome::Blocked),
            ("history", "/c", Verdict::Violation, Outcome::Blocked),
            ("history", "/c", Verdict::Violation, Outcome::Blocked),
            ("history", "/c", Verdict::Violation, Outcome::Allowed),
            ("history", "/c", Verdict::Violation, Outcome::Allowed),
            ("probes", "/d", Verdict::Quiet, Outcome::Blocked),
            ("probes", "/e", Verdict::Quiet, Outcome::Blocked),
        ] {
            let (rule, target) = (Some(rule.into()), target.into());
            let event = Event { rule, target, verdict, outcome, ..Event::default() };
            let unfolded = folder.fold(Arc::default(), event, &mut events);
            events.extend(unfolded);
        }
        let kept: Vec<_> = events.iter().map(|it| (&*it.target, it.count, it.unresolved)).collect();
        let single = |target| (target, 1, false);
        let rest = ["/c", "/c", "/d", "/e"].map(single);
        assert_eq!(kept, [&[("/a", 2, true), ("/c", 2, false)][..], &rest].concat());
    }
}
