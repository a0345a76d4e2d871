//! The events about a session itself: its first, its last, and changes to its coverage.

use super::tracker::SessionTracker;
use fence_model::{Counts, Details, End, Event, Kind, Session, Time};
use fence_policy::Assessment;
use std::sync::Arc;

impl SessionTracker {
    pub fn starting_event(&self) -> Event {
        let session = &self.session;
        let mut event = self.own_event(Kind::Session, "start");
        (event.time, event.target) = (session.started, session.policy.clone());
        let details = event.details_mut();
        (details.cwd, details.home) = (Some(session.workdir.clone()), Some(session.home.clone()));
        (details.mode, details.user) = (Some(session.mode), Some(session.user.clone()));
        details.variables = (!session.variables.is_empty()).then(|| session.variables.clone());
        details.policy_digest = Some(session.policy_digest.clone());
        details.fence_version = Some(env!("CARGO_PKG_VERSION").into());
        add_coverage(details, session);
        event
    }
}

/// The last event of a session that has ended. The session has counted it already.
pub fn ending_event(session: &Session) -> Event {
    let end = session.end.unwrap_or(End::Broken);
    let mut event = Event {
        time: session.ended.unwrap_or_else(Time::now),
        session: session.id.as_str().into(),
        labels: (!session.labels.is_empty()).then(|| Arc::new(session.labels.clone())),
        kind: Kind::Session,
        op: "end".into(),
        target: end.to_string(),
        ..Event::default()
    };
    let reason = match end {
        End::Exited if session.attached => "its cgroup was removed",
        End::Exited => "its command finished",
        End::Stopped => "it was stopped on request",
        End::Killed => "it was killed on request",
        End::Violation => "a violation ended it",
        End::Timeout => "its time ran out",
        End::Broken => "its supervisor or its rules in the kernel were gone",
    };
    let (details, &Session { events, violations, lost, unresolved, .. }) =
        (event.details_mut(), session);
    details.reason = Some(reason.into());
    details.counts = Some(Counts { events, violations, lost, unresolved });
    details.conclusion = Some(session.conclusion());
    add_coverage(details, session);
    event
}

fn add_coverage(details: &mut Details, session: &Session) {
    details.coverage = Some(session.coverage.clone());
    details.caveats = Some(session.caveats.clone());
}

/// Gives the session every weakness in `reported`, with one event for each rule that changes.
pub fn lower_coverage(session: &mut Session, reported: &Assessment) -> Vec<Event> {
    let mut now =
        Assessment { coverage: session.coverage.clone(), caveats: session.caveats.clone() };
    now.lower_to(reported);
    let new_caveats = &now.caveats[session.caveats.len()..];
    let mut events = Vec::new();
    for (rule, held) in &now.coverage {
        let before = session.coverage.get(rule).filter(|&before| before != held);
        let change = before.map(|before| format!("It was `{before}`, and is now `{held}`."));
        let caveats = new_caveats.iter().filter(|caveat| caveat.rule == *rule);
        let why: Vec<_> = change.into_iter().chain(caveats.map(|it| it.text.clone())).collect();
        if !why.is_empty() {
            events.push(bare_event(Kind::Session, "coverage", rule, why.join(" ")));
        }
    }
    (session.coverage, session.caveats) = (now.coverage, now.caveats);
    events
}

/// For `Pipeline::update`, which fills in the rest.
pub fn bare_event(kind: Kind, op: &'static str, target: &str, reason: String) -> Event {
    let mut event = Event { kind, op: op.into(), target: target.into(), ..Event::default() };
    event.details_mut().reason = Some(reason);
    event
}

/// Stands for `count` events that a session's record lacks.
pub fn loss(session: Arc<str>, stage: &'static str, count: u64, why: &str) -> Event {
    Event { time: Time::now(), session, count, ..bare_event(Kind::Lost, stage, "", why.into()) }
}
