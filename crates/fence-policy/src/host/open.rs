//! Opening a file that the caller has named, without following a link that a session could have
//! made. The caller may be root, and so must not be led to a file of the session's choosing.
//!
//! The path is walked one name at a time, from one open folder to the next, so a link that is
//! swapped in meanwhile is seen like any other.

use super::footprint;
use fence_model::text::printable;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

/// As in the kernel.
const MAX_LINKS: usize = 40;
const OWN_DESCRIPTORS: &str = "/proc/self/fd";

pub struct Opened {
    pub file: File,
    /// Its real path, if it is a regular file that has one.
    pub path: Option<PathBuf>,
    /// It was reached through a descriptor, as `/dev/stdout` is.
    pub is_stream: bool,
    pub is_new: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Read,
    /// Only the real path is wanted.
    Resolve,
    /// The same, of a folder that the caller is to write in.
    ResolveOutput,
    /// The same, of one whose content the caller is to read.
    ResolveInput,
    Write {
        makes_folders: bool,
    },
}

pub fn open_to_read(path: &Path) -> io::Result<Opened> {
    open(path, Purpose::Read)
}

/// Makes or empties the file. A stream is appended to.
pub fn open_to_write(path: &Path, makes_folders: bool) -> io::Result<Opened> {
    open(path, Purpose::Write { makes_folders })
}

/// The real path of a folder that a new session is to have. That session gets no rights but its
/// user's, so only the links that are known to lie in a session's reach are refused.
pub fn real_folder(path: &Path) -> io::Result<PathBuf> {
    open(path, Purpose::Resolve)?.path.ok_or_else(|| io::Error::other("it is not a folder"))
}

/// The real path of a folder whose content the caller is to read.
pub fn input_folder(path: &Path) -> io::Result<PathBuf> {
    open(path, Purpose::ResolveInput)?.path.ok_or_else(|| io::Error::other("it is not a folder"))
}

/// The real path of a folder that the caller is to write in.
pub fn output_folder(path: &Path) -> io::Result<PathBuf> {
    open(path, Purpose::ResolveOutput)?.path.ok_or_else(|| io::Error::other("it is not a folder"))
}

fn open(path: &Path, purpose: Purpose) -> io::Result<Opened> {
    let resolves =
        matches!(purpose, Purpose::Resolve | Purpose::ResolveOutput | Purpose::ResolveInput);
    let mut folder = Folder::at(if path.is_absolute() { "/" } else { "." })?;
    let (mut names, mut links) = (names_of(path), 0);
    while let Some(name) = names.pop() {
        let found = match folder.entry(&name) {
            Err(error) if error.kind() == ErrorKind::NotFound => match purpose {
                Purpose::Write { .. } if names.is_empty() => return folder.create(&name),
                Purpose::Write { makes_folders: true } => {
                    fs::create_dir(folder.path_to(&name))?;
                    folder.entry(&name)?
                }
                _ => return Err(error),
            },
            found => found?,
        };
        let (about, real) = (found.metadata()?, folder.real_path_of(&name));
        if !about.is_symlink() {
            if names.is_empty() && resolves {
                let path = about.is_dir().then_some(real);
                return Ok(Opened { file: found, path, is_stream: false, is_new: false });
            } else if names.is_empty() {
                return folder.open(&name, &about, purpose);
            }
            folder = Folder { handle: found, real };
            continue;
        }
        links += 1;
        if links > MAX_LINKS {
            return Err(io::Error::from_raw_os_error(libc::ELOOP));
        }
        // The text of a process's link in /proc may name nothing, so the kernel must follow it.
        if folder.real.starts_with("/proc") && folder.real != Path::new("/proc") {
            if names.is_empty() && resolves {
                names.push(".".into());
            } else if names.is_empty() {
                return folder.open_stream(&name, purpose);
            }
            let link = folder.path_to(&name);
            folder = Folder { handle: handle(&link, 0)?, real: fs::read_link(link)? };
            continue;
        }
        let text = fs::read_link(folder.path_to(&name))?;
        // Asked again, since a link that was swapped before its text was read has a new time.
        if let Some(doubt) = doubt(&real, &found.metadata()?, purpose) {
            let (link, text) = (real.display(), text.display());
            return Err(refusal(format!(
                "{link} is a link that a session could have made ({doubt}), so it is not \
                 followed; it leads to {text}. Remove it, or give the real path"
            )));
        }
        if text.is_absolute() {
            folder = Folder::at("/")?;
        }
        names.extend(names_of(&text));
    }
    Err(io::Error::from_raw_os_error(libc::ENOENT))
}

/// Why a session could have made the link at this real path. Otherwise it is root's or the caller's.
fn doubt(link: &Path, about: &Metadata, purpose: Purpose) -> Option<&'static str> {
    // Without /proc, only root is trusted.
    let caller = fs::metadata("/proc/self").map_or((0, 0), |own| (own.uid(), own.gid()));
    let is_trusted = |about: &Metadata| about.uid() == 0 || about.uid() == caller.0;
    let is_guarded = |folder: &Path| {
        folder.symlink_metadata().is_ok_and(|folder| {
            let others = if folder.gid() == caller.1 { 0o002 } else { 0o022 };
            is_trusted(&folder) && (folder.mode() & others == 0 || folder.mode() & 0o1000 != 0)
        }) || is_on_read_only_mount(folder) == Some(true)
    };
    // This holds even where the daemon's markers are out of sight.
    let is_in_work_folder = || {
        let current = std::env::current_dir();
        current.is_ok_and(|current| current.parent().is_some() && link.starts_with(current))
    };
    match link.parent().and_then(Path::to_str) {
        Some("/dev" | "/proc") => None,
        _ if footprint::covers(link, about) => Some("a session could write its folder"),
        _ if purpose == Purpose::Resolve => None,
        _ if !is_trusted(about) => Some("it is another user's"),
        _ if !link.ancestors().skip(1).all(is_guarded) => {
            Some("another user can change its folder")
        }
        _ if !matches!(purpose, Purpose::Read | Purpose::ResolveInput) && is_in_work_folder() => {
            Some("it is in the current folder")
        }
        _ => None,
    }
}

/// By /proc, since this crate makes no syscall that `std` lacks.
fn is_on_read_only_mount(folder: &Path) -> Option<bool> {
    let handle = handle(folder, libc::O_NOFOLLOW).ok()?;
    let about = fs::read_to_string(format!("/proc/self/fdinfo/{}", handle.as_raw_fd())).ok()?;
    let id = about.lines().find_map(|line| line.strip_prefix("mnt_id:"))?.trim();
    let mounts = fs::read("/proc/thread-self/mountinfo").ok()?;
    let mounts = String::from_utf8_lossy(&mounts);
    let mount = mounts.lines().find(|line| line.split(' ').next() == Some(id))?;
    Some(mount.split(' ').nth(5)?.starts_with("ro"))
}

fn refusal(message: String) -> io::Error {
    io::Error::new(ErrorKind::PermissionDenied, printable(&message).into_owned())
}

/// Last first. A closing slash becomes `.`, which only a folder has.
fn names_of(path: &Path) -> Vec<OsString> {
    let bytes = path.as_os_str().as_bytes();
    let names = bytes.rsplit(|&byte| byte == b'/').filter(|name| !name.is_empty());
    let closing = bytes.ends_with(b"/").then_some(&b"."[..]);
    closing.into_iter().chain(names).map(|name| OsStr::from_bytes(name).to_owned()).collect()
}

fn handle(path: &Path, flags: i32) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_PATH | flags).open(path)
}

fn options(purpose: Purpose, flags: i32) -> OpenOptions {
    let (mut options, reads) = (File::options(), purpose == Purpose::Read);
    options.read(reads).write(!reads).custom_flags(libc::O_NOCTTY | flags);
    options
}

struct Folder {
    handle: File,
    real: PathBuf,
}

impl Folder {
    fn at(path: &str) -> io::Result<Self> {
        let real = if path == "." { std::env::current_dir()? } else { path.into() };
        Ok(Self { handle: handle(Path::new(path), 0)?, real })
    }

    /// A path that stands for `openat`. Where there is no /proc, no session runs to race with us.
    fn path_to(&self, name: &OsStr) -> PathBuf {
        static HAS_PROC: LazyLock<bool> = LazyLock::new(|| Path::new(OWN_DESCRIPTORS).is_dir());
        match *HAS_PROC {
            true => Path::new(OWN_DESCRIPTORS).join(self.handle.as_raw_fd().to_string()).join(name),
            false => self.real.join(name),
        }
    }

    fn real_path_of(&self, name: &OsStr) -> PathBuf {
        match name.as_bytes() {
            b"." => self.real.clone(),
            b".." => self.real.parent().unwrap_or(&self.real).to_owned(),
            _ => self.real.join(name),
        }
    }

    fn entry(&self, name: &OsStr) -> io::Result<File> {
        handle(&self.path_to(name), libc::O_NOFOLLOW)
    }

    fn create(&self, name: &OsStr) -> io::Result<Opened> {
        let file = File::options().write(true).create_new(true).open(self.path_to(name))?;
        Ok(Opened { file, path: Some(self.real_path_of(name)), is_stream: false, is_new: true })
    }

    fn open_stream(&self, name: &OsStr, purpose: Purpose) -> io::Result<Opened> {
        let link = self.path_to(name);
        let file = options(purpose, 0).append(purpose != Purpose::Read).open(&link)?;
        let path = fs::read_link(link).ok().filter(|real| real.is_absolute() && real.is_file());
        Ok(Opened { file, path, is_stream: true, is_new: false })
    }

    /// `about` describes what the walk found under this name.
    fn open(&self, name: &OsStr, about: &Metadata, purpose: Purpose) -> io::Result<Opened> {
        let (path, real) = (self.path_to(name), self.real_path_of(name));
        let is_same = |now: &Metadata| {
            (now.dev(), now.ino(), now.file_type()) == (about.dev(), about.ino(), about.file_type())
        };
        // A name that was removed meanwhile would not be among the links that `about` counts.
        let named = path.symlink_metadata()?;
        let is_shared = about.is_file() && about.nlink().max(named.nlink()) > 1;
        let is_special = !about.is_file() && !about.is_dir();
        let is_in_doubt = || !real.starts_with("/dev") && footprint::covers(&real, about);
        if is_shared && (purpose != Purpose::Read || is_in_doubt()) || is_special && is_in_doubt() {
            let what = if is_shared { "a hard link" } else { "a pipe, socket or device" };
            return Err(refusal(format!(
                "{} is {what} that a session could have made. Remove it, or name a plain file",
                real.display()
            )));
        }
        // It does not wait for a pipe that takes a plain file's place.
        let waits = if is_special { 0 } else { libc::O_NONBLOCK };
        let file = options(purpose, libc::O_NOFOLLOW | waits).open(path)?;
        if !is_same(&named) || !is_same(&file.metadata()?) {
            return Err(refusal(format!("{} was replaced while it was opened", real.display())));
        }
        if about.is_file() && purpose != Purpose::Read {
            file.set_len(0)?;
        }
        Ok(Opened { file, path: about.is_file().then_some(real), is_stream: false, is_new: false })
    }
}
