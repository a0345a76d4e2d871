//! Copying single entries between trees that an agent has had its hands on. No link is followed.

use super::mounts::open_at;
use rustix::fs::{AtFlags, FileType, Mode, OFlags, SeekFrom, Stat, Timespec, Timestamps};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

/// Enough of a file's status to tell that it has changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    mode: u32,
    inode: u64,
    size: i64,
    modified: (i64, i64),
    changed: (i64, i64),
}

impl Stamp {
    pub fn of(stat: &Stat) -> Self {
        let changed = (stat.st_ctime, stat.st_ctime_nsec as i64);
        let modified = (stat.st_mtime, stat.st_mtime_nsec as i64);
        Self { mode: stat.st_mode, inode: stat.st_ino, size: stat.st_size, modified, changed }
    }

    pub fn changed_after(&self, time: (i64, i64)) -> bool {
        self.changed > time
    }

    /// Leaves out what changes when another name of the file goes, or a folder's entries do.
    pub fn has_same_content(&self, other: &Self) -> bool {
        (self.mode, self.inode) == (other.mode, other.inode)
            && (self.is_folder() || (self.size, self.modified) == (other.size, other.modified))
    }

    pub fn differs_only_in_inode(&self, other: &Self) -> bool {
        self.inode != other.inode && Self { inode: other.inode, ..*self } == *other
    }

    pub fn is_folder(&self) -> bool {
        FileType::from_raw_mode(self.mode) == FileType::Directory
    }
}

pub fn can_copy(kind: FileType) -> bool {
    matches!(kind, FileType::RegularFile | FileType::Directory | FileType::Symlink)
}

pub fn have_same_bytes(mut ours: impl BufRead, mut theirs: impl BufRead) -> io::Result<bool> {
    loop {
        let (left, right) = (ours.fill_buf()?, theirs.fill_buf()?);
        let length = left.len().min(right.len());
        if length == 0 || left[..length] != right[..length] {
            return Ok(left.is_empty() && right.is_empty());
        }
        ours.consume(length);
        theirs.consume(length);
    }
}

/// Whether both trees are known to have a file at `path`, with the same permissions and bytes.
pub(super) fn are_alike(ours: &OwnedFd, theirs: &OwnedFd, path: &Path) -> bool {
    let open = |tree| {
        let stat = open_at(tree, path, OFlags::PATH).and_then(rustix::fs::fstat).ok()?;
        (FileType::from_raw_mode(stat.st_mode) == FileType::RegularFile).then_some(())?;
        let file = open_at(tree, path, OFlags::RDONLY | OFlags::NONBLOCK).ok()?;
        Some(((stat.st_mode & 0o777, stat.st_size), BufReader::new(File::from(file))))
    };
    open(ours).zip(open(theirs)).is_some_and(|(ours, theirs)| {
        ours.0 == theirs.0 && have_same_bytes(ours.1, theirs.1).unwrap_or(false)
    })
}

/// The folder that holds `path`, and its name there.
pub fn split(base: impl AsFd, path: &Path) -> io::Result<(OwnedFd, &OsStr)> {
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
    Ok((open_at(base, Path::new(".").join(parent), OFlags::PATH | OFlags::DIRECTORY)?, name))
}

/// Copies a file, a link, or a folder without its contents. A file or link appears whole or not
/// at all. Set-id bits are left behind. `session` names the temporary file, so that a second
/// try clears away what an interrupted one left.
pub fn copy(
    from: impl AsFd,
    source: &Path,
    to: impl AsFd,
    target: &Path,
    session: &str,
) -> io::Result<()> {
    let (stat, (folder, name)) =
        (rustix::fs::fstat(open_at(&from, source, OFlags::PATH)?)?, split(to, target)?);
    match FileType::from_raw_mode(stat.st_mode) {
        FileType::Directory => make_folder(&folder, name, permissions(&stat) | Mode::RWXU),
        _ => Draft::of(from, source, &folder, session)?.rename_to(&folder, name),
    }
}

fn permissions(stat: &Stat) -> Mode {
    Mode::from_raw_mode(stat.st_mode & 0o777)
}

pub(super) fn draft_name(session: &str) -> String {
    format!(".fence-{session}.tmp")
}

/// A copy of a file or link under a temporary name. It goes unless it is renamed.
pub(super) struct Draft<'a> {
    folder: &'a OwnedFd,
    name: String,
}

impl<'a> Draft<'a> {
    pub fn of(
        from: impl AsFd,
        source: &Path,
        folder: &'a OwnedFd,
        session: &str,
    ) -> io::Result<Self> {
        let handle = open_at(&from, source, OFlags::PATH)?;
        let (stat, draft) =
            (rustix::fs::fstat(&handle)?, Self { folder, name: draft_name(session) });
        draft.remove();
        match FileType::from_raw_mode(stat.st_mode) {
            FileType::Symlink => {
                let text = rustix::fs::readlinkat(&handle, "", Vec::new())?;
                rustix::fs::symlinkat(&text, folder, &draft.name)?;
            }
            FileType::RegularFile => {
                let source = open_at(&from, source, OFlags::RDONLY | OFlags::NONBLOCK)?;
                write_file(source.into(), &stat, permissions(&stat), folder, &draft.name)?;
            }
            _ => return Err(Errno::OPNOTSUPP.into()),
        }
        Ok(draft)
    }

    pub fn stamp(&self) -> io::Result<Stamp> {
        Ok(Stamp::of(&rustix::fs::statat(self.folder, &self.name, AtFlags::SYMLINK_NOFOLLOW)?))
    }

    pub fn rename_to(self, folder: &OwnedFd, name: &OsStr) -> io::Result<()> {
        Ok(rustix::fs::renameat(self.folder, &self.name, folder, name)?)
    }

    fn remove(&self) {
        let _ = rustix::fs::unlinkat(self.folder, &self.name, AtFlags::empty());
    }
}

impl Drop for Draft<'_> {
    fn drop(&mut self) {
        self.remove();
    }
}

fn write_file(
    source: File,
    stat: &Stat,
    mode: Mode,
    folder: &OwnedFd,
    name: &str,
) -> io::Result<()> {
    let mut copy =
        File::from(open_at(folder, name, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?);
    copy_data(&source, &mut copy)?;
    rustix::fs::fchmod(&copy, mode)?;
    let time = Timespec { tv_sec: stat.st_mtime, tv_nsec: stat.st_mtime_nsec as _ };
    Ok(rustix::fs::futimens(&copy, &Timestamps { last_access: time, last_modification: time })?)
}

/// Holes stay holes.
fn copy_data(mut source: &File, copy: &mut File) -> io::Result<()> {
    let mut end = 0;
    loop {
        let start = match rustix::fs::seek(source, SeekFrom::Data(end)) {
            Err(Errno::NXIO) => return copy.set_len(source.metadata()?.len()),
            start => start?,
        };
        end = rustix::fs::seek(source, SeekFrom::Hole(start))?;
        source.seek(io::SeekFrom::Start(start))?;
        copy.seek(io::SeekFrom::Start(start))?;
        io::copy(&mut source.take(end - start), copy)?;
    }
}

fn make_folder(parent: &OwnedFd, name: &OsStr, mode: Mode) -> io::Result<()> {
    match rustix::fs::mkdirat(parent, name, mode) {
        Ok(()) | Err(Errno::EXIST) => {}
        Err(error) => return Err(error.into()),
    }
    let folder = open_at(parent, name, OFlags::RDONLY | OFlags::DIRECTORY)?;
    let old = rustix::fs::fstat(&folder)?.st_mode;
    if old & 0o777 != mode.bits() {
        rustix::fs::fchmod(folder, mode | Mode::from_raw_mode(old & 0o7000))?;
    }
    Ok(())
}

/// Removes a file, a link or an empty folder, unless it is gone already.
pub fn remove(base: impl AsFd, path: &Path) -> io::Result<()> {
    let removed = split(base, path).and_then(|(folder, name)| {
        Ok(match rustix::fs::unlinkat(&folder, name, AtFlags::empty()) {
            Err(Errno::ISDIR) => rustix::fs::unlinkat(&folder, name, AtFlags::REMOVEDIR),
            other => other,
        }?)
    });
    removed.or_else(|error| match error.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => Ok(()),
        _ => Err(error),
    })
}
