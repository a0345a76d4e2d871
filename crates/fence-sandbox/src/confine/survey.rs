//! Working out a session's coverage from the mounts that it really has.

use super::landlock::Ruleset;
use super::layout::Layout;
use super::masks::{Failure, Masks};
use super::mounts::{self, bytes};
use anyhow::{Context, Result};
use fence_model::Coverage::{Detected, Prevented};
use fence_policy::{Assessment, Bound, Ground, Mask, PathPattern, Spot, Walls};
use rustix::fs::FileType;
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
    let mut all = fence_policy::assess(bound, &Survey { layout, masks, writable_trees, ruleset });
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
    fn look_at(&self, path: &Path) -> Result<Spot> {
        let mut found = path.ancestors().filter_map(|above| {
            Some(mounts::find(above).transpose()?.map(|handle| (above, handle)))
        });
        let (nearest, handle) = found.next().context("there is no root folder")??;
        let (kind, exists) = (mounts::kind(&handle)?, nearest == path);
        let is_hidden = self.masks.stubs().holds(&handle)?;
        Ok(match kind {
            FileType::Directory if is_hidden => Ground::Closed.into(),
            FileType::Directory if !exists && self.layout.is_sealed(&handle)? => {
                Ground::Closed.into()
            }
            FileType::Directory => self.ground(&handle)?.into(),
            // No path that the kernel resolves leads through a link, and the link is kept in place.
            FileType::Symlink if !exists || mounts::is_read_only(&handle)? => Ground::Closed.into(),
            _ if mounts::is_read_only(&handle)? => {
                let (_, folder) = found.next().context("a file has no folder")??;
                let ground = match self.ground(&folder)? {
                    // A stand-in keeps showing the file that it was made with.
                    Ground::StandIn => Ground::ReadOnly,
                    ground => ground,
                };
                let mask = if is_hidden { Mask::Hides } else { Mask::ReadOnly };
                Spot { ground, mask: Some(mask) }
            }
            _ => self.ground(&handle)?.into(),
        })
    }

    fn ground(&self, handle: &OwnedFd) -> Result<Ground> {
        Ok(if mounts::is_read_only(handle)? {
            Ground::ReadOnly
        } else if rustix::fs::fstatfs(handle)?.f_type == rustix::fs::PROC_SUPER_MAGIC {
            Ground::Proc
        } else if self.layout.is_stand_in(handle)? {
            Ground::StandIn
        } else {
            Ground::Writable
        })
    }
}

impl Walls for Survey<'_> {
    /// What cannot be looked at counts as unprotected.
    fn at(&self, path: &Path) -> Spot {
        self.look_at(path).unwrap_or_else(|error| {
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
