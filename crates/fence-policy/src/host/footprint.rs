//! Where sessions have been able to write, and since when.
//!
//! A link's owner does not show who made it: a session's links are its user's, who may be root.
//! So each writable tree gets a marker in the state folder before the session starts. A marker is
//! named by a hash, so that anyone can ask about a path and only root can list them.

use crate::Bound;
use fence_model::DEFAULT_STATE_DIR;
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

const MARKERS: &str = "footprint";
/// Markers of removed trees are cleared once for about this many new ones.
const SWEEP_EVERY: u64 = 1024;

static STATE_FOLDER: OnceLock<PathBuf> = OnceLock::new();

/// For the daemon, whose state folder may come from its config. Call it before any file is loaded.
pub fn set_state_folder(folder: &Path) {
    STATE_FOLDER.get_or_init(|| folder.to_owned());
}

/// The daemon's state folder, as far as this process knows.
pub fn state_folder() -> PathBuf {
    let given = || std::env::var_os("FENCE_STATE_DIR").filter(|folder| !folder.is_empty());
    let state = STATE_FOLDER.get().cloned().or_else(|| given().map(PathBuf::from));
    state.unwrap_or_else(|| DEFAULT_STATE_DIR.into())
}

fn markers() -> PathBuf {
    state_folder().join(MARKERS)
}

/// FNV-1a, which is the same in every build.
fn hash(tree: &Path) -> u64 {
    let step = |hash: u64, &byte: &u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    tree.as_os_str().as_bytes().iter().fold(0xcbf2_9ce4_8422_2325, step)
}

/// The first word is the format's version.
fn marker_name(uid: u32, tree: &Path) -> String {
    format!("v1-{uid}-{:016x}", hash(tree))
}

/// Marks the trees that a session of this user is about to be able to write.
pub fn mark_writable(uid: u32, policy: &Bound) -> io::Result<()> {
    let markers = markers();
    fs::create_dir_all(&markers)?;
    fs::set_permissions(&markers, Permissions::from_mode(0o711))?;
    let kept = policy.kept().filter(|entry| !policy.spare_scratch.contains(entry));
    let trees = kept.map(|pattern| pattern.prefix()).chain([&*policy.workdir]);
    // A session that may write everywhere needs no deputy, and its marker would cover every link.
    for tree in trees.filter(|&tree| tree != "/").map(Path::new) {
        let marker = markers.join(marker_name(uid, tree));
        let mut marker = match File::options().write(true).create_new(true).mode(0o600).open(marker)
        {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => continue,
            made => made?,
        };
        // The name is what protects. If the rest fails, as on a full disk, markers only stay longer.
        let _ = marker.write_all(tree.as_os_str().as_bytes());
        if hash(tree).is_multiple_of(SWEEP_EVERY) {
            let _ = sweep(&markers);
        }
    }
    Ok(())
}

/// Only old markers go, since a live session may be about to make its tree.
fn sweep(markers: &Path) -> io::Result<()> {
    const MIN_AGE_SECONDS: u64 = 30 * 24 * 3600;
    for marker in fs::read_dir(markers)? {
        let marker = marker?.path();
        let is_stale = || {
            let age = marker.metadata().ok()?.modified().ok()?.elapsed().ok()?;
            let tree = fs::read_to_string(&marker).ok().filter(|tree| !tree.is_empty())?;
            Some(age.as_secs() > MIN_AGE_SECONDS && !fs::exists(tree).ok()?)
        };
        if is_stale() == Some(true) {
            fs::remove_file(&marker)?;
        }
    }
    Ok(())
}

/// Whether the thing at this real path has changed since a session of its owner, or of root, could
/// first write there. No process can set a change time.
pub(super) fn covers(path: &Path, thing: &Metadata) -> bool {
    let (markers, changed) = (markers(), (thing.ctime(), thing.ctime_nsec()));
    let is_marked = |uid, tree| {
        let marker = markers.join(marker_name(uid, tree)).metadata();
        marker.is_ok_and(|marker| (marker.mtime(), marker.mtime_nsec()) <= changed)
    };
    path.ancestors().any(|tree| is_marked(thing.uid(), tree) || is_marked(0, tree))
}
