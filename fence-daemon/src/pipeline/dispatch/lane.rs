//! One session's waiting records, and the events that they have become.

use super::super::Arrival;
use super::super::naming::News;
use super::super::root::Root;
use super::super::stderr::StderrHandle;
use super::super::translator::{Profile, Translator};
use super::allowance::Allowance;
use super::fold::Folder;
use super::stall::Stall;
use super::{BULK, URGENT};
use crate::kernel::Ring;
use fence_model::Event;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// Past this backlog, urgent records go ahead of earlier ordinary ones.
const OVERTAKE_BYTES: usize = 128 << 10;
/// A session with this weight of events on their way to the store gets no turn, so that the others'
/// never wait long behind them.
const MAX_UNSTORED: usize = 8192;
/// An event with a row of its own takes the store about this much longer than one in a batch.
const NOTABLE_WEIGHT: usize = 16;
/// How long a flood of refusals gathers, to be folded.
const FLOOD_PAUSE: Duration = Duration::from_millis(20);

pub struct Waiting {
    pub position: u64,
    pub time: u64,
    pub bytes: Arc<[u8]>,
    pub stderr: Option<Box<StderrHandle>>,
}

/// Of one ring. A record stays until its event is in the output.
#[derive(Default)]
pub struct Queue {
    pub records: VecDeque<Waiting>,
    /// As they took of the ring.
    pub bytes: usize,
}

#[derive(Default)]
pub struct Output {
    pub events: Vec<Event>,
    /// What the events cost the store.
    pub weight: usize,
    pub arrivals: Vec<Arrival>,
    pub must_kill: bool,
    /// The session's cgroup is gone.
    pub is_removed: bool,
    /// Records for which its queue had no room.
    pub dropped: u64,
    /// Its worker has been left behind.
    pub has_stalled: bool,
    /// Some of its backlog gets no lookups.
    pub is_hurried: bool,
    /// A worker that was left behind has come back.
    pub has_recovered: bool,
}

#[derive(Default)]
pub struct Lane {
    pub queues: [Queue; 2],
    /// By ring: all its records before this position are done with.
    pub done: [u64; 2],
    /// Since when it has had records.
    pub busy_since: Option<Instant>,
    /// The changes in the waiting records, which the translator has yet to hear of.
    pub news: News,
    /// How many of the waiting records hold a stream.
    pub streams: usize,
    pub output: Output,
    pub folder: Folder,
    pub unstored: usize,
    pub has_unheld_files: bool,
    pub awaits_turn: bool,
    pub needs_tidying: bool,
    pub is_closing: bool,
    pub is_closed: bool,
    /// Records from after its end. They are a loss if that end is never stored.
    pub discarded: u64,
    pub allowance: Allowance,
    /// `None` until the session is known.
    pub profile: Option<Arc<Profile>>,
    /// A worker has it during a turn.
    translator: Option<Box<Translator>>,
    /// What a worker that was left behind has brought back.
    pub returned: Option<Root>,
    /// The number of its last turn, or 0 once that turn's worker has been left behind.
    pub turn: u64,
    pub stall: Stall,
    rests_until: Option<Instant>,
}

impl Lane {
    pub fn admit(&mut self, translator: Translator) {
        self.profile = Some(translator.profile.clone());
        self.translator = Some(translator.into());
    }

    pub fn is_stranger(&self) -> bool {
        self.profile.is_none()
    }

    pub fn has_records(&self) -> bool {
        self.queues.iter().any(|queue| !queue.records.is_empty())
    }

    pub fn has_passed(&self, ends: [u64; 2]) -> bool {
        let fronts = self.queues.iter().map(|queue| queue.records.front());
        fronts.zip(ends).all(|(front, end)| front.is_none_or(|front| front.position >= end))
    }

    pub fn push(&mut self, ring: usize, record: Waiting) {
        self.busy_since.get_or_insert_with(Instant::now);
        self.streams += usize::from(record.stderr.is_some());
        self.queues[ring].bytes += Ring::space_for(record.bytes.len());
        self.queues[ring].records.push_back(record);
    }

    /// The ring whose first record is next, by their times.
    pub fn next_ring(&self) -> Option<usize> {
        let overtakes = self.queues[BULK].bytes > OVERTAKE_BYTES;
        match self.queues.each_ref().map(|queue| queue.records.front()) {
            [Some(urgent), Some(bulk)] if !overtakes && bulk.time < urgent.time => Some(BULK),
            [Some(_), _] => Some(URGENT),
            [None, bulk] => bulk.map(|_| BULK),
        }
    }

    /// Gives the record's length.
    pub fn pop(&mut self, ring: usize) -> usize {
        let Some(record) = self.queues[ring].records.pop_front() else { return 0 };
        self.queues[ring].bytes -= Ring::space_for(record.bytes.len());
        self.done[ring] = record.position + 1;
        record.bytes.len()
    }

    pub fn add(&mut self, event: Event) {
        let weight = if crate::store::is_notable(&event) { NOTABLE_WEIGHT } else { 1 };
        self.output.weight += weight;
        self.unstored += weight;
        self.output.events.push(event);
    }

    pub fn take_output(&mut self) -> Option<Output> {
        self.profile.as_ref()?;
        self.folder.forget();
        let Output {
            events,
            arrivals,
            must_kill,
            is_removed,
            dropped,
            has_stalled,
            is_hurried,
            has_recovered,
            ..
        } = &self.output;
        let has_flags = *must_kill || *is_removed || *has_stalled || *is_hurried || *has_recovered;
        let has_news = !events.is_empty() || !arrivals.is_empty() || *dropped > 0;
        (has_news || has_flags).then(|| std::mem::take(&mut self.output))
    }

    /// Moves `marks` on to what is done.
    pub fn catch_up(&self, marks: &mut [u64; 2]) {
        marks.iter_mut().zip(self.done).for_each(|(mark, done)| *mark = done.max(*mark));
    }

    fn has_work(&self) -> bool {
        !self.is_closed && (self.has_records() || self.needs_tidying || self.is_closing)
    }

    fn has_worker(&self) -> bool {
        self.translator.is_none() && !self.is_stranger() && !self.is_closed
    }

    pub fn may_go_on(&self) -> bool {
        self.unstored < MAX_UNSTORED
    }

    pub fn wants_turn(&self) -> bool {
        let is_free = self.translator.is_some() && !self.awaits_turn;
        is_free
            && self.has_work()
            && self.may_go_on()
            && self.rests_until.is_none_or(|until| until <= Instant::now())
    }

    pub fn begin_turn(&mut self, number: u64) -> Option<Box<Translator>> {
        (self.turn, self.awaits_turn, self.rests_until) = (number, false, None);
        self.translator.take()
    }

    pub fn end_turn(&mut self, translator: Box<Translator>) {
        self.translator = Some(translator);
        if self.folder.is_flooded() && !self.has_records() {
            self.rests_until = Some(Instant::now() + FLOOD_PAUSE);
        }
    }

    /// `passed` is the time since the last call. If the worker is stuck, the session goes on with a
    /// translator that leaves its file system alone.
    pub fn watch_worker(&mut self, passed: Duration) {
        if self.has_worker() && self.stall.is_stuck(passed) {
            self.translator = self.profile.clone().map(|it| Translator::blind(it).into());
            self.turn = 0;
            self.output.has_stalled = true;
        }
    }

    /// True if it is idle. It then gives back the memory of its backlog.
    pub fn retire(&mut self) -> bool {
        if !self.has_records() {
            self.busy_since = None;
        }
        let is_idle = !self.has_work() && !self.has_worker() && !self.is_closing;
        if is_idle {
            self.queues = Default::default();
        }
        is_idle
    }
}
