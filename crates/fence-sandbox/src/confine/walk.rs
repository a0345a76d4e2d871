//! Going through a tree that an agent has shaped, however deep. No link is followed, and no read-only mount entered.

use super::mounts::{self, open_at};
use rustix::fs::{
    AtFlags, FileType, OFlags, StatVfsMountFlags, Statx, StatxAttributes, StatxFlags,
};
use rustix::io::{self, Errno};
use std::ffi::OsStr;
use std::os::fd::OwnedFd;

/// Calls `visit` with each entry's folder, name and status. Gives the first error, once all the
/// rest is done.
pub fn walk(
    top: &OwnedFd,
    mut visit: impl FnMut(&OwnedFd, &OsStr, &Statx) -> io::Result<()>,
) -> io::Result<()> {
    let wanted = StatxFlags::BASIC_STATS | StatxFlags::BTIME;
    let (mut open, mut result) =
        (vec![(open_at(top, ".", OFlags::PATH)?, vec![".".into()])], Ok(()));
    while let Some((folder, names)) = open.last_mut() {
        let Some::<std::ffi::OsString>(name) = names.pop() else {
            open.pop();
            continue;
        };
        let mut step = || {
            let found = rustix::fs::statx(&*folder, &name, AtFlags::SYMLINK_NOFOLLOW, wanted)?;
            if name != "." && found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT) {
                let mount = rustix::fs::fstatvfs(open_at(&*folder, &name, OFlags::PATH)?)?;
                if mount.f_flag.contains(StatVfsMountFlags::RDONLY) {
                    return Ok(None);
                }
            }
            let visited = visit(folder, &name, &found);
            result = result.and(unless_gone(visited));
            if FileType::from_raw_mode(found.stx_mode.into()) != FileType::Directory {
                return Ok(None);
            }
            let inner = open_at(&*folder, &name, OFlags::PATH)?;
            let names = mounts::list(&inner, ".")?.into_iter().map(|(name, _)| name).collect();
            Ok(Some((inner, names)))
        };
        match step() {
            Ok(Some(inner)) => {
                // So that a long chain of folders does not take a descriptor each.
                open.pop_if(|(_, names)| names.is_empty());
                open.push(inner);
            }
            other => result = result.and(unless_gone(other.map(drop))),
        }
    }
    result
}

/// A process that still runs has removed or replaced it.
fn unless_gone(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| match error {
        Errno::NOENT | Errno::NOTDIR | Errno::LOOP => Ok(()),
        error => Err(error),
    })
}
