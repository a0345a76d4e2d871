//! The coverage that a session would get, for when there is no session to ask.

use super::{Ground, Mask, Spot, Walls, assess, assess_attached};
use crate::bound::any_matches;
use crate::{Bound, PathPattern};
use fence_model::{Coverage, Mode};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileKind {
    Folder,
    Other,
}

/// The coverage to expect of every deny rule and `default-*` rule, if every mask can be laid.
pub fn coverage(
    bound: &Bound,
    exists: impl Fn(&str) -> Option<FileKind>,
    abstract_sockets_scoped: bool,
    attached: bool,
) -> BTreeMap<String, Coverage> {
    if attached {
        return assess_attached(bound, super::Attached::default()).coverage;
    }
    let (mut whole, mut staged) = (Vec::new(), Vec::new());
    for entry in &bound.write {
        let prefix = PathBuf::from(entry.prefix());
        match (entry.rest(), exists(entry.prefix())) {
            (None, _) if bound.scratch.contains(entry) => whole.push(prefix),
            (Some(_), _) if entry.is_one_level() => staged.push(prefix),
            (None, None) if !entry.is_folder() => staged.extend(prefix.parent().map(Into::into)),
            _ => whole.push(prefix),
        }
    }
    whole.extend(bound.private.iter().map(PathBuf::from));
    let trees = [&*whole, &staged].concat();
    let is_scoped = abstract_sockets_scoped && !bound.any_abstract && bound.mode != Mode::Audit;
    assess(bound, &Predicted { bound, exists, trees, staged, is_scoped }).coverage
}

struct Predicted<'a, E> {
    bound: &'a Bound,
    exists: E,
    trees: Vec<PathBuf>,
    staged: Vec<PathBuf>,
    is_scoped: bool,
}

impl<E: Fn(&str) -> Option<FileKind>> Predicted<'_, E> {
    fn kind(&self, path: &Path) -> Option<FileKind> {
        (self.exists)(path.to_str()?)
    }

    fn mask(&self, path: &Path) -> Option<Mask> {
        let (name, kind) = (path.to_str()?.as_bytes(), self.kind(path)?);
        let rules = self.bound.denies.iter().filter(|rule| rule.stops(self.bound.mode));
        let is_socket = |entry: &PathPattern| kind == FileKind::Other && entry.stem() == name;
        match rules.clone().any(|rule| rule.names_read(name) || rule.unix.iter().any(is_socket)) {
            true => Some(Mask::Hides),
            false => rules.clone().any(|rule| rule.names_write(name)).then_some(Mask::ReadOnly),
        }
    }

    /// With no mask in place.
    fn ground(&self, path: &Path) -> Ground {
        let bound = self.bound;
        let is_private = bound.private.iter().any(|folder| path.starts_with(folder))
            && !bound.real_in_private().any(|real| path.starts_with(real));
        let is_allowed = path.to_str().is_some_and(|it| any_matches(&bound.write, it.as_bytes()));
        let is_staged = |folder: &PathBuf| {
            let entry = path.ancestors().find(|above| above.parent() == Some(folder));
            path == folder || entry.is_some_and(|entry| self.kind(entry).is_none())
        };
        match () {
            _ if path.starts_with("/proc") => Ground::Proc,
            _ if is_private => Ground::Writable,
            _ if path.starts_with("/dev") || path.starts_with("/sys") => Ground::ReadOnly,
            _ if path.to_str().is_some_and(|it| bound.is_scratch(it.as_bytes())) => Ground::Scratch,
            _ if is_allowed || bound.mode == Mode::Audit => Ground::Writable,
            _ if path.starts_with("/run") && !bound.any_unix => Ground::Closed,
            _ if self.staged.iter().any(is_staged) => Ground::StandIn,
            _ => Ground::ReadOnly,
        }
    }
}

impl<E: Fn(&str) -> Option<FileKind>> Walls for Predicted<'_, E> {
    fn at(&self, path: &Path) -> Spot {
        let nearest = path.ancestors().find(|above| self.kind(above).is_some()).unwrap_or(path);
        match (self.kind(nearest), self.mask(nearest)) {
            (Some(FileKind::Folder), Some(Mask::Hides)) => Ground::Closed.into(),
            (Some(FileKind::Folder), Some(Mask::ReadOnly)) => Ground::ReadOnly.into(),
            (_, mask) => Spot { ground: self.ground(path), mask },
        }
    }

    fn writable_trees(&self) -> &[PathBuf] {
        &self.trees
    }

    fn scopes_abstract_sockets(&self) -> bool {
        self.is_scoped
    }

    /// It changes only a caveat, and those are not predicted.
    fn limits_socket_paths(&self) -> bool {
        false
    }
}
