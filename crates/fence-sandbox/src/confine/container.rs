//! Masks and read-only mounts in a container that someone else has built.

use super::masks::Masks;
use super::mounts::{self, bytes};
use super::scan;
use super::stubs::Stubs;
use crate::sidecar::Target;
use anyhow::{Context, Result};
use fence_model::Mode;
use fence_policy::Bound;
use procfs::process::MountOptFields;
use rustix::fs::{CWD, FileType};
use rustix::mount::UnmountFlags;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use serde::{Deserialize, Serialize};
use std::ffi::OsString;
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

/// The runtime has made these read-only where they need to be.
const KERNELS_FOLDERS: [&str; 3] = ["/proc", "/sys", "/dev"];
/// Any more entries beside the allowed ones are left to the tripwire.
const MAX_READ_ONLY: usize = 2000;

/// A mount of fence's, by its id.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Laid {
    pub id: u64,
    pub path: OsString,
}

/// A mount namespace, and the root that its processes have in it.
pub(super) struct View {
    namespace: File,
    root: OwnedFd,
}

impl View {
    pub fn of(target: &Target) -> Result<Self> {
        Ok(Self { root: target.root()?, namespace: target.namespace("mnt", target.mounts)? })
    }

    pub fn enter(&self) -> rustix::io::Result<()> {
        move_into_link_name_space(self.namespace.as_fd(), Some(LinkNameSpaceType::Mount))?;
        rustix::process::fchdir(&self.root)?;
        rustix::process::chroot(".")
    }
}

/// Which of a container's mounts have shared propagation. A mount on one would show on the host too.
#[derive(Clone, Default)]
pub(super) struct Shared(Vec<(PathBuf, bool)>);

impl Shared {
    fn of(pid: u32) -> Result<Self> {
        let is_shared = |field: &MountOptFields| matches!(field, MountOptFields::Shared(_));
        let table = crate::proc::mounts_of(pid)?.into_iter();
        Ok(Self(table.map(|it| (it.mount_point, it.opt_fields.iter().any(is_shared))).collect()))
    }

    pub fn holds(&self, path: &Path) -> bool {
        let above = self.0.iter().filter(|(point, _)| path.starts_with(point));
        above
            .max_by_key(|(point, _)| point.as_os_str().len())
            .is_some_and(|&(_, is_shared)| is_shared)
    }

    fn lies_below(&self, path: &Path) -> bool {
        self.0.iter().any(|(point, is_shared)| *is_shared && point.starts_with(path))
    }
}

/// Adds to `laid` even if it fails later. The caller is left in the container's namespace.
pub fn lay(target: &Target, bound: &Bound, laid: &mut Vec<Laid>) -> Result<()> {
    let enter =
        || -> Result<_> { Ok((Shared::of(target.pid)?, Stubs::for_container(View::of(target)?)?)) };
    let (shared, stubs) = enter().context("cannot enter the container's mounts")?;
    let mut masks = Masks::in_container(bound, stubs, shared.clone());
    let failures = masks.cover();
    laid.extend(masks.laid.into_iter().map(|(id, path)| Laid { id, path: path.into() }));
    if bound.mode != Mode::Audit {
        forbid_other_writes(bound, &shared, laid)?;
    }
    failures.into_iter().next().map_or(Ok(()), |failure| Err(failure.error))
}

/// The root itself stays as it is, since the processes' current folders and open files are on it. So
/// it is the entries beside the way to each allowed path that get a read-only mount.
fn forbid_other_writes(bound: &Bound, shared: &Shared, laid: &mut Vec<Laid>) -> Result<()> {
    let is_open = |path: &Path| {
        scan::any_matches(&bound.write, path)
            || bound.private.iter().map(String::as_str).chain(KERNELS_FOLDERS).any(|it| path == it)
            || shared.holds(path)
    };
    let leads_on = |path: &Path| {
        bound.write.iter().any(|it| scan::may_lie_below(it, path) || it.may_match_in(bytes(path)))
            || bound.private.iter().any(|folder| Path::new(folder).starts_with(path))
            || shared.lies_below(path)
    };
    let mut pending = Vec::from_iter(Some(PathBuf::from("/")).filter(|root| !is_open(root)));
    if bound.write.iter().any(scan::is_unbounded) {
        return Ok(());
    }
    while let Some(folder) = pending.pop() {
        for (name, kind) in mounts::list(CWD, &folder).unwrap_or_default() {
            let path = folder.join(name);
            if is_open(&path) || laid.len() >= MAX_READ_ONLY {
                continue;
            } else if kind == FileType::Directory && leads_on(&path) {
                pending.push(path);
            } else if matches!(kind, FileType::Directory | FileType::RegularFile) {
                let made = make_read_only(&path);
                laid.extend(
                    made.with_context(|| format!("cannot make {} read-only", path.display()))?,
                );
            }
        }
    }
    Ok(())
}

fn make_read_only(path: &Path) -> Result<Option<Laid>> {
    let Some(entry) = mounts::find(path)? else { return Ok(None) };
    let is_whole = mounts::kind(&entry)? == FileType::RegularFile || mounts::is_mount_root(&entry)?;
    if is_whole && mounts::is_read_only(&entry)? {
        return Ok(None);
    }
    let clone = mounts::read_only_clone(&entry)?;
    mounts::attach(&clone, &entry)?;
    Ok(Some(Laid { id: mounts::id(&clone)?, path: path.into() }))
}

/// The last that was laid goes first, since it may cover earlier ones.
pub fn lift(target: &Target, laid: &[Laid]) -> Result<()> {
    View::of(target)?.enter().context("cannot enter the container's mounts")?;
    for Laid { id, path } in laid.iter().rev() {
        if mounts::find(path)?.map(mounts::id).transpose()? == Some(*id) {
            // It may be a copy of a shared mount, whose original must keep what lies below it.
            mounts::find(path)?.map(mounts::make_slave).transpose()?;
            rustix::mount::unmount(Path::new(path), UnmountFlags::DETACH | UnmountFlags::NOFOLLOW)
                .with_context(|| format!("cannot unmount {}", path.display()))?;
        }
    }
    Ok(())
}
