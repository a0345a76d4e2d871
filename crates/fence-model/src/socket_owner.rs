//! The note that a daemon leaves beside its socket, unless it was started on demand. By it,
//! `fencectl` knows not to start one of its own there while the owner restarts.

use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};

#[derive(Debug, Serialize, Deserialize)]
pub struct SocketOwner {
    pub version: u32,
    /// The daemon's config file, if it has one.
    pub config: Option<String>,
}

impl SocketOwner {
    pub fn new(config: Option<&Path>) -> Self {
        Self { version: 1, config: config.map(|file| file.to_string_lossy().into()) }
    }

    pub fn path_for(socket: &Path) -> PathBuf {
        socket.with_added_extension("owner")
    }
}
