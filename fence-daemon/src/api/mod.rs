//! The HTTP API, on a unix socket and on TCP.

mod access;
mod budget;
mod call_output;
mod calls;
mod connections;
mod ephemeral;
mod events;
mod exports;
mod extract;
mod files;
mod grants;
mod health;
mod own_thread;
pub(crate) mod page;
mod peer_groups;
mod problem;
mod remote;
mod sessions;
mod stall;
mod summary;
mod upload;

pub use access::load_or_create_token;
pub use connections::Activity;
pub use fence_model::{SessionDetail, SessionList, Synced};
pub(crate) use remote::{Remote, Tls};

use crate::journal::Journal;
use crate::metrics::Metrics;
use crate::service::Sessions;
use crate::sessions::Registry;
use anyhow::Result;
use axum::Router;
use axum::http::{StatusCode, header};
use axum::response::Response;
use axum::routing::get;
use problem::Problem;
use std::sync::Arc;
use tokio::sync::watch;
use utoipa::OpenApi;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme};
use utoipa::openapi::{self, Content, Ref, RefOr, ResponseBuilder, Schema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

pub struct Server {
    pub journal: Arc<Journal>,
    pub metrics: Arc<Metrics>,
    pub sessions: Arc<dyn Sessions>,
    pub unix: std::os::unix::net::UnixListener,
    pub tcp: Option<std::net::TcpListener>,
    pub token: String,
    pub activity: Arc<Activity>,
}

/// What every handler can reach.
struct App {
    journal: Arc<Journal>,
    metrics: Arc<Metrics>,
    sessions: Arc<dyn Sessions>,
    /// The same sessions, if they are the daemon's own. Others take only a plain `exec`.
    registry: Option<Arc<Registry>>,
    token: String,
    read_token: Option<String>,
    tls: Tls,
    budget: Arc<budget::Budget>,
    relabelling: parking_lot::Mutex<()>,
    turns_on_changes: own_thread::Turns,
    turns_on_grants: own_thread::Turns,
    summaries: summary::Summaries,
    stopping: watch::Receiver<bool>,
}

/// Serves until `shutdown`, then gives requests in progress a moment to finish.
pub async fn serve(server: Server, shutdown: impl Future) -> Result<()> {
    serve_with(server, Remote::default(), None, shutdown).await
}

pub(crate) async fn serve_with(
    server: Server,
    remote: Remote,
    registry: Option<Arc<Registry>>,
    shutdown: impl Future,
) -> Result<()> {
    let Server { journal, metrics, sessions, unix, tcp, token, activity } = server;
    let (stop, stopping) = watch::channel(false);
    let app = Arc::new(App {
        journal,
        metrics,
        sessions,
        registry,
        token,
        read_token: remote.read_token,
        tls: remote.tls,
        budget: Arc::default(),
        relabelling: ().into(),
        turns_on_changes: own_thread::Turns::default(),
        turns_on_grants: own_thread::Turns::default(),
        summaries: Default::default(),
        stopping,
    });
    let acceptor = connections::Acceptor::new(app.clone(), router(app), activity);
    acceptor.run(unix, [tcp, remote.metrics], shutdown, stop).await
}

#[derive(OpenApi)]
#[openapi(
    info(title = "fence", description = "Start, drive and watch confined agent sessions."),
    components(schemas(Problem, fence_model::Conclusion))
)]
struct Document;

fn router(app: Arc<App>) -> Router {
    let (router, document) = OpenApiRouter::with_openapi(Document::openapi())
        .routes(routes!(health::metrics))
        .routes(routes!(health::healthz))
        .routes(routes!(health::readyz))
        .routes(routes!(sessions::list_sessions, sessions::create_session))
        .routes(routes!(sessions::get_session, sessions::relabel, sessions::delete_session))
        .routes(routes!(calls::exec))
        .routes(routes!(calls::start_call, calls::list_calls))
        .routes(routes!(calls::get_call, calls::cancel_call))
        .routes(routes!(calls::write_stdin))
        .routes(routes!(call_output::stream_output))
        .routes(routes!(files::get_file, files::put_file))
        .routes(routes!(files::get_folder, files::put_folder))
        .routes(routes!(grants::create_grant, grants::list_grants))
        .routes(routes!(grants::withdraw_grant))
        .routes(routes!(sessions::freeze))
        .routes(routes!(sessions::thaw))
        .routes(routes!(sessions::kill))
        .routes(routes!(sessions::stop))
        .routes(routes!(ephemeral::diff))
        .routes(routes!(ephemeral::apply))
        .routes(routes!(ephemeral::discard))
        .routes(routes!(events::list_commands))
        .routes(routes!(summary::get_summary))
        .routes(routes!(summary::get_report))
        .routes(routes!(events::list_events))
        .routes(routes!(events::stream_events))
        .routes(routes!(events::sync, events::read_sync))
        .routes(routes!(exports::list_exports))
        .split_for_parts();
    let document =
        with_common_parts(with_conclusion(document)).to_json().expect("the document is plain data");
    let document = ([(header::CONTENT_TYPE, "application/json")], bytes::Bytes::from(document));
    router
        .route("/openapi.json", get(|| async { document }))
        .with_state(app.clone())
        .merge(page::routes())
        .fallback(|| async {
            Problem::new(StatusCode::NOT_FOUND, "no such route; /openapi.json lists them")
        })
        .method_not_allowed_fallback(|| async {
            Problem::new(StatusCode::METHOD_NOT_ALLOWED, "this route does not take that method")
        })
        .layer(axum::middleware::from_fn_with_state(app, access::guard))
}

/// A session's `conclusion` is not one of its fields, so its derived schema lacks it.
fn with_conclusion(mut document: openapi::OpenApi) -> openapi::OpenApi {
    let schemas = &mut document.components.get_or_insert_default().schemas;
    if let Some(RefOr::T(Schema::Object(session))) = schemas.get_mut("Session") {
        session.properties.insert("conclusion".into(), Ref::from_schema_name("Conclusion").into());
        session.required.push("conclusion".into());
    }
    document
}

/// Every route can answer with a problem, and those under `/v1` need the token.
fn with_common_parts(mut document: openapi::OpenApi) -> openapi::OpenApi {
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme("token", bearer);
    let problem = ResponseBuilder::new()
        .description("The request was not carried out")
        .content(problem::MEDIA_TYPE, Content::new(Some(Ref::from_schema_name("Problem"))))
        .build();
    for (path, item) in &mut document.paths.paths {
        let operations =
            [&mut item.get, &mut item.post, &mut item.put, &mut item.patch, &mut item.delete];
        for operation in operations.into_iter().flatten() {
            operation.responses.responses.insert("default".into(), problem.clone().into());
            if path.starts_with("/v1/") {
                operation.security = Some(vec![SecurityRequirement::new("token", [""; 0])]);
            }
        }
    }
    document
}

impl App {
    /// Returns once all that has happened can be read: in this session, or else in any.
    async fn sync(&self, session: Option<&str>) -> Result<(), Problem> {
        let (sessions, key) = (self.sessions.clone(), session.map(str::to_owned));
        blocking(move || {
            key.map_or_else(|| sessions.sync(), |key| sessions.sync_session(&key));
            Ok(())
        })
        .await
    }

    /// Answers with what `work` gives, which may be large.
    async fn answer<T: serde::Serialize>(
        self: &Arc<Self>,
        kind: budget::Work,
        work: impl FnOnce(&Self) -> Result<T, Problem> + Send + 'static,
    ) -> Result<Response, Problem> {
        let app = self.clone();
        self.budget.run(kind, move || app.budget.json(&work(&app)?)).await
    }
}

/// Runs work that may wait, off the threads that serve connections.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Problem> + Send + 'static,
) -> Result<T, Problem> {
    tokio::task::spawn_blocking(work).await.map_err(anyhow::Error::from)?
}
