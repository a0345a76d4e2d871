//! What could hide a violation. Each kind is counted, with the first places where it was seen.

use fence_model::text::printable;
use fence_model::{Details, Event, Kind};
use std::collections::BTreeMap;

const MAX_PLACES: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Gap {
    Unparsed,
    CutShort,
    Undecoded,
    CutArguments,
    Unresolved,
    IoUring,
    Unfollowed,
    Unordered,
    Remapped,
    Overflow,
    Lost,
    UnknownCall,
    NoStart,
    NoEnd,
    Miscounted,
    Broken,
    OtherFamily,
    OtherPolicy,
}

impl Gap {
    /// The `op` of its `lost` event.
    pub fn id(self) -> &'static str {
        match self {
            Self::Unparsed => "unparsed",
            Self::CutShort => "cut-short",
            Self::Undecoded => "undecoded",
            Self::CutArguments => "cut-arguments",
            Self::Unresolved => "unresolved",
            Self::IoUring => "io_uring",
            Self::Unfollowed => "unfollowed",
            Self::Unordered => "unordered",
            Self::Remapped => "remapped",
            Self::Overflow => "overflow",
            Self::Lost => "lost",
            Self::UnknownCall => "unknown-call",
            Self::NoStart => "no-start",
            Self::NoEnd => "no-end",
            Self::Miscounted => "miscounted",
            Self::Broken => "broken",
            Self::OtherFamily => "other-family",
            Self::OtherPolicy => "other-policy",
        }
    }

    /// What it is, and how to avoid it.
    pub fn meaning(self) -> &'static str {
        match self {
            Self::Unparsed => "lines that could not be parsed",
            Self::CutShort => "logs that end in the middle of a line",
            Self::Undecoded => "calls whose arguments strace did not decode",
            Self::CutArguments => {
                "arguments cut short where a rule might match; record with strace -s 4096"
            }
            Self::Unresolved => {
                "calls whose target is not known; if the log is strace's, record with strace -y"
            }
            Self::IoUring => "signs of io_uring, whose work strace cannot see",
            Self::Unfollowed => "child processes that are not in the log; record with strace -f",
            Self::Unordered => {
                "folder changes whose order among threads is unknown; record with strace -ttt"
            }
            Self::Remapped => "mounts or new roots, after which a path may mean another file",
            Self::Overflow => "links or descriptors past the number that fence keeps track of",
            Self::Lost => "events that were lost when the run was recorded",
            Self::UnknownCall => "calls that this release of fence does not know",
            Self::OtherFamily => "sockets of a family whose addresses no rule can name",
            Self::OtherPolicy => {
                "violations of the run's own policy that `default` allows; choose one with --policy"
            }
            Self::NoStart => "sessions whose start is missing: the recording is cut or filtered",
            Self::NoEnd => {
                "sessions whose end is missing: the recording is cut or filtered, or they still ran"
            }
            Self::Miscounted => "sessions whose events disagree with the counts at their end",
            Self::Broken => "sessions whose supervisor or rules were gone before their end",
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tally {
    pub count: u64,
    /// The first few, by file and line. The line is 0 if there is none.
    pub places: Vec<(String, u64)>,
}

impl Tally {
    pub(super) fn add(&mut self, file: &str, line: u64, count: u64) {
        self.count = self.count.saturating_add(count);
        if self.places.len() < MAX_PLACES {
            self.places.push((file.to_owned(), line));
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Gaps(BTreeMap<Gap, Tally>);

impl Gaps {
    pub(super) fn add(&mut self, gap: Gap, file: &str, line: u64) {
        self.add_many(gap, file, line, 1);
    }

    pub(super) fn add_many(&mut self, gap: Gap, file: &str, line: u64, count: u64) {
        if count > 0 {
            self.0.entry(gap).or_default().add(file, line, count);
        }
    }

    /// Adds what was counted before it was known to be a gap.
    pub(super) fn add_tally(&mut self, gap: Gap, file: &str, tally: &Tally) {
        let unplaced = tally.count - tally.places.len() as u64;
        for (index, &(_, line)) in tally.places.iter().enumerate() {
            self.add_many(gap, file, line, 1 + if index == 0 { unplaced } else { 0 });
        }
    }

    pub fn merge(&mut self, other: Self) {
        for (gap, Tally { count, places }) in other.0 {
            let own = self.0.entry(gap).or_default();
            own.count = own.count.saturating_add(count);
            own.places.extend(places);
            own.places.truncate(MAX_PLACES);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn total(&self) -> u64 {
        self.0.values().fold(0, |total, tally| total.saturating_add(tally.count))
    }

    pub fn iter(&self) -> impl Iterator<Item = (Gap, &Tally)> {
        self.0.iter().map(|(&gap, tally)| (gap, tally))
    }

    /// One printable line for each kind.
    pub fn lines(&self) -> impl Iterator<Item = String> {
        self.iter().map(|(gap, Tally { count, places })| {
            let place = |(file, line): &(String, u64)| match line {
                0 => file.clone(),
                line => format!("{file}:{line}"),
            };
            let places: Vec<_> = places.iter().map(place).collect();
            let line = format!("{}: {count}, first at {}", gap.meaning(), places.join(", "));
            printable(&line).into_owned()
        })
    }

    /// One `lost` event for each kind, placed where it was first seen.
    pub fn events(&self) -> impl Iterator<Item = Event> {
        self.iter().map(|(gap, tally)| {
            let (file, line) = tally.places.first().cloned().unzip();
            let (reason, line) = (Some(gap.meaning().to_owned()), line.filter(|&line| line > 0));
            Event {
                kind: Kind::Lost,
                op: gap.id().into(),
                count: tally.count,
                details: Some(Box::new(Details { reason, file, line, ..Details::default() })),
                ..Event::default()
            }
        })
    }
}
