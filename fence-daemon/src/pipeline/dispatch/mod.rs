//! Sharing the pipeline's time among sessions.
//!
//! Records go from the rings to a queue for each session, and workers serve the sessions in turns.
//! Only a worker touches a session's file system. One that is slow there gets company, and one that
//! is stuck there is left behind.

mod allowance;
mod fold;
mod intake;
mod lane;
mod progress;
mod stall;
mod worker;

pub use intake::Stranger;
pub use lane::Output;
pub use progress::Progress;

use super::stderr_capture::StderrCapture;
use super::translator::{Profile, Translator};
use crate::kernel::Ring;
use anyhow::Result;
use lane::Lane;
use parking_lot::{Condvar, Mutex, MutexGuard};
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub const URGENT: usize = 0;
pub const BULK: usize = 1;

/// Sessions wait this long for a busy worker before another is started.
const WORKER_PATIENCE: Duration = Duration::from_millis(8);
pub const TIDY_PAUSE: Duration = Duration::from_millis(100);

pub struct Dispatcher {
    lanes: Mutex<Lanes>,
    has_work: Condvar,
    /// Wakes the reader.
    eventfd: Arc<OwnedFd>,
}

pub struct Lanes {
    pub rings: [Ring; 2],
    stderr_capture: Arc<Mutex<StderrCapture>>,
    /// By session key.
    all: FxHashMap<u64, Lane>,
    /// Those with records, output or a worker.
    busy: FxHashSet<u64>,
    /// Those that hold a stream or await a record, and so need a turn now and then.
    untidy: FxHashSet<u64>,
    tidied: Instant,
    /// Those with records and no session.
    strangers: Vec<u64>,
    /// Those that await a turn: having had none lately, and having left work undone.
    ready: [VecDeque<u64>; 2],
    /// The two take turns.
    next_ready: usize,
    turns: u64,
    last_turn: Instant,
    last_collected: Instant,
    idle_workers: usize,
    /// Of all the waiting records, by ring.
    waiting_bytes: [usize; 2],
    progress: Progress,
    /// Once the daemon is stopping: the next one will look for the records after these in the rings.
    pub last_ends: Option<[u64; 2]>,
    failure: Option<anyhow::Error>,
    is_stopped: bool,
}

impl Dispatcher {
    /// `progress` is what the store has of these rings.
    pub fn new(
        rings: [Ring; 2],
        stderr_capture: Arc<Mutex<StderrCapture>>,
        progress: Progress,
        eventfd: Arc<OwnedFd>,
    ) -> Arc<Self> {
        let lanes = Lanes {
            progress,
            rings,
            stderr_capture,
            all: FxHashMap::default(),
            busy: FxHashSet::default(),
            untidy: FxHashSet::default(),
            tidied: Instant::now(),
            strangers: Vec::new(),
            ready: Default::default(),
            next_ready: 0,
            turns: 0,
            last_turn: Instant::now(),
            last_collected: Instant::now(),
            idle_workers: 0,
            waiting_bytes: [0; 2],
            last_ends: None,
            failure: None,
            is_stopped: false,
        };
        Arc::new(Self { lanes: Mutex::new(lanes), has_work: Condvar::new(), eventfd })
    }

    pub fn lock(&self) -> MutexGuard<'_, Lanes> {
        self.lanes.lock()
    }

    /// Sees to it that the sessions which await a turn get one soon.
    pub fn put_to_work(self: &Arc<Self>) {
        let mut lanes = self.lock();
        if lanes.ready.iter().all(VecDeque::is_empty) || lanes.is_stopped {
            return;
        }
        if lanes.idle_workers > 0 {
            drop(lanes);
            self.has_work.notify_one();
        } else if lanes.last_turn.elapsed() >= WORKER_PATIENCE {
            lanes.last_turn = Instant::now();
            drop(lanes);
            if let Err(error) = self.add_worker() {
                log::warn!("cannot start a further worker: {error}");
            }
        }
    }

    /// It has the caller's niceness.
    pub fn add_worker(self: &Arc<Self>) -> std::io::Result<()> {
        let own = self.clone();
        std::thread::Builder::new().name("worker".into()).spawn(move || own.work()).map(drop)
    }

    /// The journal has stored events of these sessions and weights.
    pub fn note_stored(&self, weights: &[(u64, usize)]) {
        let mut lanes = self.lock();
        for &(key, weight) in weights {
            if let Some(lane) = lanes.all.get_mut(&key) {
                lane.unstored = lane.unstored.saturating_sub(weight);
                if lanes.schedule(key, true) {
                    self.has_work.notify_one();
                }
            }
        }
    }

    pub fn stop(&self) {
        self.lock().is_stopped = true;
        self.has_work.notify_all();
    }

    fn wake_reader(&self) {
        let _ = rustix::io::write(&self.eventfd, &1u64.to_ne_bytes());
    }
}

impl Lanes {
    pub fn admit(&mut self, key: u64, translator: Translator) {
        self.all.entry(key).or_default().admit(translator);
        self.schedule(key, false);
    }

    pub fn set_has_unheld_files(&mut self, key: u64, has_unheld_files: bool) {
        self.all.entry(key).and_modify(|lane| lane.has_unheld_files = has_unheld_files);
    }

    pub fn set_profile(&mut self, key: u64, profile: Arc<Profile>) {
        self.all.entry(key).and_modify(|lane| lane.profile = Some(profile));
    }

    /// The session takes no more records, and its last turn looks for late doubts.
    pub fn close(&mut self, key: u64) {
        self.all.entry(key).and_modify(|lane| lane.is_closing = true);
        self.busy.insert(key);
        self.schedule(key, false);
    }

    pub fn is_closed(&self, key: u64) -> bool {
        self.all.get(&key).is_none_or(|lane| lane.is_closed || lane.is_stranger())
    }

    /// For a lane that is closed.
    pub fn remove(&mut self, key: u64) {
        if self.all.get(&key).is_some_and(|lane| lane.is_closed) {
            self.all.remove(&key);
        }
        self.untidy.remove(&key);
    }

    /// Whether the records before `ends` have become output: those of one session, or of all.
    pub fn has_passed(&self, key: Option<u64>, ends: [u64; 2]) -> bool {
        let has_passed = |key: &u64| self.all.get(key).is_none_or(|lane| lane.has_passed(ends));
        key.as_ref().map_or_else(|| self.busy.iter().all(has_passed), has_passed)
    }

    /// Takes what the workers have made, with how far that brings the rings.
    pub fn collect(&mut self) -> Result<(Vec<(u64, Output)>, Progress)> {
        self.failure.take().map_or(Ok(()), Err)?;
        if self.tidied.elapsed() >= TIDY_PAUSE {
            self.tidied = Instant::now();
            for key in std::mem::take(&mut self.untidy) {
                self.all.entry(key).and_modify(|lane| lane.needs_tidying = true);
                self.busy.insert(key);
            }
        }
        let passed = std::mem::replace(&mut self.last_collected, Instant::now()).elapsed();
        let mut outputs = Vec::new();
        for key in std::mem::take(&mut self.busy) {
            let Some(lane) = self.all.get_mut(&key) else { continue };
            lane.watch_worker(passed);
            outputs.extend(lane.take_output().map(|output| (key, output)));
            lane.catch_up(self.progress.ahead.entry(key).or_default());
            if !lane.retire() {
                self.busy.insert(key);
                self.schedule(key, false);
            }
        }
        self.advance();
        Ok((outputs, self.progress.clone()))
    }

    pub fn is_busy(&self) -> bool {
        !self.busy.is_empty() || self.rings.iter().any(|ring| ring.end() != ring.position())
    }

    pub fn is_untidy(&self) -> bool {
        !self.untidy.is_empty()
    }

    /// True if the lane has joined those that await a turn.
    fn schedule(&mut self, key: u64, is_behind: bool) -> bool {
        let Some(lane) = self.all.get_mut(&key).filter(|lane| lane.wants_turn()) else {
            return false;
        };
        lane.awaits_turn = true;
        self.busy.insert(key);
        self.ready[usize::from(is_behind)].push_back(key);
        true
    }

    fn next_turn(&mut self) -> Option<u64> {
        self.next_ready ^= 1;
        let first = self.ready[self.next_ready].pop_front();
        first.or_else(|| self.ready[self.next_ready ^ 1].pop_front())
    }
}
