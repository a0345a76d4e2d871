//! Work that may wait on a session's file system, and so must not use up the shared pool of threads.

use super::Problem;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use std::sync::{Arc, Weak};
use tokio::sync::{OwnedMutexGuard, Semaphore, oneshot};

pub async fn run<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> Result<T, Problem> + Send + 'static,
) -> Result<T, Problem> {
    run_or_undo(name, work, drop).await
}

/// As [`run`], but the first few at a time borrow a thread of the pool, which is quicker.
pub async fn run_soon<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> Result<T, Problem> + Send + 'static,
) -> Result<T, Problem> {
    static BORROWED: Semaphore = Semaphore::const_new(8);
    match BORROWED.try_acquire() {
        Ok(turn) => super::blocking(move || (work(), turn).0).await,
        Err(_) => run(name, work).await,
    }
}

/// `undo` gets the result if nobody waits for it any more.
pub async fn run_or_undo<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> Result<T, Problem> + Send + 'static,
    undo: impl FnOnce(T) + Send + 'static,
) -> Result<T, Problem> {
    let (tell, told) = oneshot::channel();
    let run = move || {
        if let Err(Ok(unwanted)) = tell.send(work()) {
            undo(unwanted);
        }
    };
    let thread = std::thread::Builder::new().name(name.into()).spawn(run);
    thread.map_err(|error| anyhow::anyhow!("cannot start a thread for the request: {error}"))?;
    told.await.map_err(anyhow::Error::from)?
}

/// Lets one request at a time work on a session, so that those which wait take no thread.
#[derive(Default)]
pub struct Turns(Mutex<FxHashMap<String, Weak<tokio::sync::Mutex<()>>>>);

impl Turns {
    pub async fn take(&self, id: &str) -> OwnedMutexGuard<()> {
        let queue = {
            let mut all = self.0.lock();
            all.retain(|_, queue| queue.strong_count() > 0);
            let queue = all.get(id).and_then(Weak::upgrade).unwrap_or_default();
            all.insert(id.into(), Arc::downgrade(&queue));
            queue
        };
        queue.lock_owned().await
    }
}
