//! Keeping the staged files that a session ends with and that could not be copied back.

use crate::confine::mounts::open_at;
use crate::confine::{Confinement, StagedFile, files, user};
use crate::host_handles::HostHandles;
use crate::spec::Spec;
use fence_model::text::counted;
use rustix::fs::{AtFlags, Mode, OFlags};
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

/// In the session's folder, which stays for as long as this holds anything. It is the user's.
pub const FOLDER: &str = "unsaved";
/// An agent can make copies fail at will.
const MAX_BYTES: i64 = 64 << 20;
const MAX_FILES: usize = 1000;
const MAX_NAME_BYTES: usize = 200;

/// Says where the copies are, if any could be made. The home's disk may be the state folder's too,
/// and full, so the second place is in memory.
pub(crate) fn keep(spec: &Spec, host: &HostHandles, confinement: &Confinement) -> Option<String> {
    let mut room = MAX_BYTES;
    let fits = |file: &StagedFile| {
        let fits = file.size <= room;
        room -= if fits { file.size } else { 0 };
        fits
    };
    let files: Vec<_> = confinement.unsaved_files().filter(fits).take(MAX_FILES).collect();
    let in_run = Path::new("/run").join(format!("fence-unsaved-{}", spec.id));
    let places = [(Some(&host.folder), spec.folder.join(FOLDER)), (host.run.as_ref(), in_run)];
    places.into_iter().filter(|_| !files.is_empty()).find_map(|(parent, path)| {
        let copied = copy_all(spec, &files, parent?, Path::new(path.file_name()?));
        copied
            .inspect_err(|why| log::warn!("cannot keep copies in {}: {why}", path.display()))
            .ok()?;
        Some(format!("{} kept in {}", counted(files.len() as u64, "file"), path.display()))
    })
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
        files::copy(file.stage, file.name, &folder, copy.as_ref(), &spec.id)?;
        io::Result::Ok(rustix::fs::chownat(&folder, &copy, uid, gid, AtFlags::SYMLINK_NOFOLLOW)?)
    });
    // Last, so that the user cannot change the folder while root works in it.
    copied.and_then(|()| Ok(rustix::fs::fchown(&folder, uid, gid)?)).inspect_err(|_| {
        copies().for_each(|(_, copy)| drop(files::remove(&folder, copy.as_ref())));
        let _ = files::remove(parent, name);
    })
}
