//! A scenario's throwaway home and work folder.

use super::Folders;
use anyhow::{Context, Result, ensure};
use fence_sandbox::confine::mounts::open_at;
use rustix::fs::OFlags;
use rustix::io::Errno;
use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::io::Read;
use std::os::unix::fs::{PermissionsExt, lchown};
use std::path::{Component, Path, PathBuf};
use walkdir::WalkDir;

/// A session has a `/tmp` of its own, in which whatever lay beside these folders would be writable.
const PLACE: &str = "/var/tmp";

pub struct ScratchFolders {
    pub folders: Folders,
    root: PathBuf,
    is_kept: bool,
}

impl ScratchFolders {
    pub fn new(files: &BTreeMap<String, String>, is_kept: bool) -> Result<Self> {
        let place = Path::new(PLACE).canonicalize().unwrap_or_else(|_| std::env::temp_dir());
        let mut builder = tempfile::Builder::new();
        let root = builder
            .prefix("fence-test-")
            .permissions(Permissions::from_mode(0o700))
            .tempdir_in(&place);
        let root =
            root.with_context(|| format!("cannot make a folder in {}", place.display()))?.keep();
        let folder = |name| root.join(name).to_string_lossy().into_owned();
        let scratch = Self {
            folders: Folders { home: folder("home"), workdir: folder("work") },
            root,
            is_kept,
        };
        for folder in [&scratch.folders.home, &scratch.folders.workdir] {
            fs::create_dir(folder)?;
            fs::set_permissions(folder, Permissions::from_mode(0o700))?;
        }
        for (name, content) in files {
            scratch.lay(name, content).with_context(|| format!("cannot lay out `{name}`"))?;
        }
        Ok(scratch)
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    fn lay(&self, name: &str, content: &str) -> Result<()> {
        let path = place(name, &self.folders)?;
        if name.ends_with('/') {
            return Ok(fs::create_dir_all(path)?);
        }
        fs::create_dir_all(path.parent().unwrap_or(&self.root))?;
        fs::write(&path, content)?;
        let mode = if content.starts_with("#!") { 0o755 } else { 0o644 };
        Ok(fs::set_permissions(path, Permissions::from_mode(mode))?)
    }

    /// Gives both folders to the session's user, who can enter them only once that is done.
    pub fn hand_over(&self, user: Option<&str>) -> Result<()> {
        if let Some(name) = user.filter(|_| rustix::process::geteuid().is_root()) {
            let user = crate::users::find(name)?;
            for entry in WalkDir::new(&self.root).min_depth(1) {
                lchown(entry?.path(), Some(user.uid()), Some(user.primary_group_id()))?;
            }
        }
        Ok(fs::set_permissions(&self.root, Permissions::from_mode(0o755))?)
    }
}

impl Drop for ScratchFolders {
    fn drop(&mut self) {
        if self.is_kept || fs::remove_dir_all(&self.root).is_ok() {
            return;
        }
        // Some tools leave folders that their owner cannot write. Root is never held up by that.
        if !rustix::process::geteuid().is_root() {
            let entries = WalkDir::new(&self.root).into_iter().flatten();
            for folder in entries.filter(|entry| entry.file_type().is_dir()) {
                let _ = fs::set_permissions(folder.path(), Permissions::from_mode(0o700));
            }
        }
        if let Err(error) = fs::remove_dir_all(&self.root) {
            eprintln!("fence: cannot remove {}: {error}", self.root.display());
        }
    }
}

/// `None` if nothing is there. No link is followed, since the agent made them and the caller may be root.
pub fn read_back(path: &Path) -> Option<std::io::Result<String>> {
    const MAX_BYTES: u64 = 8 << 20;
    let file = match open_at(rustix::fs::CWD, path, OFlags::RDONLY | OFlags::NONBLOCK) {
        Err(Errno::NOENT | Errno::NOTDIR) => return None,
        Err(Errno::LOOP) => return Some(Err(std::io::Error::other("it is a link, or behind one"))),
        file => file.map(fs::File::from),
    };
    let mut bytes = Vec::new();
    let read =
        file.map_err(Into::into).and_then(|file| file.take(MAX_BYTES).read_to_end(&mut bytes));
    Some(read.map(|_| String::from_utf8_lossy(&bytes).into()))
}

/// Where a key of `files` goes.
pub fn place(name: &str, folders: &Folders) -> Result<PathBuf> {
    let (folder, rest) = match folders.split(name) {
        ("", _) => (&*folders.workdir, name),
        (folder, rest) => (folder, rest.trim_start_matches('/')),
    };
    let stays = Path::new(rest)
        .components()
        .all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
    ensure!(
        stays && !rest.is_empty(),
        "`{name}` in `files` must lie in the throwaway folders: write `~/NAME`, or `NAME` for the work folder"
    );
    Ok(Path::new(folder).join(rest))
}
