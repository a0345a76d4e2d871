//! Writing a file whole or not at all.
//!
//! The content gathers in a draft beside the file, which then takes its name. If that would break a
//! rule or change what the file is, it gathers in the session's temp folder and is copied in place.

use super::{copy, open_regular};
use fence_policy::Bound;
use rustix::fs::{Access, AtFlags, FallocateFlags, StatxAttributes, StatxFlags};
use rustix::io::Errno;
use std::ffi::OsStr;
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, ErrorKind, Read, Seek};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

const NEW_MODE: u32 = 0o644;

pub struct Draft {
    file: File,
    /// The real path that it is for.
    target: PathBuf,
    is_beside: bool,
    /// To be set, if the file lacks it.
    mode: u32,
    pub modified: Option<SystemTime>,
    pub length: u64,
    litter: Litter,
}

/// What is removed unless the draft is committed.
#[derive(Default)]
pub struct Litter {
    draft: Option<PathBuf>,
    /// Outermost first.
    folders: Vec<PathBuf>,
}

impl Litter {
    /// As `mkdir -p`. Where it cannot look, it leaves the refusal to the file's own open.
    pub fn make_folders(&mut self, folder: &Path) -> io::Result<()> {
        let missing: Vec<_> =
            folder.ancestors().take_while(|it| *it != "" && is_absent(it)).collect();
        for folder in missing.into_iter().rev() {
            match fs::create_dir(folder) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                made => made.map(|()| self.folders.push(folder.into()))?,
            }
        }
        Ok(())
    }

    pub fn keep(&mut self) {
        (self.draft, self.folders) = Default::default();
    }
}

impl Drop for Litter {
    fn drop(&mut self) {
        self.draft.iter().for_each(|draft| drop(fs::remove_file(draft)));
        self.folders.iter().rev().for_each(|folder| drop(fs::remove_dir(folder)));
    }
}

fn is_absent(path: &Path) -> bool {
    path.symlink_metadata().is_err_and(|error| error.kind() == ErrorKind::NotFound)
}

impl Draft {
    /// Without a `mode`, a file that exists keeps its own. With `replaces`, the user's own file goes
    /// even if it is read-only, as with tar.
    pub fn begin(
        bound: &Bound,
        path: &Path,
        mode: Option<u32>,
        replaces: bool,
    ) -> io::Result<Self> {
        let spelt = path.as_os_str().as_bytes();
        if path.file_name().is_none() || spelt.ends_with(b"/") || spelt.ends_with(b"/.") {
            return path.metadata().and(Err(Errno::ISDIR.into()));
        }
        let mut litter = Litter::default();
        litter.make_folders(path.parent().unwrap_or(path))?;
        let (target, old) = find_target(bound, path, replaces)?;

        let mut random = [0; 8];
        rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty())?;
        let name = format!(".fence-{:016x}", u64::from_ne_bytes(random));
        let beside = target.with_file_name(&name);
        let is_beside = bound.allows_write(beside.as_os_str().as_bytes())
            && rustix::fs::access(target.with_file_name(""), Access::WRITE_OK).is_ok()
            && old.as_ref().is_none_or(|(file, about)| can_be_replaced(file, about));
        let place = if is_beside { beside } else { Path::new(bound.own_temp()).join(name) };
        let file =
            File::options().read(true).write(true).create_new(true).mode(0o600).open(&place)?;
        litter.draft = Some(place);
        if let Some((_, old)) = old.as_ref().filter(|_| is_beside) {
            let own = file.metadata()?;
            if (own.uid(), own.gid()) != (old.uid(), old.gid()) {
                std::os::unix::fs::fchown(&file, Some(old.uid()), Some(old.gid()))?;
            }
        }
        let mode = mode.or(old.map(|(_, about)| about.mode())).unwrap_or(NEW_MODE) & 0o777;
        Ok(Self { file, target, is_beside, mode, modified: None, length: 0, litter })
    }

    pub fn fill(mut self, content: &mut impl Read) -> io::Result<Self> {
        self.length = copy(content, &mut self.file)?;
        Ok(self)
    }

    pub fn commit(mut self) -> io::Result<()> {
        match self.litter.draft.as_ref().filter(|_| self.is_beside) {
            Some(draft) => {
                self.set_attributes(&self.file)?;
                fs::rename(draft, &self.target)?;
                self.litter.keep();
            }
            None => {
                let file = self.copy_in_place()?;
                // Only its owner could.
                if is_mine(&file.metadata()?) {
                    self.set_attributes(&file)?;
                }
                self.litter.folders.clear();
            }
        }
        Ok(())
    }

    fn set_attributes(&self, file: &File) -> io::Result<()> {
        if file.metadata()?.mode() & 0o777 != self.mode {
            file.set_permissions(Permissions::from_mode(self.mode))?;
        }
        self.modified.map_or(Ok(()), |time| file.set_modified(time))
    }

    fn copy_in_place(&mut self) -> io::Result<File> {
        let is_new = is_absent(&self.target);
        let (mut file, _) = open_regular(&self.target, File::options().write(true).create(true))?;
        // So that a full disk stops it before the first byte has changed.
        if let Err(error @ (Errno::NOSPC | Errno::DQUOT | Errno::FBIG)) =
            rustix::fs::fallocate(&file, FallocateFlags::KEEP_SIZE, 0, self.length)
        {
            is_new.then(|| fs::remove_file(&self.target));
            return Err(error.into());
        }
        self.file.rewind()?;
        copy(&mut self.file, &mut file)?;
        file.set_len(self.length).map(|()| file)
    }
}

/// The real path, and the file that is there. Unless the path is plainly allowed it is opened as any
/// program would, so that a refusal names it and not its draft.
fn find_target(
    bound: &Bound,
    path: &Path,
    replaces: bool,
) -> io::Result<(PathBuf, Option<(File, Metadata)>)> {
    let is_sealed = |it: Metadata| it.is_file() && it.mode() & 0o200 == 0 && is_mine(&it);
    let is_free = is_absent(path) || (replaces && path.symlink_metadata().is_ok_and(is_sealed));
    if let Some(name) = path.file_name().filter(|_| is_free) {
        let target = Path::new(".").join(path).with_file_name("").canonicalize()?.join(name);
        let bytes = target.as_os_str().as_bytes();
        if bound.allows_write(bytes) {
            return Ok((target, None));
        } else if bound.denies.iter().any(|it| it.stops(bound.mode) && it.names_write(bytes)) {
            // For the record. With `O_CREAT`, the tripwire would leave an empty file behind.
            let _ = open_regular(path, File::options().write(true));
            return Err(Errno::ACCESS.into());
        }
    }
    let existed = path.exists();
    let (file, about) = open_regular(path, File::options().write(true).create(true))?;
    let target = fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
    // Another writer has just replaced it, which the kernel marks in its name.
    if let Some(name) = target.as_os_str().as_bytes().strip_suffix(b" (deleted)")
        && !target.symlink_metadata().is_ok_and(|it| it.ino() == about.ino())
    {
        return Ok((OsStr::from_bytes(name).into(), None));
    }
    if !existed {
        fs::remove_file(&target)?;
    }
    Ok((target, existed.then_some((file, about))))
}

/// Whether this process can change the file's owner and mode as the owner could.
fn is_mine(about: &Metadata) -> bool {
    about.uid() == rustix::process::geteuid().as_raw() || is_capable()
}

fn is_capable() -> bool {
    rustix::thread::capabilities(None).is_ok_and(|sets| !sets.effective.is_empty())
}

/// Whether a new file under its name would be the same to everyone else.
fn can_be_replaced(file: &File, about: &Metadata) -> bool {
    let facts = rustix::fs::statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::empty());
    let is_mount = facts.is_ok_and(|it| it.stx_attributes.contains(StatxAttributes::MOUNT_ROOT));
    let has_acl = rustix::fs::fgetxattr(file, "system.posix_acl_access", &mut [0u8; 0][..]).is_ok();
    let has_my_group = about.gid() == rustix::process::getegid().as_raw() || is_capable();
    about.nlink() <= 1 && !is_mount && !has_acl && is_mine(about) && has_my_group
}
