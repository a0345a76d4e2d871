//! The routes that read the record.

use super::budget::{Budget, Work};
use super::extract::{self, Parameters, SessionKey};
use super::sessions::{SessionPath, scope};
use super::{App, Problem, blocking};
use crate::journal::{Page, Query, Subscription};
use crate::service::Caller;
use crate::store::MAX_PAGE_EVENTS;
use axum::extract::State;
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use bytes::Bytes;
use fence_model::Synced;
use fence_model::commands::{CommandList, Commands};
use fence_model::{Event, Kind, Search, Time, Verdict};
use futures_util::{StreamExt, stream};
use serde::Deserialize;
use std::io::Write;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::watch;
use utoipa::{IntoParams, ToSchema};

/// A comment now and then keeps proxies from closing a quiet stream, and finds dead clients.
const KEEP_ALIVE: Duration = Duration::from_secs(15);
/// Writing more events than this as JSON would hold up other connections.
const MAX_INLINE_EVENTS: usize = 64;

#[derive(IntoParams)]
#[into_params(parameter_in = Query)]
struct Filter {
    /// A session's id or name.
    session: Option<String>,
    /// Any of these kinds.
    #[param(inline, required = false)]
    kind: Vec<Kind>,
    #[param(inline)]
    verdict: Option<Verdict>,
    /// The number of a `run` or `exec` call.
    call: Option<u32>,
    /// The number of one of the agent's commands.
    command: Option<u32>,
    /// Only events with a greater `seq`.
    after: Option<u64>,
    /// `KEY=VALUE`, as the session had it at the time; repeat it to ask for several.
    #[param(value_type = Vec<String>, required = false)]
    label: Vec<(String, String)>,
    /// Only events that this rule judged.
    rule: Option<String>,
    /// Only events from this time on: RFC 3339, or a span such as `15m` that ends now.
    #[param(value_type = Option<String>)]
    since: Option<Time>,
}

impl Filter {
    fn take(given: &mut Parameters) -> Result<Self, Problem> {
        Ok(Self {
            session: given.text("session")?,
            kind: given.words("kind")?,
            verdict: given.word("verdict")?,
            call: given.number("call")?,
            command: given.number("command")?,
            after: given.number("after")?,
            label: given.labels()?,
            rule: given.text("rule")?,
            since: (given.text("since")?.as_deref().map(Time::parse_past).transpose())
                .map_err(|why| Problem::bad_request(format!("`since`: {why}")))?,
        })
    }

    /// Blocks, to look the session up.
    fn into_query(self, app: &App, caller: Caller) -> Result<Search, Problem> {
        let Self {
            session,
            kind: kinds,
            verdict,
            call,
            command,
            after,
            label: labels,
            rule,
            since,
        } = self;
        let session = session.map(|key| app.find(caller, &key)).transpose()?.map(|found| found.id);
        let (after, owner) = (after.unwrap_or(0), scope(caller));
        let query =
            Query { session, kinds, verdict, call, command, after, owner, ..Query::default() };
        Ok(Search { labels, rule, since, ..query.into() })
    }
}

/// Read a page of events, oldest first
///
/// Everything that happened before the request is in the record by the time it is read.
#[utoipa::path(get, path = "/v1/events", tag = "events",
    params(
        Filter,
        ("limit" = Option<u32>, Query, minimum = 1, description = "By default 1000; at most 10000"),
    ),
    responses((status = 200, description = "One page", body = Page)))]
pub async fn list_events(
    State(app): State<Arc<App>>,
    Extension(caller): Extension<Caller>,
    mut given: Parameters,
) -> Result<Response, Problem> {
    let filter = Filter::take(&mut given)?;
    let limit = given.limit(Query::default().limit, MAX_PAGE_EVENTS)?;
    given.finish()?;
    app.sync(filter.session.as_deref()).await?;
    let (turn, limit) = app.budget.page_turn(limit).await;
    blocking(move || {
        let _turn = turn;
        let mut search = filter.into_query(&app, caller)?;
        search.limit = limit;
        app.budget.json(&app.journal.search(&search)?)
    })
    .await
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum Until {
    Ended,
}

/// Follow events as they happen
///
/// Each message has an event as its data and the `seq` as its id. Without `after`, `since` or
/// `Last-Event-ID`, a stream of one session starts at that session's start, and any other now.
#[utoipa::path(get, path = "/v1/events/stream", tag = "events",
    params(
        Filter,
        ("until" = inline(Option<Until>), Query,
            description = "With `session`: finish, with a message named `end`, once it has ended"),
        ("Last-Event-ID" = Option<u64>, Header, description = "Takes the place of `after`"),
    ),
    responses((status = 200, description = "Server-sent events",
        content_type = "text/event-stream", body = String)))]
pub async fn stream_events(
    State(app): State<Arc<App>>,
    Extension(caller): Extension<Caller>,
    headers: HeaderMap,
    mut given: Parameters,
) -> Result<Response, Problem> {
    let mut filter = Filter::take(&mut given)?;
    let until_ended = given.word::<Until>("until")?.is_some();
    // Taken so that a page's query string works here too. A stream has no pages.
    given.limit(1, 1)?;
    given.finish()?;
    if let Some(id) = headers.get("last-event-id").filter(|id| !id.is_empty()) {
        filter.after =
            Some(extract::number("Last-Event-ID", &String::from_utf8_lossy(id.as_ref()))?);
    }
    if filter.session.is_none() {
        if until_ended {
            return Err(Problem::bad_request("`until` needs `session`"));
        }
        filter.after.get_or_insert(if filter.since.is_some() { 0 } else { app.journal.last_seq() });
    }
    let (budget, stopping) = (app.budget.clone(), app.stopping.clone());
    let (turn, _) = budget.page_turn(0).await;
    let subscription = blocking(move || {
        let _turn = turn;
        let subscription = app.journal.follow(filter.into_query(&app, caller)?);
        Ok(if until_ended { subscription.until_session_ends() } else { subscription })
    })
    .await?;
    let messages = stream::unfold(Some((subscription, budget, stopping)), |open| async {
        let (mut subscription, budget, mut stopping) = open?;
        let (text, goes_on) = next_messages(&mut subscription, &budget, &mut stopping).await?;
        Some((text, goes_on.then_some((subscription, budget, stopping))))
    });
    let text = stream::iter([Bytes::from_static(b": open\n\n")]).chain(messages);
    let body = axum::body::Body::from_stream(text.map(Ok::<_, std::convert::Infallible>));
    let head = [(header::CONTENT_TYPE.as_str(), "text/event-stream"), ("x-accel-buffering", "no")];
    Ok((head, body).into_response())
}

/// The next text to send, and whether more may follow.
async fn next_messages(
    subscription: &mut Subscription,
    budget: &Arc<Budget>,
    stopping: &mut watch::Receiver<bool>,
) -> Option<(Bytes, bool)> {
    let mut turn = None;
    let next = async {
        if subscription.is_behind() {
            let (_, limit) = turn.insert(budget.page_turn(Query::default().limit).await);
            subscription.set_limit(*limit);
            if let Some(events) = subscription.ready().await? {
                return Ok(Some(events));
            }
            turn = None;
        }
        subscription.set_limit(MAX_INLINE_EVENTS);
        subscription.next().await
    };
    let next: Result<anyhow::Result<_>, _> = tokio::select! {
        biased;
        next = tokio::time::timeout(KEEP_ALIVE, next) => next,
        _ = stopping.wait_for(|&stopping| stopping) => return None,
    };
    Some(match next {
        Err(_quiet) => (": keep-alive\n\n".into(), true),
        Ok(Ok(Some(events))) if events.len() <= MAX_INLINE_EVENTS => {
            (budget.charge(messages(&events)), true)
        }
        Ok(Ok(Some(events))) => (
            budget.charge(tokio::task::spawn_blocking(move || messages(&events)).await.ok()?),
            true,
        ),
        Ok(Ok(None)) => ("event: end\ndata: {}\n\n".into(), false),
        Ok(Err(error)) => {
            let problem = serde_json::json!(Problem::from(error));
            (format!("event: problem\ndata: {problem}\n\n").into(), false)
        }
    })
}

fn messages(events: &[Event]) -> Vec<u8> {
    let mut text = Vec::with_capacity(events.len() * 400);
    for event in events {
        // JSON has no raw line break, so an agent's text cannot start a message of its own.
        let _ = write!(text, "id: {}\ndata: ", event.seq);
        serde_json::to_writer(&mut text, event).expect("an event is plain data");
        text.extend_from_slice(b"\n\n");
    }
    text
}

/// List the agent's commands, with what each did
#[utoipa::path(get, path = "/v1/sessions/{id}/commands", tag = "events", params(SessionPath),
    responses((status = 200, description = "In the order they started", body = CommandList)))]
pub async fn list_commands(
    State(app): State<Arc<App>>,
    Extension(caller): Extension<Caller>,
    SessionKey(key): SessionKey,
) -> Result<Response, Problem> {
    app.sync(Some(&key)).await?;
    app.answer(Work::Scan, move |app| {
        let id = app.find(caller, &key)?.id;
        let mut commands = Commands::default();
        app.journal.each_event(&id, &mut 0, |event| commands.feed(event))?;
        Ok(commands.finish())
    })
    .await
}

/// Wait until all that has happened is in the record and in the metrics
#[utoipa::path(post, path = "/v1/sync", tag = "events",
    params(("session" = Option<String>, Query, description = "Wait only for the session with this id or name")),
    responses((status = 200, description = "It is", body = Synced)))]
pub async fn sync(
    State(app): State<Arc<App>>,
    mut given: Parameters,
) -> Result<Json<Synced>, Problem> {
    app.sync(given.text("session")?.as_deref()).await?;
    Ok(Json(Synced { seq: app.journal.last_seq() }))
}

/// As `POST /v1/sync`, for a token that may only read
#[utoipa::path(get, path = "/v1/sync", tag = "events",
    params(("session" = Option<String>, Query, description = "Wait only for the session with this id or name")),
    responses((status = 200, description = "It is", body = Synced)))]
pub async fn read_sync(app: State<Arc<App>>, given: Parameters) -> Result<Json<Synced>, Problem> {
    sync(app, given).await
}
