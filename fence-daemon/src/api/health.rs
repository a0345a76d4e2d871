//! The routes that need no token.

use super::{App, Problem, blocking};
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use std::sync::Arc;

/// Prometheus metrics
#[utoipa::path(get, path = "/metrics", tag = "health",
    responses((status = 200, description = "The text format", body = String)))]
pub async fn metrics(State(app): State<Arc<App>>) -> Result<impl IntoResponse, Problem> {
    let render = move || {
        app.sessions.trouble();
        Ok(app.metrics.render()?)
    };
    let text = blocking(render).await?;
    Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text))
}

/// Whether the daemon answers
#[utoipa::path(get, path = "/healthz", tag = "health",
    responses((status = 200, description = "It does", body = String)))]
pub async fn healthz() -> &'static str {
    "ok\n"
}

/// Whether sessions can be started and their events stored
///
/// If not, the status is 503 and the problem says why.
#[utoipa::path(get, path = "/readyz", tag = "health",
    responses((status = 200, description = "They can", body = String)))]
pub async fn readyz(State(app): State<Arc<App>>) -> Result<&'static str, Problem> {
    let troubles = blocking(move || Ok([app.sessions.trouble(), app.journal.trouble()])).await?;
    match &troubles.into_iter().flatten().collect::<Vec<_>>()[..] {
        [] => Ok("ready\n"),
        troubles => Err(Problem::new(StatusCode::SERVICE_UNAVAILABLE, troubles.join("; "))),
    }
}
