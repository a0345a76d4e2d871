//! Taking privilege out of what a session's root has left in the trees that are kept.

use super::mounts::open_at;
use super::user;
use super::walk::walk;
use crate::spec::Account;
use rustix::fs::{AtFlags, FileType, OFlags, Statx, StatxFlags, StatxTimestamp};
use rustix::io;
use rustix::time::{ClockId, clock_gettime};
use std::ffi::OsStr;
use std::os::fd::{AsRawFd, OwnedFd};

pub struct Demoter {
    started: (i64, u32),
}

impl Demoter {
    pub fn new() -> Self {
        // The clock that dates files.
        let now = clock_gettime(ClockId::RealtimeCoarse);
        Self { started: (now.tv_sec, now.tv_nsec as u32) }
    }

    /// Clears set-id bits and capabilities from what has changed. With `heir`, for when the session
    /// has no process left, it also gives away what is root's or new.
    pub fn sweep(&self, top: &OwnedFd, heir: Option<&Account>) -> io::Result<()> {
        let is_late = |time: StatxTimestamp| (time.tv_sec, time.tv_nsec) >= self.started;
        let demote = |folder: &OwnedFd, name: &OsStr, found: &Statx| {
            if !is_late(found.stx_ctime) {
                return Ok(());
            }
            let file = match name.is_empty() {
                true => rustix::io::dup(folder)?,
                false => open_at(folder, name, OFlags::PATH)?,
            };
            let is_new = found.stx_mask & StatxFlags::BTIME.bits() != 0 && is_late(found.stx_btime);
            let is_strange = |own: u32, id: u32| id != own && (id == 0 || is_new);
            let heir = heir.filter(|it| {
                is_strange(it.uid, found.stx_uid)
                    || (is_strange(it.gid, found.stx_gid) && !it.groups.contains(&found.stx_gid))
            });
            let heir = heir.filter(|_| !is_anothers(folder, found, is_new));
            if heir.is_none() && !is_privileged(&file, found) {
                return Ok(());
            }
            // Any change of owner clears them, even one to the same.
            let (uid, gid) = heir.map_or((None, None), user::owner);
            rustix::fs::chownat(&file, "", uid, gid, AtFlags::EMPTY_PATH)
        };
        let own = rustix::fs::statx(top, "", AtFlags::EMPTY_PATH, StatxFlags::BASIC_STATS)?;
        match FileType::from_raw_mode(own.stx_mode.into()) {
            FileType::Directory => walk(top, demote),
            _ => demote(top, OsStr::new(""), &own),
        }
    }
}

/// A server or a person on the host may be at work in the same tree. Its folder has been swept.
fn is_anothers(folder: &OwnedFd, found: &Statx, is_new: bool) -> bool {
    let seconds = |time: StatxTimestamp| (time.tv_sec, time.tv_nsec);
    let only_its_entries_changed = u32::from(found.stx_mode) & libc::S_IFMT == libc::S_IFDIR
        && seconds(found.stx_ctime) == seconds(found.stx_mtime);
    let has_its_folders_owner = || {
        rustix::fs::fstat(folder)
            .is_ok_and(|it| (it.st_uid, it.st_gid) == (found.stx_uid, found.stx_gid))
    };
    (!is_new && only_its_entries_changed) || (found.stx_uid != 0 && has_its_folders_owner())
}

fn is_privileged(file: &OwnedFd, found: &Statx) -> bool {
    let (mode, name) = (u32::from(found.stx_mode), format!("/proc/self/fd/{}", file.as_raw_fd()));
    let has_capabilities =
        || rustix::fs::getxattr(&name, "security.capability", &mut [0u8; 0][..]).is_ok();
    mode & libc::S_IFMT == libc::S_IFREG
        && (mode & (libc::S_ISUID | libc::S_ISGID) != 0 || has_capabilities())
}
