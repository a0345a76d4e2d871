//! A thread that gives sessions their turns. It never holds the lanes while it is at a task.

use super::super::naming::News;
use super::super::record::{self, Record};
use super::super::translator::Translator;
use super::allowance::Allowance;
use super::lane::Lane;
use super::stall::{CpuClock, Stall};
use super::{BULK, Dispatcher, Lanes, URGENT};
use crate::kernel::Ring;
use anyhow::anyhow;
use fence_common::record::Subject;
use fence_model::Event;
use parking_lot::MutexGuard;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// A turn is this short so that a violation never waits long behind one.
const TURN: Duration = Duration::from_millis(2);
/// About 30,000 refusals, and a quarter of the least that a session may have waiting.
const FAR_BEHIND_BYTES: usize = 4 << 20;

type Locked<'a> = MutexGuard<'a, Lanes>;

impl Dispatcher {
    /// Returns when another worker is idle too.
    pub(super) fn work(&self) {
        let work = || {
            let mut lanes = self.lock();
            while !lanes.is_stopped {
                if let Some(key) = lanes.next_turn() {
                    let has_violation = self.give_turn(&mut lanes, key) == Some(true);
                    // Otherwise its events gather until the reader's next round.
                    if has_violation || lanes.all.get(&key).is_none_or(|lane| !lane.awaits_turn) {
                        self.wake_reader();
                    }
                } else if lanes.idle_workers > 0 {
                    return;
                } else {
                    lanes.idle_workers += 1;
                    self.has_work.wait(&mut lanes);
                    lanes.idle_workers -= 1;
                }
            }
        };
        if catch_unwind(AssertUnwindSafe(work)).is_err() {
            self.lock().failure = Some(anyhow!("a worker of the pipeline has failed"));
            self.wake_reader();
        }
    }

    /// Whether the turn came to a violation.
    fn give_turn(&self, lanes: &mut Locked, key: u64) -> Option<bool> {
        let started = Instant::now();
        let number = lanes.turns + 1;
        (lanes.turns, lanes.last_turn) = (number, started);
        let translator = lanes.all.get_mut(&key)?.begin_turn(number)?;
        let mut turn = Turn {
            dispatcher: self,
            key,
            number,
            translator,
            has_violation: false,
            clock: CpuClock::of_this_thread(),
        };
        turn.translator.set_clock();
        let mut now = started;
        while now < started + TURN && turn.step(lanes) == Some(true) {
            let before = std::mem::replace(&mut now, Instant::now());
            let lookups = turn.translator.root.take_lookups();
            if lookups > 0
                && let Some(lane) = turn.lane(lanes)
            {
                lane.output.is_hurried |= lane.allowance.spend(now - before, lookups);
            }
        }
        let has_violation = turn.has_violation;
        turn.end(lanes);
        Some(has_violation)
    }
}

struct Turn<'a> {
    dispatcher: &'a Dispatcher,
    key: u64,
    number: u64,
    translator: Box<Translator>,
    has_violation: bool,
    clock: CpuClock,
}

impl Turn<'_> {
    /// `None` if this worker has been left behind.
    fn lane<'a>(&self, lanes: &'a mut Lanes) -> Option<&'a mut Lane> {
        lanes.all.get_mut(&self.key).filter(|lane| lane.turn == self.number)
    }

    /// Does the session's next task. False if there is none to do now.
    fn step(&mut self, lanes: &mut Locked) -> Option<bool> {
        let read = lanes.rings.each_ref().map(Ring::position);
        let lane = self.lane(lanes)?;
        lane.stall = Stall::of(self.clock);
        if lane.has_passed(lane.allowance.ends) {
            lane.allowance = Allowance::until(read);
        }
        self.translator.has_unheld_files = lane.has_unheld_files;
        if let Some(new) =
            lane.profile.as_ref().filter(|it| !Arc::ptr_eq(it, &self.translator.profile))
        {
            self.translator.profile = new.clone();
        }
        if let Some(root) = lane.returned.take() {
            self.translator.root = root;
        }
        self.translator.root.is_hurried = lane.allowance.is_spent();
        match lane.next_ring() {
            _ if lane.is_closed || !lane.may_go_on() => return Some(false),
            _ if std::mem::take(&mut lane.needs_tidying) => self.tidy(lanes)?,
            // A violation does not wait for the ordinary records after it.
            Some(BULK) if self.has_violation && lane.queues[URGENT].records.is_empty() => {
                return Some(false);
            }
            Some(ring) => self.translate(lanes, ring)?,
            None if lane.is_closing => {
                self.add_late_doubts(lanes, true)?;
                self.lane(lanes)?.is_closed = true;
            }
            None => return Some(false),
        }
        Some(true)
    }

    /// Runs `task` without the lock, and with the session's changes so far.
    fn unlocked<T>(
        &mut self,
        lanes: &mut Locked,
        task: impl FnOnce(&mut Translator, &dyn Fn() -> Option<News>) -> T,
    ) -> Option<T> {
        let news = std::mem::take(&mut self.lane(lanes)?.news);
        let (dispatcher, key, number) = (self.dispatcher, self.key, self.number);
        let read_ahead = || {
            let mut lanes = dispatcher.lock();
            // The same error stops the reader in its next round.
            lanes.drain().ok()?;
            let lane = lanes.all.get_mut(&key).filter(|lane| lane.turn == number)?;
            Some(std::mem::take(&mut lane.news))
        };
        Some(MutexGuard::unlocked(lanes, || {
            self.translator.history.hear(news);
            task(&mut self.translator, &read_ahead)
        }))
    }

    fn translate(&mut self, lanes: &mut Locked, ring: usize) -> Option<()> {
        let lane = self.lane(lanes)?;
        let is_behind = lane.queues[ring].bytes > FAR_BEHIND_BYTES;
        let front = lane.queues[ring].records.front_mut()?;
        let (bytes, stderr) = (front.bytes.clone(), front.stderr.take());
        lane.streams -= usize::from(stderr.is_some());
        let header = record::header(&bytes)?;
        let folds = ring == URGENT && lane.folder.meter(&header, is_behind);
        match header.subject {
            Subject::ADOPTED => {}
            Subject::REMOVED => lane.output.is_removed = true,
            Subject::PAYLOAD | Subject::UNSERVED => {
                let arrival = self.unlocked(lanes, |translator, _| translator.arrival(&header))?;
                self.lane(lanes)?.output.arrivals.push(arrival);
            }
            _ if folds && lane.folder.fold_repeat(&bytes, &mut lane.output.events) => {}
            _ => {
                let event = self.unlocked(lanes, |translator, read_ahead| {
                    translator.translate(Record::parse(header, &bytes), stderr, read_ahead)
                })?;
                self.has_violation |=
                    ring == URGENT && event.as_ref().is_some_and(Event::is_violation);
                let lane = self.lane(lanes)?;
                lane.output.must_kill |= self.translator.must_kill;
                let event = match event {
                    Some(event) if folds => lane.folder.fold(bytes, event, &mut lane.output.events),
                    other => other,
                };
                event.into_iter().for_each(|event| lane.add(event));
            }
        }
        lanes.waiting_bytes[ring] -= self.lane(lanes)?.pop(ring);
        Some(())
    }

    fn tidy(&mut self, lanes: &mut Locked) -> Option<()> {
        let abandoned = self.unlocked(lanes, |it, _| it.with_feedback(|it| it.abandoned()))?;
        // A command's last refusal may be among the records so far, and must still be told.
        let is_current = lanes.drain().is_ok();
        if is_current && self.lane(lanes)?.queues[URGENT].records.is_empty() {
            self.unlocked(lanes, |it, _| {
                it.with_feedback(|it| abandoned.map(|all| it.release(&all)))
            })?;
        }
        self.add_late_doubts(lanes, false)
    }

    fn add_late_doubts(&mut self, lanes: &mut Locked, has_ended: bool) -> Option<()> {
        let doubts = self.unlocked(lanes, |translator, _| translator.late_doubts(has_ended))?;
        let lane = self.lane(lanes)?;
        doubts.into_iter().for_each(|event| lane.add(event));
        Some(())
    }

    fn end(self, lanes: &mut Locked) {
        let Self { key, number, mut translator, .. } = self;
        match lanes.all.get_mut(&key).filter(|lane| !lane.is_closed) {
            Some(lane) if lane.turn == number => {
                let needs_tidying = translator.needs_tidying();
                lane.end_turn(translator);
                lanes.untidy.extend(needs_tidying.then_some(key));
                lanes.schedule(key, true);
                return;
            }
            Some(lane) if !translator.root.is_stand_in() => {
                lane.returned = Some(std::mem::take(&mut translator.root));
                lane.output.has_recovered = true;
                lanes.busy.insert(key);
            }
            _ => {}
        }
        // Closing its descriptors may take a while.
        MutexGuard::unlocked(lanes, || drop(translator));
    }
}
