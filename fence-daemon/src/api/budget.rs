//! Bounding the memory that answers take, while they are made and until they are read.

use super::{Problem, blocking};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use serde::Serialize;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// With this much unread, pages of events are short.
const TIGHT_BYTES: usize = 16 << 20;
/// With this much, stalled clients are dropped sooner, and other large answers wait.
const FULL_BYTES: usize = 64 << 20;
const SHORT_PAGE_EVENTS: usize = 64;
/// How many answers of each kind are made at once.
const AT_ONCE: usize = 3;
/// Stalled clients are gone by then, and slow ones must not hold up the rest.
const ROOM_TIME: Duration = Duration::from_secs(2);
const ROOM_PAUSE: Duration = Duration::from_millis(50);

pub struct Budget {
    unread: AtomicUsize,
    /// The allocator may hold much that nobody uses.
    was_tight: AtomicBool,
    pages: Arc<Semaphore>,
    lists: Arc<Semaphore>,
    scans: Arc<Semaphore>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Work {
    /// Of sessions, which is quick.
    List,
    /// Of all of a session's events.
    Scan,
}

/// An answer's bytes, which count until the connection drops them.
struct Unread {
    bytes: Vec<u8>,
    budget: Arc<Budget>,
}

impl Default for Budget {
    fn default() -> Self {
        let [pages, lists, scans] = [(); 3].map(|()| Arc::new(Semaphore::new(AT_ONCE)));
        Self { unread: 0.into(), was_tight: false.into(), pages, lists, scans }
    }
}

async fn turn(of: &Arc<Semaphore>) -> OwnedSemaphorePermit {
    of.clone().acquire_owned().await.expect("the semaphore is never closed")
}

impl Budget {
    pub fn is_full(&self) -> bool {
        self.unread.load(SeqCst) > FULL_BYTES
    }

    /// Waits for a turn to read a page of events, and gives how many it may have.
    pub async fn page_turn(&self, wanted: usize) -> (OwnedSemaphorePermit, usize) {
        let turn = turn(&self.pages).await;
        let is_tight = self.unread.load(SeqCst) > TIGHT_BYTES;
        (turn, if is_tight { wanted.min(SHORT_PAGE_EVENTS) } else { wanted })
    }

    /// Runs work whose answer may be large and cannot be shortened.
    pub async fn run(
        &self,
        kind: Work,
        work: impl FnOnce() -> Result<Response, Problem> + Send + 'static,
    ) -> Result<Response, Problem> {
        let turns = if kind == Work::List { &self.lists } else { &self.scans };
        let (turn, began) = (turn(turns).await, Instant::now());
        while self.is_full() && began.elapsed() < ROOM_TIME {
            tokio::time::sleep(ROOM_PAUSE).await;
        }
        // The work goes on if its caller hangs up, so the turn goes with it.
        blocking(move || (work(), turn).0).await
    }

    pub fn charge(self: &Arc<Self>, bytes: Vec<u8>) -> Bytes {
        if self.unread.fetch_add(bytes.len(), SeqCst) > TIGHT_BYTES {
            self.was_tight.store(true, SeqCst);
        }
        Bytes::from_owner(Unread { bytes, budget: self.clone() })
    }

    pub fn json(self: &Arc<Self>, answer: &impl Serialize) -> Result<Response, Problem> {
        let bytes = serde_json::to_vec(answer).map_err(anyhow::Error::from)?;
        Ok(([(header::CONTENT_TYPE, "application/json")], self.charge(bytes)).into_response())
    }
}

impl AsRef<[u8]> for Unread {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Unread {
    fn drop(&mut self) {
        let length = std::mem::take(&mut self.bytes).len();
        let is_last = self.budget.unread.fetch_sub(length, SeqCst) == length;
        if is_last && self.budget.was_tight.swap(false, SeqCst) {
            crate::memory::give_back();
        }
    }
}
