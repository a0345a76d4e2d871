//! Removing a session's folder, however deep. `std` keeps a descriptor and a stack frame for each level.

use fence_sandbox::confine::mounts::{list, open_at};
use fence_sandbox::rescue;
use rustix::fs::{AtFlags, FileType, Mode, OFlags, unlinkat};
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

fn identity(folder: &OwnedFd) -> io::Result<(u64, u64)> {
    Ok(rustix::fs::fstat(folder).map(|found| (found.st_dev, found.st_ino))?)
}

/// It stays if it holds rescued files. Those are the user's, so root does not go in there.
pub fn remove_session_folder(top: &Path) -> io::Result<()> {
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let mut folder = rustix::fs::open(top, flags, Mode::empty())?;
    let (mut entries, mut above) = (list(&folder, ".")?, Vec::new());
    let rescued = entries.extract_if(.., |(name, _)| name == rescue::FOLDER).count() > 0;
    let stays = rescued && unlinkat(&folder, rescue::FOLDER, AtFlags::REMOVEDIR).is_err();
    loop {
        match entries.pop() {
            Some((name, FileType::Directory)) => {
                let outer = identity(&folder)?;
                folder = open_at(&folder, &name, OFlags::PATH)?;
                above.push((outer, name, std::mem::replace(&mut entries, list(&folder, ".")?)));
            }
            Some((name, _)) => unlinkat(&folder, &name, AtFlags::empty())?,
            None => {
                let Some((outer, name, rest)) = above.pop() else { break };
                (folder, entries) = (open_at(&folder, "..", OFlags::PATH)?, rest);
                if identity(&folder)? != outer {
                    return Err(io::Error::other("a folder in it was moved meanwhile"));
                }
                unlinkat(&folder, &name, AtFlags::REMOVEDIR)?;
            }
        }
    }
    if stays { Ok(()) } else { std::fs::remove_dir(top) }
}
