//! The settings of a git folder that the session shares with the host.
//!
//! Most of them could run a program later, outside the session, but git must note its branches
//! there too. So the session's `config` is a link to a draft, which git follows.

mod branches;

use super::mounts::{self, open_at};
use super::user::as_user;
use crate::spec::{Account, Spec};
use anyhow::{Context, Result, ensure};
use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags};
use rustix::io::Errno;
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::Duration;

const MAX_BYTES: u64 = 1 << 20;
const NAME: &str = "config";
const LOCK: &str = "config.lock";
const LOCK_TRIES: u32 = 20;
const LOCK_PAUSE: Duration = Duration::from_millis(10);

pub struct Settings {
    pub path: PathBuf,
    pub draft: PathBuf,
    /// The git folder, without the mounts in it.
    folder: OwnedFd,
    /// What the draft was last made from.
    base: String,
}

impl Settings {
    /// One that cannot have a draft is left out, and so is read-only.
    pub fn all_of(spec: &Spec) -> Vec<Self> {
        let open = |path: &String| {
            let (draft, path) = (spec.bound.draft_of(path).into(), PathBuf::from(path));
            let folder = mounts::clone_one(mounts::find(path.parent()?).ok()??, "").ok()?;
            let base = as_user(&spec.account, || read(&folder, NAME)).ok()?;
            let settings = Self { path, draft, folder, base };
            as_user(&spec.account, || settings.write_draft(&settings.base)).ok()?;
            Some(settings)
        };
        spec.bound.git_settings.iter().filter_map(open).collect()
    }

    /// Saves what may be kept of the draft, and renews it. True if a change was undone.
    pub fn sync(&mut self, account: &Account) -> Result<bool> {
        as_user(account, || {
            let found = read(CWD, &self.draft).ok();
            let is_unreadable = found.is_none() && self.draft.symlink_metadata().is_ok();
            let draft = found.as_ref().unwrap_or(&self.base);
            let host = read(&self.folder, NAME)?;
            let mut merged = branches::merge(&self.base, draft, &host);
            if merged.text != host {
                merged = self.under_lock(draft)?;
            }
            if found.as_ref() != Some(&merged.text) {
                self.write_draft(&merged.text)?;
            }
            self.base = merged.text;
            Ok(merged.has_dropped || is_unreadable)
        })
    }

    fn under_lock(&self, draft: &str) -> Result<branches::Merged> {
        let take = || open_at(&self.folder, LOCK, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL);
        let mut lock = take();
        for _ in 0..LOCK_TRIES {
            if matches!(lock, Err(Errno::EXIST)) {
                std::thread::sleep(LOCK_PAUSE);
                lock = take();
            }
        }
        let mut lock = File::from(lock.context("cannot take config.lock")?);
        let mut save = || {
            let merged = branches::merge(&self.base, draft, &read(&self.folder, NAME)?);
            // In place, since a rename would take the link's mount away. The lock shows that there is room.
            lock.write_all(merged.text.as_bytes())?;
            lock.set_len(0)?;
            let mut file =
                File::from(open_at(&self.folder, NAME, OFlags::WRONLY | OFlags::NONBLOCK)?);
            file.write_all(merged.text.as_bytes())?;
            file.set_len(merged.text.len() as u64)?;
            Ok(merged)
        };
        let saved = save();
        rustix::fs::unlinkat(&self.folder, LOCK, AtFlags::empty())?;
        saved
    }

    fn write_draft(&self, text: &str) -> Result<()> {
        let mut folder = open_at(CWD, "/", OFlags::PATH)?;
        for name in self.draft.parent().into_iter().flatten().skip(1) {
            let _ = rustix::fs::mkdirat(&folder, name, Mode::RWXU);
            folder = open_at(&folder, name, OFlags::PATH)?;
        }
        let _ = rustix::fs::unlinkat(&folder, "new", AtFlags::empty());
        let file = open_at(&folder, "new", OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?;
        File::from(file).write_all(text.as_bytes())?;
        Ok(rustix::fs::renameat(&folder, "new", &folder, NAME)?)
    }
}

fn read(base: impl AsFd, path: impl AsRef<Path>) -> Result<String> {
    let (file, mut text) = (open_at(base, path, OFlags::RDONLY | OFlags::NONBLOCK)?, String::new());
    ensure!(mounts::kind(&file)? == FileType::RegularFile, "it is not a plain file");
    File::from(file).take(MAX_BYTES + 1).read_to_string(&mut text)?;
    ensure!(text.len() as u64 <= MAX_BYTES, "it is larger than 1 MiB");
    Ok(text)
}
