//! Which events to read from the record.

use super::{Event, Kind, Verdict};

pub const MAX_PAGE_EVENTS: usize = 10_000;

/// An event must meet every condition that is given.
#[derive(Clone, Debug)]
pub struct Query {
    /// A whole id. The API and its client take a name too.
    pub session: Option<String>,
    pub kind: Option<Kind>,
    /// Any of these kinds; empty for all.
    pub kinds: Vec<Kind>,
    pub verdict: Option<Verdict>,
    pub call: Option<u32>,
    pub command: Option<u32>,
    /// Only events with a greater `seq`.
    pub after: u64,
    pub limit: usize,
    /// Only events of this uid's sessions.
    pub owner: Option<u32>,
    /// Leave out reads that were allowed.
    pub skip_allowed_reads: bool,
}

impl Default for Query {
    fn default() -> Self {
        Self {
            session: None,
            kind: None,
            kinds: Vec::new(),
            verdict: None,
            call: None,
            command: None,
            after: 0,
            limit: 1000,
            owner: None,
            skip_allowed_reads: false,
        }
    }
}

pub fn kind_bit(kind: Kind) -> u32 {
    1 << kind as u32
}

impl Query {
    /// Every event of one session.
    pub fn of_session(id: &str) -> Self {
        Self { session: Some(id.to_owned()), ..Self::default() }
    }

    /// The kinds that can match with this verdict, as a set of [`kind_bit`]s.
    pub fn kind_mask(&self, verdict: Verdict) -> u32 {
        if self.verdict.is_some_and(|wanted| wanted != verdict) {
            return 0;
        }
        let mut mask = self.kind.map_or(u32::MAX, kind_bit);
        if !self.kinds.is_empty() {
            mask &= self.kinds.iter().fold(0, |any, &kind| any | kind_bit(kind));
        }
        if self.skip_allowed_reads && verdict == Verdict::Allow {
            mask &= !kind_bit(Kind::Read);
        }
        mask
    }

    /// Checks everything but `owner`, which an event does not carry.
    pub fn matches(&self, event: &Event) -> bool {
        event.seq > self.after
            && self.kind_mask(event.verdict) & kind_bit(event.kind) != 0
            && self.call.is_none_or(|call| event.call == Some(call))
            && self.command.is_none_or(|command| event.command == Some(command))
            && self.session.as_deref().is_none_or(|id| id == &*event.session)
    }

    pub fn page_size(&self) -> usize {
        self.limit.clamp(1, MAX_PAGE_EVENTS)
    }
}
