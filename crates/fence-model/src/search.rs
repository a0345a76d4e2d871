//! A query with further conditions. Released programs spell out every field of [`Query`].

use super::{Event, Filter, Kind, Query, Time, Verdict, escape, kind_bit};
use std::ops::{Deref, DerefMut};

#[derive(Clone, Debug, Default)]
pub struct Search {
    pub query: Query,
    /// All of these, as the session had them at the time.
    pub labels: Vec<(String, String)>,
    pub rule: Option<String>,
    pub since: Option<Time>,
    /// Leave out all but violations, commands, losses and the events about sessions.
    pub skip_allowed_acts: bool,
}

impl Search {
    /// As [`Query::kind_mask`].
    pub fn kind_mask(&self, verdict: Verdict) -> u32 {
        let frame = kind_bit(Kind::Command) | kind_bit(Kind::Session) | kind_bit(Kind::Lost);
        let skips = self.skip_allowed_acts && verdict != Verdict::Violation;
        self.query.kind_mask(verdict) & if skips { frame } else { u32::MAX }
    }

    /// As [`Query::matches`].
    pub fn matches(&self, event: &Event) -> bool {
        let label = |key| event.labels.as_ref()?.get(key);
        // The store does not know the labels of the events that it lacks.
        let is_gap = event.kind == Kind::Lost && ["store", "retention"].contains(&&*event.op);
        self.query.matches(event)
            && self.kind_mask(event.verdict) & kind_bit(event.kind) != 0
            && self.since.is_none_or(|since| event.time >= since)
            && self.rule.as_deref().is_none_or(|rule| event.rule.as_deref() == Some(rule))
            && (is_gap || self.labels.iter().all(|(key, value)| label(key) == Some(value)))
    }
}

impl From<Query> for Search {
    fn from(query: Query) -> Self {
        Self { query, ..Self::default() }
    }
}

impl From<&Search> for Filter {
    fn from(search: &Search) -> Self {
        let mut filter = Self::from(&search.query);
        let label = |(key, value): &(_, _)| format!("label={}", escape(&format!("{key}={value}")));
        filter.conditions.extend(search.labels.iter().map(label));
        filter.conditions.extend(search.rule.iter().map(|rule| format!("rule={}", escape(rule))));
        filter.conditions.extend(search.since.map(|since| format!("since={since}")));
        filter
    }
}

impl Deref for Search {
    type Target = Query;

    fn deref(&self) -> &Query {
        &self.query
    }
}

impl DerefMut for Search {
    fn deref_mut(&mut self) -> &mut Query {
        &mut self.query
    }
}
