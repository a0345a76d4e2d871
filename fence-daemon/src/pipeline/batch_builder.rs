//! The watched sessions, and the batch that their records, losses and changes add up to.

use super::cursor::Cursor;
use super::feedback::StderrHandle;
use super::naming::Namer;
use super::record::{self, Record};
use super::session_events::ending_event;
use super::tracker::{SessionTracker, Watched};
use super::{Owner, ReaderCommand};
use crate::journal::Batch;
use crate::kernel::Kernel;
use crate::metrics::Metrics;
use fence_common::record::Subject;
use fence_model::{End, Event, Kind, State, Time};
use rustc_hash::FxHashMap;
use std::sync::Arc;

pub struct BatchBuilder {
    pub kernel: Arc<Kernel>,
    pub metrics: Arc<Metrics>,
    pub trackers: FxHashMap<u64, SessionTracker>,
    pub namer: Namer,
    cursor: Cursor,
    losses_seen: Option<u64>,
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
            losses_seen: None,
            batch: Batch::default(),
            changed: Vec::new(),
            when_stored: Vec::new(),
        }
    }

    pub fn admit(&mut self, watched: Watched) {
        let (key, is_new) = (watched.key, watched.is_new);
        let tracker =
            self.trackers.entry(key).insert_entry(SessionTracker::new(watched)).into_mut();
        // It may have lost records before it was known.
        self.losses_seen = None;
        if is_new {
            let event = tracker.starting_event();
            self.add(key, event);
        }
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
            return self.metrics.count_lost("decode", 1);
        };
        let key = header.session;
        let Some(record) = Record::parse(header, bytes) else {
            return self.lose(key, "decode", 1, "a record could not be understood");
        };
        let Some(tracker) = self.trackers.get_mut(&key) else {
            if record.subject == Subject::ADOPTED
                && let Some(watched) = owner.adopt(key, &String::from_utf8_lossy(record.parts[0]))
            {
                self.admit(watched);
            }
            return;
        };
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

    fn add(&mut self, key: u64, event: Event) {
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

    fn lose(&mut self, key: u64, stage: &'static str, count: u64, why: &str) {
        if let Some(tracker) = self.trackers.get(&key).filter(|_| count > 0) {
            let mut event = Event { count, ..tracker.own_event(Kind::Lost, stage) };
            event.details_mut().reason = Some(why.into());
            self.add(key, event);
        }
    }

    pub fn count_losses(&mut self) {
        let losses = self.kernel.control().losses();
        let keys =
            |batch_builder: &Self| batch_builder.trackers.keys().copied().collect::<Vec<_>>();
        if losses > 0 && self.losses_seen.replace(losses) != Some(losses) {
            for key in keys(self) {
                let lost = self.kernel.session(key).map_or(0, |rules| rules.lost);
                if lost > 0 {
                    let seen = self.cursor.lost.insert(key, lost).unwrap_or(0);
                    self.lose(key, "ring", lost.saturating_sub(seen), "the kernel's ring was full");
                }
            }
        }
        let misses = (self.kernel.generation(), self.kernel.misses());
        let (generation, seen) = std::mem::replace(&mut self.cursor.misses, misses);
        let missed = misses.1.saturating_sub(if generation == misses.0 { seen } else { 0 });
        if missed > 0 {
            let why = "the kernel passed over fence's programs, for this session or another task";
            keys(self).into_iter().for_each(|key| self.lose(key, "kernel", missed, why));
        }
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
            ReaderCommand::Update(key, update) => {
                let tracker = self.change(key)?;
                let Event { session, labels, time, .. } = tracker.own_event(Kind::Session, "");
                for event in update(&mut tracker.session) {
                    let (session, labels) = (session.clone(), labels.clone());
                    self.add(key, Event { session, labels, time, ..event });
                }
            }
            ReaderCommand::Finish(key, end) => {
                let SessionTracker { mut session, shared, must_kill, .. } =
                    self.trackers.remove(&key)?;
                self.cursor.lost.remove(&key);
                session.end = Some(if must_kill { End::Violation } else { end });
                (session.state, session.ended, session.control) =
                    (State::Ended, Some(Time::now()), None);
                session.events += 1;
                self.batch.events.push(ending_event(&session));
                self.batch.sessions.push(session.clone());
                // Whoever sees that it has ended must find all its events.
                self.once_stored(move || *shared.lock() = session);
            }
        }
        Some(())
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
        if !self.batch.sessions.is_empty() {
            self.batch.cursor = Some(self.cursor.to_bytes());
        }
        if !has_moved && self.batch.cursor.is_none() && self.when_stored.is_empty() {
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
