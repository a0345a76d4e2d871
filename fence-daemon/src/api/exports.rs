//! Whether the record has left the machine.

use super::extract::Parameters;
use super::{App, Problem};
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use fence_model::text::counted;
use fence_model::{ExportList, ExportState};
use std::sync::Arc;
use std::time::Duration;
use tokio::time::{Instant, sleep_until, timeout_at};

const MAX_WAIT: Duration = Duration::from_secs(3600);
/// What the events in the kernel get to reach the store, however short the wait.
const SYNC_TIME: Duration = Duration::from_secs(5);

/// Say how far each export has got, or wait until all have caught up
///
/// With `wait`, the status is 200 only once every export has sent all that happened before the
/// request. It is 503 if the time runs out first, 502 if some events will never arrive, and 409
/// if there is no export.
#[utoipa::path(get, path = "/v1/exports", tag = "events",
    params(("wait" = Option<String>, Query, description = "How long, such as `30s`; at most `1h`")),
    responses((status = 200, description = "The exports", body = ExportList)))]
pub async fn list_exports(
    State(app): State<Arc<App>>,
    mut given: Parameters,
) -> Result<Json<ExportList>, Problem> {
    let parse = |text: String| {
        let wait = humantime::parse_duration(&text).ok().filter(|wait| *wait <= MAX_WAIT);
        wait.ok_or_else(|| {
            Problem::bad_request(format!("`wait` must be a time from 0s to 1h, not `{text}`"))
        })
    };
    let wait = given.text("wait")?.map(parse).transpose()?;
    given.finish()?;
    let (exports, mut stopping) = (&app.metrics.exports, app.stopping.clone());
    // One that ends during the wait may have events that were not waited for.
    let were_live = app.sessions.live().len();
    if let Some(wait) = wait {
        if exports.states().is_empty() {
            let why = "the config has no [nats] or [otlp], so the record is on this machine alone";
            return Err(Problem::new(StatusCode::CONFLICT, why));
        }
        let unavailable = |why: String| Problem::new(StatusCode::SERVICE_UNAVAILABLE, why);
        let deadline = Instant::now() + wait;
        let synced = timeout_at(deadline.max(Instant::now() + SYNC_TIME), app.sync(None)).await;
        synced.map_err(|_| unavailable("the daemon is not recording events".into()))??;
        let has_caught_up = tokio::select! {
            biased;
            () = exports.catch_up() => true,
            () = sleep_until(deadline) => false,
            _ = stopping.wait_for(|&stopping| stopping) => false,
        };
        if !has_caught_up {
            let behind = exports.states().into_iter().filter(|it| it.lag > 0).map(describe);
            return Err(unavailable(behind.collect::<Vec<_>>().join("; ")));
        }
        let dropped = |it: ExportState| {
            Some(format!("the export to {} lacks events: {}", it.name, it.dropped?))
        };
        if let Some(why) = exports.states().into_iter().find_map(dropped) {
            return Err(Problem::new(StatusCode::BAD_GATEWAY, why));
        }
    }
    let live_sessions = were_live.max(app.sessions.live().len()) as u64;
    Ok(Json(ExportList { exports: exports.states(), live_sessions }))
}

fn describe(ExportState { name, lag, error, .. }: ExportState) -> String {
    let why = error.map(|error| format!(": {error}")).unwrap_or_default();
    format!("the export to {name} is {} behind{why}", counted(lag, "event"))
}
