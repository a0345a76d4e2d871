//! The thread that numbers, stores, counts and publishes events.

use super::backlog::Backlog;
use super::seq_file::SeqFile;
use super::totals::Totals;
use super::{Batch, Shared};
use crate::store::{self, Commit, SessionFilter};
use fence_model::{Event, Kind, Session, State, Time};
use rustc_hash::FxHashMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

/// No more batches join a commit that holds this many events, which take a millisecond or two.
const FULL_COMMIT_EVENTS: usize = 4096;
const MAX_COMMIT_BATCHES: usize = 256;
/// Above agents, or a violation would wait behind the very flood that they make.
const NICENESS: i32 = -10;
const RETRY_PAUSE: Duration = Duration::from_secs(1);
const ROLLED_BACK: &str = "the store lacks the last events that were recorded";
const REPLACED: &str = "the store was removed or replaced";

pub struct Writer {
    shared: Arc<Shared>,
    last_seq: u64,
    seq_file: SeqFile,
    totals: Totals,
    /// The unfinished sessions.
    sessions: FxHashMap<String, Session>,
    /// Those that the store has, with how many events.
    stored: FxHashMap<String, u64>,
    /// A session that started later has nothing in the store but what this writer put there.
    opened: Time,
    /// The last [`super::disk::Disk::changes`] that was dealt with.
    disk_changes: u64,
    /// When to try the store again; `None` while it works.
    retry_at: Option<Instant>,
}

impl Writer {
    pub fn new(shared: Arc<Shared>, state_dir: &Path) -> Self {
        let mut seq_file = SeqFile::new(state_dir);
        let (stored, numbered) = (shared.disk.look(|store| store.last_seq()), seq_file.read());
        // With no trace of the last number, the clock in microseconds is sure to be above it.
        let last_seq = stored.max(numbered).unwrap_or_else(|| Time::now().0 as u64 / 1000);
        seq_file.write(last_seq);
        shared.last_seq.store(last_seq, Ordering::SeqCst);
        shared.stored_seq.store(last_seq, Ordering::SeqCst);
        let sessions = unfinished(&shared);
        let mut writer = Self {
            totals: Totals::restore(&shared, &sessions, last_seq),
            retry_at: shared.disk.trouble().map(|_| Instant::now() + RETRY_PAUSE),
            stored: sessions.iter().map(|session| (session.id.clone(), session.events)).collect(),
            sessions: sessions.into_iter().map(|session| (session.id.clone(), session)).collect(),
            opened: Time::now(),
            disk_changes: 0,
            shared,
            last_seq,
            seq_file,
        };
        // The last daemon ended with events in memory, or this is an older copy of its store. Any
        // unfinished session may have had some of them.
        if let Some(missing) = stored.map(|stored| last_seq - stored).filter(|&count| count > 0)
            && !writer.sessions.is_empty()
        {
            writer.shared.metrics.count_unstored(missing);
            let losses = writer.sessions.keys().map(|id| (id.clone(), missing)).collect();
            writer.admit_losses(losses, ROLLED_BACK);
        }
        writer
    }

    /// If another store has taken the place of ours, what ours held of the live sessions is lost.
    fn notice_new_store(&mut self) {
        let changes = self.shared.disk.changes();
        if std::mem::replace(&mut self.disk_changes, changes) == changes {
            return;
        }
        let newest = self.shared.disk.look(|store| store.last_seq());
        self.last_seq = newest.map_or(self.last_seq, |newest| newest.max(self.last_seq));
        let mut losses: Vec<_> =
            self.stored.drain().map(|(id, events)| (id, events.max(1))).collect();
        let found = unfinished(&self.shared);
        let mut backlog = self.shared.backlog.lock();
        backlog.sessions.extend(self.sessions.clone());
        // An older copy has sessions as live that have ended since.
        let stale = found.into_iter().filter(|session| !backlog.sessions.contains_key(&session.id));
        losses.extend(stale.map(|session| (session.id, 1)));
        drop(backlog);
        self.shared.metrics.count_unstored(losses.iter().map(|loss| loss.1).sum());
        self.shared.metrics.exports.note_unreadable(self.shared.stored_seq.load(Ordering::SeqCst));
        self.admit_losses(losses, REPLACED);
    }

    /// Gives each of these sessions a `lost` event, for that many.
    fn admit_losses(&mut self, losses: Vec<(String, u64)>, why: &str) {
        let mut backlog = self.shared.backlog.lock();
        for (id, count) in losses {
            self.last_seq += 1;
            let mut gap = store::gap(id.into(), store::UNSTORED, self.last_seq, Time::now(), count);
            gap.details_mut().reason = Some(why.into());
            backlog.add_gap(gap);
        }
        drop(backlog);
        self.seq_file.write(self.last_seq);
        self.store_backlog();
        self.shared.last_seq.store(self.last_seq, Ordering::SeqCst);
    }

    pub fn run(mut self, batches: &Receiver<Batch>) {
        let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), NICENESS);
        let mut next = None;
        loop {
            if self.retry_at.is_some_and(|at| at <= Instant::now()) {
                // Opened first, so that it is looked at before anything is added to it.
                self.shared.disk.write(|_| Ok(()));
                self.notice_new_store();
                self.store_backlog();
            }
            let first = match (next.take(), self.retry_at) {
                (Some(batch), _) => Ok(batch),
                (None, Some(at)) => batches.recv_timeout(at.duration_since(Instant::now())),
                (None, None) => batches.recv().map_err(RecvTimeoutError::from),
            };
            match first {
                Ok(first) => {
                    let group;
                    (group, next) = gather(first, batches);
                    self.record(group);
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => break,
            }
        }
        if self.retry_at.is_some() {
            self.store_backlog();
        }
        if self.retry_at.is_none() {
            self.totals.save(&self.shared);
        }
    }

    fn record(&mut self, group: Vec<Batch>) {
        self.notice_new_store();
        let (mut events, mut cursor, mut callbacks) = (Vec::new(), None, Vec::new());
        let mut changed = Vec::new();
        for batch in group {
            if events.is_empty() {
                events = batch.events;
            } else {
                events.extend(batch.events);
            }
            for session in batch.sessions {
                changed.push(session.id.clone());
                self.sessions.insert(session.id.clone(), session);
            }
            cursor = batch.cursor.or(cursor);
            callbacks.extend(batch.done);
        }
        changed.sort();
        changed.dedup();
        for event in &mut events {
            self.last_seq += 1;
            event.seq = self.last_seq;
        }
        if !events.is_empty() || !changed.is_empty() || cursor.is_some() {
            self.store(&changed, &events, cursor);
            self.publish(changed, events);
        }
        callbacks.into_iter().for_each(|done| done());
        if self.retry_at.is_none() && self.totals.is_due() {
            self.totals.save(&self.shared);
        }
    }

    fn store(&mut self, changed: &[String], events: &[Event], cursor: Option<Vec<u8>>) {
        let commit = Commit {
            sessions: changed.iter().map(|id| &self.sessions[id]).collect(),
            events,
            gaps: Vec::new(),
            cursor: cursor.as_deref(),
            last_seq: self.last_seq,
        };
        if self.retry_at.is_none() && self.commit(&commit) {
            note_stored(&mut self.stored, commit.sessions.into_iter());
        } else {
            let mut backlog = self.shared.backlog.lock();
            // Unchanged sessions are kept too, since a session's owner decides who may read its events.
            let runs = events.chunk_by(|a, b| a.session == b.session);
            let others = runs
                .filter(|run| !backlog.sessions.contains_key(&*run[0].session))
                .filter_map(|run| self.sessions.get(&*run[0].session));
            let sessions: Vec<_> = others.chain(commit.sessions).collect();
            let is_only_here =
                |it: &&&Session| it.started >= self.opened && !self.stored.contains_key(&it.id);
            backlog.only_here.extend(sessions.iter().filter(is_only_here).map(|it| it.id.clone()));
            let dropped = backlog.keep(sessions.into_iter(), events);
            self.shared.metrics.count_unstored(dropped);
            backlog.cursor = cursor.or(backlog.cursor.take());
            self.retry_at.get_or_insert_with(|| Instant::now() + RETRY_PAUSE);
        }
        self.seq_file.write(self.last_seq);
    }

    fn commit(&self, commit: &Commit) -> bool {
        let written = self.shared.disk.write(|store| {
            if !store.is_new() {
                return store.commit(commit);
            }
            // It may have replaced one that knew the live sessions.
            let sessions = self.sessions.values().chain(commit.sessions.iter().copied()).collect();
            store.commit(&Commit { sessions, gaps: commit.gaps.clone(), ..*commit })
        });
        if let Some(bytes) = written {
            self.shared.stored_seq.store(commit.last_seq, Ordering::SeqCst);
            self.shared.disk.mark_healthy();
            self.shared.upkeep.note_written(bytes);
        }
        written.is_some()
    }

    fn store_backlog(&mut self) {
        let mut backlog = self.shared.backlog.lock();
        let stored = self.commit(&Commit {
            sessions: backlog.sessions.values().collect(),
            events: &backlog.events(),
            gaps: backlog.gaps.values().collect(),
            cursor: backlog.cursor.as_deref(),
            last_seq: self.last_seq,
        });
        if stored {
            note_stored(&mut self.stored, backlog.sessions.values());
            *backlog = Backlog::default();
        }
        self.retry_at = (!stored).then(|| Instant::now() + RETRY_PAUSE);
    }

    fn publish(&mut self, mut changed: Vec<String>, events: Vec<Event>) {
        let Shared { metrics, subscribers, last_seq, .. } = &*self.shared;
        // First, so that an export which starts meanwhile knows of these events one way or the other.
        last_seq.store(self.last_seq, Ordering::SeqCst);
        let sessions: Vec<_> = changed.iter().map(|id| &self.sessions[id]).collect();
        let policy_of = |id: &str| self.sessions.get(id).map_or("other", |of| &*of.policy);
        metrics.count_commit(&sessions, &events, self.last_seq, policy_of);
        self.totals.is_changed |= !events.is_empty();
        let starts =
            events.iter().filter(|event| event.kind == Kind::Session && event.op == "start");
        metrics.sessions_started.inc_by(starts.count() as u64);
        changed.retain(|id| self.sessions[id].state == State::Ended);
        subscribers.publish(events, &changed, |id| self.sessions.get(id).map(|of| of.owner));
        changed.iter().for_each(|id| drop(self.sessions.remove(id)));
    }
}

fn note_stored<'a>(
    stored: &mut FxHashMap<String, u64>,
    sessions: impl Iterator<Item = &'a Session>,
) {
    for session in sessions {
        match session.state {
            State::Ended => stored.remove(&session.id),
            _ => stored.insert(session.id.clone(), session.events),
        };
    }
}

/// None if the store cannot be read. The pipeline then finds their records missing.
fn unfinished(shared: &Shared) -> Vec<Session> {
    let filter = SessionFilter { unfinished: true, ..SessionFilter::default() };
    let found = shared.disk.read(|reader| reader.sessions(&filter));
    found.inspect_err(|error| log::warn!("{error:#}")).unwrap_or_default()
}

/// The batches of one commit, and the first of the next if it had to be taken to see it.
fn gather(first: Batch, batches: &Receiver<Batch>) -> (Vec<Batch>, Option<Batch>) {
    let (mut events, mut urgent) = (first.events.len(), first.urgent);
    let mut group = vec![first];
    while events < FULL_COMMIT_EVENTS && group.len() < MAX_COMMIT_BATCHES {
        let Ok(batch) = batches.try_recv() else { break };
        events += batch.events.len();
        if urgent && !batch.urgent && events > FULL_COMMIT_EVENTS / 8 {
            return (group, Some(batch));
        }
        urgent |= batch.urgent;
        group.push(batch);
    }
    (group, None)
}
