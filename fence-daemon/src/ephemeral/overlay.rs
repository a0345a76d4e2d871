//! The marks that overlayfs leaves in a layer.

use fence_sandbox::confine::mounts;
use fence_sandbox::confine::user::with_capability;
use rustix::fs::{FileType, Stat};
use rustix::io::Errno;
use rustix::thread::CapabilitySet;
use std::ffi::OsString;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

/// In the `origin` attribute, where the file handle's type and its bytes are.
const HANDLE_TYPE: usize = 4;
const HANDLE_START: usize = 21;
const MAX_HANDLE_BYTES: usize = 128;

pub fn is_whiteout(stat: &Stat) -> bool {
    FileType::from_raw_mode(stat.st_mode) == FileType::CharacterDevice && stat.st_rdev == 0
}

/// Where the rest of a layer's folder is.
pub enum Underneath {
    SameName,
    /// It was made anew.
    Nothing,
    /// It was renamed from here: a name in its parent, or a path from the top of the tree.
    Renamed(PathBuf),
}

pub fn underneath(folder: &OwnedFd) -> io::Result<Underneath> {
    if attribute(folder, "trusted.overlay.opaque")?.is_some_and(|value| value == b"y") {
        return Ok(Underneath::Nothing);
    }
    let old_name = attribute(folder, "trusted.overlay.redirect")?;
    Ok(old_name
        .map_or(Underneath::SameName, |name| Underneath::Renamed(OsString::from_vec(name).into())))
}

/// Whether `file` was copied from one, on the file system of `lower`, that no longer exists.
pub fn has_lost_origin(file: &OwnedFd, lower: &OwnedFd) -> io::Result<bool> {
    #[repr(C)]
    struct FileHandle {
        length: u32,
        kind: i32,
        bytes: [u8; MAX_HANDLE_BYTES],
    }
    let origin = attribute(file, "trusted.overlay.origin")?.unwrap_or_default();
    let Some(id) = origin.get(HANDLE_START..).filter(|id| id.len() <= MAX_HANDLE_BYTES) else {
        return Ok(false);
    };
    let (length, kind) = (id.len() as u32, origin[HANDLE_TYPE].into());
    let mut handle = FileHandle { length, kind, bytes: [0; MAX_HANDLE_BYTES] };
    handle.bytes[..id.len()].copy_from_slice(id);
    let (lower, flags) = (lower.as_raw_fd(), libc::O_PATH | libc::O_CLOEXEC);
    let opened = with_capability(CapabilitySet::DAC_READ_SEARCH, || {
        // SAFETY: `handle` is a `struct file_handle` that holds as many bytes as it says.
        mounts::checked(unsafe {
            libc::syscall(libc::SYS_open_by_handle_at, lower, &handle, flags)
        })
    });
    match opened {
        Ok(descriptor) => {
            // SAFETY: the call has just returned this descriptor, and nothing else owns it.
            let original = unsafe { OwnedFd::from_raw_fd(descriptor as i32) };
            Ok(rustix::fs::fstat(original)?.st_nlink == 0)
        }
        Err(error) => Ok(error == Errno::STALE),
    }
}

fn attribute(file: &OwnedFd, name: &str) -> io::Result<Option<Vec<u8>>> {
    let mut value = [0; libc::PATH_MAX as usize];
    let read = || rustix::fs::fgetxattr(file, name, &mut value[..]);
    match with_capability(CapabilitySet::SYS_ADMIN, read) {
        Ok(length) => Ok(Some(value[..length].to_vec())),
        Err(Errno::NODATA) => Ok(None),
        Err(error) => Err(error.into()),
    }
}
