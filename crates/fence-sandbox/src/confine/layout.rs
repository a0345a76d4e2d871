//! Carrying out the plan: everything read-only, with the session's own and writable places on top.

use super::caches::Caches;
use super::etc::Replacement;
use super::layers::{Layers, mount_overlay};
use super::made::{self, Made};
use super::mounts::{self, DetachedMount, Mount, NO_DEVICES, NO_SETUID, READ_ONLY};
use super::named::Named;
use super::plan::{self, Place, Plan};
use super::redact::Redactor;
use super::scratch::Scratch;
use super::seeds::Seeds;
use super::staged::{Conflict, StagedFile, StagedFolder, Unsaved};
use super::stubs::{self, Stubs};
use super::system;
use super::temp::TempSpace;
use super::user::{self, as_user};
use crate::spec::{Account, Spec};
use anyhow::{Context, Result};
use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags};
use rustix::io::Errno;
use rustix::mount::MountPropagationFlags;
use std::collections::BTreeSet;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

pub struct Layout {
    account: Account,
    writable: Vec<PathBuf>,
    stages: Vec<StagedFolder>,
    /// The devices of the stand-ins for staged folders.
    stand_ins: Vec<u64>,
    /// The devices of the session's own `/dev` and `/run`, in which nothing can appear.
    sealed: Vec<u64>,
    caches: Caches,
    /// The trees whose changes reach the host by themselves.
    pub kept: Vec<PathBuf>,
    /// Those that grants have added since the start.
    pub granted: Vec<PathBuf>,
    pub scratch: Scratch,
    /// As [`Seeds::sown`].
    pub sown: BTreeSet<PathBuf>,
}

impl Layout {
    pub fn build(
        spec: &Spec,
        mut shown: Vec<PathBuf>,
        replacements: &[Replacement],
        redactor: &mut Redactor,
        host_mounts: &[Mount],
    ) -> Result<(Self, Stubs)> {
        let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
        rustix::mount::mount_change("/", private)
            .context("cannot part the session's mounts from the host's")?;
        let root = mounts::open_at(CWD, "/", OFlags::PATH)?;
        mounts::restrict_tree(&root, NO_SETUID | NO_DEVICES)
            .context("cannot turn off devices and set-user-id programs")?;

        let mut layout = Self {
            account: spec.account.clone(),
            writable: Vec::new(),
            stages: Vec::new(),
            stand_ins: Vec::new(),
            sealed: Vec::new(),
            caches: Caches::new(&spec.account, mounts::clone_tree(&root)?),
            kept: Vec::new(),
            granted: Vec::new(),
            scratch: Scratch::default(),
            sown: BTreeSet::new(),
        };
        let (named, plan) = as_user(&spec.account, || {
            let named = Named::find(spec);
            shown.extend(named.shown.iter().cloned());
            Ok((named, Plan::new(spec, &shown, replacements, host_mounts, &mut layout.caches)?))
        })?;
        let mut seeds = Seeds::new(spec, &plan, replacements, redactor)?;
        let mut layers = spec.ephemeral.then(|| Layers::create(spec)).transpose()?;
        layout.list_made(spec, &plan);
        let mut detached = Vec::new();
        for (path, place) in &plan.places {
            let prepared = layout.prepare(spec, path, place, &mut seeds, layers.as_mut());
            if prepared.is_err() && plan.is_gone(path) {
                layout.forget(path);
                continue;
            }
            detached
                .extend(prepared.with_context(|| format!("cannot prepare {}", path.display()))?);
        }
        let mut in_temp = Vec::new();
        for (path, folder) in &plan.staged_in_temp {
            in_temp.push((path, destination(path, folder, layers.as_mut())?));
        }
        layout.sown = seeds.sown;
        layers.map(|it| it.save(&Vec::from_iter(layout.sown.clone()))).transpose()?;
        // This covers the host's /dev, in which the state folder may lie.
        let mut temp = TempSpace::mount(spec)?;
        for (path, _) in plan.places.iter().filter(|(_, place)| matches!(place, Place::Temp)) {
            detached.push(DetachedMount { path: path.clone(), tree: temp.new_folder()? });
        }
        detached.sort_by(|a, b| a.path.cmp(&b.path));

        if plan.root_is_writable {
            layout.writable.push("/".into());
            if let Some(sys) = mounts::find("/sys")? {
                // If /sys is no mount of its own, the rule that protects it gives it one.
                mounts::restrict_tree(sys, READ_ONLY).ok();
            }
        } else {
            mounts::restrict_tree(&root, READ_ONLY).context("cannot make the mounts read-only")?;
        }
        let stubs = Stubs::mount().context("cannot mount the masks' file system")?;
        layout.caches.set_holding_dir(stubs.add(FileType::Directory, Mode::empty())?.1);
        for DetachedMount { path, tree } in &detached {
            let attach = || mounts::attach(tree, layout.place_for(path, mounts::kind(tree)?)?);
            match attach() {
                Err(Errno::NOENT) if plan.is_carried(path) && mounts::find(path)?.is_none() => {
                    layout.forget(path)
                }
                done => done.with_context(|| format!("cannot mount {}", path.display()))?,
            }
            if path.parent().is_none() {
                // The host's mounts stay beneath, where no path leads.
                rustix::process::fchdir(tree).and_then(|()| rustix::process::chroot("."))?;
            }
        }
        layout.furnish(&plan, &named, replacements);
        layout.stages.iter_mut().try_for_each(StagedFolder::settle)?;
        for (path, host) in in_temp {
            let view = layout.place_for(path, FileType::Directory)?;
            let mut stage = StagedFolder::in_temp(spec, path, host, view);
            if !plan.is_in_own_folder(path) {
                stage.adopt()?;
            }
            layout.stages.push(stage);
        }
        for (path, place) in &plan.places {
            if matches!(place, Place::Run) && spec.bound.is_scratch(mounts::bytes(path)) {
                layout.writable.push(path.clone());
                layout.scratch.mount_ids.push(mounts::id(mounts::open_at(
                    CWD,
                    path,
                    OFlags::PATH,
                )?)?);
            } else if matches!(place, Place::Dev | Place::Run) {
                let own = mounts::open_at(CWD, path, OFlags::PATH)?;
                mounts::restrict_one(&own, READ_ONLY)?;
                layout.sealed.push(rustix::fs::fstat(own)?.st_dev);
            }
        }
        Ok((layout, stubs))
    }

    /// Makes what belongs in the session's own folders. What cannot be made is merely missing.
    fn furnish(&self, plan: &Plan, named: &Named, replacements: &[Replacement]) {
        let files = replacements.iter().map(|it| (&it.path, FileType::RegularFile));
        let folders = named.temp.iter().map(|path| (path, FileType::Directory));
        for (path, kind) in files.chain(folders).filter(|(path, _)| plan.is_in_own_folder(path)) {
            let _ = self.place_for(path, kind);
        }
        for (link, text) in named.links.iter().filter(|(link, _)| plan.is_in_own_folder(link)) {
            if let Some((Ok(folder), name)) = link
                .parent()
                .map(|it| self.place_for(it, FileType::Directory))
                .zip(link.file_name())
            {
                let _ = rustix::fs::symlinkat(text, folder, name);
            }
        }
    }

    /// A full disk is no reason to refuse the session.
    fn list_made(&self, spec: &Spec, plan: &Plan) {
        let staged = plan.places.iter().filter(|(_, place)| matches!(place, Place::Staged(_)));
        let staged = staged.map(|(path, _)| path).chain(plan.staged_in_temp.iter().map(|it| &it.0));
        let made = Made {
            version: made::VERSION,
            home: spec.bound.home.clone(),
            account: spec.account.clone(),
            folders: self.caches.made(),
            staged: staged.map(Into::into).collect(),
        };
        if (!made.folders.is_empty() || !made.staged.is_empty())
            && let Err(error) = made.write(&spec.folder)
        {
            log::warn!("cannot list the folders that were made for the session: {error:#}");
        }
    }

    /// Takes what a place needs from the host, while the host's mounts are still as they were.
    fn prepare(
        &mut self,
        spec: &Spec,
        path: &Path,
        place: &Place,
        seeds: &mut Seeds,
        layers: Option<&mut Layers>,
    ) -> Result<Vec<DetachedMount>> {
        if matches!(place, Place::Temp | Place::Writable(_) | Place::Scratch(_) | Place::Staged(_))
        {
            self.writable.push(path.to_owned());
        }
        if matches!(place, Place::Writable(_)) && !plan::is_device(path) {
            self.kept.push(path.to_owned());
        }
        let tree = match place {
            Place::Temp => return Ok(Vec::new()),
            Place::Dev => system::new_dev(spec)?,
            Place::Terminals => system::new_terminals()?,
            Place::Run => system::new_run(spec)?,
            Place::Scratch(lower) => self.scratch.add(spec, (path, lower), seeds, layers)?,
            // A device can be written on a read-only mount, but its mode and owner cannot.
            Place::ReadOnly(handle) | Place::Writable(handle) if plan::is_device(path) => {
                let tree = mounts::read_only_clone(handle)?;
                mounts::allow_devices(&tree)?;
                tree
            }
            Place::ReadOnly(handle) => mounts::read_only_clone(handle)?,
            Place::Writable(handle) => match layers {
                Some(layers) => mount_overlay(handle, &layers.add(path)?)?,
                None => mounts::clone_tree(handle)?,
            },
            Place::Staged(folder) => {
                let (stage, detached) =
                    StagedFolder::over(spec, path, folder, destination(path, folder, layers)?)?;
                self.stand_ins.push(stage.device()?);
                self.stages.push(stage);
                return Ok(detached);
            }
        };
        Ok(vec![DetachedMount { path: path.to_owned(), tree }])
    }

    fn forget(&mut self, place: &Path) {
        self.writable.retain(|path| path != place);
        self.kept.retain(|path| path != place);
        self.sown.retain(|path| !path.starts_with(place));
    }

    /// Opens the mount point for `path`. Only in the session's own folders can it be missing.
    fn place_for(&self, path: &Path, kind: FileType) -> rustix::io::Result<OwnedFd> {
        match (mounts::open_at(CWD, path, OFlags::PATH), path.parent(), path.file_name()) {
            (Err(Errno::NOENT), Some(parent), Some(name)) => {
                let parent = self.place_for(parent, FileType::Directory)?;
                let (uid, gid) = user::owner(&self.account);
                if rustix::fs::fstatfs(&parent)?.f_type != libc::TMPFS_MAGIC {
                    return Err(Errno::NOENT);
                }
                stubs::make_node(&parent, name, kind, self.mode_for(path))?;
                rustix::fs::chownat(&parent, name, uid, gid, AtFlags::SYMLINK_NOFOLLOW)?;
                mounts::open_at(&parent, name, OFlags::PATH)
            }
            (found, ..) => found,
        }
    }

    /// That of a mount point. gpg, for one, does not use a socket whose folder is open to others.
    pub fn mode_for(&self, path: &Path) -> Mode {
        Mode::from_raw_mode(
            self.caches.mode_on_host(path).map_or(0o755, |mode| mode & 0o777 | 0o700),
        )
    }

    /// A copy of the host's mounts, as they were at the start.
    pub fn host(&self) -> &OwnedFd {
        &self.caches.host
    }

    /// As [`Caches::provide`].
    pub fn provide(&mut self, path: &Path) {
        self.caches.provide(path);
    }

    pub fn add_stage(&mut self, stage: StagedFolder) -> Result<()> {
        self.stand_ins.push(stage.device()?);
        self.stages.push(stage);
        Ok(())
    }

    /// As [`StagedFolder::amend`].
    pub fn amend_stages(
        &mut self,
        bound: &fence_policy::Bound,
        is_mask: &dyn Fn(&OwnedFd) -> bool,
        put_away: &dyn Fn(&OwnedFd) -> rustix::io::Result<()>,
    ) -> Result<()> {
        for stage in &mut self.stages {
            let is_stand_in = self.stand_ins.contains(&stage.device()?);
            let amended =
                stage.amend(bound, is_stand_in.then_some((&self.account, is_mask, put_away)));
            amended.with_context(|| {
                format!("cannot change the allowed names in {}", stage.path().display())
            })?;
        }
        Ok(())
    }

    /// The trees that are mounted writable.
    pub fn writable(&self) -> impl Iterator<Item = &Path> {
        self.writable.iter().chain(&self.granted).map(PathBuf::as_path)
    }

    pub fn is_staged(&self, folder: &Path) -> bool {
        self.stages.iter().any(|stage| stage.path() == folder)
    }

    /// The host's entries that are mounted writable in a staged folder.
    pub fn writable_in_stages(&self) -> impl Iterator<Item = &Path> {
        self.stages.iter().flat_map(|stage| &stage.writable).map(PathBuf::as_path)
    }

    pub fn is_stand_in(&self, handle: &OwnedFd) -> rustix::io::Result<bool> {
        Ok(self.stand_ins.contains(&rustix::fs::fstat(handle)?.st_dev))
    }

    pub fn is_sealed(&self, handle: &OwnedFd) -> rustix::io::Result<bool> {
        Ok(self.sealed.contains(&rustix::fs::fstat(handle)?.st_dev))
    }

    pub fn sync_back(&mut self) -> Vec<Unsaved> {
        let sync = |stage: &mut StagedFolder| {
            as_user(&self.account, || stage.sync_back()).unwrap_or_else(|error| {
                vec![Unsaved { path: stage.path().to_owned(), cause: format!("{error:#}") }]
            })
        };
        self.stages.iter_mut().flat_map(sync).collect()
    }

    pub fn changed_files(&self) -> Vec<StagedFile> {
        self.stages.iter().flat_map(StagedFolder::changed_files).collect()
    }

    pub fn staged_file(&self, path: &Path) -> Option<StagedFile> {
        self.stages.iter().find_map(|stage| stage.file(path))
    }

    /// The conflicts that copy-backs have met since the last call.
    pub fn take_conflicts(&mut self) -> Vec<Conflict> {
        self.stages.iter_mut().flat_map(|stage| std::mem::take(&mut stage.conflicts)).collect()
    }

    /// True if none is left.
    pub fn remove_unused_caches(&mut self) -> bool {
        self.caches.remove_unused()
    }
}

/// A mount through which a stage's changes can be saved once all others are read-only.
fn destination(path: &Path, folder: &OwnedFd, layers: Option<&mut Layers>) -> Result<OwnedFd> {
    let layer = layers.map(|layers| layers.add(path)).transpose()?;
    Ok(mounts::clone_one(layer.as_ref().map_or(folder, |layer| &layer.upper), "")?)
}
