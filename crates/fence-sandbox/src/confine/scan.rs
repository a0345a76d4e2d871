//! Finding the files that patterns name. The search is bounded, and leaves the rest to the tripwire.

use super::mounts::{self, bytes};
use fence_policy::{Bound, PathPattern};
use rustix::fs::{CWD, FileType};
use rustix::io::Errno;
use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};
use std::path::{Path, PathBuf};

/// For each folder that a search starts from.
const MAX_ENTRIES: usize = 50_000;
/// Each becomes a mount or a Landlock rule.
const MAX_MATCHES: usize = 10_000;
/// Folders that tools fill. They are searched last.
const BULKY: [&str; 7] = ["node_modules", ".git", "target", ".venv", "venv", "vendor", ".cache"];

#[derive(Default)]
pub struct Found {
    /// Every path without a wildcard, there or not, and the topmost matches of the others.
    pub paths: BTreeSet<PathBuf>,
    /// The folders that were listed.
    pub searched: Vec<PathBuf>,
    /// The folders that were not, for a limit or an error.
    pub unsearched: Vec<PathBuf>,
}

pub fn existing<'a>(
    patterns: impl IntoIterator<Item = &'a PathPattern>,
    bound: &Bound,
) -> BTreeSet<PathBuf> {
    search(patterns, bound).paths
}

pub fn search<'a>(patterns: impl IntoIterator<Item = &'a PathPattern>, bound: &Bound) -> Found {
    let (globs, literals): (Vec<_>, Vec<_>) =
        patterns.into_iter().partition(|pattern| pattern.rest().is_some());
    let paths = literals.iter().map(|pattern| pattern.prefix().into()).collect();
    let mut found = Found { paths, ..Found::default() };
    let mut starts = BTreeSet::new();
    for glob in &globs {
        // `**/name` could be anywhere, and the work folder is where it will be looked for.
        if is_unbounded(glob) && Path::new(&bound.workdir).starts_with(glob.prefix()) {
            starts.insert(&*bound.workdir);
        }
        if !is_unbounded(glob) || glob.prefix() != "/" {
            starts.insert(glob.prefix());
        }
    }
    starts.into_iter().for_each(|start| walk(start.into(), &globs, &mut found));
    found
}

/// A folder that is still to be listed. The least comes first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Pending {
    is_bulky: bool,
    /// Each folder shares its turn among its subfolders, so one wide tree cannot starve the others.
    turn: u64,
    path: PathBuf,
}

fn walk(start: PathBuf, globs: &[&PathPattern], found: &mut Found) {
    let start = Pending { is_bulky: false, turn: 1, path: start };
    let (mut pending, mut seen) = (BinaryHeap::from([Reverse(start)]), 0);
    while seen < MAX_ENTRIES
        && let Some(Reverse(folder)) = pending.pop()
    {
        let entries = match mounts::list(CWD, &folder.path) {
            Ok(entries) => entries,
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => continue,
            Err(_) => {
                found.unsearched.push(folder.path);
                continue;
            }
        };
        // One huge folder must not use up the whole search.
        seen += entries.len().min(MAX_ENTRIES / 4);
        let subfolders = entries.iter().filter(|(_, kind)| *kind == FileType::Directory).count();
        let turn = folder.turn.saturating_mul(subfolders as u64 + 1);
        for (name, kind) in entries {
            let path = folder.path.join(&name);
            if globs.iter().any(|glob| glob.matches(bytes(&path))) {
                if found.paths.len() >= MAX_MATCHES {
                    found.unsearched.push(folder.path.clone());
                    seen = MAX_ENTRIES;
                    break;
                }
                found.paths.insert(path);
            } else if kind == FileType::Directory
                && globs.iter().any(|it| may_lie_below(it, &path) && it.may_match_in(bytes(&path)))
            {
                let is_bulky = folder.is_bulky || BULKY.iter().any(|bulky| name == *bulky);
                pending.push(Reverse(Pending { is_bulky, turn, path }));
            }
        }
        found.searched.push(folder.path);
    }
    found.unsearched.extend(pending.into_iter().map(|folder| folder.0.path));
}

pub fn is_unbounded(pattern: &PathPattern) -> bool {
    pattern.rest().is_some_and(|rest| rest.contains("**"))
}

/// Whether `pattern` could name something inside `folder`.
pub fn may_lie_below(pattern: &PathPattern, folder: &Path) -> bool {
    let prefix = Path::new(pattern.prefix());
    match (folder.strip_prefix(prefix), pattern.rest()) {
        (Ok(below), Some(rest)) => {
            is_unbounded(pattern) || below.components().count() < rest.split('/').count()
        }
        (Ok(_), None) => false,
        (Err(_), _) => prefix.starts_with(folder),
    }
}

pub fn any_matches(patterns: &[PathPattern], path: &Path) -> bool {
    patterns.iter().any(|pattern| pattern.matches(bytes(path)))
}

pub fn reads_everything(bound: &Bound) -> bool {
    any_matches(&bound.read, Path::new("/")) || any_matches(&bound.write, Path::new("/"))
}

/// Whether a rule that is in force forbids changing `path`.
pub fn is_write_denied(bound: &Bound, path: &Path) -> bool {
    bound.denies.iter().any(|rule| rule.stops(bound.mode) && rule.names_write(bytes(path)))
}
