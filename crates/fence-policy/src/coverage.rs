//! How well each rule can be held in one session.

use super::bound::{Bound, BoundRule, any_matches};
use super::builtin;
use super::pattern::PathPattern;
use fence_model::Coverage::{self, Detected, Killed, Prevented};
use fence_model::Mode;
use std::collections::BTreeMap;
use std::path::Path;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileKind {
    Folder,
    Other,
}

/// The coverage of every deny rule and `default-*` rule. A rule is as weak as its weakest part.
pub fn coverage(
    bound: &Bound,
    exists: impl Fn(&str) -> Option<FileKind>,
    abstract_sockets_scoped: bool,
    attached: bool,
) -> BTreeMap<String, Coverage> {
    let held = |by_mounts: Coverage, without: Coverage| match bound.mode {
        Mode::Audit => Detected,
        _ if attached => without,
        _ => by_mounts,
    };
    // In a staged folder a new name that is not allowed never reaches the host, but it is made.
    let is_staged = |entry: &PathPattern| match (entry.rest(), exists(entry.prefix())) {
        _ if is_in_writable_tree(bound, entry) => false,
        (Some(_), _) => entry.is_one_level(),
        (None, found) => found.is_none() && !entry.is_folder(),
    };
    let sockets_held = bound.any_unix || (abstract_sockets_scoped && !bound.any_abstract);
    let read = held(Prevented, Killed);
    let write = held(prevented_if(!bound.write.iter().any(is_staged)), Detected);
    let connect = held(prevented_if(sockets_held), prevented_if(bound.any_unix));
    let exec_or_listen = held(Prevented, Prevented);

    let defaults = [read, write, exec_or_listen, connect, exec_or_listen];
    let defaults = builtin::DEFAULT_RULES.into_iter().zip(defaults);
    let denies =
        bound.denies.iter().map(|rule| (&*rule.id, of_rule(bound, rule, &exists, attached)));
    let fallbacks = bound.fallbacks.iter().map(|rule| {
        let has_peers = !rule.connect.is_empty() || has_sockets(rule);
        let parts = [
            (!rule.read.is_empty(), read.max(write)),
            (!rule.write.is_empty(), write),
            (has_peers, connect),
        ];
        (&*rule.id, weakest(&parts).max(exec_or_listen))
    });
    defaults.chain(denies).chain(fallbacks).map(|(id, held)| (id.to_owned(), held)).collect()
}

fn of_rule(
    bound: &Bound,
    rule: &BoundRule,
    exists: impl Fn(&str) -> Option<FileKind>,
    attached: bool,
) -> Coverage {
    if !rule.stops(bound.mode) {
        return Detected;
    }
    if attached {
        let needs_filter = !rule.syscalls.is_empty() || &*rule.id == builtin::FOREIGN_ABI;
        return weakest(&[
            (!rule.read.is_empty() || has_sockets(rule), Killed),
            (!rule.write.is_empty() || rule.has_hosts() || needs_filter, Detected),
        ]);
    }
    let is_masked = |path: &PathPattern| {
        path.rest().is_none() && exists(path.prefix()) == Some(FileKind::Folder)
    };
    let is_read_only = |path| is_masked(path) || !may_be_writable(bound, path);
    let is_held = rule.read.iter().all(is_masked)
        && rule.unix.iter().all(|path| is_masked(path) && any_matches(&rule.read, path.stem()))
        && rule.write.iter().all(is_read_only)
        && rule.abstract_names.is_empty();
    prevented_if(is_held)
}

fn is_in_writable_tree(bound: &Bound, entry: &PathPattern) -> bool {
    bound
        .write
        .iter()
        .any(|tree| tree != entry && tree.rest().is_none() && tree.matches(entry.stem()))
}

/// Whether anything that `denied` names lies in a tree that is mounted writable.
fn may_be_writable(bound: &Bound, denied: &PathPattern) -> bool {
    let prefix = Path::new(denied.prefix());
    let overlaps = |tree: &str| prefix.starts_with(tree) || Path::new(tree).starts_with(prefix);
    let is_private = bound.private.iter().any(|folder| overlaps(folder))
        && !bound.real_in_private().any(|real| prefix.starts_with(real));
    bound.mode == Mode::Audit
        || is_private
        || any_matches(&bound.write, denied.stem())
        || bound.write.iter().any(|tree| overlaps(tree.prefix()))
}

fn has_sockets(rule: &BoundRule) -> bool {
    !rule.unix.is_empty() || !rule.abstract_names.is_empty()
}

fn prevented_if(is_held: bool) -> Coverage {
    if is_held { Prevented } else { Killed }
}

fn weakest(parts: &[(bool, Coverage)]) -> Coverage {
    parts.iter().filter(|(applies, _)| *applies).map(|&(_, held)| held).max().unwrap_or(Prevented)
}
