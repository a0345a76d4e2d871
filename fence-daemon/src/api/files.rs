//! The routes that move files and folders into and out of a session.

use super::access::IsReader;
use super::extract::{Parameters, SessionKey};
use super::sessions::SessionPath;
use super::upload::{self, Content};
use super::{App, Problem, own_thread};
use crate::service::Caller;
use crate::sessions::Transferring;
use axum::Json;
use axum::body::Body;
use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use axum::response::Response;
use fence_model::exit_status::NOT_STARTED;
use fence_model::{ExecReply, Uploaded, escape, result_name};
use fence_sandbox::transfer::{Kind, Opened, Transfer};
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::unix::pipe::Receiver;
use utoipa::IntoParams;

const PIECE_BYTES: usize = 64 << 10;
const MAX_OPENED_BYTES: u64 = 1 << 20;
/// Proxies allow a few KiB of headers.
const MAX_NAMES_BYTES: usize = 2048;

#[derive(IntoParams)]
#[into_params(parameter_in = Query)]
struct Place {
    /// As the session sees it. A relative one starts at the work folder, and `~` is its home.
    path: String,
    /// A name or uid, as for a call.
    user: Option<String>,
}

/// What the four routes share.
pub struct Request {
    app: Arc<App>,
    caller: Caller,
    key: String,
    place: Place,
    given: Parameters,
}

impl FromRequestParts<Arc<App>> for Request {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<App>) -> Result<Self, Problem> {
        let app = app.clone();
        let Some((&caller, IsReader(false))) = parts.extensions.get().zip(parts.extensions.get())
        else {
            let why =
                "this token may only read the record, and to read a file is an act of the session";
            return Err(Problem::new(StatusCode::FORBIDDEN, why));
        };
        let SessionKey(key) = SessionKey::from_request_parts(parts, &app).await?;
        let mut given = Parameters::from_request_parts(parts, &app).await?;
        let path = given.text("path")?.ok_or_else(|| Problem::bad_request("give a `path`"))?;
        Ok(Self { place: Place { path, user: given.text("user")? }, app, caller, key, given })
    }
}

/// A transfer whose path is open.
struct Open {
    transferring: Transferring,
    opened: Opened,
    stdout: BufReader<Receiver>,
}

impl Request {
    /// Also gives the pipe for an upload.
    async fn open(self, kind: Kind) -> Result<(Open, OwnedFd), Problem> {
        let Self { app, caller, key, place: Place { path, user }, given } = self;
        given.finish()?;
        let start = move || Ok(app.calls(caller, &key)?.transfer(Transfer { path, kind }, user)?);
        let (transferring, stdin, stdout) = own_thread::run("files", start).await?;
        let mut stdout =
            BufReader::new(Receiver::from_owned_fd(stdout).map_err(anyhow::Error::from)?);
        let mut line = Vec::new();
        let _ = (&mut stdout).take(MAX_OPENED_BYTES).read_until(b'\n', &mut line).await;
        match serde_json::from_slice(&line) {
            Ok(opened) => Ok((Open { transferring, opened, stdout }, stdin)),
            Err(error) => {
                drop((stdin, stdout));
                Err(finish(transferring)
                    .await
                    .err()
                    .unwrap_or_else(|| anyhow::anyhow!(error).into()))
            }
        }
    }

    async fn download(self, kind: Kind, media_type: &str) -> Result<Response, Problem> {
        let (open, _) = self.open(kind).await?;
        let Opened { length, size, mode, omitted, omitted_names } = &open.opened;
        let head = Response::builder().header(header::CONTENT_TYPE, media_type);
        let head = head.header("fence-call", open.transferring.call());
        let head = match length {
            Some(length) => head
                .header(header::CONTENT_LENGTH, *length)
                .header("fence-size", *size)
                .header("fence-mode", format!("{mode:o}")),
            None => {
                let mut names: Vec<_> = omitted_names.iter().map(|name| escape(name)).collect();
                while names.join(",").len() > MAX_NAMES_BYTES {
                    names.pop();
                }
                head.header("fence-omitted", *omitted)
                    .header("fence-omitted-names", names.join(","))
            }
        };
        let pieces = futures_util::stream::try_unfold(Some(open), next_piece);
        Ok(head.body(Body::from_stream(pieces)).map_err(anyhow::Error::from)?)
    }

    async fn upload(self, kind: Kind, mut body: Body) -> Result<Json<Uploaded>, Problem> {
        let send = async {
            let (Open { transferring, mut stdout, .. }, stdin) = self.open(kind).await?;
            let sent = upload::pump(&mut body, stdin, Content::File).await;
            let _ = stdout.read(&mut [0]).await;
            let finished = finish(transferring).await;
            let (bytes, reply) = (sent?.unwrap_or_default(), finished?);
            let ExecReply { call, violations, notices, conclusion, .. } = reply;
            Ok(Json(Uploaded { call, bytes, violations, notices, conclusion }))
        };
        let sent = send.await;
        sent.inspect_err(|_| upload::discard(body))
    }
}

/// An error breaks the answer off, so that it cannot pass for a whole one.
async fn next_piece(open: Option<Open>) -> io::Result<Option<(Vec<u8>, Option<Open>)>> {
    let Some(mut open) = open else { return Ok(None) };
    let mut piece = Vec::with_capacity(PIECE_BYTES);
    let length = open.stdout.read_buf(&mut piece).await? as u64;
    open.opened.length = open.opened.length.map(|left| left.saturating_sub(length));
    if length > 0 && open.opened.length != Some(0) {
        return Ok(Some((piece, Some(open))));
    }
    // The last piece waits for this, so that a client which has it all finds it in the record.
    finish(open.transferring).await.map_err(|problem| io::Error::other(problem.detail))?;
    Ok(Some((piece, None)))
}

async fn finish(transferring: Transferring) -> Result<ExecReply, Problem> {
    match own_thread::run("files", move || Ok(transferring.finish()?)).await? {
        (reply, _) if reply.exit_code == 0 => Ok(reply),
        (reply, failure) => Err(problem_of(reply, failure)),
    }
}

fn problem_of(reply: ExecReply, failure: Option<(i32, String)>) -> Problem {
    let (errno, why) = failure.unzip();
    let status = match errno {
        _ if !reply.violations.is_empty() => StatusCode::FORBIDDEN,
        Some(libc::EACCES | libc::EPERM | libc::EROFS) => StatusCode::FORBIDDEN,
        Some(libc::ENOENT) => StatusCode::NOT_FOUND,
        Some(libc::EISDIR | libc::ENOTDIR | libc::EEXIST | libc::EBUSY | libc::ETXTBSY) => {
            StatusCode::CONFLICT
        }
        Some(libc::ENOSPC | libc::EDQUOT | libc::EFBIG) => StatusCode::INSUFFICIENT_STORAGE,
        Some(libc::EINVAL | libc::ELOOP | libc::ENAMETOOLONG | libc::ENXIO) => {
            StatusCode::BAD_REQUEST
        }
        Some(_) => StatusCode::SERVICE_UNAVAILABLE,
        None if reply.exit_code == NOT_STARTED => StatusCode::BAD_REQUEST,
        None => StatusCode::CONFLICT,
    };
    let mut lines: Vec<_> = why.into_iter().chain(reply.notices).collect();
    if lines.is_empty() {
        lines.push(format!("the transfer was killed, with status {}", reply.exit_code));
    }
    let mut problem = Problem::new(status, lines.join("\n"));
    (problem.errno, problem.violations) = (errno.map(result_name), reply.violations);
    problem
}

/// Read a file, as the session's user and under its policy
#[utoipa::path(get, path = "/v1/sessions/{id}/files", tag = "files",
    params(SessionPath, Place,
        ("offset" = Option<u64>, Query, description = "The first byte to give"),
        ("length" = Option<u64>, Query, description = "The most bytes to give"),
    ),
    responses((status = 200, description = "Its bytes",
        content_type = "application/octet-stream", body = String,
        headers(
            ("fence-call" = u32, description = "The `call` of its events"),
            ("fence-size" = u64, description = "Of the whole file"),
            ("fence-mode" = String, description = "In octal"),
        ))))]
pub async fn get_file(mut request: Request) -> Result<Response, Problem> {
    let offset = request.given.number("offset")?.unwrap_or(0);
    let length = request.given.number("length")?;
    request.download(Kind::GetFile { offset, length }, "application/octet-stream").await
}

/// Write a file, whole or not at all, and make the folders above it
#[utoipa::path(put, path = "/v1/sessions/{id}/files", tag = "files",
    params(SessionPath, Place,
        ("mode" = Option<String>, Query, description = "In octal. By default a file keeps its own, and a new one gets 644"),
    ),
    request_body(content = String, content_type = "application/octet-stream"),
    responses((status = 200, description = "It is in place", body = Uploaded)))]
pub async fn put_file(mut request: Request, body: Body) -> Result<Json<Uploaded>, Problem> {
    let parse = |text: String| {
        let mode = u32::from_str_radix(&text, 8).ok().filter(|mode| *mode <= 0o777);
        mode.ok_or_else(|| {
            Problem::bad_request(format!("`mode` is `{text}`, and not octal up to 777"))
        })
    };
    let mode = request.given.text("mode")?.map(parse).transpose()?;
    request.upload(Kind::PutFile { mode }, body).await
}

/// Read a folder's content, as a tar archive
///
/// Whatever the policy or the user may not read is left out, and is no violation.
#[utoipa::path(get, path = "/v1/sessions/{id}/archive", tag = "files", params(SessionPath, Place),
    responses((status = 200, description = "The archive", content_type = "application/x-tar",
        body = String,
        headers(
            ("fence-call" = u32, description = "The `call` of its events"),
            ("fence-omitted" = u64, description = "How many entries are left out"),
            ("fence-omitted-names" = String, description = "The first few, percent-encoded, with commas"),
        ))))]
pub async fn get_folder(request: Request) -> Result<Response, Problem> {
    request.download(Kind::GetFolder, "application/x-tar").await
}

/// Unpack a tar archive into a folder, which is made if it is missing
#[utoipa::path(put, path = "/v1/sessions/{id}/archive", tag = "files", params(SessionPath, Place),
    request_body(content = String, content_type = "application/octet-stream"),
    responses((status = 200, description = "All of it is in place", body = Uploaded)))]
pub async fn put_folder(request: Request, body: Body) -> Result<Json<Uploaded>, Problem> {
    request.upload(Kind::PutFolder, body).await
}
