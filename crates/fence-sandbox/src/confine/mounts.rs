//! The kernel's mount calls, by descriptor, so that no link can redirect them.

use anyhow::{Context, Result};
use rustix::fs::{
    AtFlags, CWD, Dir, FileType, Mode, OFlags, ResolveFlags, StatVfsMountFlags, Statx,
    StatxAttributes, StatxFlags,
};
use rustix::io::{self, Errno};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, MoveMountFlags, OpenTreeFlags};
use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

pub use crate::process::checked;

pub const READ_ONLY: MountAttrFlags = MountAttrFlags::MOUNT_ATTR_RDONLY;
pub const NO_DEVICES: MountAttrFlags = MountAttrFlags::MOUNT_ATTR_NODEV;
pub const NO_SETUID: MountAttrFlags = MountAttrFlags::MOUNT_ATTR_NOSUID;
pub const NO_EXEC: MountAttrFlags = MountAttrFlags::MOUNT_ATTR_NOEXEC;

/// A mount that is attached nowhere yet, and where it is to go.
pub(super) struct DetachedMount {
    pub path: PathBuf,
    pub tree: OwnedFd,
}

/// Opens `path` without following any link in it.
pub fn open_at(base: impl AsFd, path: impl AsRef<Path>, flags: OFlags) -> io::Result<OwnedFd> {
    let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let mode = if flags.contains(OFlags::CREATE) { Mode::RUSR | Mode::WUSR } else { Mode::empty() };
    rustix::fs::openat2(base, path.as_ref(), flags, mode, ResolveFlags::NO_SYMLINKS)
}

/// A handle on whatever is at `path`, which may be a link. `None` if the caller can find nothing.
pub fn find(path: impl AsRef<Path>) -> Result<Option<OwnedFd>> {
    let path = path.as_ref();
    match open_at(CWD, path, OFlags::PATH) {
        Ok(handle) => Ok(Some(handle)),
        Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::ACCESS | Errno::NAMETOOLONG) => {
            Ok(None)
        }
        Err(error) => Err(error).with_context(|| format!("cannot look up {}", path.display())),
    }
}

/// Names the cause, where the kernel would only say that permission is denied.
pub fn ensure_open_to_root(path: &Path) -> Result<()> {
    // For anyone but such a mount's owner, the kernel answers with zeros.
    let is_closed = |path| {
        rustix::fs::statfs(path)
            .is_ok_and(|it| it.f_type == libc::FUSE_SUPER_MAGIC && it.f_namelen == 0)
    };
    anyhow::ensure!(
        !path.ancestors().any(is_closed),
        "it is on a FUSE mount that only its owner may use, and fence must look at it as root. \
         Mount it with `-o allow_root` or `-o allow_other`"
    );
    Ok(())
}

pub fn kind(handle: impl AsFd) -> io::Result<FileType> {
    Ok(FileType::from_raw_mode(known_status(handle, StatxFlags::TYPE)?.stx_mode.into()))
}

pub fn device(handle: impl AsFd) -> io::Result<u64> {
    known_status(handle, StatxFlags::empty())
        .map(|found| rustix::fs::makedev(found.stx_dev_major, found.stx_dev_minor))
}

/// For what never changes. It asks no file server, since that may hang.
fn known_status(handle: impl AsFd, wanted: StatxFlags) -> io::Result<Statx> {
    rustix::fs::statx(handle, "", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, wanted)
}

/// The entries of the folder at `path` below `base`.
pub fn list(base: impl AsFd, path: impl AsRef<Path>) -> io::Result<Vec<(OsString, FileType)>> {
    let folder = open_at(base, path, OFlags::RDONLY | OFlags::DIRECTORY)?;
    let (mut reader, mut entries) = (Dir::new(folder)?, Vec::new());
    while let Some(entry) = reader.read() {
        let entry = entry?;
        let name = OsStr::from_bytes(entry.file_name().to_bytes());
        let file_type = match entry.file_type() {
            _ if name == "." || name == ".." => continue,
            FileType::Unknown => kind(open_at(reader.fd()?, name, OFlags::PATH)?)?,
            known => known,
        };
        entries.push((name.to_owned(), file_type));
    }
    Ok(entries)
}

pub fn is_read_only(handle: impl AsFd) -> io::Result<bool> {
    Ok(rustix::fs::fstatvfs(handle)?.f_flag.contains(StatVfsMountFlags::RDONLY))
}

pub fn is_mount_root(handle: impl AsFd) -> io::Result<bool> {
    let status = known_status(handle, StatxFlags::empty())?;
    Ok(status.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}

/// The number of the mount that `handle` is on. Before Linux 6.8 a later mount can get the same.
pub fn id(handle: impl AsFd) -> io::Result<u64> {
    Ok(kind_and_id(handle)?.1)
}

pub(super) fn kind_and_id(handle: impl AsFd) -> io::Result<(FileType, u64)> {
    const UNIQUE: StatxFlags = StatxFlags::from_bits_retain(0x4000);
    let status = known_status(handle, StatxFlags::TYPE | StatxFlags::MNT_ID | UNIQUE)?;
    Ok((FileType::from_raw_mode(status.stx_mode.into()), status.stx_mnt_id))
}

/// A copy of the mounts at and below `handle`, attached nowhere.
pub fn clone_tree(handle: impl AsFd) -> io::Result<OwnedFd> {
    clone(handle, "", OpenTreeFlags::AT_RECURSIVE)
}

/// A mount of `name` in `base`, or of `base` itself, without the mounts below it.
pub fn clone_one(base: impl AsFd, name: &str) -> io::Result<OwnedFd> {
    clone(base, name, OpenTreeFlags::empty())
}

fn clone(base: impl AsFd, name: &str, depth: OpenTreeFlags) -> io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_EMPTY_PATH
        | OpenTreeFlags::AT_SYMLINK_NOFOLLOW;
    rustix::mount::open_tree(base, name, flags | depth)
}

pub fn read_only_clone(handle: impl AsFd) -> io::Result<OwnedFd> {
    let tree = clone_tree(handle)?;
    restrict_tree(&tree, READ_ONLY)?;
    Ok(tree)
}

pub fn attach(tree: impl AsFd, onto: impl AsFd) -> io::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    rustix::mount::move_mount(tree, "", onto, "", flags)
}

/// A new file system, attached nowhere. An option with an empty value is a flag.
pub fn create(kind: &str, options: &[(&str, &str)], flags: MountAttrFlags) -> Result<OwnedFd> {
    let mount = || {
        let context = rustix::mount::fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
        rustix::mount::fsconfig_set_string(&context, "source", kind)?;
        for (key, value) in options {
            match *value {
                "" => rustix::mount::fsconfig_set_flag(&context, *key)?,
                value => rustix::mount::fsconfig_set_string(&context, *key, value)?,
            }
        }
        rustix::mount::fsconfig_create(&context)?;
        rustix::mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, flags | NO_SETUID)
    };
    mount().with_context(|| format!("cannot make a new {kind} file system"))
}

/// Sets `flags` on the mount whose root is `handle`, and on all below it.
pub fn restrict_tree(handle: impl AsFd, flags: MountAttrFlags) -> io::Result<()> {
    set_attributes(handle, libc::AT_RECURSIVE, flags, MountAttrFlags::empty())
}

pub fn restrict_one(handle: impl AsFd, flags: MountAttrFlags) -> io::Result<()> {
    set_attributes(handle, 0, flags, MountAttrFlags::empty())
}

pub fn allow_devices(handle: impl AsFd) -> io::Result<()> {
    set_attributes(handle, 0, MountAttrFlags::empty(), NO_DEVICES)
}

pub fn lift(handle: impl AsFd, flags: MountAttrFlags) -> io::Result<()> {
    set_attributes(handle, 0, MountAttrFlags::empty(), flags)
}

pub fn allow_writing(handle: impl AsFd) -> io::Result<()> {
    set_attributes(handle, 0, MountAttrFlags::empty(), READ_ONLY)
}

fn set_attributes(
    handle: impl AsFd,
    depth: libc::c_int,
    set: MountAttrFlags,
    clear: MountAttrFlags,
) -> io::Result<()> {
    call_setattr(handle, depth, [u64::from(set.bits()), u64::from(clear.bits()), 0, 0])
}

/// Keeps what is later mounted or unmounted in this tree from reaching its peers.
pub fn make_slave(tree: impl AsFd) -> io::Result<()> {
    call_setattr(tree, libc::AT_RECURSIVE, [0, 0, libc::MS_SLAVE, 0])
}

/// Shows the owners of a detached mount's files as this user namespace maps them.
pub fn map_owners(handle: impl AsFd, users: impl AsFd) -> io::Result<()> {
    let users = users.as_fd().as_raw_fd() as u64;
    call_setattr(handle, 0, [MountAttrFlags::MOUNT_ATTR_IDMAP.bits().into(), 0, 0, users])
}

/// `struct mount_attr` has what to set, what to clear, the propagation and a user namespace.
fn call_setattr(handle: impl AsFd, depth: libc::c_int, attributes: [u64; 4]) -> io::Result<()> {
    let (handle, flags) = (handle.as_fd().as_raw_fd(), libc::AT_EMPTY_PATH | depth);
    let size = size_of_val(&attributes);
    // SAFETY: the path is a C string, and `attributes` has the kernel's layout and the given size.
    let result = unsafe {
        libc::syscall(libc::SYS_mount_setattr, handle, c"".as_ptr(), flags, &attributes, size)
    };
    checked(result).map(drop)
}

pub fn has_mount_setattr() -> bool {
    let nothing = MountAttrFlags::empty();
    set_attributes(CWD, 0, nothing, nothing) != Err(Errno::NOSYS)
}

pub struct Mount {
    pub path: PathBuf,
    pub file_system: String,
}

/// The caller's mounts.
pub fn table() -> Result<Vec<Mount>> {
    let mounts = crate::proc::mounts()?.into_iter();
    Ok(mounts.map(|mount| Mount { path: mount.mount_point, file_system: mount.fs_type }).collect())
}

pub fn bytes(path: &Path) -> &[u8] {
    path.as_os_str().as_bytes()
}

/// An absolute path as it is named from a handle on the root.
pub fn from_root(path: &Path) -> PathBuf {
    Path::new(".").join(path.strip_prefix("/").unwrap_or(path))
}
