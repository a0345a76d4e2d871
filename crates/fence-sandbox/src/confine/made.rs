//! The list of what a supervisor has put among the user's files. It removes the list with them; if
//! that stays, the daemon tries.

use super::caches::lock_alone;
use super::files;
use super::mounts::open_at;
use super::user::as_user;
use crate::spec::Account;
use anyhow::{Context, Result, ensure};
use rustix::fs::{AtFlags, CWD, OFlags};
use serde::{Deserialize, Serialize};
use std::ffi::OsString;
use std::io::{ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

/// In the session's folder.
pub const FILE_NAME: &str = "made.json";
pub(super) const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct Made {
    pub(super) version: u32,
    pub home: String,
    pub(super) account: Account,
    /// The cache folders in the order of their making, each with its inode.
    pub(super) folders: Vec<(OsString, u64)>,
    /// The folders in which a copy-back has its temporary file.
    pub(super) staged: Vec<OsString>,
}

impl Made {
    pub(super) fn write(&self, session_folder: &Path) -> Result<()> {
        let (path, mut options) = (session_folder.join(FILE_NAME), std::fs::File::options());
        let mut file = options.write(true).create_new(true).mode(0o600).open(path)?;
        Ok(file.write_all(&serde_json::to_vec(self)?)?)
    }

    pub fn read(path: &Path) -> Result<Option<Self>> {
        let read = || match std::fs::read(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            text => {
                let made: Self = serde_json::from_slice(&text?)?;
                ensure!(made.version == VERSION, "it has version {}", made.version);
                Ok(Some(made))
            }
        };
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    /// Leaves the folders that hold something, or that a session has. True if none is left.
    pub fn remove_unused(&self, session: &str) -> Result<bool> {
        as_user(&self.account, || {
            for folder in &self.staged {
                let folder = open_at(CWD, folder, OFlags::PATH);
                let draft = files::draft_name(session);
                let _ = folder.and_then(|it| rustix::fs::unlinkat(it, draft, AtFlags::empty()));
            }
            let folders = self.folders.iter().rev();
            Ok(folders.filter(|(path, inode)| stays(path.as_ref(), *inode)).count() == 0)
        })
    }
}

/// Tries to remove the folder.
fn stays(path: &Path, inode: u64) -> bool {
    let Ok(folder) = open_at(CWD, path, OFlags::RDONLY | OFlags::DIRECTORY) else { return false };
    let remove = || {
        let parent = open_at(CWD, path.parent()?, OFlags::PATH).ok()?;
        rustix::fs::unlinkat(parent, path.file_name()?, AtFlags::REMOVEDIR).ok()
    };
    rustix::fs::fstat(&folder).is_ok_and(|found| found.st_ino == inode)
        && (!lock_alone(&folder) || remove().is_none())
}
