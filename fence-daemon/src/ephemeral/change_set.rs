//! An ephemeral session's changes: its layers, and beside them what an `apply` adds.
//!
//! ```text
//! changes/steps.json    what it has set out to do
//! changes/moved/N       copies of the host's files that those steps move
//! ```

use super::tree::Tree;
use anyhow::{Context, Result, ensure};
use fence_sandbox::confine::layers::{
    CHANGES, MANIFEST, Manifest, VERSION, VERSION_WITH_SCRATCH, is_mount_point, make_folder,
};
use fence_sandbox::confine::mounts::open_at;
use fence_sandbox::confine::user;
use fence_sandbox::spec::Account;
use rustix::fs::{CWD, Mode, OFlags};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

const STEPS: &str = "steps.json";
const MOVED: &str = "moved";

/// A session's changes, opened by root for work that is done as the user.
pub struct ChangeSet {
    folder: PathBuf,
    manifest: Manifest,
    /// The host's root.
    pub host: Tree,
    pub layers: Vec<Layer>,
    pub moved: Tree,
    _lock: File,
}

pub struct Layer {
    /// The tree that it covers.
    pub path: PathBuf,
    pub upper: Tree,
}

impl ChangeSet {
    /// Waits for any other work on them. `None` if they have been applied or discarded.
    pub fn open(session_folder: &Path) -> Result<Option<Self>> {
        let folder = session_folder.join(CHANGES);
        let lock = match File::open(&folder) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            opened => opened.with_context(|| format!("cannot open {}", folder.display()))?,
        };
        lock.lock()?;
        let Some(manifest) = read::<Manifest>(&folder.join(MANIFEST))? else { return Ok(None) };
        ensure!(
            [VERSION, VERSION_WITH_SCRATCH].contains(&manifest.version),
            "these changes were kept by another version of fence, in format {}",
            manifest.version
        );
        let layer = |(number, path): (usize, &OsString)| {
            let upper = open_at(&lock, format!("{number}/upper"), OFlags::PATH)?;
            Ok(Layer { path: path.into(), upper: Tree(upper) })
        };
        let layers = manifest.trees.iter().enumerate().map(layer).collect::<Result<_>>()?;
        let moved = make_folder(&folder.join(MOVED))?;
        let (uid, gid) = user::owner(&manifest.account);
        rustix::fs::fchown(&moved, uid, gid)?;
        let host =
            Tree(rustix::fs::openat(CWD, "/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?);
        Ok(Some(Self { folder, manifest, host, layers, moved: Tree(moved), _lock: lock }))
    }

    pub fn account(&self) -> &Account {
        &self.manifest.account
    }

    pub fn session(&self) -> &str {
        &self.manifest.session
    }

    pub fn started(&self) -> (i64, i64) {
        self.manifest.started
    }

    pub fn is_scratch(&self, layer: usize) -> bool {
        self.manifest.scratch.contains(&layer)
    }

    /// Whether fence itself put this path in a scratch layer.
    pub fn is_seeded(&self, path: &Path) -> bool {
        self.manifest.seeded.iter().any(|seeded| path.starts_with(seeded))
    }

    /// Whether this layer's tree may be made if the host lacks it.
    pub fn may_make(&self, layer: usize) -> bool {
        !self.manifest.settled.contains(&layer)
    }

    /// Whether this layer's tree was a mount, and is one no longer.
    pub fn is_unmounted(&self, layer: usize) -> bool {
        self.manifest.mounted.contains(&layer) && !is_mount_point(&self.layers[layer].path)
    }

    pub fn saved_steps<Steps: DeserializeOwned>(&self) -> Result<Option<Steps>> {
        self.read(STEPS)
    }

    pub fn save_steps(&self, steps: &impl Serialize) -> Result<()> {
        self.replace(STEPS, steps, true).context("cannot note down what is to be applied")
    }

    pub fn read<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        read(&self.folder.join(name))
    }

    pub fn replace(&self, name: &str, value: &impl Serialize, awaits_disk: bool) -> Result<()> {
        let sync = |file: &File| if awaits_disk { file.sync_all() } else { Ok(()) };
        let mut file = tempfile::NamedTempFile::new_in(&self.folder)?;
        file.write_all(&serde_json::to_vec(value)?)?;
        sync(file.as_file())?;
        file.persist(self.folder.join(name))?;
        Ok(sync(&File::open(&self.folder)?)?)
    }
}

fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let parsed = match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        text => text.and_then(|text| Ok(serde_json::from_slice(&text)?)),
    };
    parsed.with_context(|| format!("cannot read {}", path.display()))
}

/// The manifest goes first, so that half-removed layers are never taken for changes.
pub fn remove(session_folder: &Path) -> Result<()> {
    let manifest = session_folder.join(CHANGES).join(MANIFEST);
    let unless_gone = |result: std::io::Result<()>| match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        other => other.with_context(|| format!("cannot remove {}", session_folder.display())),
    };
    unless_gone(fs::remove_file(manifest))?;
    unless_gone(super::remove_session_folder(session_folder))
}
