//! Series for each live or lately ended session.

use super::bounds::policy_label;
use super::family::{Family, Tags};
use fence_model::{Conclusion, Event, Session, Time};
use prometheus::proto::MetricFamily;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, VecDeque};

const MAX_SESSIONS: usize = 1000;
const MAX_RULES_OF_A_SESSION: usize = 16;
const MAX_RECENT_ACTS: usize = 100;
const SECOND: i64 = 1_000_000_000;
const KEPT_FOR: i64 = 15 * 60 * SECOND;
const RECENT: i64 = 5 * 60 * SECOND;

const fn family(name: &'static str, help: &'static str) -> Family {
    Family { name, help, labels: &["session", "name", "policy", "link"] }
}

type Value = fn(&Row, Time) -> Option<f64>;

const FAMILIES: [(Family, Value); 6] = [
    (family("fence_session_start_time_seconds", "When the session started."), |row, _| {
        Some(seconds(row.started.0))
    }),
    (family("fence_session_end_time_seconds", "When it ended, if it has."), |row, _| {
        row.ended.map(|it| seconds(it.0))
    }),
    (
        family("fence_session_conclusion", "0 if clean, 1 if inconclusive, 2 if violated."),
        |row, _| Some(row.conclusion as u8 as f64),
    ),
    (family("fence_session_violations", "Its calls that broke a rule."), |row, _| {
        Some(row.violations as f64)
    }),
    (family("fence_session_gaps", "Its lost events and unresolved calls."), |row, _| {
        Some(row.gaps as f64)
    }),
    (
        family(
            "fence_session_recent_acts",
            "Its distinct violations in the last 5 minutes, up to 100.",
        ),
        |row, now| {
            Some(row.acts.iter().filter(|time| now.0 - time.0 < RECENT).count() as f64)
                .filter(|&count| count > 0.0)
        },
    ),
];
const AGE: Family = Family {
    name: "fence_session_violation_age_seconds",
    help: "The time since it last broke this rule, for 15 minutes.",
    labels: &["rule", "outcome", "session", "name", "policy", "link"],
};

#[derive(Clone, Default, Serialize, Deserialize)]
struct Row {
    name: String,
    policy: String,
    tags: Tags,
    started: Time,
    ended: Option<Time>,
    conclusion: Conclusion,
    violations: u64,
    gaps: u64,
    /// When each of its last distinct violations happened.
    acts: VecDeque<Time>,
    /// A rule and an outcome, and when they last occurred. The latest comes last.
    broken: Vec<([String; 2], Time)>,
}

/// By id.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Table(BTreeMap<String, Row>);

impl Table {
    pub fn update(&mut self, session: &Session, tags: Tags) {
        let row = self.0.entry(session.id.clone()).or_default();
        (row.name, row.policy) =
            (session.name.clone().unwrap_or_default(), policy_label(&session.policy).into());
        (row.started, row.ended) = (session.started, session.ended);
        // An alert must keep the labels that the session had at the act.
        if row.broken.is_empty() {
            row.tags = tags;
        }
        (row.conclusion, row.violations) = (session.conclusion(), session.violations);
        row.gaps = session.lost + session.unresolved;
    }

    /// Only its last event counts what the store has missed of a session.
    pub fn conclude(&mut self, end: &Event) {
        let details = end.details();
        if let (Some(row), Some(conclusion), Some(counts)) =
            (self.0.get_mut(&*end.session), details.conclusion, details.counts)
        {
            (row.conclusion, row.gaps) = (conclusion, counts.lost + counts.unresolved);
        }
    }

    pub fn add_violation(&mut self, violation: &Event, rule: &str, tags: Tags, is_distinct: bool) {
        let Some(row) = self.0.get_mut(&*violation.session) else { return };
        let (what, time) = ([rule, violation.outcome.as_str()], violation.time);
        row.tags = tags;
        let known = row.broken.iter().position(|(known, _)| *known == what);
        let what = known.map_or_else(|| what.map(Into::into), |place| row.broken.remove(place).0);
        row.broken.push((what, time));
        row.broken.drain(..row.broken.len().saturating_sub(MAX_RULES_OF_A_SESSION));
        row.acts.extend(is_distinct.then_some(time));
        row.acts.drain(..row.acts.len().saturating_sub(MAX_RECENT_ACTS));
    }

    /// Clean sessions give way first; among like ones, those whose last news is oldest.
    pub fn trim(&mut self) {
        let worth = |row: &Row| match row.conclusion {
            Conclusion::Clean => (false, row.ended.is_none(), row.ended.unwrap_or(row.started)),
            _ => {
                (true, true, row.broken.last().map(|it| it.1).max(row.ended).unwrap_or(row.started))
            }
        };
        while self.0.len() > MAX_SESSIONS {
            let least = self.0.iter().min_by_key(|(_, row)| worth(row)).map(|(id, _)| id.clone());
            least.map(|id| self.0.remove(&id));
        }
    }

    pub fn expire(&mut self, now: Time, is_live: impl Fn(&str) -> bool) {
        self.0.retain(|id, row| {
            row.ended.map_or_else(|| is_live(id), |ended| now.0 - ended.0 < KEPT_FOR)
        });
        self.0
            .values_mut()
            .for_each(|row| row.broken.retain(|(_, time)| now.0 - time.0 < KEPT_FOR));
    }

    /// `page` is the address of the live page, if there is one.
    pub fn collect(
        &self,
        tag_names: &[String],
        page: Option<&str>,
        now: Time,
    ) -> prometheus::Result<Vec<MetricFamily>> {
        let link = |id| page.map(|page| format!("{page}/#session={id}")).unwrap_or_default();
        let links: Vec<_> = self.0.keys().map(link).collect();
        let rows: Vec<(Vec<&str>, &Row)> = (self.0.iter().zip(&links))
            .map(|((id, row), link)| {
                (
                    [id, &row.name, &row.policy, link]
                        .into_iter()
                        .chain(&row.tags)
                        .map(|it| &**it)
                        .collect(),
                    row,
                )
            })
            .collect();
        let ages = rows.iter().flat_map(|(labels, row)| {
            row.broken.iter().map(move |([rule, outcome], time)| {
                ([&[&**rule, outcome][..], labels].concat(), seconds((now.0 - time.0).max(0)))
            })
        });
        let mut all = AGE.collect(tag_names, ages)?;
        for (family, value) in &FAMILIES {
            let series =
                rows.iter().filter_map(|(labels, row)| Some((labels.clone(), value(row, now)?)));
            all.extend(family.collect(tag_names, series)?);
        }
        Ok(all)
    }
}

fn seconds(nanoseconds: i64) -> f64 {
    (nanoseconds / 1_000_000) as f64 / 1e3
}
