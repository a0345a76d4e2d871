//! The record as the rest of the daemon sees it: numbered, stored, counted and published.
//!
//! One thread commits and publishes; another checkpoints and applies retention. Neither wakes
//! without work. When the store cannot be written, what matters most waits in memory.

mod backlog;

mod disk;
mod reading;
mod seq_file;
mod subscription;
mod totals;
mod upkeep;
mod writer;

pub use crate::store::{Page, Query, SessionFilter};
pub use fence_model::commands;
pub use subscription::Subscription;

use crate::config::StoreConfig;
use crate::metrics::Metrics;
use fence_model::{Event, Session};
use parking_lot::Mutex;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

/// Events and sessions that are stored together with the ring positions that they came from.
#[derive(Default)]
pub struct Batch {
    /// The journal gives each its `seq`.
    pub events: Vec<Event>,
    /// New or changed, with their counts as of this batch.
    pub sessions: Vec<Session>,
    pub cursor: Option<Vec<u8>>,
    /// Commit it at once, without gathering later batches.
    pub urgent: bool,
    /// Called once readers can see the batch, even if it could not be stored.
    pub done: Option<Box<dyn FnOnce() + Send>>,
}

pub struct Journal {
    shared: Arc<Shared>,
    /// `None` once closed.
    queue: Mutex<Option<mpsc::Sender<Batch>>>,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

/// What the journal's threads and readers have in common.
struct Shared {
    disk: disk::Disk,
    backlog: Mutex<backlog::Backlog>,
    subscribers: subscription::Subscribers,
    upkeep: upkeep::Schedule,
    metrics: Arc<Metrics>,
    /// Readers see events up to here.
    last_seq: AtomicU64,
    /// The store holds no event above this.
    stored_seq: AtomicU64,
}

impl Journal {
    /// Never fails: without a usable store it works from memory, and [`Journal::trouble`] says why.
    pub fn open(state_dir: &Path, keep: StoreConfig, metrics: Arc<Metrics>) -> Arc<Self> {
        let shared = Arc::new(Shared {
            disk: disk::Disk::open(state_dir, metrics.clone()),
            backlog: Mutex::default(),
            subscribers: subscription::Subscribers::default(),
            upkeep: upkeep::Schedule::new(keep),
            metrics,
            last_seq: AtomicU64::new(0),
            stored_seq: AtomicU64::new(0),
        });
        let (queue, batches) = mpsc::channel();
        let writer = writer::Writer::new(shared.clone(), state_dir);
        let for_upkeep = shared.clone();
        let threads = vec![
            spawn("journal", move || writer.run(&batches)),
            spawn("upkeep", move || upkeep::run(&for_upkeep)),
        ];
        Arc::new(Self { shared, queue: Mutex::new(Some(queue)), threads: Mutex::new(threads) })
    }

    /// Never waits for the disk or a client. A closed journal drops the batch without calling
    /// `done`, so that its events stay in the rings for the next daemon.
    pub fn append(&self, batch: Batch) {
        if let Some(queue) = &*self.queue.lock() {
            let _ = queue.send(batch);
        }
    }

    /// Returns once everything appended so far is done.
    pub fn flush(&self) {
        let (tell, told) = mpsc::channel::<()>();
        let done = Box::new(move || drop(tell));
        self.append(Batch { urgent: true, done: Some(done), ..Batch::default() });
        let _ = told.recv();
    }

    /// Stores what is waiting, and checkpoints. The record can still be read afterwards.
    pub fn close(&self) {
        self.queue.lock().take();
        self.shared.upkeep.stop();
        let mut threads = self.threads.lock();
        if !threads.is_empty() {
            threads.drain(..).for_each(|thread| drop(thread.join()));
            self.shared.disk.write(|store| store.finish());
        }
    }

    /// The ring positions that were stored last.
    pub fn cursor(&self) -> Option<Vec<u8>> {
        self.shared.disk.look(|store| store.cursor()).flatten()
    }

    /// Why events are not being stored, if they are not.
    pub fn trouble(&self) -> Option<String> {
        self.shared.disk.trouble()
    }

    pub fn set_retention(&self, keep: StoreConfig) {
        self.shared.upkeep.set_retention(keep);
    }

    pub fn last_seq(&self) -> u64 {
        self.shared.last_seq.load(Ordering::SeqCst)
    }

    /// The `seq` after which events can be read: 0, unless the store is unreadable.
    pub(crate) fn readable_after(&self) -> u64 {
        let stored_seq = self.shared.stored_seq.load(Ordering::SeqCst);
        // A failure that is not the store's, such as too many open files, will pass.
        let is_lost = self.shared.disk.read(|_| Ok(())).is_err() && self.trouble().is_some();
        if is_lost { stored_seq } else { 0 }
    }

    /// A reader's stored place in the record; 0 if it has none.
    pub fn bookmark(&self, reader: &str) -> u64 {
        let seq = self.shared.disk.look(|store| store.get::<i64>(&format!("bookmark {reader}")));
        seq.flatten().unwrap_or(0) as u64
    }

    pub fn set_bookmark(&self, reader: &str, seq: u64) {
        self.shared.disk.write(|store| store.set(&format!("bookmark {reader}"), seq as i64));
    }
}

impl Drop for Journal {
    fn drop(&mut self) {
        // No waiting: a `done` callback may drop the last reference, on the writer's own thread.
        self.shared.upkeep.stop();
    }
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> JoinHandle<()> {
    std::thread::Builder::new().name(name.into()).spawn(work).expect("a thread can be started")
}
