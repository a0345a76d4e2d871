//! The routes that give a session to the viewer: live, or as a report.

use super::budget::Work;
use super::extract::SessionKey;
use super::sessions::SessionPath;
use super::{App, Problem};
use crate::service::Caller;
use axum::Extension;
use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use fence_viewer::{Report, Summary};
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
            let Progress { summary, after } = &mut *progress;
            app.journal.each_event(&session.id, after, |event| summary.add(event))?;
            let expired = app.journal.expired(&session.id);
            app.budget.json(&summary.view(&session, expired))
        })
        .await
}

/// Get a session as one HTML page that needs no server
#[utoipa::path(get, path = "/v1/sessions/{id}/report", tag = "events", params(SessionPath),
    responses((status = 200, description = "The page, as a download",
        content_type = "application/octet-stream", body = String)))]
pub async fn get_report(
    State(app): State<Arc<App>>,
    Extension(caller): Extension<Caller>,
    SessionKey(key): SessionKey,
) -> Result<Response, Problem> {
    app.sync(Some(&key)).await?;
    let budget = app.budget.clone();
    let report = move || {
        let (id, mut report) = (app.find(caller, &key)?.id, Report::default());
        app.journal.each_event(&id, &mut 0, |event| report.add(event))?;
        // Read last, so that it counts what was lost or has expired meanwhile.
        let page = report.of_session(&app.find(caller, &id)?, app.journal.expired(&id));
        // Never shown at the daemon's origin, where the live page keeps its token.
        let head = [
            (header::CONTENT_TYPE, "application/octet-stream"),
            (header::CONTENT_DISPOSITION, "attachment"),
        ];
        Ok((head, app.budget.charge(page.into())).into_response())
    };
    budget.run(Work::Scan, report).await
}
