//! The watched sessions, and the batch that their records, losses and changes add up to.

use super::cursor::Cursor;
use super::dispatch::{Dispatcher, Output, Progress};
use super::losses::Losses;
use super::session_events::ending_event;
use super::tracker::{SessionTracker, Watched};
use super::translator::Profile;
use super::{Owner, ReaderCommand};
use crate::journal::Batch;
use crate::kernel::Kernel;
use crate::metrics::Metrics;
use fence_model::{End, Event, Kind, Session, State, Time};
use rustc_hash::FxHashMap;
use std::sync::Arc;

const QUEUE_FULL: &str = "the session made records faster than the daemon could judge them";
const STALLED: &str = "a file system of the session did not answer for a second; until it does, \
                       fence follows no symlinks for the session";

const HURRIED: &str = "the session's paths took too long to resolve, so fence followed no symlinks \
                       for some of its calls";

pub struct BatchBuilder {
    pub kernel: Arc<Kernel>,
    pub metrics: Arc<Metrics>,
    pub trackers: FxHashMap<u64, SessionTracker>,
    pub dispatcher: Arc<Dispatcher>,
    pub cursor: Cursor,
    pub losses: Losses,
    batch: Batch,
    changed: Vec<u64>,
    /// Of the batch's events, by session.
    weights: Vec<(u64, usize)>,
    when_stored: Vec<Box<dyn FnOnce() + Send>>,
}

impl BatchBuilder {
    pub fn new(
        kernel: Arc<Kernel>,
        metrics: Arc<Metrics>,
        cursor: Cursor,
        dispatcher: Arc<Dispatcher>,
    ) -> Self {
        Self {
            kernel,
            metrics,
            trackers: FxHashMap::default(),
            dispatcher,
            weights: Vec::new(),
            cursor,
            losses: Losses::default(),
            batch: Batch::default(),
            changed: Vec::new(),
            when_stored: Vec::new(),
        }
    }

    pub fn admit(&mut self, watched: Watched) {
        let (key, is_new) = (watched.key, watched.is_new);
        let (tracker, translator) = SessionTracker::new(watched);
        let mut lanes = self.dispatcher.lock();
        lanes.admit(key, translator);
        lanes.set_has_unheld_files(key, tracker.has_unheld_files());
        drop(lanes);
        let starting_event = is_new.then(|| tracker.starting_event());
        self.trackers.insert(key, tracker);
        starting_event.into_iter().for_each(|event| self.add(key, event));
        self.claim_losses(key);
    }

    pub fn take(&mut self, key: u64, output: Output, owner: &dyn Owner) {
        let Some(tracker) = self.trackers.get_mut(&key) else { return };
        if output.must_kill && !std::mem::replace(&mut tracker.must_kill, true) {
            owner.must_end(key, End::Violation);
        }
        output.arrivals.into_iter().for_each(|arrival| owner.serve(key, arrival));
        if output.is_removed {
            owner.must_end(key, End::Exited);
        }
        if output.has_stalled || output.has_recovered {
            tracker.is_stalled = !output.has_recovered;
            self.count_stalled();
        }
        self.weights.push((key, output.weight));
        self.batch.events.reserve(output.events.len());
        output.events.into_iter().for_each(|event| self.add(key, event));
        self.lose(key, "pipeline", output.dropped, QUEUE_FULL);
        self.lose(key, "pipeline", output.has_stalled.into(), STALLED);
        self.lose(key, "pipeline", output.is_hurried.into(), HURRIED);
    }

    fn count_stalled(&self) {
        let stalled = self.trackers.values().filter(|tracker| tracker.is_stalled);
        self.metrics.sessions_stalled.set(stalled.count() as i64);
    }

    pub fn add(&mut self, key: u64, mut event: Event) {
        if let Some(tracker) = self.change(key) {
            event.labels.clone_from(&tracker.labels);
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
            ReaderCommand::Sync(_)
            | ReaderCommand::Count(_)
            | ReaderCommand::Ping
            | ReaderCommand::Stop => {}
            ReaderCommand::Relabel(key, labels) => self.change(key)?.relabel(labels),
            ReaderCommand::AddLabels(key, added) => {
                let tracker = self.change(key)?;
                tracker.relabel(added.into_iter().chain(tracker.session.labels.clone()).collect());
            }
            ReaderCommand::SetPolicy(key, policy) => {
                let tracker = self.change(key)?;
                tracker.session.home.clone_from(&policy.bound().home);
                tracker.profile = Arc::new(Profile { policy, ..Profile::clone(&tracker.profile) });
                let profile = tracker.profile.clone();
                self.dispatcher.lock().set_profile(key, profile);
            }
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
            ReaderCommand::Close(key, tell) => {
                tell.send(self.trackers.get(&key)?.shared.clone()).ok()?;
                self.dispatcher.lock().close(key);
            }
            ReaderCommand::Finish(key, end, unstored) => {
                self.dispatcher.lock().remove(key);
                self.close_losses(key);
                let SessionTracker { mut session, shared, must_kill, is_stalled, .. } =
                    self.trackers.remove(&key)?;
                if is_stalled {
                    self.count_stalled();
                }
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
        let Event { session, time, .. } = tracker.own_event(Kind::Session, "");
        let events = update(&mut tracker.session);
        let has_unheld_files = tracker.has_unheld_files();
        self.dispatcher.lock().set_has_unheld_files(key, has_unheld_files);
        for event in events {
            let time = if event.time == Time::default() { time } else { event.time };
            self.add(key, Event { session: session.clone(), time, ..event });
        }
    }

    pub fn once_stored(&mut self, then: impl FnOnce() + Send + 'static) {
        self.batch.urgent = true;
        self.when_stored.push(Box::new(then));
    }

    /// `None` if there is nothing to store, free or answer.
    pub fn close_batch(
        &mut self,
        progress: Progress,
        free: impl FnOnce() + Send + 'static,
    ) -> Option<Batch> {
        let Progress { positions, ahead, parked } = progress;
        (self.cursor.ahead, self.cursor.parked) = (ahead, parked);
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
        let (dispatcher, weights) = (self.dispatcher.clone(), std::mem::take(&mut self.weights));
        self.batch.done = Some(Box::new(move || {
            free();
            dispatcher.note_stored(&weights);
            then.into_iter().for_each(|then| then());
        }));
        Some(std::mem::take(&mut self.batch))
    }
}
