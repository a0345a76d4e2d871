//! The routes for an ephemeral session's changes.

use super::extract::{Parameters, SessionKey};
use super::sessions::SessionPath;
use super::{App, Problem, blocking};
use crate::ephemeral::{self, Applied, Diff, OnConflict};
use crate::service::Caller;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;
use axum::{Extension, Json};
use fence_model::{Session, State as SessionState};
use std::sync::Arc;

impl App {
    fn find_ephemeral(&self, caller: Caller, key: &str) -> Result<Session, Problem> {
        let (session, _) = self.find_with_changes(caller, key)?;
        if !session.ephemeral {
            let why = format!("session `{key}` is not ephemeral: it wrote to the real files");
            return Err(Problem::new(StatusCode::CONFLICT, why));
        }
        Ok(session)
    }

    fn find_ended_ephemeral(&self, caller: Caller, key: &str) -> Result<Session, Problem> {
        let session = self.find_ephemeral(caller, key)?;
        if session.state != SessionState::Ended {
            let why = format!("session `{key}` has not ended; stop it first");
            return Err(Problem::new(StatusCode::CONFLICT, why));
        }
        Ok(session)
    }
}

/// List an ephemeral session's changes
#[utoipa::path(get, path = "/v1/sessions/{id}/diff", tag = "sessions",
    params(SessionPath, ("patch" = Option<bool>, Query, description = "Show contents too; true by default")),
    responses((status = 200, description = "What `apply` would do", body = Diff)))]
pub async fn diff(
    State(app): State<Arc<App>>,
    Extension(caller): Extension<Caller>,
    SessionKey(key): SessionKey,
    mut given: Parameters,
) -> Result<Response, Problem> {
    let with_patches = match given.text("patch")?.as_deref() {
        None | Some("true") => true,
        Some("false") => false,
        Some(_) => return Err(Problem::bad_request("`patch` must be true or false")),
    };
    given.finish()?;
    blocking(move || {
        let folder = app.sessions.folder(&app.find_ephemeral(caller, &key)?.id);
        app.budget.json(&ephemeral::diff(&folder, with_patches)?)
    })
    .await
}

/// Write an ended ephemeral session's changes to the real files
#[utoipa::path(post, path = "/v1/sessions/{id}/apply", tag = "sessions",
    params(SessionPath, ("on_conflict" = inline(Option<OnConflict>), Query)),
    responses((status = 200, description = "What was done; see `complete`", body = Applied)))]
pub async fn apply(
    State(app): State<Arc<App>>,
    Extension(caller): Extension<Caller>,
    SessionKey(key): SessionKey,
    mut given: Parameters,
) -> Result<Json<Applied>, Problem> {
    let on_conflict = given.word("on_conflict")?.unwrap_or_default();
    given.finish()?;
    blocking(move || {
        let folder = app.sessions.folder(&app.find_ended_ephemeral(caller, &key)?.id);
        Ok(Json(ephemeral::apply(&folder, on_conflict)?))
    })
    .await
}

/// Throw an ended ephemeral session's changes away
#[utoipa::path(post, path = "/v1/sessions/{id}/discard", tag = "sessions", params(SessionPath),
    responses((status = 200, description = "They are gone", body = Session)))]
pub async fn discard(
    State(app): State<Arc<App>>,
    Extension(caller): Extension<Caller>,
    SessionKey(key): SessionKey,
) -> Result<Json<Session>, Problem> {
    blocking(move || {
        let session = app.find_ended_ephemeral(caller, &key)?;
        ephemeral::discard(&app.sessions.folder(&session.id))?;
        Ok(Json(session))
    })
    .await
}
