//! Who is asking.

use super::peer_groups::PeerGroups;
use super::{App, Problem};
use crate::service::Caller;
use anyhow::{Context, Result, ensure};
use axum::extract::{Request, State};
use axum::http::{HeaderName, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use fence_cli::client::read_token;
use fence_policy::host::open_to_read;
use sha2::{Digest, Sha256};
use std::io::{ErrorKind, Write};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use subtle::ConstantTimeEq;

const SCRAPED: [&str; 3] = ["/metrics", "/healthz", "/readyz"];

/// What is known of a connection before its first request.
#[derive(Clone)]
pub enum Peer {
    Local(Caller, PeerGroups),
    /// On the unix socket, but inside a session.
    Confined,
    /// On TCP. The flag is set once it has shown the token.
    Remote(Arc<AtomicBool>),
    /// On the listener for metrics.
    Scraper,
}

/// Whether a request's token may only read.
#[derive(Clone, Copy)]
pub struct IsReader(pub bool);

/// Gives each request under `/v1` its [`Caller`], or refuses it.
pub async fn guard(
    State(app): State<Arc<App>>,
    mut request: Request,
    next: Next,
) -> Result<Response, Problem> {
    let is_private = request.uri().path().starts_with("/v1");
    let mut is_reader = false;
    let caller = match request.extensions().get::<Peer>() {
        Some(Peer::Local(caller, groups)) => Some((*caller, groups.clone())),
        Some(Peer::Remote(_)) if !is_private => None,
        Some(Peer::Remote(trusted)) => {
            is_reader =
                check_token(&request, app.read_token.as_deref().unwrap_or_default()).is_ok();
            if !is_reader {
                check_token(&request, &app.token)?;
            } else if ![Method::GET, Method::HEAD].contains(request.method()) {
                return Err(Problem::new(StatusCode::FORBIDDEN, "this token may only read"));
            }
            trusted.store(true, Ordering::Relaxed);
            Some((Caller::ROOT, PeerGroups::default()))
        }
        Some(Peer::Scraper) if SCRAPED.contains(&request.uri().path()) => None,
        Some(Peer::Scraper) => {
            return Err(Problem::new(
                StatusCode::NOT_FOUND,
                format!("this port serves only {}", SCRAPED.join(", ")),
            ));
        }
        Some(Peer::Confined) | None => {
            let why = "the caller is inside a fence session, or cannot be shown to be outside";
            return Err(Problem::new(StatusCode::FORBIDDEN, why));
        }
    };
    if let Some((caller, groups)) = caller {
        request.extensions_mut().insert(caller);
        request.extensions_mut().insert(groups);
        request.extensions_mut().insert(IsReader(is_reader));
    }
    let mut response = next.run(request).await;
    let headers = response.headers_mut();
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    headers.entry(header::CACHE_CONTROL).or_insert(HeaderValue::from_static("no-store"));
    headers.extend(
        is_reader
            .then(|| (HeaderName::from_static("fence-access"), HeaderValue::from_static("read"))),
    );
    Ok(response)
}

fn check_token(request: &Request, token: &str) -> Result<(), Problem> {
    let shown = request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
    let shown = shown.and_then(|value| value.split_once(' '));
    let refusal = match shown.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")) {
        // Digests have one length, so the time taken says nothing of the token's.
        Some((_, shown))
            if !token.is_empty()
                && bool::from(Sha256::digest(shown.trim())[..].ct_eq(&Sha256::digest(token))) =>
        {
            return Ok(());
        }
        Some(_) => "the token is wrong",
        None => "send the daemon's token as `Authorization: Bearer TOKEN`",
    };
    Err(Problem::new(StatusCode::UNAUTHORIZED, refusal))
}

/// Reads the token, first making a random one that only its owner can read if there is no file.
pub fn load_or_create_token(path: impl AsRef<Path>) -> Result<String> {
    let path = path.as_ref();
    let token = match open_to_read(path).map(|opened| opened.file) {
        Err(error) if error.kind() == ErrorKind::NotFound => create_token(path),
        opened => opened.map_err(anyhow::Error::from).and_then(read_token),
    };
    token.with_context(|| format!("cannot use the token file {}", path.display()))
}

fn create_token(path: &Path) -> Result<String> {
    let mut random = [0u8; 32];
    let filled = rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty())?;
    ensure!(filled == random.len(), "the kernel gave too few random bytes");
    let token: String = random.iter().map(|byte| format!("{byte:02x}")).collect();
    let folder = path.parent().filter(|folder| folder != &"").unwrap_or(Path::new("."));
    std::fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    writeln!(file, "{token}")?;
    file.persist_noclobber(path)?;
    Ok(token)
}
