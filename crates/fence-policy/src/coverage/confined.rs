//! The coverage of a session of fence's own, from the mounts that it has.

use super::{Assessment, names};
use crate::bound::any_matches;
use crate::builtin::{DEFAULT_CONNECT, DEFAULT_READ, DEFAULT_WRITE};
use crate::{Bound, BoundRule, PathPattern};
use fence_model::Coverage::{self, Detected, Killed, Prevented};
use fence_model::Mode;
use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// Every session under `default` has this caveat.
pub const IN_SCRATCH: &str = "a missing name can be made in a scratch tree, but never reaches the \
    host. A process that opens it is killed; other changes may only be recorded.";

/// What a session's mounts make of a name, from strongest to weakest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Ground {
    /// Nothing of the host's can be reached there, or can appear: a hidden folder, for one.
    Closed,
    ReadOnly,
    /// In `/proc`, where files can be opened but not made or removed.
    Proc,
    /// In a staged folder, from which a forbidden name never reaches the host.
    StandIn,
    /// In a scratch tree, where a denied name that the host lacked at the start never shows.
    Scratch,
    Writable,
}

/// A mask over one file. The file loses it if the host replaces it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mask {
    Hides,
    ReadOnly,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Spot {
    /// For a masked file, that of its folder.
    pub ground: Ground,
    pub mask: Option<Mask>,
}

impl From<Ground> for Spot {
    fn from(ground: Ground) -> Self {
        Self { ground, mask: None }
    }
}

/// What has been put in place for one session.
pub trait Walls {
    /// `path` need not exist.
    fn at(&self, path: &Path) -> Spot;

    /// The top of every tree that was mounted writable. A mask may have covered it since.
    fn writable_trees(&self) -> &[PathBuf];

    fn scopes_abstract_sockets(&self) -> bool;

    /// Whether Landlock refuses a connect by the socket's path.
    fn limits_socket_paths(&self) -> bool;
}

/// Why a deny rule's entry is not simply refused.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Weakness {
    Unmasked,
    Staged,
    InScratch,
    LateInScratch,
    Replaceable,
    UnmaskedSocket,
    ReplaceableSocket,
    Unsearched,
}

impl Weakness {
    fn coverage(self) -> Coverage {
        match self {
            Self::Unmasked | Self::UnmaskedSocket => Detected,
            Self::Staged
            | Self::InScratch
            | Self::LateInScratch
            | Self::Replaceable
            | Self::ReplaceableSocket => Killed,
            Self::Unsearched => Prevented,
        }
    }

    fn text(self) -> &'static str {
        match self {
            Self::Unmasked => {
                "a name in a writable tree may have no mask; the files that fence found have one. A \
                 process that opens an unmasked one is killed. So is one that renames or hard-links \
                 it, unless by way of a symlink or `..`. Other changes are only recorded."
            }
            Self::Staged => {
                "a missing name can be made in a staged folder, but never reaches the host. A \
                 process that opens it is killed; other changes may only be recorded."
            }
            Self::InScratch => IN_SCRATCH,
            Self::LateInScratch => {
                "a match that the host makes later in a scratch tree has no mask. A process that \
                 opens it is killed. A rename of it by way of a symlink ends the session a moment later."
            }
            Self::Replaceable => {
                "masked in a writable tree. If the host replaces the file, unlink, chmod and the \
                 like are only recorded until the mask is renewed."
            }
            Self::UnmaskedSocket => {
                "a socket may have no mask. A process that connects to it is killed, but a datagram \
                 is only recorded."
            }
            Self::ReplaceableSocket => {
                "masked. If the host binds it anew, a datagram is only recorded until the mask is \
                 renewed."
            }
            Self::Unsearched => "only the work folder is searched for files to mask.",
        }
    }
}

const STAGED_WRITES: &str = "A forbidden name can be made in a staged folder, but never reaches the \
    host. A process that opens it is killed; other changes may only be recorded.";
const STAGED_READS: &str = "Landlock cannot tell apart the entries of a staged folder, so a process \
    that opens a forbidden one is killed rather than refused.";
const PROC_LISTING: &str = "A process that lists /proc is killed rather than refused.";
const ABSTRACT: &str = "Abstract unix sockets are not scoped in this session. A process that \
    connects to a forbidden one is killed, but a datagram is only recorded. Forbidden addresses are \
    refused.";
const OWN_ABSTRACT: &str = "The host's abstract unix sockets are refused. A datagram to one of the \
    session's own is only recorded.";
const LATE_SOCKETS: &str = "A unix socket that the host binds later, outside /run and the temp \
    folders, has no mask. Nor has one that was bound by a relative name or in another network \
    namespace, or renamed. A process that connects to it is killed, and a datagram is only recorded.";
const LATE_SOCKETS_NEARBY: &str = "A unix socket that the host binds later is refused, unless it is \
    in a writable tree or below the folder of an allowed socket. A process that connects to one there \
    is killed, and a datagram is only recorded.";

pub fn assess(bound: &Bound, walls: &impl Walls) -> Assessment {
    let mut all = Assessment::at_best(bound);
    if bound.mode != Mode::Audit {
        assess_defaults(bound, walls, &mut all);
    }
    for rule in &bound.denies {
        names::assess(bound, rule, &mut all);
        if rule.stops(bound.mode) {
            assess_rule(rule, walls, &mut all);
        }
    }
    all.limit_fallbacks(bound);
    all
}

/// The BPF LSM layer refuses by name whatever the mounts let through, so they do not matter.
pub fn assess_with_lsm(bound: &Bound) -> Assessment {
    let mut all = Assessment::at_best(bound);
    bound.denies.iter().for_each(|rule| names::assess(bound, rule, &mut all));
    all.note_gaps_of_lsm();
    all.limit_fallbacks(bound);
    all
}

fn assess_defaults(bound: &Bound, walls: &impl Walls, all: &mut Assessment) {
    let ground = |path: &Path| walls.at(path).ground;
    let is_staged = walls.writable_trees().iter().any(|tree| ground(tree) == Ground::StandIn);
    // The session's temp folder stands in for a path below it that the host lacks.
    let is_staged_in_temp = bound.real_in_private().any(|path| {
        !any_matches(&bound.write, path.as_bytes()) && ground(path.as_ref()) == Ground::Writable
    });
    if is_staged || is_staged_in_temp {
        all.qualify(DEFAULT_WRITE, Killed, STAGED_WRITES);
    }
    let may_read = |path: &[u8]| any_matches(&bound.read, path) || any_matches(&bound.write, path);
    let is_partly_readable =
        |tree: &PathBuf| !may_read(bytes(tree)) && ground(tree) == Ground::StandIn;
    if walls.writable_trees().iter().any(is_partly_readable) {
        all.qualify(DEFAULT_READ, Killed, STAGED_READS);
    }
    if !may_read(b"/proc") {
        all.qualify(DEFAULT_READ, Prevented, PROC_LISTING);
    }
    if !bound.any_unix {
        let late = if walls.limits_socket_paths() { LATE_SOCKETS_NEARBY } else { LATE_SOCKETS };
        all.qualify(DEFAULT_CONNECT, Prevented, late);
        if !walls.scopes_abstract_sockets() {
            all.qualify(DEFAULT_CONNECT, Detected, ABSTRACT);
        }
    }
}

fn assess_rule(rule: &BoundRule, walls: &impl Walls, all: &mut Assessment) {
    let mut weak: BTreeMap<Weakness, Vec<&PathPattern>> = BTreeMap::new();
    let mut note = |weakness, entry| weak.entry(weakness).or_default().push(entry);
    let reads = rule.read.iter().map(|entry| (entry, true));
    for (entry, denies_reads) in reads.chain(rule.write.iter().map(|entry| (entry, false))) {
        if any_matches(&rule.except_paths, entry.prefix().as_bytes()) {
            continue;
        }
        match weakest_spot(rule, entry, walls) {
            Spot { ground: Ground::Closed, .. } => {}
            Spot { ground: Ground::ReadOnly, .. } if !denies_reads => {}
            // The host can make or replace a file there, which then has no mask for a moment.
            Spot { ground: Ground::ReadOnly | Ground::Proc, .. } => all.limit(&rule.id, Killed),
            Spot { ground: Ground::Scratch, .. } if denies_reads && entry.rest().is_some() => {
                note(Weakness::LateInScratch, entry)
            }
            Spot { ground: Ground::Scratch, .. } => note(Weakness::InScratch, entry),
            Spot { mask: Some(_), .. } => note(Weakness::Replaceable, entry),
            Spot { ground: Ground::StandIn, .. } => note(Weakness::Staged, entry),
            Spot { ground: Ground::Writable, .. } => note(Weakness::Unmasked, entry),
        }
        if entry.prefix() == "/" && entry.rest().is_some_and(|rest| rest.contains("**")) {
            note(Weakness::Unsearched, entry);
        }
    }
    for entry in &rule.unix {
        match walls.at(entry.prefix().as_ref()) {
            _ if entry.rest().is_some() => note(Weakness::UnmaskedSocket, entry),
            Spot { ground: Ground::Closed, .. } => {}
            // A rule on reads keeps the name masked, whatever kind of file is there.
            _ if rule.read.contains(entry) => all.limit(&rule.id, Killed),
            Spot { mask: Some(Mask::Hides), .. } => note(Weakness::ReplaceableSocket, entry),
            _ => note(Weakness::UnmaskedSocket, entry),
        }
    }
    for (weakness, entries) in weak {
        let others = if entries.len() > 1 { " and other entries" } else { "" };
        let text = format!("`{}`{others}: {}", entries[0], weakness.text());
        all.qualify(&rule.id, weakness.coverage(), text);
    }
    match walls.scopes_abstract_sockets() {
        _ if rule.abstract_names.is_empty() => {}
        true => all.qualify(&rule.id, Killed, OWN_ABSTRACT),
        false => all.qualify(&rule.id, Detected, ABSTRACT),
    }
}

/// The weakest of the places that `entry` can name.
fn weakest_spot(rule: &BoundRule, entry: &PathPattern, walls: &impl Walls) -> Spot {
    let mut top = walls.at(entry.prefix().as_ref());
    if entry.rest().is_some() {
        // An exception of another rule can show matches through a hidden folder.
        top.ground = top.ground.max(Ground::ReadOnly);
    }
    let holds_match = |tree: &&PathBuf| {
        bytes(tree).starts_with(entry.prefix().as_bytes())
            && entry.may_match_in(bytes(tree))
            && !any_matches(&rule.except_paths, bytes(tree))
    };
    let below = walls.writable_trees().iter().filter(holds_match).map(|tree| walls.at(tree));
    let open = below.filter(|spot| spot.mask.is_none() && spot.ground > Ground::ReadOnly);
    open.fold(top, |weakest, spot| if spot.ground > weakest.ground { spot } else { weakest })
}

fn bytes(path: &Path) -> &[u8] {
    path.as_os_str().as_bytes()
}
