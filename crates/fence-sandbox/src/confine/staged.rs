//! Folders in which only some names may be written, such as `~/.tool.json*`.
//!
//! Neither mounts nor Landlock can allow a name that does not exist yet. So the session gets a
//! stand-in for the folder, with copies of the allowed files and with every other entry mounted
//! read-only. Changes to allowed names are copied back; nothing else can reach the host.

use super::files::{self, Stamp};
use super::layers::white_out;
use super::mounts::{self, DetachedMount};
use super::user::as_user;
use super::{scan, stubs, temp};
use crate::spec::{Account, Spec};
use anyhow::{Result, ensure};
use fence_policy::Bound;
use rustix::fs::{AtFlags, FileType, FlockOperation, Mode, OFlags, Stat, fstat};
use rustix::io::Errno;
use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

const LOCK_TIME: Duration = Duration::from_millis(500);
const MAX_ENTRIES: usize = 4096;
/// A larger file is mounted writable, not copied.
const MAX_COPY_BYTES: i64 = 64 << 20;

pub struct StagedFolder {
    path: PathBuf,
    session: String,
    bound: Bound,
    /// Where changes go: the host's folder, or in an ephemeral session, a layer.
    host: OwnedFd,
    is_ephemeral: bool,
    /// See [`Self::adopt`].
    is_adopted: bool,
    /// The folder as the session sees it.
    view: Arc<OwnedFd>,
    /// The allowed entries as they were when last the same as the host's.
    saved: BTreeMap<PathBuf, Stamp>,
    /// The host's side of those. One that differs now is someone else's work.
    on_host: BTreeMap<PathBuf, Stamp>,
    pub conflicts: Vec<Conflict>,
    /// How many of the host's versions have been set aside.
    set_aside: u32,
    lock_deadline: Instant,
    /// The allowed entries that are mounted, not copied.
    pub writable: Vec<PathBuf>,
}

/// A change that did not reach the host.
pub struct Unsaved {
    pub path: PathBuf,
    pub cause: String,
}

/// A file of the session's own making.
pub struct StagedFile {
    pub stage: Arc<OwnedFd>,
    pub name: PathBuf,
    pub size: i64,
}

/// A file that the host, or another session, has changed too.
pub struct Conflict {
    pub path: PathBuf,
    /// Where that version is now, unless it stays in place.
    pub kept_as: Option<PathBuf>,
}

/// The allowed files, folders and links that are in a stand-in itself, not mounted on it.
#[derive(Default)]
struct Contents {
    found: BTreeMap<PathBuf, Stamp>,
    /// What could not be looked at or into, and so is not known to be gone.
    unknown: Vec<(PathBuf, Errno)>,
}

/// The session's user, whether a mount is a mask, and a way to take a mount away.
pub type Tools<'a> =
    (&'a Account, &'a dyn Fn(&OwnedFd) -> bool, &'a dyn Fn(&OwnedFd) -> rustix::io::Result<()>);

/// A mount of the session's own, such as a cache, stays one.
fn can_be_copied(entry: &OwnedFd) -> Result<bool> {
    Ok(match mounts::kind(entry)? {
        FileType::RegularFile => fstat(entry)?.st_size <= MAX_COPY_BYTES,
        // An empty folder may be a lock, which its owner must be able to remove.
        FileType::Directory => {
            !mounts::is_mount_root(entry)?
                && mounts::list(entry, ".").is_ok_and(|all| all.is_empty())
        }
        kind => kind == FileType::Symlink,
    })
}

impl StagedFolder {
    /// A stand-in for `folder`, and the mounts that make it up.
    pub fn over(
        spec: &Spec,
        path: &Path,
        folder: &OwnedFd,
        host: OwnedFd,
    ) -> Result<(Self, Vec<DetachedMount>)> {
        Self::with_entries(spec, (path, folder, host), |stage, path, entry| {
            if !stage.is_kept(path) || spec.ephemeral {
                return mounts::read_only_clone(entry);
            }
            stage.writable.push(path.to_owned());
            mounts::clone_tree(entry)
        })
    }

    /// Likewise for a folder as a running session sees it. Its entries stay as they are mounted.
    pub fn over_view(
        spec: &Spec,
        path: &Path,
        folder: &OwnedFd,
        host: OwnedFd,
    ) -> Result<(Self, Vec<DetachedMount>)> {
        Self::with_entries(spec, (path, folder, host), |_, _, entry| mounts::clone_tree(entry))
    }

    fn with_entries(
        spec: &Spec,
        (path, folder, host): (&Path, &OwnedFd, OwnedFd),
        mount: impl Fn(&mut Self, &Path, OwnedFd) -> rustix::io::Result<OwnedFd>,
    ) -> Result<(Self, Vec<DetachedMount>)> {
        let account = &spec.account;
        let mode = format!("{:o}", fstat(folder)?.st_mode & 0o777 | 0o700);
        let (uid, gid) = (account.uid.to_string(), account.gid.to_string());
        let options = [("mode", &*mode), ("uid", &uid), ("gid", &gid)];
        let view = temp::bounded_tmpfs(spec, &options)?;
        let mut detached = vec![DetachedMount { path: path.to_owned(), tree: view.try_clone()? }];
        let mut stage = Self::in_temp(spec, path, host, view);
        for (path, handle) in as_user(account, || stage.fill(folder))? {
            detached.push(DetachedMount { tree: mount(&mut stage, &path, handle)?, path });
        }
        Ok((stage, detached))
    }

    /// A stage for which the session's own temp folder or scratch tree is the stand-in.
    pub fn in_temp(spec: &Spec, path: &Path, host: OwnedFd, view: OwnedFd) -> Self {
        Self {
            path: path.to_owned(),
            session: spec.id.clone(),
            bound: spec.bound.clone(),
            host,
            is_ephemeral: spec.ephemeral,
            is_adopted: false,
            view: view.into(),
            saved: BTreeMap::new(),
            on_host: BTreeMap::new(),
            conflicts: Vec::new(),
            set_aside: 0,
            lock_deadline: Instant::now(),
            writable: Vec::new(),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn device(&self) -> Result<u64> {
        Ok(fstat(&self.view)?.st_dev)
    }

    /// `None` for anything but a file that is in the stand-in itself.
    pub fn file(&self, path: &Path) -> Option<StagedFile> {
        let name = path.strip_prefix(&self.path).ok()?;
        let handle = mounts::open_at(&self.view, name, OFlags::PATH).ok()?;
        let stat = fstat(&handle).ok()?;
        let is_file = FileType::from_raw_mode(stat.st_mode) == FileType::RegularFile;
        let file = StagedFile { stage: self.view.clone(), name: name.into(), size: stat.st_size };
        (is_file && mounts::id(handle).ok()? == mounts::id(&self.view).ok()?).then_some(file)
    }

    /// The files that the next copy-back has to save.
    pub fn changed_files(&self) -> Vec<StagedFile> {
        let found = self.contents().map(|contents| contents.found).unwrap_or_default();
        let changed = found.iter().filter(|&(name, stamp)| self.saved.get(name) != Some(stamp));
        changed.filter_map(|(name, _)| self.file(&self.path.join(name))).collect()
    }

    /// Gives the stand-in an entry for each of the folder's, and returns those to be mounted.
    fn fill(&mut self, folder: &OwnedFd) -> Result<Vec<(PathBuf, OwnedFd)>> {
        let entries = mounts::list(folder, ".")?;
        ensure!(
            entries.len() <= MAX_ENTRIES,
            "it has over {MAX_ENTRIES} entries, too many to allow only some; allow the whole folder"
        );
        let mut to_mount = Vec::new();
        for (name, _) in entries {
            let (path, name) = (self.path.join(&name), Path::new(&name));
            let handle = match mounts::open_at(folder, name, OFlags::PATH) {
                Ok(handle) => handle,
                Err(Errno::NOENT) => continue,
                Err(error) => {
                    log::warn!("the session will not see {}: {error}", path.display());
                    continue;
                }
            };
            // Any other entry may be a mount that hangs.
            if !(self.is_allowed(&path)
                && can_be_copied(&handle)?
                && self.take_copy(folder, name)?)
            {
                stubs::make_node(&self.view, name, mounts::kind(&handle)?, Mode::empty())?;
                to_mount.push((path, handle));
            }
        }
        Ok(to_mount)
    }

    /// False if the entry cannot be copied.
    fn take_copy(&mut self, folder: &OwnedFd, name: &Path) -> Result<bool> {
        let stamp = |base| {
            rustix::fs::statat(base, name, AtFlags::SYMLINK_NOFOLLOW).map(|it| Stamp::of(&it))
        };
        let (Ok(original), Ok(())) =
            (stamp(folder), files::copy(folder, name, &self.view, name, &self.session))
        else {
            return Ok(false);
        };
        self.saved.insert(name.to_owned(), stamp(&self.view)?);
        self.on_host.insert(name.to_owned(), original);
        Ok(true)
    }

    /// Takes an amended policy, once its changes are saved. In a stand-in, a name that is now allowed
    /// becomes a copy, and a copy that no longer is is mounted read-only.
    pub fn amend(&mut self, bound: &Bound, stand_in: Option<Tools>) -> Result<()> {
        let before = std::mem::replace(&mut self.bound, bound.clone());
        let Some((account, is_mask, put_away)) = stand_in else { return self.settle() };
        let host = self.host.try_clone()?;
        for (name, _) in as_user(account, || Ok(mounts::list(&host, ".")?))? {
            let (path, name) = (self.path.join(&name), Path::new(&name));
            let was_allowed =
                scan::any_matches(&before.write, &path) && !scan::is_write_denied(&before, &path);
            let is_allowed = self.is_allowed(&path);
            let real =
                (was_allowed != is_allowed).then(|| mounts::open_at(&host, name, OFlags::PATH));
            let (Some(Ok(real)), seen) =
                (real, mounts::open_at(&self.view, name, OFlags::PATH).ok())
            else {
                continue;
            };
            let is_mount = seen.as_ref().map(mounts::is_mount_root).transpose()?;
            match (seen, is_mount) {
                (Some(copy), Some(false)) if was_allowed => {
                    mounts::attach(mounts::read_only_clone(&copy)?, &copy)?;
                }
                (seen, Some(true) | None)
                    if is_allowed
                        && !seen.as_ref().is_some_and(is_mask)
                        && can_be_copied(&real)? =>
                {
                    mounts::allow_writing(&self.view)?;
                    seen.as_ref().map(put_away).transpose()?;
                    files::remove(&self.view, name)?;
                    ensure!(
                        as_user(account, || self.take_copy(&host, name))?,
                        "cannot copy {}",
                        path.display()
                    );
                }
                _ => {}
            }
        }
        self.settle()
    }

    fn is_allowed(&self, path: &Path) -> bool {
        scan::any_matches(&self.bound.write, path) && !scan::is_write_denied(&self.bound, path)
    }

    fn is_kept(&self, path: &Path) -> bool {
        self.is_allowed(path) && !self.bound.is_scratch(mounts::bytes(path))
    }

    /// For a stand-in that is an overlay, and so shows the host's files from the start.
    pub fn adopt(&mut self) -> Result<()> {
        // Once it is in the layer, a change by the host cannot pass for the session's.
        for name in self.contents()?.found.keys() {
            let _ = mounts::open_at(&self.view, name, OFlags::WRONLY | OFlags::NONBLOCK);
        }
        self.saved = self.contents()?.found;
        let on_host = |name: &PathBuf| Some((name.clone(), self.stamp_on_host(name)?));
        self.on_host = self.saved.keys().filter_map(on_host).collect();
        self.is_adopted = true;
        Ok(())
    }

    /// Forgets the copies that have since been covered by a mount, so that they do not seem deleted.
    pub fn settle(&mut self) -> Result<()> {
        let visible = self.contents()?.found;
        self.saved.retain(|name, _| visible.contains_key(name));
        Ok(())
    }

    /// Makes the host's allowed entries like the session's. The caller has the user's rights.
    pub fn sync_back(&mut self) -> Result<Vec<Unsaved>> {
        let Contents { mut found, unknown } = self.contents()?;
        self.lock_deadline = Instant::now() + LOCK_TIME;
        let is_gone = |(name, old): &(&PathBuf, &Stamp)| {
            found.get(*name).is_none_or(|new| new.is_folder() != old.is_folder())
                && !unknown.iter().any(|(above, _)| name.starts_with(above))
        };
        let gone: Vec<_> =
            self.saved.iter().filter(is_gone).map(|(name, _)| name.clone()).collect();
        let mut failures: Vec<(PathBuf, io::Error)> =
            unknown.into_iter().map(|(name, error)| (name, error.into())).collect();
        // A file and a folder can only trade places once the old one has gone.
        let is_in_the_way = |name: &PathBuf| {
            name.ancestors().any(|it| found.get(it).is_some_and(|new| self.changes_kind(it, new)))
        };
        let (first, last): (Vec<_>, Vec<_>) = gone.into_iter().rev().partition(is_in_the_way);
        for name in first {
            if let Err(error) = self.remove(&name) {
                found.remove(&name);
                failures.push((name, error));
            }
        }
        for (name, stamp) in found {
            if self.saved.get(&name) != Some(&stamp) {
                match self.save(&name, stamp) {
                    Ok(()) => drop(self.saved.insert(name, stamp)),
                    // A process that still runs has removed it.
                    Err(_) if self.lacks(&name) => {}
                    Err(_) if files::are_alike(&self.view, &self.host, &name) => {}
                    Err(error) => failures.push((name, error)),
                }
            }
        }
        let is_all_saved = failures.is_empty();
        for name in last {
            let removed = match is_all_saved || self.saved[&name].is_folder() {
                true => self.remove(&name),
                false => {
                    Err(io::Error::other("it stays, since it may be an unsaved file's old name"))
                }
            };
            failures.extend(removed.err().map(|error| (name, error)));
        }
        let unsaved = |(name, error): (PathBuf, io::Error)| Unsaved {
            path: self.path.join(name),
            cause: error.to_string(),
        };
        Ok(failures.into_iter().map(unsaved).collect())
    }

    fn changes_kind(&self, name: &Path, new: &Stamp) -> bool {
        self.saved.get(name).is_some_and(|old| old.is_folder() != new.is_folder())
    }

    fn lacks(&self, name: &Path) -> bool {
        matches!(mounts::open_at(&self.view, name, OFlags::PATH), Err(Errno::NOENT))
    }

    /// After a failure it stays among the saved, so that the next copy-back tries again.
    fn remove(&mut self, name: &Path) -> io::Result<()> {
        let _alone = self.lock_host();
        if self.has_other_version(name) {
            self.conflicts.push(Conflict { path: self.path.join(name), kept_as: None });
        } else {
            files::remove(&self.host, name)?;
        }
        if self.is_ephemeral && name.components().count() == 1 {
            white_out(&self.host, name)?;
        }
        self.on_host.remove(name);
        self.saved.remove(name);
        Ok(())
    }

    fn save(&mut self, name: &Path, stamp: Stamp) -> io::Result<()> {
        if self.is_ephemeral && stamp.is_folder() && !self.saved.contains_key(name) {
            // A whiteout may be in the way.
            files::remove(&self.host, name)?;
        }
        if stamp.is_folder() {
            return files::copy(&self.view, name, &self.host, name, &self.session);
        }
        let (top, (folder, last_name)) = (self.host.try_clone()?, files::split(&self.host, name)?);
        let draft = files::Draft::of(&self.view, name, &top, &self.session)?;
        let (made, _alone) = (draft.stamp()?, self.lock_host());
        if self.has_other_version(name) && !files::are_alike(&self.view, &self.host, name) {
            let suffix = format!("{}-{}", self.session, self.set_aside + 1);
            let aside = Path::new(last_name).with_added_extension(suffix);
            rustix::fs::renameat(&folder, last_name, &folder, &aside)?;
            self.set_aside += 1;
            let path = self.path.join(name);
            self.conflicts.push(Conflict { kept_as: Some(path.with_file_name(aside)), path });
        }
        draft.rename_to(&folder, last_name)?;
        self.on_host.insert(name.to_owned(), made);
        Ok(())
    }

    fn stamp_on_host(&self, name: &Path) -> Option<Stamp> {
        Some(Stamp::of(&mounts::open_at(&self.host, name, OFlags::PATH).and_then(fstat).ok()?))
    }

    /// An ephemeral session's conflicts are for `apply` to find.
    fn has_other_version(&self, name: &Path) -> bool {
        let is_known = |now| self.on_host.get(name).is_some_and(|it| it.has_same_content(&now));
        !self.is_ephemeral
            && self.stamp_on_host(name).is_some_and(|now| !now.is_folder() && !is_known(now))
    }

    /// Keeps another session from saving between a look and a write. Anyone who can read the folder
    /// can hold the lock, so it is not awaited for long.
    fn lock_host(&self) -> Option<OwnedFd> {
        let folder = mounts::open_at(&self.host, ".", OFlags::RDONLY).ok()?;
        while rustix::fs::flock(&folder, FlockOperation::NonBlockingLockExclusive)
            == Err(Errno::WOULDBLOCK)
            && Instant::now() < self.lock_deadline
        {
            std::thread::sleep(Duration::from_millis(1));
        }
        Some(folder)
    }

    /// An overlay also shows what the host has made since the start, and may have replaced since.
    fn only_shows_through(&self, name: &Path, stat: &Stat) -> bool {
        self.is_adopted
            && !self.saved.contains_key(name)
            && (stat.st_nlink == 0 || self.stamp_on_host(name) == Some(Stamp::of(stat)))
    }

    /// An overlay gives a file the host's inode number, but only until the host removes its own.
    fn stamp_in_view(&self, name: &Path, stat: &Stat) -> Stamp {
        let now = Stamp::of(stat);
        let is_same = |old: &&Stamp| self.is_adopted && old.differs_only_in_inode(&now);
        self.saved.get(name).filter(is_same).copied().unwrap_or(now)
    }

    fn contents(&self) -> Result<Contents> {
        let own = mounts::id(&self.view)?;
        let (mut contents, mut pending) = (Contents::default(), vec![PathBuf::new()]);
        while let Some(folder) = pending.pop() {
            let entries = mounts::list(&self.view, Path::new(".").join(&folder));
            let entries = contents.unless_unknown(&folder, entries).unwrap_or_default();
            for (name, kind) in entries {
                let name = folder.join(name);
                let stat = || {
                    let entry = mounts::open_at(&self.view, &name, OFlags::PATH)?;
                    (mounts::id(&entry)? == own).then(|| fstat(entry)).transpose()
                };
                if files::can_copy(kind)
                    && self.is_kept(&self.path.join(&name))
                    && let Some(Some(stat)) = contents.unless_unknown(&name, stat())
                    && !self.only_shows_through(&name, &stat)
                {
                    pending.extend((kind == FileType::Directory).then(|| name.clone()));
                    let stamp = self.stamp_in_view(&name, &stat);
                    contents.found.insert(name, stamp);
                }
            }
        }
        Ok(contents)
    }
}

impl Contents {
    fn unless_unknown<T>(&mut self, name: &Path, result: Result<T, Errno>) -> Option<T> {
        match result {
            // A process that still runs has removed or replaced it.
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) | Ok(_) => {}
            Err(error) => self.unknown.push((name.to_owned(), error)),
        }
        result.ok()
    }
}
