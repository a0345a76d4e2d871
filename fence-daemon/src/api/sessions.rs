//! The routes under `/v1/sessions`.

use super::budget::Work;
use super::extract::{Body, Parameters, SessionKey};
use super::peer_groups::PeerGroups;
use super::{App, Problem, blocking, own_thread};
use crate::journal::SessionFilter;
use crate::service::{Action, Caller, Refusal, START_TIME, too_slow_to_start};
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;
use axum::{Extension, Json};
use fence_model::{NewSession, Session, State as SessionState};
use fence_model::{SessionDetail, SessionList};
use serde::Deserialize;
use std::collections::BTreeMap;
use std::sync::Arc;
use utoipa::{IntoParams, ToSchema};

const MAX_LISTED: usize = 1000;
const MAX_WORDS: usize = 32;

type Reply<T> = Result<Json<T>, Problem>;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Relabel {
    /// Labels to set. Null removes one; those not named stay.
    labels: BTreeMap<String, Option<String>>,
}

#[derive(IntoParams)]
#[into_params(parameter_in = Path)]
#[expect(dead_code, reason = "it only describes the path in the OpenAPI document")]
pub struct SessionPath {
    /// The session's id or name.
    id: String,
}

/// Whose sessions the caller may see; `None` for everyone's.
pub fn scope(caller: Caller) -> Option<u32> {
    (!caller.is_root()).then_some(caller.uid)
}

impl App {
    /// Another user's session is not found, rather than forbidden, so that its name stays private.
    pub(super) fn find(&self, caller: Caller, key: &str) -> Result<Session, Problem> {
        if let Some(live) = self.sessions.find_live(key).filter(|live| caller.may_see(live)) {
            return Ok(self.journal.with_store_loss(live));
        }
        // One that has only just ended may still be on its way to the store.
        self.journal.flush();
        let stored = self.journal.find_session(key, scope(caller))?;
        stored.ok_or_else(|| Problem::new(StatusCode::NOT_FOUND, format!("no session `{key}`")))
    }

    /// An ephemeral session's changes outlive its record. True with one that the store lacks.
    pub(super) fn find_with_changes(
        &self,
        caller: Caller,
        key: &str,
    ) -> Result<(Session, bool), Problem> {
        self.find(caller, key).map(|session| (session, false)).or_else(|problem| {
            let unapplied = self.sessions.unapplied().into_iter().filter(|it| caller.may_see(it));
            let named = unapplied.filter(|it| it.id == key || it.name.as_deref() == Some(key));
            named.max_by_key(|it| it.started).map(|session| (session, true)).ok_or(problem)
        })
    }

    /// A full or removed store can lose a session as it ends, before its caller has heard how it did.
    pub(super) fn find_to_end(&self, caller: Caller, key: &str) -> Result<Session, Problem> {
        self.find(caller, key).or_else(|problem| {
            let mut ended =
                self.sessions.lately_ended().into_iter().filter(|it| caller.may_see(it));
            ended.find(|it| it.id == key || it.name.as_deref() == Some(key)).ok_or(problem)
        })
    }

    pub(super) fn find_live(&self, caller: Caller, key: &str) -> Result<Session, Problem> {
        let session = self.find(caller, key)?;
        if session.state == SessionState::Ended {
            return Err(Problem::new(StatusCode::CONFLICT, format!("session `{key}` has ended")));
        }
        Ok(session)
    }

    /// It does not ask the store, for which a revoke or a kill must not wait.
    pub(super) fn live_id(&self, caller: Caller, key: &str) -> Option<String> {
        self.sessions.find_live(key).filter(|live| caller.may_see(live)).map(|live| live.id)
    }

    fn act(&self, caller: Caller, key: &str, action: Action) -> Result<Session, Problem> {
        let ends = matches!(action, Action::Stop | Action::Kill);
        let id = match self.live_id(caller, key) {
            Some(id) => id,
            None if !ends => self.find_live(caller, key)?.id,
            None => match self.find_to_end(caller, key)? {
                session if session.state == SessionState::Ended => return Ok(session),
                session => session.id,
            },
        };
        match self.sessions.act(&id, action) {
            Ok(session) => Ok(self.journal.with_store_loss(session)),
            Err(refusal) => match self.find_to_end(caller, &id) {
                Ok(session) if ends && session.state == SessionState::Ended => Ok(session),
                _ => Err(refusal.into()),
            },
        }
    }

    fn list(&self, filter: &SessionFilter, limit: usize) -> Result<SessionList, Problem> {
        self.journal.flush();
        let filter = SessionFilter { limit: Some(limit + 1), ..filter.clone() };
        let mut sessions = match self.journal.sessions(&filter) {
            // Live sessions are all in memory, and must be found even if the store is damaged.
            Err(_) if filter.state.is_some_and(|state| state != SessionState::Ended) => {
                let mut live = self.sessions.live();
                live.retain(|session| filter.matches(session));
                live
            }
            stored => stored?,
        };
        let mut unapplied = self.sessions.unapplied();
        unapplied.retain(|it| filter.matches(it) && sessions.iter().all(|other| other.id != it.id));
        sessions.extend(unapplied);
        sessions.sort_by(|a, b| (b.started, &b.id).cmp(&(a.started, &a.id)));
        let has_more = sessions.len() > limit;
        sessions.truncate(limit);
        for live in self.sessions.live() {
            if let Some(stored) = sessions.iter_mut().find(|stored| stored.id == live.id) {
                *stored = self.journal.with_store_loss(live);
            }
        }
        let last = sessions.last().filter(|_| has_more);
        Ok(SessionList {
            next: last.map(|last| format!("{}.{}", last.started.0, last.id)),
            sessions,
        })
    }
}

/// List sessions
#[utoipa::path(get, path = "/v1/sessions", tag = "sessions",
    params(
        ("label" = Option<Vec<String>>, Query, description = "`KEY=VALUE`; repeat it to ask for several"),
        ("state" = inline(Option<SessionState>), Query),
        ("conclusion" = inline(Option<fence_model::Conclusion>), Query, description = "For a live session, so far"),
        ("name" = Option<String>, Query),
        ("search" = Option<String>, Query, description = "Words that must each be part of its id, name or labels"),
        ("before" = Option<String>, Query, description = "The `next` of the page before"),
        ("limit" = Option<u32>, Query, minimum = 1, description = "By default, and at most, 1000"),
    ),
    responses((status = 200, description = "One page", body = SessionList)))]
pub async fn list_sessions(
    State(app): State<Arc<App>>,
    Extension(caller): Extension<Caller>,
    mut given: Parameters,
) -> Result<Response, Problem> {
    let place = |text: String| {
        let place = text.split_once('.').and_then(|(at, id)| Some((at.parse().ok()?, id.into())));
        place.ok_or_else(|| Problem::bad_request("`before` must be the `next` of a page"))
    };
    let search = given.text("search")?.unwrap_or_default();
    let words = search.split_whitespace();
    if words.clone().count() > MAX_WORDS {
        return Err(Problem::bad_request(format!("`search` has more than {MAX_WORDS} words")));
    }
    let filter = SessionFilter {
        labels: given.labels()?,
        conclusion: given.word("conclusion")?,
        state: given.word("state")?,
        name: given.text("name")?,
        words: words.map(Into::into).collect(),
        before: given.text("before")?.map(place).transpose()?,
        owner: scope(caller),
        ..SessionFilter::default()
    };
    let limit = given.limit(MAX_LISTED, MAX_LISTED)?;
    given.finish()?;
    app.sync(None).await?;
    app.answer(Work::List, move |app| app.list(&filter, limit)).await
}

/// Start a session, or attach to a cgroup
#[utoipa::path(post, path = "/v1/sessions", tag = "sessions", request_body = NewSession,
    responses((status = 201, description = "It is confined and watched", body = Session)))]
pub async fn create_session(
    State(app): State<Arc<App>>,
    Extension(caller): Extension<Caller>,
    Extension(groups): Extension<PeerGroups>,
    Body(request): Body<NewSession>,
) -> Result<(StatusCode, Json<Session>), Problem> {
    let sessions = app.sessions.clone();
    let create = move || Ok(app.sessions.create_with_groups(caller, &groups.0, request)?);
    // To stop an attached session would free its processes.
    let end = move |session: Session| {
        if !session.attached {
            drop(sessions.act(&session.id, Action::Stop));
        }
    };
    let created = tokio::time::timeout(START_TIME, own_thread::run_or_undo("start", create, end));
    let session = created.await.map_err(|_| Refusal::Unavailable(too_slow_to_start()))??;
    Ok((StatusCode::CREATED, Json(session)))
}

/// Read a session
#[utoipa::path(get, path = "/v1/sessions/{id}", tag = "sessions", params(SessionPath),
    responses((status = 200, description = "The session", body = SessionDetail)))]
pub async fn get_session(
    State(app): State<Arc<App>>,
    Extension(caller): Extension<Caller>,
    SessionKey(key): SessionKey,
) -> Reply<SessionDetail> {
    blocking(move || {
        app.sessions.sync_session(&key);
        let (mut session, is_expired) = app.find_with_changes(caller, &key)?;
        if session.state != SessionState::Ended && app.sessions.await_ending(&session.id) {
            session = app.find(caller, &session.id)?;
        }
        let expired = if is_expired { session.events } else { app.journal.expired(&session.id) };
        Ok(Json(SessionDetail { expired, session }))
    })
    .await
}

/// Change a live session's labels
#[utoipa::path(patch, path = "/v1/sessions/{id}", tag = "sessions", params(SessionPath),
    request_body = Relabel,
    responses((status = 200, description = "The session", body = Session)))]
pub async fn relabel(
    State(app): State<Arc<App>>,
    Extension(caller): Extension<Caller>,
    SessionKey(key): SessionKey,
    Body(change): Body<Relabel>,
) -> Reply<Session> {
    blocking(move || {
        // Two changes at once must not each start from the old labels.
        let _alone = app.relabelling.lock();
        let Session { id, mut labels, .. } = app.find_live(caller, &key)?;
        for (key, value) in change.labels {
            match value {
                Some(value) => labels.insert(key, value),
                None => labels.remove(&key),
            };
        }
        Ok(Json(app.journal.with_store_loss(app.sessions.relabel(&id, labels)?)))
    })
    .await
}

macro_rules! action_route {
    ($(#[doc = $doc:tt])+ $name:ident, $method:ident $path:tt, $action:ident) => {
        $(#[doc = $doc])+
        #[utoipa::path($method, path = $path, tag = "sessions", params(SessionPath),
            responses((status = 200, description = "It has taken effect", body = Session)))]
        pub async fn $name(
            State(app): State<Arc<App>>,
            Extension(caller): Extension<Caller>,
            SessionKey(key): SessionKey,
        ) -> Reply<Session> {
            own_thread::run("action", move || app.act(caller, &key, Action::$action)).await.map(Json)
        }
    };
}

action_route! {
    /// End a session, if it has not ended. Its record stays.
    delete_session, delete "/v1/sessions/{id}", Stop
}
action_route! {
    /// End a session, if it has not ended. The processes of an attached one go on.
    stop, post "/v1/sessions/{id}/stop", Stop
}
action_route! {
    /// Kill every process of a session, and end it
    kill, post "/v1/sessions/{id}/kill", Kill
}
action_route! {
    /// Pause every process of a session
    freeze, post "/v1/sessions/{id}/freeze", Freeze
}
action_route! {
    /// Let a frozen session go on
    thaw, post "/v1/sessions/{id}/thaw", Thaw
}
