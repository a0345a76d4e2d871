//! The first and last events of a session's record.

use super::tracker::SessionTracker;
use fence_model::{Counts, Details, End, Event, Kind, Session, Time};
use std::sync::Arc;

impl SessionTracker {
    pub fn starting_event(&self) -> Event {
        let session = &self.session;
        let mut event = self.own_event(Kind::Session, "start");
        (event.time, event.target) = (session.started, session.policy.clone());
        let details = event.details_mut();
        (details.cwd, details.home) = (Some(session.workdir.clone()), Some(session.home.clone()));
        (details.mode, details.user) = (Some(session.mode), Some(session.user.clone()));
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
