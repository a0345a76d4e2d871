//! Making mounts writable or read-only. That is done in place where it can be, since it then holds for
//! the processes that are in them too.

use super::backstage::Backstage;
use super::{Amender, cuts};
use crate::confine::mounts::{self, READ_ONLY, bytes};
use crate::confine::{plan, scan, system};
use anyhow::{Context, Result};
use fence_model::Mode;
use fence_policy::Bound;
use rustix::fs::FileType;
use rustix::io::Errno;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

impl Amender<'_> {
    pub(super) fn set_flags(&mut self, before: &Bound) -> Result<()> {
        let (bound, base) = (&self.spec.bound, self.base);
        let unwritable = Vec::from_iter(cuts(bound, base).flat_map(|it| it.write.clone()));
        // A mask that came later, for a name that a revoke's wildcard matches, is undone like the rest.
        let was_cut = |path: &&PathBuf| cuts(before, base).any(|it| it.names_write(bytes(path)));
        self.own.amends.closed.extend(self.own.masks.laid.values().filter(was_cut).cloned());
        self.amend_stages()?;
        let mut tops = scan::existing(&unwritable, bound);
        tops.extend(self.paths_of(&self.granted)?);
        for path in &tops {
            self.give_own_mount(path)
                .with_context(|| format!("cannot mount {}", path.display()))?;
        }
        let amends = &self.own.amends;
        tops.extend(amends.opened.iter().chain(&amends.closed).chain(&amends.stand_ins).cloned());
        let (kernels, others): (Vec<_>, Vec<_>) =
            mounts::table()?.into_iter().partition(system::is_kernels);
        let is_concerned = |path: &PathBuf| {
            path.ancestors().any(|above| tops.contains(above))
                && kernels.iter().all(|it| it.path != *path)
        };
        for path in BTreeSet::from_iter(others.into_iter().map(|it| it.path).filter(is_concerned)) {
            self.set_flag(&path).with_context(|| format!("cannot remount {}", path.display()))?;
        }
        Ok(())
    }

    fn amend_stages(&mut self) -> Result<()> {
        let own = &mut *self.own;
        let put_away = |mount: &_| Backstage::put(own.masks.stubs(), mount);
        own.layout.amend_stages(
            &self.spec.bound,
            &|it| own.masks.stubs().holds(it) == Ok(true),
            &put_away,
        )
    }

    /// `None` if it is to stay as it is.
    fn wants_writable(&mut self, path: &Path) -> Result<Option<bool>> {
        let bound = &self.spec.bound;
        let is_staged = |it: &fence_policy::PathPattern| {
            let prefix = Path::new(it.prefix());
            if it.rest().is_some() { prefix == path } else { prefix.parent() == Some(path) }
        };
        let is_granted = scan::any_matches(&self.granted, path) && !bound.is_scratch(bytes(path));
        // In audit mode every write lands.
        let only_records = bound.mode == Mode::Audit
            && self.own.amends.revealed.contains(path)
            && !self.spec.ephemeral;
        Ok(if plan::is_device(path) || scan::is_write_denied(self.base, path) {
            None
        } else if scan::is_write_denied(bound, path) {
            Some(false)
        } else if self.own.amends.stand_ins.contains(path) {
            Some(is_granted || self.granted.iter().any(is_staged))
        } else if self.own.amends.closed.contains(path) && !self.own.amends.opened.contains(path) {
            Some(true)
        } else if is_granted || only_records {
            let host = self.on_host(path).ok().flatten();
            host.is_some_and(|host| mounts::is_read_only(host) == Ok(false)).then_some(true)
        } else {
            self.own.amends.opened.contains(path).then_some(false)
        })
    }

    /// Gives `path` a mount of its own if it needs another flag than its folder has.
    fn give_own_mount(&mut self, path: &Path) -> Result<()> {
        let Some(seen) = mounts::find(path)? else { return Ok(()) };
        let is_plain = !matches!(mounts::kind(&seen)?, FileType::Symlink | FileType::BlockDevice);
        if !is_plain || mounts::is_mount_root(&seen)? || self.own.masks.stubs().holds(&seen)? {
            return Ok(());
        }
        let is_read_only = mounts::is_read_only(&seen)?;
        if self.wants_writable(path)? == Some(is_read_only)
            && !(is_read_only && self.is_opening_above(path)?)
        {
            mounts::attach(mounts::clone_tree(&seen)?, &seen)?;
            self.own.amends.copied.insert(path.to_owned());
            self.own.amends.is_leaky |= !is_read_only;
        }
        Ok(())
    }

    /// Whether the mount that `path` is on is about to become writable anyway.
    fn is_opening_above(&mut self, path: &Path) -> Result<bool> {
        for above in path.ancestors().skip(1) {
            if mounts::find(above)?.map(mounts::is_mount_root).transpose()? == Some(true) {
                return Ok(self.wants_writable(above)? == Some(true));
            }
        }
        Ok(false)
    }

    fn set_flag(&mut self, path: &Path) -> Result<()> {
        let Some(seen) = mounts::find(path)? else { return Ok(()) };
        if !mounts::is_mount_root(&seen)? || self.own.masks.stubs().holds(&seen)? {
            return Ok(());
        }
        let (Some(writable), is_read_only) =
            (self.wants_writable(path)?, mounts::is_read_only(&seen)?)
        else {
            return Ok(());
        };
        let is_cut = scan::is_write_denied(&self.spec.bound, path);
        if writable {
            let was_own = self.own.amends.closed.remove(path);
            if !is_read_only {
                return Ok(());
            } else if self.own.layout.is_stand_in(&seen)? && !self.own.layout.is_staged(path) {
                // What is on a mount of its own there would never be copied back.
                return self.put_away(path);
            }
            mounts::allow_writing(&seen)?;
            if !was_own && !self.own.amends.stand_ins.contains(path) {
                self.own.amends.opened.insert(path.to_owned());
            }
        } else if !is_read_only {
            let amends = &mut self.own.amends;
            if !amends.opened.remove(path) && is_cut && !amends.stand_ins.contains(path) {
                amends.closed.insert(path.to_owned());
            }
            amends.is_leaky |= amends.copied.iter().any(|it| it != path && path.starts_with(it));
            match mounts::restrict_one(&seen, READ_ONLY) {
                // A file is open for writing.
                Err(Errno::BUSY) => {
                    let copy = mounts::clone_tree(&seen)?;
                    mounts::restrict_one(&copy, READ_ONLY)?;
                    mounts::attach(copy, &seen)?;
                    amends.copied.insert(path.to_owned());
                    amends.is_leaky = true;
                }
                set => set?,
            }
        }
        Ok(())
    }
}
