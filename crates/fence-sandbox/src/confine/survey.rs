//! Working out a session's coverage from the mounts that it really has.

use super::landlock::Ruleset;
use super::layout::Layout;
use super::masks::{Failure, Masks};
use super::mounts::{self, bytes};
use anyhow::{Context, Result, bail};
use fence_model::Coverage::{Detected, Prevented};
use fence_policy::{Assessment, Bound, Ground, Mask, PathPattern, Spot, Walls};
use rustc_hash::FxHashMap;
use rustix::fs::FileType;
use std::cell::RefCell;
use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

const CUT_SHORT: &str = "The search for files to mask was cut short, so some that exist may have no \
    mask. A process that opens one is killed.";
const NOT_MASKED: &str = "A denied path could not be masked. The supervisor's log says why.";
const NOT_PINNED: &str = "A folder above a denied path could not be kept in place, so renaming it \
    may succeed. The supervisor's log says why.";
const POLLED: &str = "The host has no inotify instance or watch left, so a denied path that it makes \
    or replaces has no mask for up to 2 s.";

struct Survey<'a> {
    layout: &'a Layout,
    masks: &'a Masks,
    writable_trees: Vec<PathBuf>,
    ruleset: &'a Ruleset,
    looks: RefCell<FxHashMap<OsString, Look>>,
    mounts: RefCell<FxHashMap<u64, MountFacts>>,
}

#[derive(Clone, Copy)]
struct MountFacts {
    ground: Ground,
    is_hidden: bool,
    is_sealed: bool,
}

#[derive(Clone, Copy)]
struct Look {
    own: Spot,
    /// Of a missing name below it.
    below: Spot,
    /// Only for a folder.
    ground: Option<Ground>,
}

/// `failures` are those of the masks' last refresh.
pub fn assess(
    layout: &Layout,
    masks: &Masks,
    ruleset: &Ruleset,
    failures: &[Failure],
) -> Assessment {
    let trees = layout.writable().chain(layout.writable_in_stages()).map(Path::to_owned);
    let writable_trees = trees.chain(masks.shown.iter().cloned()).collect();
    let bound = masks.bound();
    let (looks, mounts) = Default::default();
    let survey = Survey { layout, masks, writable_trees, ruleset, looks, mounts };
    let mut all = fence_policy::assess(bound, &survey);
    for rule in bound.denies.iter().filter(|rule| rule.stops(bound.mode)) {
        let is_cut_short = |entry: &PathPattern| {
            entry.rest().is_some()
                && masks.unsearched.iter().any(|it| entry.may_match_in(bytes(it)))
        };
        if rule.read.iter().chain(&rule.write).any(is_cut_short) {
            all.qualify(&rule.id, Prevented, CUT_SHORT);
        }
        for path in failures.iter().map(|failure| bytes(&failure.path)) {
            if rule.names_write(path) || rule.names_socket(path) {
                all.qualify(&rule.id, Prevented, NOT_MASKED);
            } else if rule.ancestors().any(|above| above == path) {
                all.qualify(&rule.id, Detected, NOT_PINNED);
            }
        }
    }
    all
}

/// A lost mask is still noticed, but later.
pub fn note_polling(bound: &Bound, all: &mut Assessment) {
    for rule in bound.denies.iter().filter(|rule| rule.stops(bound.mode)) {
        if [&rule.read, &rule.write, &rule.unix].iter().any(|entries| !entries.is_empty()) {
            all.qualify(&rule.id, Prevented, POLLED);
        }
    }
}

impl Survey<'_> {
    fn look_at(&self, path: &Path) -> Result<Look> {
        if let Some(&known) = self.looks.borrow().get(path.as_os_str()) {
            return Ok(known);
        }
        // Most denied paths are missing, and share the folder that is nearest to them.
        let above = path.parent().map(|folder| self.look_at(folder)).transpose()?;
        let handle = match above {
            Some(Look { ground: None, .. }) => None,
            _ => mounts::find(path)?,
        };
        let look = match (handle, above) {
            (Some(handle), _) => self.look_into(&handle, above)?,
            (None, Some(Look { below, .. })) => Look { own: below, below, ground: None },
            (None, None) => bail!("there is no root folder"),
        };
        self.looks.borrow_mut().insert(path.into(), look);
        Ok(look)
    }

    fn look_into(&self, handle: &OwnedFd, above: Option<Look>) -> Result<Look> {
        let (kind, mount) = mounts::kind_and_id(handle)?;
        let MountFacts { ground, is_hidden, is_sealed } = self.facts_of(mount, handle)?;
        let own = match kind {
            FileType::Directory if is_hidden => Ground::Closed.into(),
            FileType::Directory => ground.into(),
            _ if ground != Ground::ReadOnly => ground.into(),
            // The link is kept in place.
            FileType::Symlink => Ground::Closed.into(),
            _ => {
                let ground = match above.and_then(|it| it.ground).context("a file has no folder")? {
                    // A stand-in keeps showing the file that it was made with.
                    Ground::StandIn => Ground::ReadOnly,
                    ground => ground,
                };
                let mask = if is_hidden { Mask::Hides } else { Mask::ReadOnly };
                Spot { ground, mask: Some(mask) }
            }
        };
        let below = match kind {
            FileType::Directory if is_sealed => Ground::Closed.into(),
            // No path that the kernel resolves leads through a link.
            FileType::Symlink => Ground::Closed.into(),
            _ => own,
        };
        Ok(Look { own, below, ground: (kind == FileType::Directory).then_some(ground) })
    }

    fn facts_of(&self, mount: u64, handle: &OwnedFd) -> Result<MountFacts> {
        if let Some(&known) = self.mounts.borrow().get(&mount) {
            return Ok(known);
        }
        let facts = MountFacts {
            ground: self.ground(mount, handle)?,
            is_hidden: self.masks.stubs().holds(handle)?,
            is_sealed: self.layout.is_sealed(handle)?,
        };
        self.mounts.borrow_mut().insert(mount, facts);
        Ok(facts)
    }

    fn ground(&self, mount: u64, handle: &OwnedFd) -> Result<Ground> {
        Ok(if mounts::is_read_only(handle)? {
            Ground::ReadOnly
        } else if rustix::fs::fstatfs(handle)?.f_type == rustix::fs::PROC_SUPER_MAGIC {
            Ground::Proc
        } else if self.layout.is_stand_in(handle)? {
            Ground::StandIn
        } else if self.layout.scratch.mount_ids.contains(&mount) {
            Ground::Scratch
        } else {
            Ground::Writable
        })
    }
}

impl Walls for Survey<'_> {
    /// What cannot be looked at counts as unprotected.
    fn at(&self, path: &Path) -> Spot {
        self.look_at(path).map(|look| look.own).unwrap_or_else(|error| {
            log::warn!("cannot tell whether {} is protected: {error:#}", path.display());
            Ground::Writable.into()
        })
    }

    fn writable_trees(&self) -> &[PathBuf] {
        &self.writable_trees
    }

    fn scopes_abstract_sockets(&self) -> bool {
        self.ruleset.scopes_abstract_sockets()
    }

    fn limits_socket_paths(&self) -> bool {
        self.ruleset.limits_socket_paths
    }
}
