//! A small file system, hidden under the session's `/dev`, that masks are cut from.
//!
//! Older kernels clone only mounts that are attached, which is why it is mounted at all.

use super::container::View;
use super::mounts::{self, NO_DEVICES, NO_EXEC, READ_ONLY};
use crate::sidecar::Target;
use anyhow::Result;
use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, Timespec, Timestamps};
use rustix::io;
use rustix::mount::MountPropagationFlags;
use rustix::thread::UnshareFlags;
use std::cell::{Cell, OnceCell};
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

/// Anyone may pass through, and nobody may list.
pub const PASSAGE: Mode = Mode::from_raw_mode(0o111);

pub struct Stubs {
    root: OwnedFd,
    device: u64,
    made: Cell<u32>,
    container: Option<Container>,
    /// As a [`Workshop`] has, for a session whose root has capabilities.
    strangers: Option<File>,
}

/// A container's `/dev` cannot hide the stubs, so they are mounted in a namespace of the caller's.
struct Container {
    view: View,
    host: View,
    /// Made for the first mask, since most containers need none.
    workshop: OnceCell<Workshop>,
}

struct Workshop {
    view: View,
    /// A user namespace that maps no owner of a stub, so that no capability opens one.
    strangers: Option<File>,
}

impl Stubs {
    /// The session's `/dev` must be mounted next.
    pub fn mount() -> Result<Self> {
        let stubs = Self::detached(None)?;
        stubs.attach()?;
        Ok(stubs)
    }

    /// It moves the caller into the container's mounts.
    pub fn for_container(view: View) -> Result<Self> {
        let host = View::of(&Target::of(std::process::id())?)?;
        view.enter()?;
        Self::detached(Some(Container { view, host, workshop: OnceCell::new() }))
    }

    fn attach(&self) -> io::Result<()> {
        mounts::attach(&self.root, mounts::open_at(CWD, "/dev", OFlags::PATH)?)
    }

    fn detached(container: Option<Container>) -> Result<Self> {
        let root = mounts::create("tmpfs", &[("mode", "0700")], NO_DEVICES | NO_EXEC)?;
        for kind in [FileType::Directory, FileType::Socket, FileType::RegularFile] {
            make_node(&root, name_for(kind), kind, Mode::empty())?;
        }
        Ok(Self {
            device: rustix::fs::fstat(&root)?.st_dev,
            root,
            made: Cell::new(0),
            container,
            strangers: None,
        })
    }

    /// Once the session has its `/proc`.
    pub fn close_to_root(&mut self) {
        self.strangers = crate::process::user_namespace_of_strangers().ok();
    }

    /// Whether `handle` is on a mask already.
    pub fn holds(&self, handle: impl AsFd) -> io::Result<bool> {
        Ok(rustix::fs::fstat(handle)?.st_dev == self.device)
    }

    /// Covers `target` with something of its kind that nobody can open.
    pub fn hide(&self, target: &OwnedFd) -> io::Result<()> {
        self.lay(name_for(mounts::kind(target)?), target)
    }

    /// Mounts the stub called `name` over `target`.
    pub fn lay(&self, name: &str, target: impl AsFd) -> io::Result<()> {
        let mask = match &self.container {
            Some(container) => {
                let mask = self.cut_in_workshop(container, name);
                container.view.enter().and(mask)?
            }
            None => mounts::clone_one(&self.root, name)?,
        };
        // Before Linux 6.3 this fails, and the tripwire kills a root that opens the empty stub.
        let _ = self.strangers.as_ref().map(|users| mounts::map_owners(&mask, users));
        mounts::restrict_one(&mask, READ_ONLY)?;
        mounts::attach(&mask, target)
    }

    fn cut_in_workshop(&self, container: &Container, name: &str) -> io::Result<OwnedFd> {
        let workshop = match container.workshop.get() {
            Some(workshop) => workshop,
            None => {
                container.host.enter()?;
                let made = self.make_workshop().map_err(|error| {
                    let cause = error.downcast_ref().and_then(io::Errno::from_io_error);
                    cause.or(error.downcast_ref().copied()).unwrap_or(io::Errno::IO)
                })?;
                container.workshop.get_or_init(|| made)
            }
        };
        workshop.view.enter()?;
        let mask = mounts::clone_one(&self.root, name)?;
        // tmpfs takes this from Linux 6.3. Before that, the container's root opens an empty stub.
        let _ = workshop.strangers.as_ref().map(|users| mounts::map_owners(&mask, users));
        Ok(mask)
    }

    fn make_workshop(&self) -> Result<Workshop> {
        let strangers = crate::process::user_namespace_of_strangers().ok();
        // SAFETY: a sidecar has one thread, and the descriptor table stays shared.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }?;
        rustix::mount::mount_change(
            "/",
            MountPropagationFlags::PRIVATE | MountPropagationFlags::REC,
        )?;
        self.attach()?;
        Ok(Workshop { view: View::of(&Target::of(std::process::id())?)?, strangers })
    }

    /// Stores a file that anyone can read, and gives its name.
    pub fn add_text(&self, text: &str) -> Result<String> {
        self.add_file(text, 0o644)
    }

    /// Likewise for a denied file's stand-in, which the programs know by its sticky bit.
    pub fn add_redacted(&self, text: &str) -> Result<String> {
        self.add_file(text, 0o1644)
    }

    pub fn add_link(&self, target: &Path) -> io::Result<String> {
        let name = self.made.replace(self.made.get() + 1).to_string();
        rustix::fs::symlinkat(target, &self.root, &name).map(|()| name)
    }

    /// A file that nobody can open, which git takes for `real` unchanged.
    pub fn add_lookalike(&self, real: &OwnedFd) -> io::Result<String> {
        let like = rustix::fs::fstat(real)?;
        let (name, _) =
            self.add(FileType::RegularFile, Mode::from_raw_mode(like.st_mode) & Mode::XUSR)?;
        let file = mounts::open_at(&self.root, &name, OFlags::WRONLY)?;
        rustix::fs::ftruncate(&file, like.st_size as u64)?;
        let time = Timespec { tv_sec: like.st_mtime as _, tv_nsec: like.st_mtime_nsec as _ };
        rustix::fs::futimens(&file, &Timestamps { last_access: time, last_modification: time })?;
        Ok(name)
    }

    fn add_file(&self, text: &str, mode: u32) -> Result<String> {
        let (name, _) = self.add(FileType::RegularFile, Mode::from_raw_mode(mode))?;
        let file = mounts::open_at(&self.root, &name, OFlags::WRONLY)?;
        File::from(file).write_all(text.as_bytes())?;
        Ok(name)
    }

    pub fn add(&self, kind: FileType, mode: Mode) -> io::Result<(String, OwnedFd)> {
        let name = self.made.replace(self.made.get() + 1).to_string();
        make_node(&self.root, &name, kind, mode)?;
        let handle = mounts::open_at(&self.root, &name, OFlags::PATH)?;
        Ok((name, handle))
    }

    /// Keeps `target` from being renamed or removed in this namespace.
    ///
    /// The kernel refuses both for a name that is a mount point anywhere in the namespace. So the
    /// mount is made here, out of sight, and files can still be moved in and out without EXDEV.
    pub fn pin(&self, target: &OwnedFd) -> io::Result<()> {
        let (_, place) = self.add(mounts::kind(target)?, Mode::empty())?;
        let twin = mounts::clone_one(target, "")?;
        mounts::attach(&twin, place)?;
        self.hide(&twin)
    }
}

fn name_for(kind: FileType) -> &'static str {
    match kind {
        FileType::Directory => "folder",
        FileType::Socket => "socket",
        _ => "file",
    }
}

/// Makes an empty folder, socket or file that something of this kind can be mounted on.
pub fn make_node(
    base: impl AsFd,
    name: impl AsRef<Path>,
    kind: FileType,
    mode: Mode,
) -> io::Result<()> {
    let (base, name) = (base.as_fd(), name.as_ref());
    match kind {
        FileType::Directory => rustix::fs::mkdirat(base, name, mode)?,
        FileType::Socket => rustix::fs::mknodat(base, name, kind, mode, 0)?,
        _ => rustix::fs::mknodat(base, name, FileType::RegularFile, mode, 0)?,
    }
    // The umask may have taken bits away.
    if mode.is_empty() { Ok(()) } else { rustix::fs::chmodat(base, name, mode, AtFlags::empty()) }
}
