//! What the sessions did: violations, gaps and conclusions, by policy and by chosen labels.
//!
//! Each is counted twice: since this daemon started, for rates; and across restarts, for totals.

use super::bounds::{Chosen, Pairs, policy_label, shortened};
use super::family::{Counters, Family, OTHER, Tags};
use super::sessions::Table;
use crate::config::MetricsConfig;
use fence_model::{Conclusion, Event, Kind, Outcome, Session, State, Time};
use prometheus::proto::MetricFamily;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};
use std::hash::BuildHasher;

const VERSION: u32 = 1;
/// In nanoseconds: how long a tag's series, and a lasting one, outlive their last change.
const KEPT_FOR: i64 = 3600 * 1_000_000_000;
/// So that one policy cannot take all the series that start at zero.
const MAX_EXPECTED_RULES_OF_A_POLICY: usize = 48;
const MAX_REMEMBERED_ACTS: usize = 4096;
const JUDGED_KINDS: [Kind; 8] = [
    Kind::Read,
    Kind::Write,
    Kind::Exec,
    Kind::Connect,
    Kind::Listen,
    Kind::Dns,
    Kind::Http,
    Kind::Syscall,
];
/// The rule that an alert is shipped for.
const METADATA: &str = "cloud-metadata";

const BY_RULE: &[&str] = &["policy", "rule", "kind", "outcome"];
const VIOLATIONS: Family =
    Family { name: "fence_violations_total", help: "Calls that broke a rule.", labels: BY_RULE };
const DISTINCT: Family = Family {
    name: "fence_distinct_violations_total",
    help: "Violations that repeat none of their session's.",
    labels: &["policy"],
};
const UNRESOLVED: Family = Family {
    name: "fence_unresolved_calls_total",
    help: "Calls whose target is unknown.",
    labels: &[],
};
const ENDED: Family = Family {
    name: "fence_sessions_ended_total",
    help: "Sessions that ended.",
    labels: &["conclusion"],
};
const ALL_VIOLATIONS: Family = Family {
    name: "fence_recorded_violations_total",
    help: "Calls that broke a rule, across restarts.",
    labels: BY_RULE,
};
const ALL_GAPS: Family = Family {
    name: "fence_recorded_gaps_total",
    help: "Lost events and unresolved calls, across restarts.",
    labels: &["gap"],
};
const ALL_ENDED: Family = Family {
    name: "fence_recorded_sessions_total",
    help: "Sessions that ended, across restarts.",
    labels: &["conclusion"],
};

#[derive(Default)]
pub struct Findings {
    pairs: Pairs,
    chosen: Chosen,
    has_sessions: bool,
    page: Option<String>,
    violations: Counters,
    distinct: Counters,
    unresolved: Counters,
    ended: Counters,
    /// By id.
    live: FxHashMap<String, Live>,
    lasting: Lasting,
}

#[derive(Default)]
struct Live {
    tags: Tags,
    /// Hashes of its violations so far.
    acts: FxHashSet<u64>,
}

/// What the store keeps for the next daemon, which adds the events after `seq`.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Lasting {
    version: u32,
    seq: u64,
    keys: Vec<String>,
    violations: Counters,
    gaps: Counters,
    ended: Counters,
    sessions: Table,
}

impl Findings {
    pub fn new(config: &MetricsConfig, page: Option<String>) -> Self {
        let chosen = Chosen::new(config.labels.clone());
        let lasting =
            Lasting { version: VERSION, keys: config.labels.clone(), ..Lasting::default() };
        let mut all =
            Self { chosen, has_sessions: config.sessions, page, lasting, ..Self::default() };
        let untagged = all.chosen.tags(None);
        all.start_rule_at_zero(OTHER, OTHER, &JUDGED_KINDS, &untagged);
        all.start_tags_at_zero(OTHER, &untagged);
        all
    }

    /// Starts the rules' series at zero, so that the first violation shows in `increase()`.
    pub fn expect_rules<'a>(&mut self, policy: &str, rules: impl Iterator<Item = &'a str>) {
        let (policy, untagged) = (policy_label(policy), self.chosen.tags(None));
        for rule in rules.take(MAX_EXPECTED_RULES_OF_A_POLICY).map(shortened) {
            if self.pairs.expect(policy, rule) {
                self.start_rule_at_zero(policy, rule, &JUDGED_KINDS, &untagged);
                self.distinct.add(&[policy], &untagged, 0, Time::now());
            }
        }
    }

    fn start_rule_at_zero(&mut self, policy: &str, rule: &str, kinds: &[Kind], tags: &Tags) {
        for (kind, outcome) in
            kinds.iter().flat_map(|kind| Outcome::ALL.iter().map(move |it| (kind, it)))
        {
            self.violations.add(
                &[policy, rule, kind.as_str(), outcome.as_str()],
                tags,
                0,
                Time::now(),
            );
        }
    }

    fn start_tags_at_zero(&mut self, policy: &str, tags: &Tags) {
        let now = Time::now();
        Conclusion::ALL.iter().for_each(|it| self.ended.add(&[it.as_str()], tags, 0, now));
        self.unresolved.add(&[], tags, 0, now);
        self.distinct.add(&[policy], tags, 0, now);
    }

    /// Before the events that have changed it.
    pub fn update(&mut self, session: &Session, now: Time) {
        let tags = self.chosen.tags(Some(&session.labels));
        if self.has_sessions {
            self.lasting.sessions.update(session, tags.clone());
        }
        if self.live.get(&session.id).is_none_or(|live| live.tags != tags) {
            self.live.entry(session.id.clone()).or_default().tags = tags;
            let (tags, policy) = (
                self.chosen.fold(Some(&session.labels), false, now),
                policy_label(&session.policy),
            );
            let policy = if self.pairs.has(policy, METADATA) { policy } else { OTHER };
            self.start_tags_at_zero(policy, &tags);
            if tags.iter().any(|tag| !tag.is_empty()) {
                self.start_rule_at_zero(policy, METADATA, &[Kind::Connect, Kind::Dns], &tags);
            }
        }
    }

    /// After those events.
    pub fn close<'a>(&mut self, changed: impl Iterator<Item = &'a Session>, seq: u64) {
        changed.filter(|it| it.state == State::Ended).for_each(|it| drop(self.live.remove(&it.id)));
        self.lasting.sessions.trim();
        self.lasting.seq = seq;
    }

    /// `is_new` is false for an event that an earlier daemon has counted as its own.
    pub fn count(&mut self, event: &Event, policy: &str, is_new: bool, now: Time) {
        let conclusion =
            event.details().conclusion.filter(|_| event.kind == Kind::Session && event.op == "end");
        let is_notable = event.is_violation() || event.unresolved || event.kind == Kind::Lost;
        if !is_notable && conclusion.is_none() {
            return;
        }
        let tags =
            self.chosen.fold(event.labels.as_deref(), conclusion != Some(Conclusion::Clean), now);
        let own = |amount: u64| if is_new { amount } else { 0 };
        if let Some(conclusion) = conclusion {
            self.lasting.sessions.conclude(event);
            self.ended.add(&[conclusion.as_str()], &tags, own(1), now);
            self.lasting.ended.add_dated(&[conclusion.as_str()], &tags, 1, event.time, now);
        }
        if event.unresolved {
            self.unresolved.add(&[], &tags, own(1), now);
            self.lasting.gaps.add_dated(&["unresolved"], &tags, 1, event.time, now);
        }
        if event.kind == Kind::Lost {
            self.lasting.gaps.add_dated(&["lost"], &tags, event.count, event.time, now);
        } else if event.is_violation() {
            let rule = shortened(event.rule.as_deref().unwrap_or(OTHER));
            let is_distinct =
                self.live.get_mut(&*event.session).is_none_or(|live| live.is_distinct(event));
            let own_tags = self.chosen.tags(event.labels.as_deref());
            self.lasting.sessions.add_violation(event, rule, own_tags, is_distinct);
            let (policy, rule) = self.pairs.fold(policy_label(policy), rule);
            let labels = [policy, rule, event.kind.as_str(), event.outcome.as_str()];
            self.violations.add(&labels, &tags, own(event.count), now);
            self.lasting.violations.add_dated(&labels, &tags, event.count, event.time, now);
            self.distinct.add(&[policy], &tags, own(is_distinct.into()), now);
        }
    }

    /// For events that never reached the store.
    pub fn count_unstored(&mut self, count: u64, now: Time) {
        self.lasting.gaps.add(&["lost"], &self.chosen.tags(None), count, now);
    }

    pub fn expire(&mut self, now: Time) {
        let limit = Time(now.0 - KEPT_FOR);
        self.chosen.expire(limit, self.live.values().map(|live| &live.tags));
        for counters in
            [&mut self.violations, &mut self.distinct, &mut self.unresolved, &mut self.ended]
        {
            counters.retain(|key, _| self.chosen.knows(&key.tags));
        }
        let Lasting { violations, gaps, ended, sessions, .. } = &mut self.lasting;
        [violations, &mut *gaps, &mut *ended]
            .into_iter()
            .for_each(|all| all.retain(|_, count| count.changed >= limit));
        let untagged = self.chosen.tags(None);
        ["lost", "unresolved"].into_iter().for_each(|gap| gaps.add(&[gap], &untagged, 0, now));
        Conclusion::ALL.iter().for_each(|it| ended.add(&[it.as_str()], &untagged, 0, now));
        sessions.expire(now, |id| self.live.contains_key(id));
    }

    pub fn save(&self) -> serde_json::Result<Vec<u8>> {
        serde_json::to_vec(&self.lasting)
    }

    /// Gives the `seq` of the last event that it has counted, unless it cannot be used.
    pub fn restore(&mut self, saved: &[u8]) -> Option<u64> {
        let is_usable = |it: &Lasting| it.version == VERSION && it.keys == self.chosen.keys;
        self.lasting = serde_json::from_slice(saved).ok().filter(is_usable)?;
        if !self.has_sessions {
            self.lasting.sessions = Table::default();
        }
        Some(self.lasting.seq)
    }

    /// A copy of what [`Self::collect`] reads.
    pub fn shown(&self) -> Self {
        Self {
            chosen: Chosen::new(self.chosen.keys.clone()),
            page: self.page.clone(),
            violations: self.violations.clone(),
            distinct: self.distinct.clone(),
            unresolved: self.unresolved.clone(),
            ended: self.ended.clone(),
            lasting: self.lasting.clone(),
            ..Self::default()
        }
    }

    pub fn collect(&self, now: Time) -> prometheus::Result<Vec<MetricFamily>> {
        let (names, lasting) = (self.chosen.names(), &self.lasting);
        let all = [
            self.violations.collect(&VIOLATIONS, &names)?,
            self.distinct.collect(&DISTINCT, &names)?,
            self.unresolved.collect(&UNRESOLVED, &names)?,
            self.ended.collect(&ENDED, &names)?,
            lasting.violations.collect_dated(&ALL_VIOLATIONS, &names)?,
            lasting.gaps.collect_dated(&ALL_GAPS, &names)?,
            lasting.ended.collect_dated(&ALL_ENDED, &names)?,
            lasting.sessions.collect(&names, self.page.as_deref(), now)?,
        ];
        Ok(all.into_iter().flatten().collect())
    }
}

impl Live {
    /// A retry may use another call, or another address of the same host.
    fn is_distinct(&mut self, violation: &Event) -> bool {
        if self.acts.len() >= MAX_REMEMBERED_ACTS {
            self.acts.clear();
        }
        let details = violation.details();
        let target = details.host.as_ref().unwrap_or(&violation.target);
        self.acts.insert(FxBuildHasher.hash_one((&violation.rule, target, &details.argv)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use fence_model::Verdict;

    fn text(findings: &mut Findings, minutes_later: i64) -> String {
        let now = Time(Time::now().0 + minutes_later * 60_000_000_000);
        findings.expire(now);
        prometheus::TextEncoder::new().encode_to_string(&findings.collect(now).unwrap()).unwrap()
    }

    #[test]
    fn a_tags_series_and_a_sessions_expire_once_it_has_ended() {
        let config = MetricsConfig {
            labels: vec!["team".into()],
            sessions: true,
            ..MetricsConfig::default()
        };
        let (mut findings, now) = (Findings::new(&config, None), Time::now());
        let empty = text(&mut findings, 0).lines().count();
        for (id, state) in [("live", State::Running), ("ended", State::Ended)] {
            let (labels, ended) = (
                [("team".into(), format!("{id}-team"))].into(),
                (state == State::Ended).then_some(now),
            );
            let session = Session { id: id.into(), labels, state, ended, ..Session::default() };
            let labels = Some(session.labels.clone().into());
            findings.update(&session, now);
            findings.count(
                &Event {
                    session: id.into(),
                    labels,
                    verdict: Verdict::Violation,
                    ..Event::default()
                },
                "own",
                true,
                now,
            );
            findings.close([&session].into_iter(), 1);
        }
        let mut has =
            |minutes, wanted: [&str; 2]| wanted.map(|it| text(&mut findings, minutes).contains(it));
        assert_eq!(has(14, ["session=\"ended\"", "ended-team"]), [true, true]);
        assert_eq!(has(16, ["session=\"ended\"", "ended-team"]), [false, true]);
        assert_eq!(has(61, ["live-team", "ended-team"]), [true, false]);
        findings.live.clear();
        assert_eq!(text(&mut findings, 62).lines().count(), empty);
    }
}
