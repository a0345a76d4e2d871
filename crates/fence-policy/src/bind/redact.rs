//! Choosing the files that a session sees without their secrets.

use super::{Binder, Spelling};
use crate::bound::{Redacted, any_matches};
use crate::{Bound, PathPattern, Policy, Symlinks, builtin};
use anyhow::Result;

impl<L: Symlinks> Binder<'_, L> {
    pub(super) fn add_redactions(&self, policy: &Policy, bound: &mut Bound) -> Result<()> {
        for rule in policy.denies.iter().filter(|rule| !rule.redact.is_empty()) {
            let Some(place) = bound.denies.iter().position(|it| *it.id == rule.id) else {
                continue;
            };
            for file in self.paths(&rule.redact, Spelling::Target)? {
                redact(bound, place, file);
            }
        }
        // A root of its own must manage accounts and keys, so its layer has none of the host's.
        for path in builtin::SYSTEM_SECRETS.into_iter().filter(|_| bound.sudo) {
            let file = PathPattern::literal(&self.links.resolve(path, true)?);
            if bound.is_scratch(file.stem()) {
                let listing = bound.denies.iter_mut().filter(|rule| rule.read.contains(&file));
                listing.for_each(|rule| rule.except_paths.push(file.clone()));
                bound.redacted.push(Redacted { path: file.prefix().into(), is_denied: true });
            }
        }
        Ok(())
    }
}

/// The rule denies the real file, and a copy stands in for it.
fn redact(bound: &mut Bound, place: usize, file: PathPattern) {
    let (path, mode) = (file.prefix().as_bytes(), bound.mode);
    let mut others = bound.denies.iter().enumerate().filter(|(other, _)| *other != place);
    let is_hidden = others.any(|(_, rule)| rule.names_read(path));
    let (rule, is_scratch) = (&bound.denies[place], bound.is_scratch(path));
    let is_denied = rule.names_read(path);
    let is_given = bound.read.contains(&file) || (any_matches(&bound.write, path) && !is_scratch);
    if is_hidden || !rule.stops(mode) {
        return;
    }
    if is_given && !is_denied {
        let is_named = bound.read.contains(&file) || bound.write.contains(&file);
        return bound.unredacted.extend((!is_named).then(|| file.prefix().into()));
    }
    bound.redacted.push(Redacted { path: file.prefix().into(), is_denied });
    match (is_scratch, is_denied) {
        // The copy is in the session's layer, where the host's file can never show.
        (true, true) => bound.denies[place].except_paths.push(file),
        (false, false) => bound.denies[place].read.push(file),
        _ => {}
    }
}
