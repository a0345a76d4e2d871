//! The routes that run commands in a session.

use super::extract::{Body, CallKey, Parameters, SessionKey};
use super::sessions::SessionPath;
use super::upload::{self, Content};
use super::{App, Problem, blocking, own_thread};
use crate::service::{Caller, Refusal};
use crate::sessions::Calls;
use anyhow::Context;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use fence_model::{CallList, CallState, ExecReply, ExecRequest};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;
use utoipa::IntoParams;

const MAX_WAIT: Duration = Duration::from_secs(24 * 3600);
const CANCEL_TIME: Duration = Duration::from_secs(10);

#[derive(IntoParams)]
#[into_params(parameter_in = Path)]
#[expect(dead_code, reason = "it only describes the path in the OpenAPI document")]
pub struct CallPath {
    /// The session's id or name.
    id: String,
    /// The call's number.
    n: u32,
}

/// Pauses between looks at a call's files: short while things happen, and longer while none do.
#[derive(Default)]
pub struct Pacer(Duration);

impl Pacer {
    pub async fn pause(&mut self) {
        self.0 = (2 * self.0).clamp(Duration::from_millis(1), Duration::from_millis(40));
        tokio::time::sleep(self.0).await;
    }
}

async fn await_end(calls: &Calls, number: u32) -> Result<(), Problem> {
    let mut pacer = Pacer::default();
    loop {
        let calls = calls.clone();
        if blocking(move || Ok(calls.has_ended(number)?)).await? {
            return Ok(());
        }
        pacer.pause().await;
    }
}

impl App {
    /// Blocks.
    pub(super) fn calls(&self, caller: Caller, key: &str) -> Result<Calls, Problem> {
        let session = self.find_to_end(caller, key)?;
        let registry = self.registry.clone().context("these sessions take no such call")?;
        Ok(Calls::new(registry, session)?)
    }

    /// The call's state, once it has ended or `patience` has passed.
    async fn await_call(
        self: Arc<Self>,
        calls: Calls,
        number: u32,
        patience: Duration,
    ) -> Result<Response, Problem> {
        let mut stopping = self.stopping.clone();
        tokio::select! {
            ended = await_end(&calls, number) => ended?,
            () = tokio::time::sleep(patience) => {}
            _ = stopping.wait_for(|&stopping| stopping) => {}
        }
        own_thread::run("call", move || self.budget.json(&calls.state(number)?)).await
    }
}

/// Run one command in a session, and wait for it
#[utoipa::path(post, path = "/v1/sessions/{id}/exec", tag = "calls", params(SessionPath),
    request_body = ExecRequest,
    responses((status = 200, description = "The command has ended", body = ExecReply)))]
pub async fn exec(
    State(app): State<Arc<App>>,
    Extension(caller): Extension<Caller>,
    SessionKey(key): SessionKey,
    Body(request): Body<ExecRequest>,
) -> Result<Response, Problem> {
    // A client that hangs up has this future dropped, which closes the pipe.
    let tie = request.tied.then(std::io::pipe).transpose().map_err(anyhow::Error::from)?;
    let (cancelled, _wanted) = tie.unzip();
    let run = move || {
        let cancelled = cancelled.as_ref().map(AsFd::as_fd);
        app.budget.json(&match app.registry {
            Some(_) => app.calls(caller, &key)?.exec(request, cancelled)?,
            None => app.sessions.exec(&app.find_live(caller, &key)?.id, request)?,
        })
    };
    own_thread::run_soon("exec", run).await
}

/// Start one command in the background
///
/// It outlives the request, and a restart of the daemon.
#[utoipa::path(post, path = "/v1/sessions/{id}/calls", tag = "calls", params(SessionPath),
    request_body = ExecRequest,
    responses((status = 201, description = "It has started", body = CallState)))]
pub async fn start_call(
    State(app): State<Arc<App>>,
    Extension(caller): Extension<Caller>,
    SessionKey(key): SessionKey,
    Body(request): Body<ExecRequest>,
) -> Result<(StatusCode, Json<CallState>), Problem> {
    let call =
        own_thread::run("call", move || Ok(app.calls(caller, &key)?.start(request)?)).await?;
    Ok((StatusCode::CREATED, Json(CallState::running(call))))
}

/// List a session's background calls
#[utoipa::path(get, path = "/v1/sessions/{id}/calls", tag = "calls", params(SessionPath),
    responses((status = 200, description = "Their numbers", body = CallList)))]
pub async fn list_calls(
    State(app): State<Arc<App>>,
    Extension(caller): Extension<Caller>,
    SessionKey(key): SessionKey,
) -> Result<Json<CallList>, Problem> {
    blocking(move || Ok(Json(app.calls(caller, &key)?.list()?))).await
}

/// Read a background call's result
#[utoipa::path(get, path = "/v1/sessions/{id}/calls/{n}", tag = "calls",
    params(CallPath,
        ("wait" = Option<String>, Query, description = "How long to wait for its end, such as `30s`")),
    responses((status = 200, description = "Its result, or that it is running", body = CallState)))]
pub async fn get_call(
    State(app): State<Arc<App>>,
    Extension(caller): Extension<Caller>,
    CallKey(key, number): CallKey,
    mut given: Parameters,
) -> Result<Response, Problem> {
    let parse = |text: String| {
        let time = humantime::parse_duration(&text).ok().filter(|time| *time <= MAX_WAIT);
        time.ok_or_else(|| {
            Problem::bad_request(format!("`wait` is `{text}`, and not a time up to 24h"))
        })
    };
    let patience = given.text("wait")?.map(parse).transpose()?.unwrap_or_default();
    given.finish()?;
    let finder = app.clone();
    app.await_call(blocking(move || finder.calls(caller, &key)).await?, number, patience).await
}

/// Kill a call and all that it started
///
/// The session goes on. A call that has ended already is left as it is.
#[utoipa::path(delete, path = "/v1/sessions/{id}/calls/{n}", tag = "calls", params(CallPath),
    responses(
        (status = 200, description = "A background call's result", body = CallState),
        (status = 202, description = "It was not in the background, so its own caller gets the result",
            body = CallState)))]
pub async fn cancel_call(
    State(app): State<Arc<App>>,
    Extension(caller): Extension<Caller>,
    CallKey(key, number): CallKey,
) -> Result<Response, Problem> {
    let finder = app.clone();
    let cancel = move || {
        let calls = finder.calls(caller, &key)?;
        match (calls.cancel(number), calls.has_ended(number)) {
            (Ok(()), Err(Refusal::NotFound(_))) => Ok(None),
            (Ok(()), Ok(_)) | (_, Ok(true)) => Ok(Some(calls)),
            (Err(refusal), _) | (_, Err(refusal)) => Err(refusal.into()),
        }
    };
    match own_thread::run("call", cancel).await? {
        Some(calls) => app.await_call(calls, number, CANCEL_TIME).await,
        None => Ok((StatusCode::ACCEPTED, Json(CallState::running(number))).into_response()),
    }
}

/// Write to the stdin of a call that was started with `open_stdin`
#[utoipa::path(put, path = "/v1/sessions/{id}/calls/{n}/stdin", tag = "calls",
    params(CallPath,
        ("close" = Option<bool>, Query, description = "Whether the input ends with this body; by default it does")),
    request_body(content = String, content_type = "application/octet-stream"),
    responses((status = 204, description = "All of it is in the command's pipe")))]
pub async fn write_stdin(
    State(app): State<Arc<App>>,
    Extension(caller): Extension<Caller>,
    CallKey(key, number): CallKey,
    mut given: Parameters,
    mut body: axum::body::Body,
) -> Result<StatusCode, Problem> {
    let write = async {
        let closes = given.flag("close")?.unwrap_or(true);
        given.finish()?;
        let open = move || app.calls(caller, &key).and_then(|it| Ok((it.input(number)?, it)));
        let (pipe, calls) = own_thread::run("call", open).await?;
        // A job that it leaves behind may hold the pipe, and never read it.
        let sent = tokio::select! {
            biased;
            sent = upload::pump(&mut body, pipe, Content::Input) => sent?,
            ended = await_end(&calls, number) => ended.map(|()| None)?,
        };
        if sent.is_none() {
            return Err(
                Refusal::Conflict(format!("call {number} no longer reads its stdin")).into()
            );
        } else if closes {
            own_thread::run("call", move || Ok(calls.close_input(number)?)).await?;
        }
        Ok(StatusCode::NO_CONTENT)
    };
    let written = write.await;
    written.inspect_err(|_| upload::discard(body))
}
