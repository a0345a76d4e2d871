//! The watched sessions, and the batch that their records, losses and changes add up to.

use super::cursor::Cursor;
use super::feedback::StderrHandle;
use super::losses::Losses;
use super::naming::Namer;
use super::record::{self, Record};
use super::session_events::ending_event;
use super::tracker::{SessionTracker, Watched};
use super::{Owner, ReaderCommand};
use crate::journal::Batch;
use crate::kernel::Kernel;
use crate::metrics::Metrics;
use fence_common::record::Subject;
use fence_model::{End, Event, Kind, Session, State, Time};
use rustc_hash::FxHashMap;
use std::sync::Arc;

pub struct BatchBuilder {
    pub kernel: Arc<Kernel>,
    pub metrics: Arc<Metrics>,
    pub trackers: FxHashMap<u64, SessionTracker>,
    pub namer: Namer,
    pub cursor: Cursor,
    pub losses: Losses,
    batch: Batch,
    changed: Vec<u64>,
    when_stored: Vec<Box<dyn FnOnce() + Send>>,
}

impl BatchBuilder {
    pub fn new(kernel: Arc<Kernel>, metrics: Arc<Metrics>, cursor: Cursor, namer: Namer) -> Self {
        Self {
            kernel,
            metrics,
            trackers: FxHashMap::default(),
            namer,
            cursor,
            losses: Losses::default(),
            batch: Batch::default(),
            changed: Vec::new(),
            when_stored: Vec::new(),
        }
    }

    pub fn admit(&mut self, watched: Watched) {
        let (key, is_new) = (watched.key, watched.is_new);
        let tracker =
            self.trackers.entry(key).insert_entry(SessionTracker::new(watched)).into_mut();
        if is_new {
            let event = tracker.starting_event();
            self.add(key, event);
        }
        self.claim_losses(key);
    }

    /// `booted` is the wall clock's time at boot.
    pub fn take(
        &mut self,
        bytes: &[u8],
        handle: Option<StderrHandle>,
        booted: i64,
        owner: &dyn Owner,
    ) {
        let Some(header) = record::header(bytes) else {
            return self.lose_for_all("decode", 1, "a record did not say which session it was of");
        };
        let key = header.session;
        let record = Record::parse(header, bytes);
        if !self.trackers.contains_key(&key) {
            self.meet_stranger(key, record.as_ref(), owner);
        }
        let Some(tracker) = self.trackers.get_mut(&key) else { return };
        let Some(record) = record else {
            return self.lose(key, "decode", 1, "a record could not be understood");
        };
        if record.subject == Subject::ADOPTED {
            return;
        }
        if record.subject == Subject::REMOVED {
            return owner.must_end(key, End::Exited);
        }
        let had_to_kill = tracker.must_kill;
        let event = tracker.event_of(&record, Time(booted + record.time as i64), &mut self.namer);
        if tracker.must_kill && !had_to_kill {
            owner.must_end(key, End::Violation);
        }
        if let Some(event) = event {
            if let Some(handle) = handle.filter(|_| !tracker.session.attached) {
                tracker.feedback.command_started(&event, handle);
            }
            self.add(key, event);
        }
    }

    pub fn add(&mut self, key: u64, event: Event) {
        if let Some(tracker) = self.change(key) {
            tracker.count(&event);
            self.batch.urgent |= event.is_violation();
            self.batch.events.push(event);
        }
    }

    fn change(&mut self, key: u64) -> Option<&mut SessionTracker> {
        let tracker = self.trackers.get_mut(&key)?;
        if !std::mem::replace(&mut tracker.is_changed, true) {
            self.changed.push(key);
        }
        Some(tracker)
    }

    pub fn handle(&mut self, command: ReaderCommand) -> Option<()> {
        match command {
            ReaderCommand::Nothing | ReaderCommand::Stop => {}
            ReaderCommand::Relabel(key, labels) => self.change(key)?.relabel(labels),
            ReaderCommand::SetState(key, state) => {
                let tracker = self.change(key).filter(|tracker| tracker.session.state != state)?;
                tracker.session.state = state;
                let event = tracker.own_event(
                    Kind::Session,
                    if state == State::Frozen { "freeze" } else { "thaw" },
                );
                self.add(key, event);
            }
            ReaderCommand::Update(key, update) => self.update(key, update),
            ReaderCommand::Share(key, tell) => {
                tell.send(self.trackers.get(&key)?.shared.clone()).ok()?
            }
            ReaderCommand::Finish(key, end, unstored) => {
                self.add_late_doubts(key, true);
                self.close_losses(key);
                let SessionTracker { mut session, shared, must_kill, .. } =
                    self.trackers.remove(&key)?;
                session.end = Some(if must_kill { End::Violation } else { end });
                (session.state, session.ended, session.control) =
                    (State::Ended, Some(Time::now()), None);
                session.events += 1;
                let lost = session.lost + unstored;
                self.batch.events.push(ending_event(&Session { lost, ..session.clone() }));
                self.batch.sessions.push(session.clone());
                // Whoever sees that it has ended must find all its events.
                self.once_stored(move || *shared.lock() = session);
            }
        }
        Some(())
    }

    /// Changes a session, and adds the events that `update` gives.
    pub fn update(&mut self, key: u64, update: impl FnOnce(&mut Session) -> Vec<Event>) {
        let Some(tracker) = self.change(key) else { return };
        let Event { session, labels, time, .. } = tracker.own_event(Kind::Session, "");
        let events = update(&mut tracker.session);
        tracker.review_coverage();
        for event in events {
            let (session, labels) = (session.clone(), labels.clone());
            self.add(key, Event { session, labels, time, ..event });
        }
    }

    pub fn add_late_doubts(&mut self, key: u64, has_ended: bool) {
        let Some(tracker) = self.trackers.get(&key) else { return };
        for event in tracker.late_doubts(key, has_ended, &mut self.namer) {
            self.add(key, event);
        }
    }

    /// `positions` is how far the rings have been read.
    pub fn forget_ended(&mut self, positions: [u64; 2]) {
        if self.namer.positions() == positions {
            self.namer.retain(|key| self.trackers.contains_key(&key));
        }
    }

    pub fn once_stored(&mut self, then: impl FnOnce() + Send + 'static) {
        self.batch.urgent = true;
        self.when_stored.push(Box::new(then));
    }

    /// `None` if there is nothing to store, free or answer.
    pub fn close_batch(
        &mut self,
        positions: [u64; 2],
        free: impl FnOnce() + Send + 'static,
    ) -> Option<Batch> {
        let has_moved = std::mem::replace(&mut self.cursor.positions, positions) != positions;
        for key in self.changed.drain(..) {
            if let Some(tracker) = self.trackers.get_mut(&key) {
                tracker.is_changed = false;
                tracker.shared.lock().clone_from(&tracker.session);
                self.batch.sessions.push(tracker.session.clone());
            }
        }
        if has_moved || !self.batch.sessions.is_empty() {
            self.batch.cursor = Some(self.cursor.to_bytes());
        }
        if self.batch.cursor.is_none() && self.when_stored.is_empty() {
            return None;
        }
        let then = std::mem::take(&mut self.when_stored);
        self.batch.done = Some(Box::new(move || {
            free();
            then.into_iter().for_each(|then| then());
        }));
        Some(std::mem::take(&mut self.batch))
    }
}
