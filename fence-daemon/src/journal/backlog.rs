//! What waits in memory while the store cannot be written.

use crate::store::{self, Found, is_notable, weight};
use fence_model::{Event, Kind, Search, Session, State};
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::VecDeque;
use std::sync::Arc;

const MAX_VIOLATION_BYTES: usize = 12 << 20;
const MAX_OTHER_BYTES: usize = 4 << 20;
const MAX_SESSIONS: usize = 2000;

#[derive(Default)]
pub struct Backlog {
    pub sessions: FxHashMap<String, Session>,
    /// Those of `sessions` of which the store has nothing.
    pub only_here: FxHashSet<String>,
    /// Sessions with a `lost` event for what they had in the store.
    pub written_off: FxHashSet<Arc<str>>,
    violations: Recent,
    others: Recent,
    /// For each session, one `lost` event for all that was dropped.
    pub gaps: FxHashMap<Arc<str>, Event>,
    pub cursor: Option<Vec<u8>>,
}

#[derive(Default)]
struct Recent {
    events: VecDeque<Event>,
    bytes: usize,
}

impl Recent {
    /// Returns the oldest events, which no longer fit.
    fn push(&mut self, event: &Event, max_bytes: usize) -> Vec<Event> {
        self.bytes += weight(event);
        self.events.push_back(event.clone());
        let evicted = std::iter::from_fn(|| {
            let oldest = (self.bytes > max_bytes).then(|| self.events.pop_front())??;
            self.bytes -= weight(&oldest);
            Some(oldest)
        });
        evicted.collect()
    }
}

impl Backlog {
    /// Keeps what matters most. Returns the number of events dropped.
    pub fn keep<'a>(
        &mut self,
        sessions: impl Iterator<Item = &'a Session>,
        events: &[Event],
    ) -> u64 {
        self.sessions.extend(sessions.map(|session| (session.id.clone(), session.clone())));
        let mut dropped = 0;
        for event in events {
            if event.kind == Kind::Lost && event.op == store::UNSTORED {
                self.written_off.insert(event.session.clone());
            }
            let evicted = if event.is_violation() {
                self.violations.push(event, MAX_VIOLATION_BYTES)
            } else if is_notable(event) {
                self.others.push(event, MAX_OTHER_BYTES)
            } else {
                self.widen_gap(event);
                dropped += 1;
                continue;
            };
            evicted.iter().for_each(|event| self.widen_gap(event));
            dropped += evicted.len() as u64;
        }
        dropped + self.forget_oldest_sessions()
    }

    fn widen_gap(&mut self, dropped: &Event) {
        let new = || store::gap(dropped.session.clone(), store::UNSTORED, 0, dropped.time, 0);
        let gap = self.gaps.entry(dropped.session.clone()).or_insert_with(new);
        gap.count += 1;
        gap.seq = gap.seq.max(dropped.seq);
        gap.time = gap.time.max(dropped.time);
    }

    /// Takes a `lost` event, which also stands for what was dropped of its session so far.
    pub fn add_gap(&mut self, mut gap: Event) {
        self.written_off.insert(gap.session.clone());
        gap.count += self.dropped(&gap.session);
        self.gaps.insert(gap.session.clone(), gap);
    }

    fn forget_oldest_sessions(&mut self) -> u64 {
        let mut dropped = 0;
        while self.sessions.len() > MAX_SESSIONS {
            // Clean ones go first. One that the store has as live stays, or it would seem live for good.
            let ended = self.sessions.values().filter(|session| session.state == State::Ended);
            let ended = ended.filter(|session| self.only_here.contains(&session.id));
            let oldest = ended.min_by_key(|session| (session.violations > 0, session.started));
            let Some(id) = oldest.map(|session| session.id.clone()) else { break };
            self.sessions.remove(&id);
            self.only_here.remove(&id);
            self.gaps.remove(&*id);
            for recent in [&mut self.violations, &mut self.others] {
                recent.events.retain(|event| {
                    let goes = *event.session == id;
                    recent.bytes -= if goes { weight(event) } else { 0 };
                    dropped += u64::from(goes);
                    !goes
                });
            }
        }
        dropped
    }

    pub fn is_empty(&self) -> bool {
        self.sessions.is_empty() && self.gaps.is_empty() && self.kept().next().is_none()
    }

    /// The events that were kept, in order.
    pub fn events(&self) -> Vec<Event> {
        let mut events: Vec<_> = self.kept().cloned().collect();
        events.sort_by_key(|event| event.seq);
        events
    }

    fn kept(&self) -> impl Iterator<Item = &Event> {
        self.violations.events.iter().chain(&self.others.events)
    }

    pub fn find(&self, query: &Search, horizon: u64) -> Found {
        let owner_of = |event: &Event| self.sessions.get(&*event.session).map(|of| of.owner);
        let mut found = Found::default();
        self.kept()
            .chain(self.gaps.values())
            .filter(|event| event.seq <= horizon && query.matches(event))
            .filter(|event| query.owner.is_none() || query.owner == owner_of(event))
            .for_each(|event| found.push(event.clone()));
        found
    }

    pub fn dropped(&self, session: &str) -> u64 {
        self.gaps.get(session).map_or(0, |gap| gap.count)
    }
}
