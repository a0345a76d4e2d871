//! Freezing a session for a change, so that the next daemon thaws it if this one dies meanwhile.

use crate::sessions::cgroup;
use crate::sessions::live::Live;
use std::path::PathBuf;

/// In the session's folder.
const MARKER: &str = "paused";

pub struct Pause<'a> {
    frozen: Option<cgroup::Pause<'a>>,
    marker: PathBuf,
}

impl<'a> Pause<'a> {
    /// `None` if its user has frozen it.
    pub fn of(live: &'a Live) -> Option<Self> {
        let marker = (!live.agent.is_frozen()).then(|| live.folder.join(MARKER))?;
        // A full disk must not stop the change for this.
        let _ = std::fs::File::create(&marker);
        Some(Self { frozen: live.agent.pause(), marker })
    }

    /// By an earlier daemon.
    pub fn is_left(live: &Live) -> bool {
        live.folder.join(MARKER).exists()
    }

    pub fn end_left(live: &'a Live) {
        drop(Self { frozen: Some(cgroup::Pause(&live.agent)), marker: live.folder.join(MARKER) });
    }
}

impl Drop for Pause<'_> {
    fn drop(&mut self) {
        drop(self.frozen.take());
        let _ = std::fs::remove_file(&self.marker);
    }
}
