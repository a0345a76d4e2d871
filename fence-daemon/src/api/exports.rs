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

const MAX_WAIT: Duration = Duration::from_secs(3600);

/// Say how far each export has got, or wait until all have caught up
///
/// With `wait`, the status is 200 only once every export has sent all that happened before the
/// request. It is 503 if the time runs out first, and 409 if there is no export.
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
    app.sync(None).await?;
    let (exports, mut stopping) = (&app.metrics.exports, app.stopping.clone());
    if let Some(wait) = wait {
        if exports.states().is_empty() {
            let why = "the config has no [nats] or [otlp], so the record is on this machine alone";
            return Err(Problem::new(StatusCode::CONFLICT, why));
        }
        let has_caught_up = tokio::select! {
            biased;
            () = exports.catch_up() => true,
            () = tokio::time::sleep(wait) => false,
            _ = stopping.wait_for(|&stopping| stopping) => false,
        };
        if !has_caught_up {
            let behind = exports.states().into_iter().filter(|it| it.lag > 0).map(describe);
            return Err(Problem::new(
                StatusCode::SERVICE_UNAVAILABLE,
                behind.collect::<Vec<_>>().join("; "),
            ));
        }
    }
    Ok(Json(ExportList {
        exports: exports.states(),
        live_sessions: app.sessions.live().len() as u64,
    }))
}

fn describe(ExportState { name, lag, error, .. }: ExportState) -> String {
    let why = error.map(|error| format!(": {error}")).unwrap_or_default();
    format!("the export to {name} is {} behind{why}", counted(lag, "event"))
}
