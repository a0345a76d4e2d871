//! Keeping the staged files that could not be copied back.

use crate::confine::mounts::open_at;
use crate::confine::{StagedFile, files, user};
use crate::host_handles::HostHandles;
use crate::spec::Spec;
use fence_model::text::counted;
use rustix::fs::{AtFlags, Mode, OFlags};
use std::fmt::{Display, Formatter};
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

/// In the session's folder, which stays for as long as this holds anything. It is the user's.
pub const FOLDER: &str = "unsaved";
/// An agent can make copies fail at will.
const MAX_BYTES: i64 = 64 << 20;
const MAX_FILES: usize = 1000;
const MAX_NAME_BYTES: usize = 200;

/// A copy-back that takes longer may never end.
const HANG_TIME: Duration = Duration::from_secs(2);

pub(crate) struct Copies<'a> {
    parent: &'a OwnedFd,
    path: PathBuf,
    files: Vec<StagedFile>,
}

impl Display for Copies<'_> {
    fn fmt(&self, out: &mut Formatter) -> std::fmt::Result {
        let files = counted(self.files.len() as u64, "file");
        write!(out, "{files} kept in {}", self.path.display())
    }
}

/// Runs a copy-back of `changed`. If the home hangs, the supervisor will be killed in the end, so
/// the files are kept elsewhere for as long as it does.
pub(crate) fn guard(
    spec: &Spec,
    host: &HostHandles,
    changed: Vec<StagedFile>,
    copy_back: impl FnOnce(),
) {
    if changed.is_empty() {
        return copy_back();
    }
    let (working, done) = mpsc::channel::<()>();
    let watch = move || {
        if done.recv_timeout(HANG_TIME) == Err(RecvTimeoutError::Timeout)
            && let Some(copies) = keep(spec, host, changed)
        {
            log::warn!("the copy-back of staged files hangs; {copies}");
            let _ = done.recv();
            remove_all(&copies.files, copies.parent, name_in_parent(&copies.path));
        }
    };
    std::thread::scope(|scope| {
        let watcher = std::thread::Builder::new().spawn_scoped(scope, watch);
        copy_back();
        drop(working);
        // The supervisor forks, so the thread must be gone and not just done.
        let _ = watcher.map(|watcher| watcher.join());
    });
}

/// `None` if no copies could be made. The home's disk may be the state folder's too, and full, so
/// the second place is in memory.
pub(crate) fn keep<'a>(
    spec: &Spec,
    host: &'a HostHandles,
    files: Vec<StagedFile>,
) -> Option<Copies<'a>> {
    let mut room = MAX_BYTES;
    let fits = |file: &StagedFile| {
        let fits = file.size <= room;
        room -= if fits { file.size } else { 0 };
        fits
    };
    let files: Vec<_> = files.into_iter().filter(fits).take(MAX_FILES).collect();
    let [in_state, in_run] = places(&spec.folder, &spec.id);
    let places = [(Some(&host.folder), in_state), (host.run.as_ref(), in_run)];
    let (parent, path) =
        places.into_iter().filter(|_| !files.is_empty()).find_map(|(parent, path)| {
            copy_all(spec, &files, parent?, name_in_parent(&path))
                .inspect_err(|why| log::warn!("cannot keep copies in {}: {why}", path.display()))
                .ok()?;
            Some((parent?, path))
        })?;
    Some(Copies { parent, path, files })
}

/// Where the copies of the session with this folder and id may be.
pub fn places(folder: &Path, id: &str) -> [PathBuf; 2] {
    [folder.join(FOLDER), Path::new("/run").join(format!("fence-unsaved-{id}"))]
}

fn name_in_parent(path: &Path) -> &Path {
    path.file_name().map_or(path, Path::new)
}

/// Its number and its path in the stage, with `%` for `/`.
fn name_of(number: usize, file: &StagedFile) -> String {
    let path = file.name.to_string_lossy().replace('/', "%");
    format!("{}-{}", number + 1, &path[..path.floor_char_boundary(MAX_NAME_BYTES)])
}

/// All or none.
fn copy_all(spec: &Spec, sources: &[StagedFile], parent: &OwnedFd, name: &Path) -> io::Result<()> {
    rustix::fs::mkdirat(parent, name, Mode::RWXU)?;
    let folder = open_at(parent, name, OFlags::RDONLY | OFlags::DIRECTORY)?;
    let (uid, gid) = user::owner(&spec.account);
    let copies = || sources.iter().enumerate().map(|(number, file)| (file, name_of(number, file)));
    let copied = copies().try_for_each(|(file, copy)| {
        match files::copy(&file.stage, &file.name, &folder, copy.as_ref(), &spec.id) {
            // A process that still runs has removed it.
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            copied => copied?,
        }
        io::Result::Ok(rustix::fs::chownat(&folder, &copy, uid, gid, AtFlags::SYMLINK_NOFOLLOW)?)
    });
    // Last, so that the user cannot change the folder while root works in it.
    let copied = copied.and_then(|()| Ok(rustix::fs::fchown(&folder, uid, gid)?));
    copied.inspect_err(|_| remove_all(sources, parent, name))
}

fn remove_all(sources: &[StagedFile], parent: &OwnedFd, name: &Path) {
    for (number, file) in sources.iter().enumerate() {
        let _ = files::remove(parent, &name.join(name_of(number, file)));
    }
    let _ = files::remove(parent, name);
}
