//! Where the API is served, and the answers that wrap sessions and events.

use super::{Event, Session};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub const DEFAULT_SOCKET: &str = "/run/fence/fence.sock";
pub const DEFAULT_STATE_DIR: &str = "/var/lib/fence";

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct SessionList {
    /// Newest first.
    pub sessions: Vec<Session>,
    /// The `before` of the next page, or null if this is the last.
    #[schema(required)]
    pub next: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct SessionDetail {
    #[serde(flatten)]
    pub session: Session,
    /// Events that were stored, and later dropped by retention.
    #[serde(default)]
    pub expired: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Page {
    pub events: Vec<Event>,
    /// The `after` of the next page, or null if this is the last.
    #[schema(required)]
    pub next: Option<u64>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Synced {
    /// The newest `seq` in the record.
    pub seq: u64,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct ExportList {
    pub exports: Vec<ExportState>,
    /// These may yet add to the record.
    pub live_sessions: u64,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct ExportState {
    /// `nats` or `otlp`.
    pub name: String,
    /// Every event up to this `seq` is acknowledged, or is not for this export.
    pub sent: u64,
    /// How many events it has yet to pass.
    pub lag: u64,
    /// Why it is failing, if it is.
    #[schema(required)]
    pub error: Option<String>,
    /// Why it has passed events that its receiver will never have, if it has since the daemon started.
    #[schema(required)]
    pub dropped: Option<String>,
}
