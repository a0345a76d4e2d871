//! The thread that checkpoints the store and applies retention.

use super::Shared;
use crate::config::StoreConfig;
use crate::store::{Checkpointer, Store};
use anyhow::Result;
use fence_model::Time;
use parking_lot::{Condvar, Mutex};
use std::time::{Duration, Instant};

/// A commit is safe from a power cut after this long.
const SYNC_DELAY: Duration = Duration::from_secs(2);
const ROUND_BYTES: u64 = 8 << 20;
/// Under constant writes the log starts over only if commits pause, which they do past this size.
const MAX_LOG_BYTES: u64 = 48 << 20;
/// Cutting the log's file holds commits up for tens of milliseconds, so it waits for a lull.
const IDLE_LOG_BYTES: u64 = 4 << 20;
/// Retention pauses for a checkpoint after this many steps.
const MAX_STEPS: usize = 512;

pub struct Schedule {
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    keep: StoreConfig,
    /// Bytes written since the last round began.
    written: u64,
    due: Instant,
    stopped: bool,
}

#[derive(Clone, Copy)]
struct Round {
    keep: StoreConfig,
    /// Nothing was written since the round before.
    is_lull: bool,
}

impl Schedule {
    pub fn new(keep: StoreConfig) -> Self {
        let state = State { keep, written: 0, due: Instant::now() + SYNC_DELAY, stopped: false };
        Self { state: Mutex::new(state), changed: Condvar::new() }
    }

    pub fn note_written(&self, bytes: usize) {
        let mut state = self.state.lock();
        state.written += bytes as u64;
        let is_much = state.written > ROUND_BYTES.min(state.keep.max_size / 2);
        self.hasten(&mut state, if is_much { Duration::ZERO } else { SYNC_DELAY });
    }

    pub fn set_retention(&self, keep: StoreConfig) {
        let mut state = self.state.lock();
        state.keep = keep;
        self.hasten(&mut state, Duration::ZERO);
    }

    pub fn stop(&self) {
        self.state.lock().stopped = true;
        self.changed.notify_one();
    }

    fn hasten(&self, state: &mut State, delay: Duration) {
        let due = Instant::now() + delay;
        if due < state.due {
            state.due = due;
            self.changed.notify_one();
        }
    }

    fn next_round(&self) -> Option<Round> {
        let mut state = self.state.lock();
        while !state.stopped && Instant::now() < state.due {
            let due = state.due;
            self.changed.wait_until(&mut state, due);
        }
        let round = Round { keep: state.keep, is_lull: state.written == 0 };
        // With no writes, only age can call for a round.
        let longest = if round.is_lull { Duration::from_secs(3600) } else { SYNC_DELAY };
        let pause = (state.keep.max_age / 16).clamp(SYNC_DELAY, longest);
        (state.due, state.written) = (Instant::now() + pause, 0);
        (!state.stopped).then_some(round)
    }
}

pub fn run(shared: &Shared) {
    while let Some(round) = shared.upkeep.next_round() {
        if shared.disk.trouble().is_none() {
            retain(shared, round.keep);
        }
        // Also on a full disk, where a log that starts over needs no new space.
        match shared.disk.write(|_| Ok(())).map(|()| checkpoint(shared, round)) {
            // The trouble may have been retention's own, which no commit is waiting to clear.
            Some(Ok(())) if shared.backlog.lock().is_empty() => shared.disk.mark_healthy(),
            Some(Err(error)) => {
                log::debug!("cannot checkpoint the store: {error:#}");
                shared.disk.note_damage(&error);
            }
            _ => {}
        }
        if shared.disk.trouble().is_some() {
            shared.upkeep.hasten(&mut shared.upkeep.state.lock(), SYNC_DELAY);
        }
        shared.disk.measure();
    }
}

fn retain(shared: &Shared, keep: StoreConfig) {
    let expire = |store: &mut Store| store.expire_step(keep, Time::now());
    let shrink = |store: &mut Store| store.shrink_step(keep);
    let steps = std::iter::from_fn(|| shared.disk.write(expire).flatten())
        .chain(std::iter::from_fn(|| shared.disk.write(shrink).flatten()));
    let counted = steps.take(MAX_STEPS).inspect(|&dropped| shared.metrics.expired.inc_by(dropped));
    if counted.count() == MAX_STEPS {
        shared.upkeep.hasten(&mut shared.upkeep.state.lock(), Duration::ZERO);
    }
}

fn checkpoint(shared: &Shared, Round { keep, is_lull }: Round) -> Result<()> {
    let checkpointer = Checkpointer::open(&shared.disk.path)?;
    let is_long = checkpointer.run()? > MAX_LOG_BYTES.min(keep.max_size / 2);
    if is_long {
        // Each pass leaves less for the last, which holds commits up.
        checkpointer.run()?;
        checkpointer.run()?;
    }
    let is_oversize = is_lull && shared.disk.log_size() > IDLE_LOG_BYTES.min(keep.max_size / 8);
    let mut result = Ok(());
    shared.disk.write(|store| {
        let caught_up = match (is_oversize, is_long) {
            (true, _) => store.finish(),
            (_, true) => checkpointer.run().map(drop),
            _ => Ok(()),
        };
        // The first write after a whole checkpoint waits for the disk. Better this than a commit.
        result = caught_up.and_then(|()| store.set("checkpointed", Time::now().0));
        Ok(())
    });
    result
}
