//! Passing a request's body into a pipe, at the pace at which that is read.

use super::Problem;
use axum::body::Body;
use axum::http::StatusCode;
use fence_sandbox::transfer::frames;
use http_body_util::BodyExt;
use std::os::fd::OwnedFd;
use std::time::Duration;
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe::Sender;

/// How long a client may send nothing, in the middle of a file.
const PAUSE_TIME: Duration = Duration::from_secs(60);
const DISCARD_TIME: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
pub enum Content {
    /// A command's input, which may pause for any time.
    Input,
    /// It goes in [`frames`].
    File,
}

/// Gives the body's size, or `None` if the pipe was closed before its end.
pub async fn pump(
    body: &mut Body,
    pipe: OwnedFd,
    content: Content,
) -> Result<Option<u64>, Problem> {
    let mut pipe = Sender::from_owned_fd(pipe).map_err(anyhow::Error::from)?;
    let patience = if content == Content::File { PAUSE_TIME } else { Duration::MAX };
    let mut total = 0;
    loop {
        let frame = tokio::time::timeout(patience, body.frame()).await.map_err(|_| {
            Problem::new(StatusCode::REQUEST_TIMEOUT, format!("the body paused for {PAUSE_TIME:?}"))
        })?;
        let unreadable = |error| Problem::bad_request(format!("cannot read the body: {error}"));
        let part =
            frame.transpose().map_err(unreadable)?.map(|it| it.into_data().unwrap_or_default());
        if part.as_ref().is_some_and(|part| part.is_empty()) {
            continue;
        }
        let bytes = part.as_deref().unwrap_or_default();
        let header = frames::header(bytes.len() as u32);
        let header = if content == Content::File { &header[..] } else { &[] };
        if pipe.write_all_buf(&mut bytes::Buf::chain(header, bytes)).await.is_err() {
            return Ok(None);
        } else if part.is_none() {
            return Ok(Some(total));
        }
        total += bytes.len() as u64;
    }
}

/// To close with the body unread could discard the answer, so this reads on while that is sent.
pub fn discard(mut body: Body) {
    let read = async move { while let Some(Ok(_)) = body.frame().await {} };
    tokio::spawn(tokio::time::timeout(DISCARD_TIME, read));
}
