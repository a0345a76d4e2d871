//! The routes for an ephemeral session's changes.

use super::extract::{Parameters, SessionKey};
use super::sessions::SessionPath;
use super::{App, Problem, blocking, own_thread};
use crate::ephemeral::{self, Applied, Diff, OnConflict, Selection, Wanted};
use crate::service::Caller;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;
use axum::{Extension, Json};
use fence_model::{Session, State as SessionState};
use std::path::Path;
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

    /// Runs `work` on the folder of the session that `find` gives.
    async fn with_changes<T: Send + 'static>(
        self: Arc<Self>,
        find: impl FnOnce(&Self) -> Result<Session, Problem> + Send + 'static,
        work: impl FnOnce(&Self, Session, &Path) -> Result<T, Problem> + Send + 'static,
    ) -> Result<T, Problem> {
        let app = self.clone();
        let session = blocking(move || find(&app)).await?;
        let turn = self.turns_on_changes.take(&session.id).await;
        own_thread::run("changes", move || {
            let (_turn, folder) = (turn, self.sessions.folder(&session.id));
            work(&self, session, &folder)
        })
        .await
    }
}

/// List an ephemeral session's changes
#[utoipa::path(get, path = "/v1/sessions/{id}/diff", tag = "sessions",
    params(SessionPath, ("patch" = Option<bool>, Query, description = "Show contents too; true by default"),
        ("fold" = Option<bool>, Query, description = "Leave out the contents of what is `folded`"),
        ("path" = Option<Vec<String>>, Query, description = "Only at or below this, which may start from the work folder; repeat it for several")),
    responses((status = 200, description = "What `apply` would do", body = Diff)))]
pub async fn diff(
    State(app): State<Arc<App>>,
    Extension(caller): Extension<Caller>,
    SessionKey(key): SessionKey,
    mut given: Parameters,
) -> Result<Response, Problem> {
    let with_patches = given.flag("patch")?.unwrap_or(true);
    let folds = given.flag("fold")?.unwrap_or(false);
    let paths = given.all("path");
    given.finish()?;
    let find = move |app: &App| app.find_ephemeral(caller, &key);
    app.with_changes(find, move |app, session, folder| {
        let wanted =
            Wanted { with_patches, folds, paths: Selection::new(&session.workdir, &paths) };
        app.budget.json(&ephemeral::diff_of(folder, &wanted)?)
    })
    .await
}

/// Write an ended ephemeral session's changes to the real files
#[utoipa::path(post, path = "/v1/sessions/{id}/apply", tag = "sessions",
    params(SessionPath, ("on_conflict" = inline(Option<OnConflict>), Query),
        ("path" = Option<Vec<String>>, Query, description = "As for `diff`. The other changes are kept.")),
    responses((status = 200, description = "What was done; see `complete`", body = Applied)))]
pub async fn apply(
    State(app): State<Arc<App>>,
    Extension(caller): Extension<Caller>,
    SessionKey(key): SessionKey,
    mut given: Parameters,
) -> Result<Json<Applied>, Problem> {
    let on_conflict = given.word("on_conflict")?.unwrap_or_default();
    let paths = given.all("path");
    given.finish()?;
    let find = move |app: &App| app.find_ended_ephemeral(caller, &key);
    app.with_changes(find, move |_, session, folder| {
        let paths = Selection::new(&session.workdir, &paths);
        Ok(Json(ephemeral::apply_to(folder, on_conflict, &paths)?))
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
    let find = move |app: &App| app.find_ended_ephemeral(caller, &key);
    app.with_changes(find, |_, session, folder| {
        Ok(ephemeral::discard(folder).map(|()| Json(session))?)
    })
    .await
}
