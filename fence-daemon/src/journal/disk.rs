//! The store's connections, and whether it can be written.

use crate::metrics::Metrics;
use crate::store::{self, Reader, Store};
use anyhow::{Context, Result, bail};
use parking_lot::{FairMutex, Mutex};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

const MAX_IDLE_READERS: usize = 2;

pub struct Disk {
    pub path: PathBuf,
    /// Fair, so that a run of retention steps lets each commit in.
    store: FairMutex<Option<Store>>,
    state: Mutex<State>,
    /// How often the store has been taken away, or opened after the start.
    changes: AtomicU64,
    metrics: Arc<Metrics>,
}

#[derive(Default)]
struct State {
    trouble: Option<String>,
    /// The file that was last opened, or refused.
    inode: Option<u64>,
    /// Its write-ahead log, while it is open.
    log_inode: Option<u64>,
    /// That file must not be written.
    damaged: bool,
    readable: bool,
    idle_readers: Vec<Reader>,
}

impl Disk {
    pub fn open(state_dir: &Path, metrics: Arc<Metrics>) -> Self {
        // A failure shows when the store is opened.
        let _ = std::fs::DirBuilder::new().recursive(true).mode(0o700).create(state_dir);
        let path = state_dir.join(store::FILE_NAME);
        let disk = Self {
            path,
            store: FairMutex::new(None),
            state: Mutex::default(),
            changes: AtomicU64::new(0),
            metrics,
        };
        if disk.write(|_| Ok(())).is_some() {
            disk.mark_healthy();
        }
        disk.changes.store(0, SeqCst);
        disk.measure();
        disk
    }

    pub fn trouble(&self) -> Option<String> {
        self.state.lock().trouble.clone()
    }

    /// Opens the store if need be. A failure becomes the journal's trouble.
    pub fn write<T>(&self, change: impl FnOnce(&mut Store) -> Result<T>) -> Option<T> {
        let mut store = self.store.lock();
        if self.is_replaced() {
            self.let_go(&mut store);
        } else if self.state.lock().damaged {
            return None;
        }
        let result = match &mut *store {
            Some(store) => change(store),
            None => Store::open(&self.path).and_then(|opened| {
                let mut state = self.state.lock();
                (state.readable, state.inode) = (true, inode_of(&self.path));
                state.log_inode = inode_of(&self.log_path());
                drop(state);
                self.changes.fetch_add(1, SeqCst);
                change(store.insert(opened))
            }),
        };
        result.inspect_err(|error| self.mark_failed(error)).ok()
    }

    /// Grows whenever the store may no longer be the one that was written last.
    pub fn changes(&self) -> u64 {
        if self.is_replaced() {
            self.write(|_| Ok(()));
        }
        self.changes.load(SeqCst)
    }

    fn is_replaced(&self) -> bool {
        let state = self.state.lock();
        let differs = |known: Option<u64>, path: &Path| known.is_some() && known != inode_of(path);
        differs(state.inode, &self.path) || differs(state.log_inode, &self.log_path())
    }

    /// Closes a store whose files are no longer at their paths.
    fn let_go(&self, store: &mut Option<Store>) {
        log::warn!("the store {} was moved or removed", self.path.display());
        *store = None;
        let mut state = self.state.lock();
        let log_inode = state.log_inode;
        *state = State { trouble: state.trouble.take(), ..State::default() };
        // SQLite would apply the old store's log to the file that took its place.
        if log_inode.is_some()
            && log_inode == inode_of(&self.log_path())
            && let Err(error) = store::set_stray_log_aside(&self.path)
        {
            log::error!("cannot set the store's old log aside: {error:#}");
        }
        self.changes.fetch_add(1, SeqCst);
    }

    /// Reads through the writer's connection, if the store is open.
    pub fn look<T>(&self, read: impl FnOnce(&Store) -> Result<T>) -> Option<T> {
        let noted = |error: &anyhow::Error| {
            log::error!("cannot read the store {}: {error:#}", self.path.display());
            self.note_damage(error);
        };
        read(self.store.lock().as_ref()?).inspect_err(noted).ok()
    }

    /// Gives the default if there is no store, and an error if there is one that cannot be read.
    pub fn read<T: Default>(&self, read: impl FnOnce(&mut Reader) -> Result<T>) -> Result<T> {
        if !self.state.lock().readable {
            // It may be being opened.
            let _no_writer = self.store.lock();
            let state = self.state.lock();
            if !state.readable {
                if self.is_absent() {
                    return Ok(T::default());
                }
                let trouble = state.trouble.as_deref().unwrap_or("the store is not open");
                bail!("the record cannot be read: {trouble}");
            }
        }
        let (idle, inode) = {
            let mut state = self.state.lock();
            (state.idle_readers.pop(), state.inode)
        };
        let result = idle.map_or_else(|| Reader::open(&self.path), Ok).and_then(|mut reader| {
            let value = read(&mut reader)?;
            let mut state = self.state.lock();
            if state.idle_readers.len() < MAX_IDLE_READERS && state.inode == inode {
                state.idle_readers.push(reader);
            }
            Ok(value)
        });
        result
            .inspect_err(|error| self.note_damage(error))
            .with_context(|| format!("cannot read the store {}", self.path.display()))
    }

    pub fn note_damage(&self, error: &anyhow::Error) {
        if store::is_damage(error) {
            self.mark_failed(error);
        }
    }

    fn mark_failed(&self, error: &anyhow::Error) {
        let mut state = self.state.lock();
        let mut trouble = format!("cannot write the store {}: {error}", self.path.display());
        if store::is_damage(error) {
            (state.damaged, state.inode) = (true, state.inode.or_else(|| inode_of(&self.path)));
            trouble.push_str("; it is left as it is. Move it and its -wal file away to start anew");
        }
        if state.trouble.is_none() {
            log::error!("{trouble}");
        }
        state.trouble = Some(trouble);
        self.metrics.store_healthy.set(0);
    }

    /// Call it once nothing waits in memory.
    pub fn mark_healthy(&self) {
        let mut state = self.state.lock();
        if !state.damaged {
            if state.trouble.take().is_some() {
                log::warn!("the store {} can be written again", self.path.display());
            }
            self.metrics.store_healthy.set(1);
        }
    }

    pub fn measure(&self) {
        let size = self.path.metadata().map_or(0, |file| file.len()) + self.log_size();
        self.metrics.store_size.set(size as i64);
    }

    pub fn log_size(&self) -> u64 {
        self.log_path().metadata().map_or(0, |file| file.len())
    }

    fn log_path(&self) -> PathBuf {
        self.path.with_extension("db-wal")
    }

    /// A first start on a full disk leaves an empty file.
    fn is_absent(&self) -> bool {
        match self.path.metadata() {
            Ok(file) => file.len() == 0,
            Err(error) => error.kind() == std::io::ErrorKind::NotFound,
        }
    }
}

fn inode_of(path: &Path) -> Option<u64> {
    path.metadata().ok().map(|file| file.ino())
}
