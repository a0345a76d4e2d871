//! Gathering a page of events, and choosing sessions.

use fence_model::{Conclusion, Event, Page, Query, Session, State};

/// A page ends early once it holds about this much.
const MAX_PAGE_BYTES: usize = 8 << 20;

/// Roughly the bytes that an event takes in memory.
pub fn weight(event: &Event) -> usize {
    let argv = event.details.as_ref().and_then(|details| details.argv.as_ref());
    let argv: usize = argv.into_iter().flatten().map(|word| word.len() + size_of::<String>()).sum();
    size_of::<Event>() + event.target.len() + event.details.as_ref().map_or(0, |_| 400) + argv
}

/// The matches from one source, in any order.
#[derive(Default)]
pub struct Found {
    events: Vec<Event>,
    bytes: usize,
    /// The source may hold further matches above this `seq`.
    pub(super) cut_after: Option<u64>,
}

impl Found {
    pub fn push(&mut self, event: Event) {
        self.bytes += weight(&event);
        self.events.push(event);
    }

    /// One more than a page shows that there is a next page.
    pub(super) fn fills(&self, query: &Query) -> bool {
        self.events.len() > query.page_size() || self.bytes > MAX_PAGE_BYTES
    }

    pub fn merge(&mut self, other: Self) {
        self.events.extend(other.events);
        self.cut_after = self.cut_after.into_iter().chain(other.cut_after).min();
    }

    pub fn into_page(self, query: &Query) -> Page {
        let Self { mut events, cut_after, .. } = self;
        events.retain(|event| cut_after.is_none_or(|cut| event.seq <= cut));
        events.sort_by_key(|event| event.seq);
        events.dedup_by_key(|event| event.seq);
        let more = cut_after.is_some() || events.len() > query.page_size();
        events.truncate(query.page_size());
        Page { next: events.last().map(|last| last.seq).filter(|_| more), events }
    }
}

/// Which sessions to list. They come newest first.
#[derive(Clone, Debug, Default)]
pub struct SessionFilter {
    /// All of these.
    pub labels: Vec<(String, String)>,
    pub state: Option<State>,
    pub conclusion: Option<Conclusion>,
    pub unfinished: bool,
    pub name: Option<String>,
    /// Each is part of its id, its name or a label's `KEY=VALUE`, in either case.
    pub words: Vec<String>,
    pub owner: Option<u32>,
    /// Only sessions listed after the one with this start time and id.
    pub before: Option<(i64, String)>,
    pub limit: Option<usize>,
}

impl SessionFilter {
    pub fn matches(&self, session: &Session) -> bool {
        let place = (session.started.0, &session.id);
        let has = |word: &String| {
            let labels = session.labels.iter().map(|(key, value)| format!("{key}={value}"));
            let own = [session.id.clone()];
            let mut texts = own.into_iter().chain(session.name.clone()).chain(labels);
            texts.any(|text| text.to_ascii_lowercase().contains(&word.to_ascii_lowercase()))
        };
        self.labels.iter().all(|(key, value)| session.labels.get(key) == Some(value))
            && self.words.iter().all(has)
            && self.state.is_none_or(|state| state == session.state)
            && self.conclusion.is_none_or(|conclusion| conclusion == session.conclusion())
            && !(self.unfinished && session.state == State::Ended)
            && self.name.as_ref().is_none_or(|name| session.name.as_ref() == Some(name))
            && self.owner.is_none_or(|owner| owner == session.owner)
            && self.before.as_ref().is_none_or(|(started, id)| place < (*started, id))
    }
}
