//! The thread that numbers, stores, counts and publishes events.

use super::backlog::Backlog;
use super::{Batch, Shared};
use crate::store::{self, Commit, SessionFilter};
use fence_model::{Event, Kind, Session, State, Time};
use rustc_hash::FxHashMap;
use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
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

pub struct Writer {
    shared: Arc<Shared>,
    last_seq: u64,
    seq_file: SeqFile,
    /// The unfinished sessions.
    sessions: FxHashMap<String, Session>,
    /// When to try the store again; `None` while it works.
    retry_at: Option<Instant>,
}

impl Writer {
    pub fn new(shared: Arc<Shared>, state_dir: &Path) -> Self {
        let mut seq_file = SeqFile { path: state_dir.join("seq"), file: None };
        let (stored, numbered) = (shared.disk.look(|store| store.last_seq()), seq_file.read());
        // With no trace of the last number, the clock in microseconds is sure to be above it.
        let last_seq = stored.max(numbered).unwrap_or_else(|| Time::now().0 as u64 / 1000);
        seq_file.write(last_seq);
        shared.last_seq.store(last_seq, Ordering::SeqCst);
        let unfinished = SessionFilter { unfinished: true, ..SessionFilter::default() };
        let sessions = shared.disk.read(|reader| reader.sessions(&unfinished)).unwrap_or_default();
        let mut writer = Self {
            retry_at: shared.disk.trouble().map(|_| Instant::now() + RETRY_PAUSE),
            sessions: sessions.into_iter().map(|session| (session.id.clone(), session)).collect(),
            shared,
            last_seq,
            seq_file,
        };
        if let Some(stored) = stored.filter(|&stored| stored < last_seq) {
            writer.admit_loss(last_seq - stored);
        }
        writer
    }

    /// The last daemon ended with events in memory. Any unfinished session may have had some.
    fn admit_loss(&mut self, count: u64) {
        if self.sessions.is_empty() {
            return;
        }
        self.shared.metrics.count_lost(store::UNSTORED, count);
        let mut backlog = self.shared.backlog.lock();
        for id in self.sessions.keys().map(|id| Arc::<str>::from(&**id)) {
            self.last_seq += 1;
            let gap = store::gap(id.clone(), store::UNSTORED, self.last_seq, Time::now(), count);
            backlog.gaps.insert(id, gap);
        }
        drop(backlog);
        self.shared.last_seq.store(self.last_seq, Ordering::SeqCst);
        self.store_backlog();
    }

    pub fn run(mut self, batches: &Receiver<Batch>) {
        let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), NICENESS);
        let mut next = None;
        loop {
            if self.retry_at.is_some_and(|at| at <= Instant::now()) {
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
    }

    fn record(&mut self, group: Vec<Batch>) {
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
    }

    fn store(&mut self, changed: &[String], events: &[Event], cursor: Option<Vec<u8>>) {
        let commit = Commit {
            sessions: changed.iter().map(|id| &self.sessions[id]).collect(),
            events,
            gaps: Vec::new(),
            cursor: cursor.as_deref(),
            last_seq: self.last_seq,
        };
        if self.retry_at.is_some() || !self.commit(&commit) {
            let mut backlog = self.shared.backlog.lock();
            // Unchanged sessions are kept too, since a session's owner decides who may read its events.
            let runs = events.chunk_by(|a, b| a.session == b.session);
            let others = runs
                .filter(|run| !backlog.sessions.contains_key(&*run[0].session))
                .filter_map(|run| self.sessions.get(&*run[0].session));
            let sessions: Vec<_> = others.chain(commit.sessions).collect();
            let dropped = backlog.keep(sessions.into_iter(), events);
            self.shared.metrics.count_lost(store::UNSTORED, dropped);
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
            *backlog = Backlog::default();
        }
        self.retry_at = (!stored).then(|| Instant::now() + RETRY_PAUSE);
    }

    fn publish(&mut self, mut changed: Vec<String>, events: Vec<Event>) {
        let Shared { metrics, subscribers, last_seq, .. } = &*self.shared;
        metrics.count_events(&events, |id| self.sessions.get(id).map_or("other", |of| &of.policy));
        let starts =
            events.iter().filter(|event| event.kind == Kind::Session && event.op == "start");
        metrics.sessions_started.inc_by(starts.count() as u64);
        last_seq.store(self.last_seq, Ordering::SeqCst);
        changed.retain(|id| self.sessions[id].state == State::Ended);
        subscribers.publish(events, &changed, |id| self.sessions.get(id).map(|of| of.owner));
        changed.iter().for_each(|id| drop(self.sessions.remove(id)));
    }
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

/// The last number given out, kept beside the store so that it survives the store's loss. It is
/// overwritten in place, which works on a full disk too.
struct SeqFile {
    path: PathBuf,
    file: Option<File>,
}

impl SeqFile {
    fn read(&self) -> Option<u64> {
        let text = std::fs::read_to_string(&self.path).ok()?;
        text.strip_prefix("v1 ")?.trim().parse::<i64>().ok()?.try_into().ok()
    }

    fn write(&mut self, seq: u64) {
        if self.file.is_none() {
            let mut options = File::options();
            self.file = options.write(true).create(true).mode(0o600).open(&self.path).ok();
        }
        // A failure here is the store's too, and is reported there.
        if let Some(file) = &self.file {
            let _ = file.write_all_at(format!("v1 {seq:020}\n").as_bytes(), 0);
        }
    }
}
