//! The settings for what reaches other machines: TLS, the metrics and OTLP.

use super::{address, duration, path};
use hyper::Uri;
use hyper::header::{HeaderMap, HeaderName, HeaderValue};
use serde::{Deserialize, Deserializer, de::Error as _};
use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

const MAX_METRIC_LABELS: usize = 8;

/// Files in PEM.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TlsConfig {
    /// The daemon's certificate, then any that lead to the authority.
    #[serde(deserialize_with = "path")]
    pub cert: PathBuf,
    #[serde(deserialize_with = "path")]
    pub key: PathBuf,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct MetricsConfig {
    /// Serves the metrics and the health routes alone.
    #[serde(deserialize_with = "address")]
    pub listen: Option<SocketAddr>,
    /// The session labels that become labels of series.
    #[serde(deserialize_with = "label_keys")]
    pub labels: Vec<String>,
    /// Each live or lately ended session has series.
    pub sessions: bool,
    /// Where a browser finds the live page, if not at `listen`.
    #[serde(deserialize_with = "some_url")]
    pub page_url: Option<Uri>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct OtlpConfig {
    #[serde(deserialize_with = "url")]
    pub endpoint: Uri,
    #[serde(default, deserialize_with = "headers")]
    pub headers: HeaderMap,
    pub ca_file: Option<PathBuf>,
    /// This daemon's `host.name`; by default the machine's.
    pub host: Option<String>,
    /// Older events are not sent.
    #[serde(default, deserialize_with = "some_duration")]
    pub max_age: Option<Duration>,
}

/// The name that a session label has on a series.
pub fn metric_label(key: &str) -> String {
    format!("label_{}", key.replace(|it: char| !it.is_ascii_alphanumeric(), "_"))
}

fn label_keys<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    let (keys, mut names) = (Vec::<String>::deserialize(from)?, BTreeSet::new());
    let why = match keys.iter().find(|key| key.is_empty() || !names.insert(metric_label(key))) {
        Some(key) if key.is_empty() => "a label's key cannot be empty".into(),
        Some(key) => format!("two labels would both be `{}`", metric_label(key)),
        None if keys.len() > MAX_METRIC_LABELS => {
            format!("the metrics can have {MAX_METRIC_LABELS} labels at most")
        }
        None => return Ok(keys),
    };
    Err(D::Error::custom(why))
}

fn url<'de, D: Deserializer<'de>>(from: D) -> Result<Uri, D::Error> {
    fence_cli::client::parse_url(&String::deserialize(from)?).map_err(D::Error::custom)
}

fn some_url<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Uri>, D::Error> {
    url(from).map(Some)
}

fn some_duration<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Duration>, D::Error> {
    duration(from).map(Some)
}

/// The error does not repeat a value, which may be a secret.
fn headers<'de, D: Deserializer<'de>>(from: D) -> Result<HeaderMap, D::Error> {
    let header = |(name, value): (String, String)| {
        let both = HeaderName::try_from(&name).ok().zip(HeaderValue::try_from(value).ok());
        both.ok_or_else(|| D::Error::custom(format!("`{name}` or its value cannot be in a header")))
    };
    BTreeMap::deserialize(from)?.into_iter().map(header).collect()
}
