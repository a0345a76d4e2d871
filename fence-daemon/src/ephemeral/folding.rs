//! Which changes a reader can pass over: git's own files, and what git ignores.

use super::Fold;
use super::change_set::ChangeSet;
use super::steps::Pending;
use super::tree::Entry;
use ignore::gitignore::{Gitignore, GitignoreBuilder};
use rustc_hash::FxHashMap;
use std::io::Read;
use std::path::{Path, PathBuf};

const MAX_IGNORE_BYTES: u64 = 256 << 10;

pub struct Folder<'a> {
    change_set: &'a ChangeSet,
    /// The session's own `.git` and files of patterns, or `None` where it has removed one.
    changed: FxHashMap<&'a Path, Option<&'a Entry<'a>>>,
    /// By folder, and whether the session's version counts.
    levels: FxHashMap<(PathBuf, bool), Level>,
}

struct Level {
    is_repository: bool,
    patterns: Gitignore,
}

impl<'a> Folder<'a> {
    pub fn new(change_set: &'a ChangeSet, steps: impl Iterator<Item = &'a Pending<'a>>) -> Self {
        let matters = |step: &&Pending| {
            [".git", ".gitignore", ".git/info/exclude"].iter().any(|name| step.path.ends_with(name))
        };
        let changed = steps.filter(matters).map(|step| (&*step.path, step.new.as_ref())).collect();
        Self { change_set, changed, levels: FxHashMap::default() }
    }

    /// The topmost path, at or above the step's, that can stand for it.
    pub fn fold(&mut self, step: &Pending) -> Option<(PathBuf, Fold)> {
        let is_folder = step.new.as_ref().or(step.old.as_ref())?.is_folder();
        // By editing `.gitignore`, a session must not hide what it did to the user's files.
        let is_added = step.old.is_none();
        let mut way = Vec::from_iter(step.path.ancestors());
        way.reverse();
        let mut top = None;
        for (depth, &path) in way.iter().enumerate() {
            let is_folder = is_folder || path != step.path;
            if is_folder && path.ends_with(".git") {
                return Some((path.into(), Fold::Git));
            }
            let key = |folder: &&Path| (folder.to_path_buf(), is_added);
            let levels =
                way[top.unwrap_or(depth)..depth].iter().rev().map(|it| &self.levels[&key(it)]);
            let mut matches = levels.map(|level| level.patterns.matched(path, is_folder));
            if matches.find(|it| !it.is_none()).is_some_and(|it| it.is_ignore()) {
                // Such a file is often one that matters, as `.env` is.
                return (is_folder || is_added).then(|| (path.into(), Fold::Ignored));
            }
            if is_folder && self.level(path, is_added).is_repository {
                top = Some(depth);
            }
        }
        None
    }

    fn level(&mut self, folder: &Path, is_sessions: bool) -> &Level {
        let (host, changed) = (&self.change_set.host, &self.changed);
        let content = |name: &str| {
            let (path, mut text) = (folder.join(name), Vec::new());
            let on_host = host.entry(&path).ok().flatten();
            let own = changed.get(&*path).filter(|_| is_sessions);
            let entry = own.map_or(on_host.as_ref(), |own| *own)?;
            entry.content().ok()?.take(MAX_IGNORE_BYTES).read_to_end(&mut text).ok()?;
            Some(String::from_utf8_lossy(&text).into_owned())
        };
        self.levels.entry((folder.into(), is_sessions)).or_insert_with(|| {
            let mut patterns = GitignoreBuilder::new(folder);
            for text in [".git/info/exclude", ".gitignore"].into_iter().filter_map(content) {
                // Git passes over a bad pattern too.
                let lines = text.trim_start_matches('\u{feff}').lines();
                lines.for_each(|line| _ = patterns.add_line(None, line));
            }
            let patterns = patterns.build().unwrap_or_else(|_| Gitignore::empty());
            Level { is_repository: content(".git").is_some(), patterns }
        })
    }
}
