//! The layers that take an ephemeral session's writes, in the session's folder.
//!
//! ```text
//! changes/manifest.json    whose they are, and which tree each layer covers
//! changes/N/upper          a layer, in overlayfs's format
//! ```

use super::mounts::{self, NO_DEVICES, NO_EXEC};
use super::user;
use crate::spec::{Account, Spec};
use anyhow::{Context, Result};
use rustix::fs::{FileType, Gid, Mode, Stat, StatVfsMountFlags, Uid};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};
use std::ffi::OsString;
use std::fs::{DirBuilder, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

pub const VERSION: u32 = 1;
/// A release that did not know of scratch layers would apply them.
pub const VERSION_WITH_SCRATCH: u32 = 2;
pub const CHANGES: &str = "changes";
pub const MANIFEST: &str = "manifest.json";

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    pub version: u32,
    pub session: String,
    pub account: Account,
    /// Seconds and nanoseconds. A file whose status changed later was changed by the host.
    pub started: (i64, i64),
    pub trees: Vec<OsString>,
    /// The numbers of the trees that are not to be made anew if they are gone, as an empty cache is.
    #[serde(default)]
    pub settled: Vec<usize>,
    /// The numbers of the trees that were mount points.
    #[serde(default)]
    pub mounted: Vec<usize>,
    /// The numbers of the scratch trees, which can be diffed but are never applied.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub scratch: Vec<usize>,
    /// What fence itself put in those. The host's side may be secret.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub seeded: Vec<OsString>,
}

/// The layers of a session that is starting.
pub struct Layers {
    folder: PathBuf,
    manifest: Manifest,
    workdir: PathBuf,
}

pub struct NewLayer {
    pub upper: OwnedFd,
    pub work: OwnedFd,
}

impl Layers {
    pub fn create(spec: &Spec) -> Result<Self> {
        let folder = spec.folder.join(CHANGES);
        make_folder(&folder)?;
        let now = clock_gettime(ClockId::Realtime);
        let manifest = Manifest {
            version: VERSION,
            session: spec.id.clone(),
            account: spec.account.clone(),
            started: (now.tv_sec, now.tv_nsec),
            trees: Vec::new(),
            settled: Vec::new(),
            mounted: Vec::new(),
            scratch: Vec::new(),
            seeded: Vec::new(),
        };
        Ok(Self { folder, manifest, workdir: spec.bound.workdir.clone().into() })
    }

    /// An empty layer for the tree at `path`.
    pub fn add(&mut self, path: &Path) -> Result<NewLayer> {
        let folder = self.folder.join(self.manifest.trees.len().to_string());
        make_folder(&folder)?;
        if path == self.workdir || path.read_dir().is_ok_and(|mut all| all.next().is_some()) {
            self.manifest.settled.push(self.manifest.trees.len());
        }
        if is_mount_point(path) {
            self.manifest.mounted.push(self.manifest.trees.len());
        }
        self.manifest.trees.push(path.into());
        let (upper, work) =
            (make_folder(&folder.join("upper"))?, make_folder(&folder.join("work"))?);
        let (uid, gid) = user::owner(&self.manifest.account);
        rustix::fs::fchown(&upper, uid, gid)?;
        Ok(NewLayer { upper, work })
    }

    pub fn add_scratch(&mut self, path: &Path) -> Result<NewLayer> {
        self.manifest.version = VERSION_WITH_SCRATCH;
        self.manifest.scratch.push(self.manifest.trees.len());
        self.add(path)
    }

    pub fn save(mut self, seeded: &[PathBuf]) -> Result<()> {
        if !self.manifest.scratch.is_empty() {
            self.manifest.seeded = seeded.iter().map(Into::into).collect();
        }
        let path = self.folder.join(MANIFEST);
        let text = serde_json::to_vec(&self.manifest)?;
        let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&path);
        file.and_then(|mut file| file.write_all(&text))
            .with_context(|| format!("cannot write {}", path.display()))
    }
}

pub fn is_mount_point(path: &Path) -> bool {
    matches!(mounts::find(path), Ok(Some(top)) if mounts::is_mount_root(&top) == Ok(true))
}

pub fn make_folder(path: &Path) -> Result<OwnedFd> {
    let made =
        DirBuilder::new().recursive(true).mode(0o700).create(path).and_then(|()| File::open(path));
    Ok(made.with_context(|| format!("cannot make {}", path.display()))?.into())
}

/// A mount that shows `lower`, and sends every change to `layer`.
pub fn mount_overlay(lower: &OwnedFd, layer: &NewLayer) -> Result<OwnedFd> {
    // The top folder takes its owner and mode from the layer.
    take_owner_and_mode(&layer.upper, &rustix::fs::fstat(lower)?)?;
    let name = |folder: &OwnedFd| format!("/proc/self/fd/{}", folder.as_raw_fd());
    let options = [
        ("lowerdir", &*name(lower)),
        ("upperdir", &name(&layer.upper)),
        ("workdir", &name(&layer.work)),
        ("redirect_dir", "on"),
        // With these off, every changed file is whole in the layer.
        ("metacopy", "off"),
        ("index", "off"),
        ("xino", "auto"),
        // Otherwise each unmount would wait for the whole disk.
        ("volatile", ""),
    ];
    let mut flags = NO_DEVICES;
    flags.set(NO_EXEC, rustix::fs::fstatvfs(lower)?.f_flag.contains(StatVfsMountFlags::NOEXEC));
    mounts::create("overlay", &options, flags).context(
        "this needs overlayfs, a file system that it can cover, and a state folder on ext4, XFS, \
         btrfs or tmpfs that has room",
    )
}

pub fn take_owner_and_mode(file: &OwnedFd, of: &Stat) -> rustix::io::Result<()> {
    rustix::fs::fchown(file, Some(Uid::from_raw(of.st_uid)), Some(Gid::from_raw(of.st_gid)))?;
    rustix::fs::fchmod(file, Mode::from_raw_mode(of.st_mode))
}

/// Marks `name` as deleted in a layer.
pub fn white_out(layer: impl AsFd, name: &Path) -> io::Result<()> {
    Ok(rustix::fs::mknodat(layer, name, FileType::CharacterDevice, Mode::empty(), 0)?)
}
