//! Showing the host's files where a session has its own: in its temp folders, `/run`, `/dev`, a scratch
//! tree or a staged folder.

use super::backstage::Backstage;
use super::{Amender, added};
use crate::confine::mounts::{self, DetachedMount, bytes};
use crate::confine::staged::StagedFolder;
use crate::confine::stubs::{self, PASSAGE};
use crate::confine::user::{self, as_user};
use crate::confine::{plan, scan, sockets, system};
use anyhow::{Context, Result, bail, ensure};
use fence_policy::PathPattern;
use rustix::fs::{AtFlags, CWD, FileType, OFlags};
use std::collections::BTreeSet;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

impl Amender<'_> {
    pub(super) fn on_host(&mut self, path: &Path) -> Result<Option<OwnedFd>> {
        let own = &mut *self.own;
        own.amends.backstage.find((own.masks.stubs(), own.layout.host()), &self.spec.account, path)
    }

    /// The entries that grants have added, each with whether it is one of `write`, and whether it is new.
    fn entries(&self) -> Vec<(PathPattern, bool, bool)> {
        let (bound, base) = (&self.spec.bound, self.base);
        let writes =
            self.granted.iter().map(|it| (it.clone(), true, self.is_new(it, |it| &it.write)));
        let (reads, sockets) = (added(&bound.read, &base.read), added(&bound.unix, &base.unix));
        let reads = reads.iter().map(|it| (it.clone(), false, self.is_new(it, |it| &it.read)));
        let sockets = sockets.iter().map(|it| (it.clone(), false, self.is_new(it, |it| &it.unix)));
        let mut all: Vec<_> = writes.chain(reads).chain(sockets).collect();
        all.sort_by(|a, b| Path::new(a.0.prefix()).cmp(Path::new(b.0.prefix())));
        all
    }

    pub(super) fn conceal_withdrawn(&mut self) -> Result<()> {
        let entries = self.entries();
        let is_wanted = |path: &PathBuf| {
            let keeps = |(entry, writes, _): &(PathPattern, bool, bool)| {
                entry.matches(bytes(path)) && (*writes || !self.base.is_scratch(bytes(path)))
            };
            entries.iter().any(keeps)
        };
        let withdrawn =
            Vec::from_iter(self.own.amends.revealed.iter().filter(|it| !is_wanted(it)).cloned());
        for path in withdrawn.iter().rev() {
            self.own.amends.revealed.retain(|it| !it.starts_with(path) || it == path);
            let host = self.on_host(path).ok().flatten();
            // A later change may have put copies on top.
            while let Some((seen, host)) = mounts::find(path)?.zip(host.as_ref())
                && are_one(&seen, host)?
                && mounts::is_mount_root(&seen)?
            {
                self.put_away(path)?;
            }
            self.own.amends.revealed.remove(path);
            self.own.amends.opened.retain(|it| !it.starts_with(path));
            self.remove_mount_points(path);
        }
        Ok(())
    }

    /// Those that the session has put something in stay.
    fn remove_mount_points(&mut self, path: &Path) {
        for made in path.ancestors() {
            let remove = || -> Result<()> {
                let folder =
                    writable(&made.parent().and_then(|it| mounts::find(it).ok()?).context("")?)?;
                let name = made.file_name().context("")?;
                let removed = rustix::fs::unlinkat(&folder, name, AtFlags::REMOVEDIR);
                Ok(removed.or_else(|_| rustix::fs::unlinkat(&folder, name, AtFlags::empty()))?)
            };
            if !self.own.amends.made.contains(made) || remove().is_err() {
                return;
            }
            self.own.amends.made.remove(made);
        }
    }

    pub(super) fn reveal_granted(&mut self) -> Result<()> {
        for (entry, writes, is_new) in self.entries() {
            let revealed = self.reveal_entry(&entry, writes, is_new);
            match revealed {
                Err(error) if !is_new => log::warn!("a grant of {entry} may not hold: {error:#}"),
                revealed => revealed?,
            }
        }
        Ok(())
    }

    fn reveal_entry(&mut self, entry: &PathPattern, writes: bool, is_new: bool) -> Result<()> {
        let path = Path::new(entry.prefix());
        let is_temp = self.base.private.iter().any(|folder| Path::new(folder) == path);
        if (is_temp && entry.rest().is_none())
            || path.starts_with("/proc")
            || system::is_own_device(path)
        {
            return Ok(());
        } else if entry.rest().is_some() {
            ensure!(
                !self.is_own(path, writes)? || self.shows_host(path)?,
                "the session has its own {}, so name a file or folder there with no wildcard",
                path.display()
            );
            return Ok(());
        }
        if writes && is_new && entry.is_folder() {
            as_user(&self.spec.account, || {
                self.own.layout.provide(path);
                Ok(())
            })?;
        }
        let is_own = self.is_own(path, writes)?;
        let Some(host) = self.on_host(path)? else {
            // Landlock and mounts hold on what exists, and a name is staged only among the host's.
            let is_staged = writes
                && !entry.is_folder()
                && (!is_own || self.shows_host(path.parent().unwrap_or(path))?);
            let is_open = !writes && !is_own && self.base.allows_read(bytes(path));
            ensure!(
                !is_new || is_staged || is_open,
                "{} does not exist{}",
                path.display(),
                if writes && !entry.is_folder() {
                    "; end it in `/` to have a folder made"
                } else {
                    ""
                }
            );
            return Ok(());
        };
        if !is_own || self.shows_host(path)? || self.is_denied(path) {
            return Ok(());
        }
        let kind = mounts::kind(&host)?;
        let magic = rustix::fs::fstatfs(&host)?.f_type;
        ensure!(
            kind != FileType::BlockDevice
                && ![libc::PROC_SUPER_MAGIC, libc::BPF_FS_MAGIC].contains(&magic),
            "{} is the kernel's own",
            path.display()
        );
        let holds = |tree: &Path| {
            tree.starts_with(path) && !self.own.layout.granted.iter().any(|it| it == tree)
        };
        if path == Path::new("/run")
            || path == Path::new("/dev")
            || self.own.layout.writable().any(holds)
        {
            bail!(
                "the session has mounts of its own at or below {}; name a path in it",
                path.display()
            );
        }
        let tree = mounts::clone_one(&host, "")?;
        mounts::restrict_one(&tree, mounts::READ_ONLY)?;
        if plan::is_device(path) {
            mounts::allow_devices(&tree)?;
        }
        let place = self
            .mount_point(path, kind)
            .with_context(|| format!("cannot make {}", path.display()))?;
        mounts::attach(&tree, place).with_context(|| format!("cannot mount {}", path.display()))?;
        self.own.amends.revealed.insert(path.to_owned());
        // What is denied in there has no mask yet.
        self.own.lower_coverage(&[]);
        Ok(())
    }

    fn is_denied(&self, path: &Path) -> bool {
        let bound = &self.spec.bound;
        let is_unreadable =
            bound.denies.iter().any(|it| it.stops(bound.mode) && it.names_read(bytes(path)));
        (is_unreadable && !scan::any_matches(&bound.unix, path)) || sockets::is_denied(bound, path)
    }

    fn shows_host(&mut self, path: &Path) -> Result<bool> {
        let both = mounts::find(path)?.zip(self.on_host(path)?);
        both.map_or(Ok(false), |(seen, host)| are_one(&seen, &host))
    }

    /// Whether the session had something else than the host's at `path` when it started.
    fn is_own(&self, path: &Path, writes: bool) -> Result<bool> {
        let mut found = path.ancestors().filter_map(|it| mounts::find(it).transpose());
        let nearest = found.next().context("there is no root folder")??;
        let is_masked = self.own.masks.stubs().holds(&nearest)?;
        Ok(!self.own.masks.replaces(path)
            && (is_masked
                || self.base.is_private(bytes(path))
                || ["/run", "/dev"].iter().any(|it| path.starts_with(it))
                || (writes && self.base.is_scratch(bytes(path)))))
    }

    fn mount_point(&mut self, path: &Path, kind: FileType) -> Result<OwnedFd> {
        if let Some(found) = mounts::find(path)? {
            return Ok(found);
        }
        let (above, name) = path.parent().zip(path.file_name()).context("it has no folder")?;
        let mut folder = self.mount_point(above, FileType::Directory)?;
        let stubs = self.own.masks.stubs();
        let is_masked = stubs.holds(&folder)?;
        if is_masked
            && mounts::is_mount_root(&folder)?
            && rustix::fs::fstat(&folder)?.st_mode & 0o777 == 0
        {
            // Every plain mask is this one folder.
            stubs.lay(&stubs.add(FileType::Directory, PASSAGE)?.0, &folder)?;
            folder = mounts::open_at(CWD, above, OFlags::PATH)?;
        }
        let is_ours = is_masked || rustix::fs::fstatfs(&folder)?.f_type == libc::TMPFS_MAGIC;
        ensure!(
            (is_ours || self.base.is_scratch(bytes(above))) && !self.shows_host(above)?,
            "its folder is the host's"
        );
        let folder = writable(&folder)?;
        let mode = self.own.layout.mode_for(path);
        stubs::make_node(&folder, name, kind, if is_masked { PASSAGE } else { mode })?;
        if !is_masked {
            let (uid, gid) = user::owner(&self.spec.account);
            rustix::fs::chownat(&folder, name, uid, gid, AtFlags::SYMLINK_NOFOLLOW)?;
        }
        self.own.amends.made.insert(path.to_owned());
        Ok(mounts::open_at(CWD, path, OFlags::PATH)?)
    }

    /// Gives a stand-in to each folder in which grants allow only some names.
    pub(super) fn stage_granted(&mut self) -> Result<()> {
        let mut wanted = BTreeSet::new();
        for entry in self.granted.clone() {
            let folder = as_user(&self.spec.account, || Ok(plan::stage_for(self.spec, &entry)))?;
            let is_open = |it: &&Path| scan::any_matches(&self.spec.bound.write, it);
            if let Some(folder) = folder.filter(|it| !is_open(it) && !self.own.layout.is_staged(it))
            {
                wanted.insert((folder.to_owned(), self.is_new(&entry, |it| &it.write)));
            }
        }
        for (folder, is_new) in wanted {
            let staged = self.stage(&folder);
            match staged.with_context(|| {
                format!(
                    "cannot allow new names in {}; make the path first, or allow a folder above it",
                    folder.display()
                )
            }) {
                Err(error) if !is_new => log::warn!("{error:#}"),
                staged => staged?,
            }
        }
        Ok(())
    }

    fn stage(&mut self, path: &Path) -> Result<()> {
        // Every write is let through there.
        if self.own.layout.is_staged(path)
            || mounts::find(path)?.is_some_and(|it| mounts::is_read_only(it) == Ok(false))
        {
            return Ok(());
        }
        let (seen, host) =
            mounts::find(path)?.zip(self.on_host(path)?).context("it does not exist")?;
        ensure!(path.parent().is_some() && are_one(&seen, &host)?, "the session has its own there");
        let can_fill = as_user(&self.spec.account, || Ok(plan::can_fill(&host)))?;
        ensure!(can_fill, "{} cannot write there", self.spec.account.name);
        ensure!(
            !self.own.ruleset.rules.hangs_on(path),
            "running processes could then no longer read it; allow the whole folder"
        );
        let (stage, mut detached) =
            StagedFolder::over_view(self.spec, path, &seen, mounts::clone_one(&host, "")?)?;
        // It is put together out of sight, so that the folder never looks empty.
        let view = detached.remove(0).tree;
        Backstage::put(self.own.masks.stubs(), &view)?;
        for DetachedMount { path: entry, tree } in detached {
            mounts::attach(tree, mounts::open_at(&view, entry.strip_prefix(path)?, OFlags::PATH)?)?;
        }
        mounts::attach(&view, &seen)?;
        self.own.layout.add_stage(stage)?;
        self.own.amends.stand_ins.insert(path.to_owned());
        self.own.amends.copied.insert(path.to_owned());
        Ok(())
    }
}

fn are_one(seen: &OwnedFd, host: &OwnedFd) -> Result<bool> {
    let (seen, host) = (rustix::fs::fstat(seen)?, rustix::fs::fstat(host)?);
    Ok((seen.st_dev, seen.st_ino) == (host.st_dev, host.st_ino))
}

/// A mount of a folder of fence's own, which the session may have only read-only.
fn writable(folder: &OwnedFd) -> Result<OwnedFd> {
    let twin = mounts::clone_one(folder, "")?;
    mounts::allow_writing(&twin)?;
    Ok(twin)
}
