//! Folds any number of events into what the page shows. Each part has a limit on its size, and
//! counts what it leaves out. `assets/types.d.ts` gives the shape of the result.

mod activity;
mod budget;
mod commands;
mod files;
mod findings;
mod gaps;
mod grants;
mod hosts;
mod processes;

use fence_model::{End, Event, Kind, Outcome, Session, State};
use serde::Serialize;
use std::collections::VecDeque;

const LATEST_EVENTS: usize = 8;

/// Takes one session's events, in order.
#[derive(Default)]
pub struct Summary {
    /// Calls, so an event counts as many as it stands for.
    events: u64,
    violations: u64,
    last_seq: u64,
    has_broken: bool,
    processes: processes::Processes,
    findings: findings::Findings,
    grants: grants::Grants,
    commands: commands::Selection,
    activity: activity::Activity,
    changed: files::Files,
    read: files::Files,
    hosts: hosts::Hosts,
    gaps: gaps::Gaps,
    latest: VecDeque<Event>,
}

/// What the page draws.
#[derive(Serialize)]
pub struct View<'a> {
    /// The version of this format.
    v: u32,
    session: Session,
    events: u64,
    last_seq: u64,
    /// Events that retention has dropped.
    expired: u64,
    violations: findings::View,
    grants: grants::View<'a>,
    commands: commands::View,
    activity: &'a activity::Activity,
    changed: &'a files::Node,
    read: &'a files::Node,
    hosts: &'a hosts::Hosts,
    gaps: &'a gaps::Gaps,
    latest: Vec<Event>,
}

impl Summary {
    pub fn add(&mut self, event: &Event) {
        self.last_seq = self.last_seq.max(event.seq);
        if event.kind != Kind::Lost {
            tally(&mut self.events, event);
        }
        self.has_broken |= event.kind == Kind::Session
            && event.op == "end"
            && event.target == End::Broken.as_str();
        let process = self.processes.observe(event);
        if event.is_violation() {
            tally(&mut self.violations, event);
            self.findings.add(event, process);
        }
        self.commands.add(event);
        self.activity.add(event);
        self.gaps.add(event);
        self.grants.add(event);
        // A search that found nothing is no file read, but a forbidden one is worth seeing.
        let is_file_access = event.outcome == Outcome::Allowed || event.is_violation();
        match event.kind {
            Kind::Read if is_file_access => self.read.add(&event.target, event),
            Kind::Write if is_file_access => self.add_write(event),
            Kind::Connect | Kind::Listen | Kind::Dns | Kind::Http => self.hosts.add(event),
            _ => {}
        }
        if self.latest.len() == LATEST_EVENTS {
            self.latest.pop_front();
        }
        self.latest.push_back(event.clone());
    }

    fn add_write(&mut self, event: &Event) {
        self.changed.add(&event.target, event);
        let renames = event.op.starts_with("rename") && !event.is_violation();
        if let Some(old_name) = event.details().from.as_ref().filter(|_| renames) {
            self.changed.add(old_name, event);
        }
    }

    /// As much of a session as its events tell, for a log or recording.
    pub fn implied_session(&self) -> Session {
        Session {
            state: State::Ended,
            started: self.activity.start.unwrap_or_default(),
            ended: self.activity.end,
            end: self.has_broken.then_some(End::Broken),
            // With no counts to go by, an expired event may have been a violation.
            lost: self.gaps.lost,
            ..Session::default()
        }
    }

    pub fn view(&self, session: &Session, expired: u64) -> View<'_> {
        // The session and its events are read at different moments, and events expire: the verdict
        // goes by whichever knows worse.
        let session = Session {
            violations: session.violations.max(self.violations),
            lost: session.lost.max(self.gaps.lost - self.gaps.expired),
            unresolved: session.unresolved.max(self.gaps.unresolved),
            cgroup: String::new(),
            control: None,
            ..session.clone()
        };
        let commands = self.commands.view();
        View {
            v: 1,
            events: self.events,
            last_seq: self.last_seq,
            expired,
            session,
            violations: self.findings.view(|number| commands.text_of(number)),
            grants: self.grants.view(),
            commands,
            activity: &self.activity,
            changed: &self.changed.root,
            read: &self.read.root,
            hosts: &self.hosts,
            gaps: &self.gaps,
            latest: self.latest.iter().map(budget::clip_event).collect(),
        }
    }
}

/// A recording may claim any count.
fn tally(counter: &mut u64, event: &Event) {
    *counter = counter.saturating_add(event.count);
}
