//! Writing here what came out of a session.
//!
//! It is the agent's, and the caller may be root. So nothing is written through a link, and nothing
//! keeps an owner or a set-id bit.

use super::archive::{open_below, open_real, within};
use anyhow::{Context, Result, bail, ensure};
use fence_policy::host::output_folder;
use rustix::fs::OFlags;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use tar::{Entry, EntryType};

pub struct Destination {
    top: File,
    /// Under `sudo`, what is made is the calling user's.
    owner: Option<(u32, u32)>,
}

impl Destination {
    pub fn open(folder: &Path) -> Result<Self> {
        let [uid, gid] = crate::users::sudo_caller();
        let owner = uid.zip(gid).filter(|_| rustix::process::geteuid().is_root());
        Ok(Self { top: open_real(&output_folder(folder)?)?, owner })
    }

    /// The folder that holds `path`, which must stay open, and the entry's path through it.
    fn locate(&self, path: &Path) -> Result<(File, PathBuf)> {
        let name = path.file_name().context("it has no name")?;
        let folder =
            open_below(&self.top, &path.with_file_name(""), OFlags::PATH | OFlags::DIRECTORY)
                .context("a folder above it is missing, or is a link")?;
        let entry = within(&folder, name);
        Ok((folder, entry))
    }

    fn hand_over(&self, entry: &Path) -> io::Result<()> {
        let give = |(uid, gid)| std::os::unix::fs::lchown(entry, Some(uid), Some(gid));
        self.owner.map_or(Ok(()), give)
    }

    pub fn make_folder(&self, path: &Path, mode: u32) -> Result<()> {
        if path == "" {
            return Ok(());
        }
        let (_folder, entry) = self.locate(path)?;
        // Its content has yet to be written.
        match DirBuilder::new().mode(mode & 0o777 | 0o700).create(&entry) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                ensure!(entry.symlink_metadata()?.is_dir(), "a file or a link is in its place");
                Ok(())
            }
            made => Ok(made.and_then(|()| self.hand_over(&entry))?),
        }
    }

    /// Whole or not at all. A link in its place is replaced, and not followed.
    pub fn write(
        &self,
        path: &Path,
        content: &mut impl Read,
        mode: u32,
        expected: Option<(u64, SystemTime)>,
    ) -> Result<()> {
        let (folder, entry) = self.locate(path)?;
        let is_special = |it: fs::Metadata| !(it.is_file() || it.is_dir() || it.is_symlink());
        ensure!(
            !entry.symlink_metadata().is_ok_and(is_special),
            "it is a device or a pipe; use `-`"
        );
        let mut builder = tempfile::Builder::new();
        builder.prefix(".fence-").permissions(Permissions::from_mode(mode & 0o777));
        let mut draft = builder.tempfile_in(within(&folder, ""))?;
        let length = io::copy(content, draft.as_file_mut())?;
        if let Some((size, modified)) = expected {
            ensure!(length == size, "the copy broke off within it");
            draft.as_file().set_modified(modified)?;
        }
        if let Some((uid, gid)) = self.owner {
            std::os::unix::fs::fchown(draft.as_file(), Some(uid), Some(gid))?;
        }
        Ok(draft.persist(entry).map(drop).map_err(|failure| failure.error)?)
    }

    /// Puts an archive's entry below `folder`.
    pub fn unpack(&self, folder: &Path, entry: &mut Entry<impl Read>) -> Result<()> {
        let (name, header) = (entry.path()?.into_owned(), entry.header().clone());
        let (path, mode) = (folder.join(&name), header.mode()?);
        let mut unpack = || {
            let stays = name.components().all(|it| matches!(it, std::path::Component::Normal(_)));
            ensure!(stays, "it leads out of the folder");
            match header.entry_type() {
                EntryType::Directory => self.make_folder(&path, mode),
                EntryType::Regular => {
                    let modified =
                        SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(header.mtime()?));
                    let expected = (entry.size(), modified.unwrap_or(SystemTime::UNIX_EPOCH));
                    self.write(&path, entry, mode, Some(expected))
                }
                EntryType::Symlink => {
                    let (_folder, link) = self.locate(&path)?;
                    let _ = fs::remove_file(&link);
                    let target = entry.link_name()?.context("the link leads nowhere")?;
                    Ok(std::os::unix::fs::symlink(target, &link)
                        .and_then(|()| self.hand_over(&link))?)
                }
                _ => bail!("it is not a file, a folder or a link"),
            }
        };
        unpack().with_context(|| format!("at {}", name.display()))
    }
}
