//! Allowed folders that do not exist yet. A mount needs them to, so they are made for the session
//! and removed after it if nothing was put there.

use super::mounts::{self, from_root};
use super::user::as_user;
use crate::spec::Account;
use rustix::fs::{AtFlags, FlockOperation, Mode, OFlags};
use rustix::io::{self, Errno};

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

const FOLDER: OFlags = OFlags::RDONLY.union(OFlags::DIRECTORY);
const ATTEMPTS: usize = 20;

pub struct Caches {
    account: Account,
    /// The host's mounts, still writable.
    pub host: OwnedFd,
    /// A hidden folder to which their mounts are moved, so that they can be removed.
    holding_dir: Option<OwnedFd>,
    /// With their inodes.
    made: Vec<(PathBuf, u64)>,
    /// Removing a folder would unmount it in every session, so each holds a shared lock on it.
    locks: BTreeMap<PathBuf, OwnedFd>,
    /// The last close of a removed folder frees its blocks, for which no caller should wait.
    released: Vec<OwnedFd>,
}

impl Caches {
    pub fn new(account: &Account, host: OwnedFd) -> Self {
        Self {
            account: account.clone(),
            host,
            holding_dir: None,
            made: Vec::new(),
            locks: BTreeMap::new(),
            released: Vec::new(),
        }
    }

    pub fn set_holding_dir(&mut self, folder: OwnedFd) {
        self.holding_dir = Some(folder);
    }

    /// Makes `path` if the user can, whose rights the caller has taken.
    pub fn provide(&mut self, path: &Path) {
        for _ in 0..ATTEMPTS {
            match self.open_or_make(path).and_then(lock) {
                Ok(folder) => return drop(self.locks.insert(path.to_owned(), folder)),
                // Another session is ending, and removing the same folders.
                Err(Errno::NOENT | Errno::WOULDBLOCK) => {
                    std::thread::sleep(Duration::from_millis(1))
                }
                // The user could not make it without fence either.
                Err(Errno::ACCESS | Errno::PERM | Errno::ROFS | Errno::NOTDIR | Errno::LOOP) => {
                    return;
                }
                Err(error) => return log::warn!("cannot provide {}: {error}", path.display()),
            }
        }
        log::warn!("cannot provide {}: other sessions keep removing it", path.display());
    }

    fn open_or_make(&mut self, path: &Path) -> io::Result<OwnedFd> {
        match (
            mounts::open_at(&self.host, from_root(path), FOLDER),
            path.parent(),
            path.file_name(),
        ) {
            (Err(Errno::NOENT), Some(parent), Some(name)) => {
                let parent = self.open_or_make(parent)?;
                let made = rustix::fs::mkdirat(&parent, name, Mode::from_raw_mode(0o755));
                made.or_else(|error| if error == Errno::EXIST { Ok(()) } else { Err(error) })?;
                let folder = mounts::open_at(&parent, name, FOLDER)?;
                if made.is_ok() {
                    self.made.push((path.to_owned(), rustix::fs::fstat(&folder)?.st_ino));
                }
                Ok(folder)
            }
            (found, ..) => found,
        }
    }

    /// A mount point cannot be removed. An unmount would wait for every CPU; a move does not.
    fn move_aside(&self, path: &Path, name: &str) -> Option<()> {
        let holding_dir = self.holding_dir.as_ref()?;
        rustix::fs::mkdirat(holding_dir, name, Mode::empty()).ok()?;
        let place = mounts::open_at(holding_dir, name, OFlags::PATH).ok()?;
        mounts::attach(mounts::find(path).ok()??, place).ok()
    }

    pub fn mode_on_host(&self, path: &Path) -> Option<u32> {
        let found =
            mounts::open_at(&self.host, from_root(path), OFlags::PATH).and_then(rustix::fs::fstat);
        Some(found.ok()?.st_mode)
    }

    pub fn made(&self) -> Vec<(OsString, u64)> {
        self.made.iter().map(|(path, inode)| (path.into(), *inode)).collect()
    }

    /// True if none of those that it made is left.
    pub fn remove_unused(&mut self) -> bool {
        let mut left = self.made.len();
        let mut unused: Vec<_> = self.made.drain(..).map(|(path, _)| path).collect();
        unused.retain(|path| self.locks.get(path).is_none_or(lock_alone));
        for (number, path) in
            unused.iter().filter(|path| self.locks.contains_key(*path)).enumerate()
        {
            self.move_aside(path, &number.to_string());
        }
        let remove = |path: &Path| {
            let parent =
                mounts::open_at(&self.host, from_root(path.parent()?), OFlags::PATH).ok()?;
            rustix::fs::unlinkat(parent, path.file_name()?, AtFlags::REMOVEDIR).ok()
        };
        if !unused.is_empty() {
            let remove_all = || Ok(unused.iter().rev().filter_map(|path| remove(path)).count());
            match as_user(&self.account, remove_all) {
                Ok(removed) => left -= removed,
                Err(error) => log::warn!("cannot remove the unused cache folders: {error:#}"),
            }
        }
        for folder in std::mem::take(&mut self.locks).into_values() {
            let _ = rustix::fs::flock(&folder, FlockOperation::Unlock);
            self.released.push(folder);
        }
        left == 0
    }
}

/// A session that fails to start leaves nothing behind either.
impl Drop for Caches {
    fn drop(&mut self) {
        self.remove_unused();
    }
}

/// False while a session has the folder.
pub fn lock_alone(folder: &OwnedFd) -> bool {
    rustix::fs::flock(folder, FlockOperation::NonBlockingLockExclusive).is_ok()
}

fn lock(folder: OwnedFd) -> io::Result<OwnedFd> {
    rustix::fs::flock(&folder, FlockOperation::NonBlockingLockShared)?;
    if rustix::fs::fstat(&folder)?.st_nlink == 0 { Err(Errno::NOENT) } else { Ok(folder) }
}
