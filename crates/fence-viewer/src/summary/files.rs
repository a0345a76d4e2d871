//! The files that a session touched in one way, as a tree with counts.

use super::budget::{Budget, clip};
use fence_model::{Event, Outcome};
use rustc_hash::FxHashMap;
use serde::{Serialize, Serializer};
use std::collections::BTreeMap;

const MAX_DEPTH: usize = 40;
/// Past this many names in a folder, further ones are only counted.
const MAX_NAMES_PER_FOLDER: usize = 500;
const MAX_BYTES: usize = 1_000_000;
/// For forbidden paths and the top folders, so that a flood of others cannot hide them.
const RESERVED_BYTES: usize = 200_000;
const RESERVED_DEPTH: usize = 2;

pub struct Files {
    pub root: Node,
    budget: Budget,
    reserve: Budget,
}

/// A file or folder. Its counts include everything below it.
#[derive(Default, Serialize)]
pub struct Node {
    /// Distinct listed paths on which a call succeeded.
    paths: u64,
    calls: u64,
    #[serde(skip_serializing_if = "is_zero")]
    violations: u64,
    /// Calls on paths for which there was no room.
    #[serde(skip_serializing_if = "is_zero")]
    unlisted: u64,
    #[serde(skip_serializing_if = "FxHashMap::is_empty", serialize_with = "by_name")]
    children: FxHashMap<String, Node>,
    /// Some call succeeded on this very path.
    #[serde(skip)]
    touched: bool,
}

fn by_name<S: Serializer>(children: &FxHashMap<String, Node>, to: S) -> Result<S::Ok, S::Error> {
    BTreeMap::from_iter(children).serialize(to)
}

fn is_zero(count: &u64) -> bool {
    *count == 0
}

enum Placed {
    New,
    Counted,
    Unlisted,
}

impl Default for Files {
    fn default() -> Self {
        let (budget, reserve) = (Budget::new(MAX_BYTES), Budget::new(RESERVED_BYTES));
        Self { root: Node::default(), budget, reserve }
    }
}

impl Files {
    pub fn add(&mut self, path: &str, event: &Event) {
        let mut names = path.trim_start_matches('/').splitn(MAX_DEPTH, '/');
        let mut has_room = |name: &str, depth: usize, siblings: usize| {
            // About what the node will take as JSON, once its counts have grown.
            let entry = (name, Node { paths: 9999, calls: 9999, ..Node::default() }, "children");
            (siblings < MAX_NAMES_PER_FOLDER && self.budget.admits(&entry))
                || ((event.is_violation() || depth < RESERVED_DEPTH) && self.reserve.admits(&entry))
        };
        self.root.add(&mut names, 0, event, &mut has_room);
    }
}

impl Node {
    fn add<'a>(
        &mut self,
        names: &mut impl Iterator<Item = &'a str>,
        depth: usize,
        event: &Event,
        has_room: &mut impl FnMut(&str, usize, usize) -> bool,
    ) -> Placed {
        let placed = match names.next().filter(|name| !name.is_empty()) {
            None if event.outcome != Outcome::Allowed => Placed::Counted,
            None if std::mem::replace(&mut self.touched, true) => Placed::Counted,
            None => Placed::New,
            Some(name) => match self.children.get_mut(name) {
                Some(child) => child.add(names, depth + 1, event, has_room),
                None => match self.new_child(name, depth, has_room) {
                    Some(child) => child.add(names, depth + 1, event, has_room),
                    None => Placed::Unlisted,
                },
            },
        };
        match placed {
            Placed::New => self.paths += 1,
            Placed::Counted => {}
            Placed::Unlisted => super::tally(&mut self.unlisted, event),
        }
        super::tally(&mut self.calls, event);
        if event.is_violation() {
            super::tally(&mut self.violations, event);
        }
        placed
    }

    /// A long name may have one already, by its clipped form.
    fn new_child(
        &mut self,
        name: &str,
        depth: usize,
        has_room: &mut impl FnMut(&str, usize, usize) -> bool,
    ) -> Option<&mut Node> {
        let (clipped, siblings) = (clip(name), self.children.len());
        let is_known = clipped != name && self.children.contains_key(&clipped);
        let fits = is_known || has_room(&clipped, depth, siblings);
        fits.then(|| self.children.entry(clipped).or_default())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use fence_model::Verdict;

    #[test]
    fn a_folder_counts_distinct_paths_and_calls() {
        let mut files = Files::default();
        for path in ["/a/x", "/a/x", "/a/y", "/a", "/b"] {
            files.add(path, &Event { count: 2, ..Event::default() });
        }
        let folder = &files.root.children["a"];
        assert_eq!((folder.paths, folder.calls, files.root.paths), (3, 8, 4));
    }

    #[test]
    fn a_crowded_folder_counts_the_rest_and_still_lists_a_violation() {
        let mut files = Files::default();
        (0..600).for_each(|number| files.add(&format!("/a/b/{number}"), &Event::default()));
        let (verdict, outcome) = (Verdict::Violation, Outcome::Blocked);
        files.add("/a/b/key", &Event { verdict, outcome, ..Event::default() });
        let folder = &files.root.children["a"].children["b"];
        assert_eq!((folder.paths, folder.unlisted), (500, 100));
        assert_eq!(folder.children["key"].violations, 1);
    }
}
