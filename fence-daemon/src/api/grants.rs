//! The routes that change a live session's policy.

use super::access::Peer;
use super::budget::Work;
use super::extract::{Body, CallKey, SessionKey};
use super::peer_groups::PeerGroups;
use super::sessions::SessionPath;
use super::{App, Problem, blocking, own_thread};
use crate::journal::Query;
use crate::service::Caller;
use crate::sessions::Registry;
use anyhow::Context;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;
use axum::{Extension, Json};
use fence_model::{Grant, GrantList, Kind, MAX_PAGE_EVENTS, NewGrant};
use std::sync::Arc;
use utoipa::IntoParams;

#[derive(IntoParams)]
#[into_params(parameter_in = Path)]
#[expect(dead_code, reason = "it only describes the path in the OpenAPI document")]
pub struct GrantPath {
    /// The session's id or name.
    id: String,
    /// The change's number.
    n: u32,
}

/// Runs `work` with the session's id and the caller's name, once the session's earlier changes are made.
async fn change(
    app: Arc<App>,
    (caller, peer): (Caller, Peer),
    key: String,
    work: impl FnOnce(&Arc<Registry>, &str, String) -> Result<Grant, Problem> + Send + 'static,
) -> Result<Json<Grant>, Problem> {
    let registry = app.registry.clone().context("these sessions take no grants")?;
    let finder = app.clone();
    let id = match app.live_id(caller, &key) {
        Some(id) => id,
        None => blocking(move || Ok(finder.find_live(caller, &key)?.id)).await?,
    };
    let turn = app.turns_on_grants.take(&id).await;
    let by = move || match peer {
        Peer::Local(..) => uzers::get_user_by_uid(caller.uid)
            .map_or(caller.uid.to_string(), |user| user.name().to_string_lossy().into()),
        _ => "token".into(),
    };
    // Not on the pool, which readers of a lagging record can fill.
    own_thread::run("grant", move || (work(&registry, &id, by()), turn).0).await.map(Json)
}

/// Widen or narrow a live session's policy
#[utoipa::path(post, path = "/v1/sessions/{id}/grants", tag = "grants", params(SessionPath),
    request_body = NewGrant,
    responses((status = 201, description = "It is in force", body = Grant)))]
pub async fn create_grant(
    State(app): State<Arc<App>>,
    Extension(caller): Extension<Caller>,
    Extension(groups): Extension<PeerGroups>,
    Extension(peer): Extension<Peer>,
    SessionKey(key): SessionKey,
    Body(request): Body<NewGrant>,
) -> Result<(StatusCode, Json<Grant>), Problem> {
    let grant = move |registry: &Arc<Registry>, id: &str, by| {
        Ok(registry.grant(id, (caller, &groups.0), by, &request)?)
    };
    Ok((StatusCode::CREATED, change(app, (caller, peer), key, grant).await?))
}

/// Undo a grant or a revoke, if it is still in force
#[utoipa::path(delete, path = "/v1/sessions/{id}/grants/{n}", tag = "grants", params(GrantPath),
    responses((status = 200, description = "It has ended", body = Grant)))]
pub async fn withdraw_grant(
    State(app): State<Arc<App>>,
    Extension(caller): Extension<Caller>,
    Extension(peer): Extension<Peer>,
    CallKey(key, number): CallKey,
) -> Result<Json<Grant>, Problem> {
    change(app, (caller, peer), key, move |registry, id, by| Ok(registry.withdraw(id, number, by)?))
        .await
}

/// List a session's grants and revokes
#[utoipa::path(get, path = "/v1/sessions/{id}/grants", tag = "grants", params(SessionPath),
    responses((status = 200, description = "All that it has had", body = GrantList)))]
pub async fn list_grants(
    State(app): State<Arc<App>>,
    Extension(caller): Extension<Caller>,
    SessionKey(key): SessionKey,
) -> Result<Response, Problem> {
    app.answer(Work::List, move |app| {
        let session = app.find(caller, &key)?;
        if let Some(live) = app.registry.as_ref().and_then(|it| it.grants(&session.id)) {
            return Ok(live);
        }
        let (kinds, mut list) = (vec![Kind::Session], GrantList::default());
        let mut query = Query { kinds, limit: MAX_PAGE_EVENTS, ..Query::of_session(&session.id) };
        if session.policy_changes == 0 {
            return Ok(list);
        }
        loop {
            let page = app.journal.events(&query)?;
            page.events.iter().for_each(|event| list.add(event));
            let Some(next) = page.next else { break };
            query.after = next;
        }
        Ok(list)
    })
    .await
}
