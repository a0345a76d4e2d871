//! The note that a daemon leaves beside its socket, unless it was started on demand. By it,
//! `fencectl` knows not to start one of its own there while the owner restarts.

use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};

#[derive(Debug, Serialize, Deserialize)]
pub struct SocketOwner {
    pub version: u32,
    /// The daemon's config file, if it has one.
    pub config: Option<String>,
    #[serde(default)]
    pub state_dir: String,
}

impl SocketOwner {
    pub fn new(config: Option<&Path>, state_dir: &Path) -> Self {
        let text = |path: &Path| path.to_string_lossy().into();
        Self { version: 1, config: config.map(text), state_dir: text(state_dir) }
    }

    pub fn path_for(socket: &Path) -> PathBuf {
        socket.with_added_extension("owner")
    }
}
