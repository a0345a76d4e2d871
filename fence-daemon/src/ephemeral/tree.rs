//! Reading the host's files and a layer's, without following a link.

use super::EntryKind;
use fence_sandbox::confine::files::have_same_bytes;
use fence_sandbox::confine::mounts::{self, from_root, open_at};
use rustix::fs::{FileType, OFlags, Stat};
use rustix::io::Errno;
use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

pub struct Tree(pub OwnedFd);

/// Something that was found in a tree.
pub struct Entry<'a> {
    pub tree: &'a Tree,
    pub path: PathBuf,
    pub stat: Stat,
}

impl Tree {
    /// A path that leads through a link or a file names nothing.
    pub fn entry(&self, path: &Path) -> io::Result<Option<Entry<'_>>> {
        let path = from_root(path);
        match open_at(&self.0, &path, OFlags::PATH).and_then(rustix::fs::fstat) {
            Ok(stat) => Ok(Some(Entry { tree: self, path, stat })),
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }
}

impl Entry<'_> {
    /// `None` for what is not carried over: sockets, pipes and devices.
    pub fn kind(&self) -> Option<EntryKind> {
        match FileType::from_raw_mode(self.stat.st_mode) {
            FileType::RegularFile => Some(EntryKind::File),
            FileType::Directory => Some(EntryKind::Folder),
            FileType::Symlink => Some(EntryKind::Link),
            _ => None,
        }
    }

    pub fn is_folder(&self) -> bool {
        self.kind() == Some(EntryKind::Folder)
    }

    /// The permissions that are carried over. A folder always stays open to its owner.
    pub fn mode(&self) -> u32 {
        self.stat.st_mode & 0o777 | if self.is_folder() { 0o700 } else { 0 }
    }

    pub fn open(&self) -> io::Result<OwnedFd> {
        Ok(open_at(&self.tree.0, &self.path, OFlags::RDONLY | OFlags::NONBLOCK)?)
    }

    pub fn names(&self) -> io::Result<BTreeSet<OsString>> {
        if !self.is_folder() {
            return Ok(BTreeSet::new());
        }
        Ok(mounts::list(&self.tree.0, &self.path)?.into_iter().map(|(name, _)| name).collect())
    }

    /// A file's bytes, or a link's text.
    pub fn content(&self) -> io::Result<Box<dyn BufRead>> {
        Ok(match self.kind() {
            Some(EntryKind::File) => Box::new(BufReader::new(File::from(self.open()?))),
            Some(EntryKind::Link) => {
                let link = open_at(&self.tree.0, &self.path, OFlags::PATH)?;
                Box::new(Cursor::new(rustix::fs::readlinkat(link, "", Vec::new())?.into_bytes()))
            }
            _ => Box::new(io::empty()),
        })
    }

    pub fn is_like(&self, other: &Entry) -> io::Result<bool> {
        if self.kind() != other.kind() || self.mode() != other.mode() {
            return Ok(false);
        }
        if self.is_folder() || self.stat.st_size != other.stat.st_size {
            return Ok(self.is_folder());
        }
        have_same_bytes(self.content()?, other.content()?)
    }
}
