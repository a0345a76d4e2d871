//! Reading a request's parts within limits, with a problem for each way that can fail.

use super::Problem;
use axum::extract::{FromRequest, FromRequestParts, Path, Query, Request};
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use http_body_util::BodyExt;
use hyper::body::Body as _;
use serde::de::DeserializeOwned;
use std::str::FromStr;
use std::time::Duration;
use tokio::sync::Semaphore;

const MAX_BODY_BYTES: usize = 8 << 20;
const SMALL_BODY_BYTES: usize = 64 << 10;
/// Larger bodies take turns to arrive.
static LARGE_BODIES: Semaphore = Semaphore::const_new(6);
const BODY_TIME: Duration = Duration::from_secs(10);
const MAX_PARAMETERS: usize = 100;

/// A JSON object.
pub struct Body<T>(pub T);

impl<S: Sync, T: DeserializeOwned> FromRequest<S> for Body<T> {
    type Rejection = Problem;

    async fn from_request(request: Request, _: &S) -> Result<Self, Problem> {
        let media_type = request.headers().get(header::CONTENT_TYPE).map(|value| value.to_str());
        if media_type.is_some_and(|media_type| !media_type.is_ok_and(may_be_json)) {
            let why = "send the body as application/json";
            return Err(Problem::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, why));
        }
        let bytes = read(request.into_body()).await?;
        let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii_start();
        // serde would fill a struct from an array too.
        if !text.starts_with(b"{") {
            return Err(Problem::bad_request("the body must be a JSON object"));
        }
        match axum::Json::from_bytes(text) {
            Ok(axum::Json(value)) => Ok(Self(value)),
            Err(rejection) => Err(Problem::new(rejection.status(), rejection.body_text())),
        }
    }
}

/// `curl -d` calls any body a form. That opens nothing to other sites, which lack the token.
fn may_be_json(header: &str) -> bool {
    let name = header.split(';').next().unwrap_or_default().trim().to_ascii_lowercase();
    matches!(&*name, "application/json" | "application/x-www-form-urlencoded")
        || name.ends_with("+json")
}

async fn read(mut body: axum::body::Body) -> Result<Vec<u8>, Problem> {
    let too_large = || {
        let why = format!("the body is larger than {} MiB", MAX_BODY_BYTES >> 20);
        Problem::new(StatusCode::PAYLOAD_TOO_LARGE, why)
    };
    if body.size_hint().lower() > MAX_BODY_BYTES as u64 {
        return Err(too_large());
    }
    let collect = async {
        let (mut bytes, mut turn) = (Vec::new(), None);
        while let Some(frame) = body.frame().await {
            let unreadable = |error| Problem::bad_request(format!("cannot read the body: {error}"));
            let part = frame.map_err(unreadable)?.into_data().unwrap_or_default();
            match bytes.len() + part.len() {
                length if length > MAX_BODY_BYTES => return Err(too_large()),
                length if length > SMALL_BODY_BYTES && turn.is_none() => {
                    turn = LARGE_BODIES.acquire().await.ok();
                }
                _ => {}
            }
            bytes.extend_from_slice(&part);
        }
        Ok(bytes)
    };
    tokio::time::timeout(BODY_TIME, collect).await.unwrap_or_else(|_| {
        let why = format!("the body did not arrive within {BODY_TIME:?}");
        Err(Problem::new(StatusCode::REQUEST_TIMEOUT, why))
    })
}

/// A session's id or name, from the path.
pub struct SessionKey(pub String);

impl<S: Send + Sync> FromRequestParts<S> for SessionKey {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Problem> {
        let path = Path::from_request_parts(parts, state).await;
        path.map(|Path(key)| Self(key)).map_err(|error| Problem::bad_request(error.body_text()))
    }
}

/// A session's id or name and a call's or a grant's number, from the path.
pub struct CallKey(pub String, pub u32);

impl<S: Send + Sync> FromRequestParts<S> for CallKey {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Problem> {
        let path = Path::<(String, String)>::from_request_parts(parts, state).await;
        let Path((key, call)) = path.map_err(|error| Problem::bad_request(error.body_text()))?;
        Ok(Self(key, number("n", &call)?))
    }
}

/// The query string. A handler takes what it knows, and [`Parameters::finish`] refuses the rest,
/// since a misspelt filter would otherwise select everything.
pub struct Parameters {
    given: Vec<(String, String)>,
    known: Vec<&'static str>,
}

impl<S: Sync> FromRequestParts<S> for Parameters {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Problem> {
        let Query::<Vec<(String, String)>>(mut given) = Query::try_from_uri(&parts.uri)
            .map_err(|error| Problem::bad_request(error.body_text()))?;
        if given.len() > MAX_PARAMETERS {
            return Err(Problem::bad_request(format!("more than {MAX_PARAMETERS} parameters")));
        }
        given.retain(|(_, value)| !value.is_empty());
        Ok(Self { given, known: Vec::new() })
    }
}

impl Parameters {
    pub fn all(&mut self, name: &'static str) -> Vec<String> {
        self.known.push(name);
        self.given.extract_if(.., |(key, _)| key == name).map(|(_, value)| value).collect()
    }

    pub fn text(&mut self, name: &'static str) -> Result<Option<String>, Problem> {
        let mut values = self.all(name);
        if values.len() > 1 {
            return Err(Problem::bad_request(format!("`{name}` is given more than once")));
        }
        Ok(values.pop())
    }

    pub fn number<T: FromStr>(&mut self, name: &'static str) -> Result<Option<T>, Problem> {
        self.text(name)?.map(|text| number(name, &text)).transpose()
    }

    pub fn flag(&mut self, name: &'static str) -> Result<Option<bool>, Problem> {
        let bad = |_| Problem::bad_request(format!("`{name}` must be `true` or `false`"));
        self.text(name)?.map(|text| text.parse().map_err(bad)).transpose()
    }

    pub fn word<T: DeserializeOwned>(&mut self, name: &'static str) -> Result<Option<T>, Problem> {
        self.text(name)?.map(|text| word(name, &text)).transpose()
    }

    /// Repeated, or separated by commas.
    pub fn words<T: DeserializeOwned>(&mut self, name: &'static str) -> Result<Vec<T>, Problem> {
        self.all(name).iter().flat_map(|list| list.split(',')).map(|w| word(name, w)).collect()
    }

    pub fn labels(&mut self) -> Result<Vec<(String, String)>, Problem> {
        let label = |label: String| match label.split_once('=') {
            Some((key, value)) => Ok((key.to_owned(), value.to_owned())),
            None => Err(Problem::bad_request(format!("`label` must be KEY=VALUE, not `{label}`"))),
        };
        self.all("label").into_iter().map(label).collect()
    }

    /// `limit`, lowered to `most`.
    pub fn limit(&mut self, default: usize, most: usize) -> Result<usize, Problem> {
        match self.number("limit")? {
            Some(0) => Err(Problem::bad_request("`limit` must be at least 1")),
            limit => Ok(limit.unwrap_or(default).min(most)),
        }
    }

    pub fn finish(self) -> Result<(), Problem> {
        let Some((name, _)) = self.given.first() else { return Ok(()) };
        let known = self.known.join(", ");
        Err(Problem::bad_request(format!("unknown parameter `{name}`; this route takes {known}")))
    }
}

pub fn number<T: FromStr>(name: &str, text: &str) -> Result<T, Problem> {
    let why = |_| format!("`{name}` must be a whole number within range, not `{text}`");
    text.parse().map_err(why).map_err(Problem::bad_request)
}

fn word<T: DeserializeOwned>(name: &str, text: &str) -> Result<T, Problem> {
    serde_json::from_value(text.into())
        .map_err(|why| Problem::bad_request(format!("`{name}`: {why}")))
}
