//! `sidecars.json` in an attached session's folder.

use super::super::saved::write_whole;
use anyhow::{Context, Result, ensure};
use fence_model::Time;
use fence_sandbox::confine::container::Laid;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

const VERSION: u32 = 1;
const FILE_NAME: &str = "sidecars.json";

/// What the next daemon needs, beside what the kernel has.
#[derive(Default, Serialize, Deserialize)]
pub struct Stored {
    version: u32,
    /// When the agent first ran.
    pub trusted_until: Option<Time>,
    /// A container that cannot have its masks is killed.
    pub needs_masks: bool,
    /// By the inode of their mount namespace.
    pub mounts: BTreeMap<u64, Mounts>,
    /// The network namespaces that the agent did not make.
    pub networks: BTreeSet<u64>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Mounts {
    /// While this process is in the namespace, the inode has not been given to another.
    pub witness: u32,
    pub laid: Vec<Laid>,
}

impl Stored {
    pub fn new(needs_masks: bool, trusted_until: Option<Time>) -> Self {
        Self { version: VERSION, needs_masks, trusted_until, ..Self::default() }
    }

    pub fn read(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(FILE_NAME);
        let read = || {
            let stored: Self = serde_json::from_slice(&std::fs::read(&path)?)?;
            ensure!(stored.version == VERSION, "it has version {}", stored.version);
            Ok(stored)
        };
        path.exists()
            .then(read)
            .transpose()
            .with_context(|| format!("cannot read {}", path.display()))
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        write_whole(folder, FILE_NAME, &serde_json::to_vec(self)?)
            .with_context(|| format!("cannot write {FILE_NAME} in {}", folder.display()))
    }
}
