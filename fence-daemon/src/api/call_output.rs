//! A background call's output, as it comes.

use super::access::IsReader;
use super::calls::{CallPath, Pacer};
use super::extract::{CallKey, Parameters};
use super::{App, Problem, blocking};
use crate::service::Caller;
use crate::sessions::Output;
use axum::Extension;
use axum::body::Body;
use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use fence_sandbox::excerpt::gap;
use serde::{Deserialize, Serialize};
use serde_json::json;
use std::io;
use std::sync::Arc;
use tokio::sync::watch;
use utoipa::ToSchema;

const PIECE_BYTES: usize = 192 << 10;
const MAX_OFFSET: u64 = 1 << 62;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum Stream {
    Stdout,
    Stderr,
}

#[derive(Clone, Copy, PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum Format {
    Raw,
    Json,
}

/// Follow a background call's output
///
/// It runs from the start to the call's end. `raw` gives the bytes alone. `json` gives a line for
/// each piece, with its `stream`, its `offset` and its `data` in base64, and then `{"ended": true}`.
#[utoipa::path(get, path = "/v1/sessions/{id}/calls/{n}/output", tag = "calls",
    params(CallPath,
        ("stream" = inline(Option<Stream>), Query, description = "By default both"),
        ("format" = inline(Option<Format>), Query, description = "By default `raw`"),
        ("stdout_from" = Option<u64>, Query, description = "The offset at which to resume"),
        ("stderr_from" = Option<u64>, Query),
    ),
    responses((status = 200, description = "The output",
        content((String = "application/octet-stream"), (String = "application/x-ndjson")))))]
pub async fn stream_output(
    State(app): State<Arc<App>>,
    Extension(caller): Extension<Caller>,
    Extension(IsReader(is_reader)): Extension<IsReader>,
    CallKey(key, number): CallKey,
    mut given: Parameters,
) -> Result<Response, Problem> {
    let (only, format) = (given.word("stream")?, given.word("format")?.unwrap_or(Format::Raw));
    let mut offset = |stream: Stream, name| {
        let offset = given.number(name)?.unwrap_or(0).min(MAX_OFFSET);
        Ok::<_, Problem>(only.is_none_or(|only: Stream| only == stream).then_some(offset))
    };
    let offsets = [offset(Stream::Stdout, "stdout_from")?, offset(Stream::Stderr, "stderr_from")?];
    given.finish()?;
    let stopping = app.stopping.clone();
    // To hold up a command would be more than reading.
    let open = move || Ok(app.calls(caller, &key)?.output(number, offsets, !is_reader)?);
    let pieces = futures_util::stream::try_unfold(Some(blocking(open).await?), move |output| {
        next_piece(output, format, stopping.clone())
    });
    let media_type = match format {
        Format::Raw => "application/octet-stream",
        Format::Json => "application/x-ndjson",
    };
    let head = [(header::CONTENT_TYPE.as_str(), media_type), ("x-accel-buffering", "no")];
    Ok((head, Body::from_stream(pieces)).into_response())
}

/// An error breaks the answer off, so that it cannot pass for a whole one.
async fn next_piece(
    output: Option<Output>,
    format: Format,
    stopping: watch::Receiver<bool>,
) -> io::Result<Option<(Vec<u8>, Option<Output>)>> {
    let Some(mut output) = output else { return Ok(None) };
    let mut pacer = Pacer::default();
    while !*stopping.borrow() {
        let look =
            move || io::Result::Ok((output.has_ended()?, read(&mut output, format)?, output));
        let (had_ended, piece);
        (had_ended, piece, output) = tokio::task::spawn_blocking(look).await??;
        match (piece.is_empty(), format) {
            (false, _) => return Ok(Some((piece, Some(output)))),
            _ if !had_ended => pacer.pause().await,
            (_, Format::Raw) => {
                return output.flaw().map_or(Ok(None), |why| Err(io::Error::other(why)));
            }
            (_, Format::Json) => {
                let mut last = json!({"ended": true});
                output.flaw().into_iter().for_each(|why| last["error"] = why.into());
                return Ok(Some((format!("{last}\n").into(), None)));
            }
        }
    }
    Err(io::Error::other("the daemon is stopping"))
}

fn read(output: &mut Output, format: Format) -> io::Result<Vec<u8>> {
    let mut piece = Vec::new();
    for (stream, reader) in [Stream::Stdout, Stream::Stderr].into_iter().zip(&mut output.readers) {
        let Some(reader) = reader else { continue };
        let expected = reader.offset();
        match (reader.read(PIECE_BYTES)?, format) {
            ((_, bytes), _) if bytes.is_empty() => {}
            ((offset, bytes), Format::Raw) => {
                if offset > expected {
                    piece.extend(gap(offset - expected).bytes());
                }
                piece.extend(bytes);
            }
            ((offset, bytes), Format::Json) => {
                let data = BASE64_STANDARD.encode(bytes);
                serde_json::to_writer(
                    &mut piece,
                    &json!({"stream": stream, "offset": offset, "data": data}),
                )?;
                piece.push(b'\n');
            }
        }
    }
    Ok(piece)
}
