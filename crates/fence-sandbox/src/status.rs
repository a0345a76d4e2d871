//! What a supervisor reports of its session. Each report is whole, so a missed one costs nothing.

use anyhow::{Context, Result, ensure};
use fence_model::End;
use fence_policy::Assessment;
use serde::{Deserialize, Serialize};
use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::Path;

const VERSION: u32 = 1;
/// In the session's folder, for a daemon that finds the supervisor gone.
pub(crate) const FILE_NAME: &str = "status.json";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    /// What has become weaker since the start, at the weakest that it has been.
    pub weakened: Assessment,
    /// Each mask's mount id, and the path at which it was laid.
    pub masks: Vec<(u64, OsString)>,
    /// Those that no daemon has acknowledged, oldest first.
    pub faults: Vec<Fault>,
    pub end: Option<End>,
}

/// Something that went wrong after the start, and belongs in the session's record.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fault {
    /// Counts from 1 in each session.
    pub number: u32,
    pub kind: FaultKind,
    pub reason: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum FaultKind {
    /// A lookup may have gone unrecorded.
    Resolver,
    /// A change to this staged path did not reach the host.
    Unsaved(String),
    /// The session has ended with such changes, or for a full scratch tree.
    Dropped,
    /// Someone else changed this staged path too, and both versions are kept.
    Conflict(String),
}

#[derive(Serialize, Deserialize)]
struct Stored<S> {
    version: u32,
    status: S,
}

impl Status {
    /// The last that the supervisor of this folder wrote. One of the first release writes none.
    pub fn read(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(FILE_NAME);
        let read = || match std::fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            text => {
                let Stored { version, status } = serde_json::from_slice(&text?)?;
                ensure!(version == VERSION, "it has version {version}");
                Ok(Some(status))
            }
        };
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    pub(crate) fn to_file(&self) -> serde_json::Result<Vec<u8>> {
        serde_json::to_vec(&Stored { version: VERSION, status: self })
    }
}
