//! The `[nats]` table of the daemon's config, which `fencectl events --nats` fills from its options.

use anyhow::{Context, Result, ensure};
use async_nats::ServerAddr;
use fence_model::Verdict;
use serde::{Deserialize, Deserializer, de::Error as _};
use std::path::PathBuf;

/// Where events are published, and which.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NatsConfig {
    #[serde(deserialize_with = "nats_url")]
    pub url: String,
    #[serde(default = "default_stream", deserialize_with = "subject_token")]
    pub stream: String,
    /// The first token of every subject.
    #[serde(default = "default_subject", deserialize_with = "subject_token")]
    pub subject: String,
    /// This daemon's name in subjects; by default the machine's.
    pub host: Option<String>,
    #[serde(default = "all_verdicts")]
    pub verdicts: Vec<Verdict>,
    /// Publish allowed reads too. They are most of the record.
    #[serde(default)]
    pub allowed_reads: bool,
    pub credentials_file: Option<PathBuf>,
    pub token_file: Option<PathBuf>,
    pub ca_file: Option<PathBuf>,
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
}

impl NatsConfig {
    pub fn new(url: impl Into<String>) -> Self {
        Self {
            url: url.into(),
            stream: default_stream(),
            subject: default_subject(),
            host: None,
            verdicts: all_verdicts(),
            allowed_reads: false,
            credentials_file: None,
            token_file: None,
            ca_file: None,
            cert_file: None,
            key_file: None,
        }
    }

    /// The error does not repeat the URL, which may hold a password.
    pub fn servers(&self) -> Result<Vec<ServerAddr>> {
        let servers = self.url.split(',').map(|url| url.trim().parse::<ServerAddr>().ok());
        servers.collect::<Option<_>>().context("the NATS URL is not like nats://HOST:4222")
    }

    /// Refuses settings that could never work.
    pub fn check(&self) -> Result<()> {
        let is_paired = self.cert_file.is_some() == self.key_file.is_some();
        ensure!(is_paired, "NATS needs `cert_file` and `key_file` together");
        self.servers().map(drop)
    }
}

fn default_stream() -> String {
    "FENCE".into()
}

fn default_subject() -> String {
    "fence".into()
}

fn all_verdicts() -> Vec<Verdict> {
    Verdict::ALL.to_vec()
}

fn nats_url<'de, D: Deserializer<'de>>(from: D) -> Result<String, D::Error> {
    let urls = String::deserialize(from)?;
    NatsConfig::new(&urls).servers().map_err(D::Error::custom).and(Ok(urls))
}

fn subject_token<'de, D: Deserializer<'de>>(from: D) -> Result<String, D::Error> {
    let text = String::deserialize(from)?;
    let is_plain = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
    if text.is_empty() || !text.chars().all(is_plain) {
        return Err(D::Error::custom(format!("`{text}` must be letters, digits, `-` and `_`")));
    }
    Ok(text)
}
