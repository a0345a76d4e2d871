//! The route that the live page draws from.

use super::budget::Work;
use super::extract::SessionKey;
use super::sessions::SessionPath;
use super::{App, Problem};
use crate::journal::{Journal, Query};
use crate::service::Caller;
use crate::store::MAX_PAGE_EVENTS;
use axum::Extension;
use axum::extract::State;
use axum::response::Response;
use fence_viewer::Summary;
use parking_lot::Mutex;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

const MAX_KEPT: usize = 4;
/// The live page asks more often than this.
const KEEP_TIME: Duration = Duration::from_secs(30);

/// The summaries asked for last, so that a page which follows a session costs only its new events.
#[derive(Default)]
pub struct Summaries {
    /// The least recently used first.
    kept: Mutex<VecDeque<Kept>>,
    sweeping: AtomicBool,
}

struct Kept {
    id: String,
    used: Instant,
    progress: Arc<Mutex<Progress>>,
}

#[derive(Default)]
struct Progress {
    summary: Summary,
    /// It holds the session's events up to this `seq`.
    after: u64,
}

impl Summaries {
    fn of(&self, id: &str) -> Arc<Mutex<Progress>> {
        let mut kept = self.kept.lock();
        let known = kept.iter().position(|entry| entry.id == id).and_then(|at| kept.remove(at));
        let progress = known.map(|entry| entry.progress).unwrap_or_default();
        if kept.len() == MAX_KEPT {
            kept.pop_front();
        }
        kept.push_back(Kept {
            id: id.to_owned(),
            used: Instant::now(),
            progress: progress.clone(),
        });
        progress
    }

    /// Frees each summary once nobody asks for it. Of several callers, all but one return at once.
    async fn sweep(&self) {
        if self.sweeping.swap(true, Ordering::SeqCst) {
            return;
        }
        loop {
            tokio::time::sleep(KEEP_TIME).await;
            let mut kept = self.kept.lock();
            kept.retain(|entry| entry.used.elapsed() < KEEP_TIME);
            if kept.is_empty() {
                return self.sweeping.store(false, Ordering::SeqCst);
            }
        }
    }
}

impl Progress {
    fn catch_up(&mut self, journal: &Journal, id: &str) -> anyhow::Result<()> {
        // A busy session would otherwise keep this going for ever.
        let end = journal.last_seq();
        while self.after < end {
            let query =
                Query { after: self.after, limit: MAX_PAGE_EVENTS, ..Query::of_session(id) };
            let page = journal.events(&query)?;
            page.events.iter().for_each(|event| self.summary.add(event));
            let last = page.events.last().map_or(0, |event| event.seq);
            self.after = page.next.unwrap_or(end.max(last));
        }
        Ok(())
    }
}

/// Summarise a session for the live page
///
/// The answer's shape belongs to the page, and may change with its `v`.
#[utoipa::path(get, path = "/v1/sessions/{id}/summary", tag = "events", params(SessionPath),
    responses((status = 200, description = "What the page draws", body = Object)))]
pub async fn get_summary(
    State(app): State<Arc<App>>,
    Extension(caller): Extension<Caller>,
    SessionKey(key): SessionKey,
) -> Result<Response, Problem> {
    app.sync(Some(&key)).await?;
    let budget = app.budget.clone();
    budget
        .run(Work::Scan, move || {
            let session = app.find(caller, &key)?;
            let progress = app.summaries.of(&session.id);
            let sweeper = app.clone();
            tokio::spawn(async move { sweeper.summaries.sweep().await });
            let mut progress = progress.lock();
            progress.catch_up(&app.journal, &session.id)?;
            let expired = app.journal.expired(&session.id);
            app.budget.json(&progress.summary.view(&session, expired))
        })
        .await
}
