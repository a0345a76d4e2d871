//! What the daemon hands a new supervisor, and what it hears back.

use crate::status::Status;
use fence_policy::{Assessment, Bound};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Spec {
    pub id: String,
    /// The session's own folder in the daemon's state, mode 0711.
    pub folder: PathBuf,
    pub agent_cgroup: PathBuf,
    pub supervisor_cgroup: PathBuf,
    /// The id of the agent's cgroup, by which the programs know the session.
    pub key: u64,
    /// The uid that may run commands in the session, besides root.
    pub owner: u32,
    pub account: Account,
    pub bound: Bound,
    pub hide_accounts: bool,
    /// The whole environment of its commands, secrets already withheld.
    pub env: BTreeMap<String, String>,
    /// In place of the host's name servers.
    pub resolver: Option<SocketAddr>,
    pub timeout: Option<Duration>,
    pub single_command: bool,
    pub ephemeral: bool,
    /// What its temp folders may hold together, if not the default.
    pub temp_bytes: Option<u64>,
    /// Likewise for its scratch trees.
    pub scratch_bytes: Option<u64>,
    /// The certificate of its gateway's CA, as PEM.
    #[serde(default)]
    pub gateway_ca: Option<String>,
    /// The variables that the policy names as secrets, which no call may set.
    #[serde(default)]
    pub secret_names: Vec<String>,
}

/// The user whom a session's commands run as.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Account {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

/// A supervisor that has confined its session and listens for calls.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Ready {
    /// As the host sees it. Its root and mount namespace are the session's.
    pub pid: u32,
    pub resolver_port: u16,
    /// Landlock keeps the session from the host's abstract sockets.
    pub abstract_sockets_scoped: bool,
    #[serde(default)]
    pub assessment: Assessment,
    #[serde(default)]
    pub status: Status,
    /// The settings files from which a secret was taken.
    #[serde(default)]
    pub redacted_files: Vec<String>,
    #[serde(default)]
    pub warnings: Vec<String>,
}
