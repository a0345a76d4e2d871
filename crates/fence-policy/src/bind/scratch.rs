//! Sorting the writable trees into those that are kept and those that are thrown away.

use super::{Binder, Context, Spelling, distinct};
use crate::bound::any_matches;
use crate::{Bound, BoundRule, PathPattern, Policy, Shipped, Symlinks, builtin, extend};
use anyhow::{Result, ensure};
use fence_model::Mode;

const ON_PATH: &str = "This folder is on PATH, and a program put there would go with the session. \
    Install it in the work folder, or allow writing here.";

impl<L: Symlinks> Binder<'_, L> {
    /// Policies that extend `default` were written before it had scratch trees. So those give way
    /// to whatever else allows writing there, and no write that was kept is now thrown away.
    pub(super) fn add_writes(
        &self,
        policy: &Policy,
        context: &Context,
        bound: &mut Bound,
    ) -> Result<()> {
        let default = extend::parsed(Shipped::DEFAULT.name).map(|it| &it.allow);
        let paths = |entries: Vec<String>| self.paths(&entries, Spelling::Target);
        let mut written = policy.allow.write.clone();
        if bound.sudo {
            // Root must not fill the host's caches.
            written
                .retain(|it| !it.ends_with('/') || default.is_none_or(|d| !d.write.contains(it)));
        }
        let kept = paths(written)?;
        let is_defaults = |entry: &String| default.is_some_and(|it| it.scratch.contains(entry));
        let (spare, own): (Vec<_>, Vec<_>) =
            policy.allow.scratch.iter().cloned().partition(is_defaults);
        let (mut spare, mut own) = (paths(spare)?, paths(own)?);
        let is_kept = |it: &PathPattern| kept.iter().any(|kept| kept.to_string() == it.to_string());
        own.retain(|it| !is_kept(it));
        if context.attached {
            bound.lacks_scratch = !own.is_empty();
            bound.read.extend(own);
            bound.write = kept;
            return Ok(());
        }
        spare.retain(|tree| {
            let top = tree.prefix().as_bytes();
            let is_too_wide =
                bound.private.iter().chain([&bound.home]).any(|it| tree.matches(it.as_bytes()));
            !is_too_wide && !any_matches(&kept, top) && !any_matches(&own, top)
        });
        bound.write = distinct([kept, own.clone(), spare.clone()].concat());
        // In audit mode every write lands.
        bound.scratch = if bound.mode == Mode::Audit { own } else { [own, spare.clone()].concat() };
        bound.spare_scratch.clone_from(&spare);
        ensure!(
            !bound.sudo || bound.is_scratch(b"/"),
            "`sudo` needs `scratch = \"/\"`, and no `write = \"/\"`: its root must not change the machine"
        );
        let programs = self.guard_programs(context, &spare, bound);
        bound.denies.extend(programs);
        Ok(())
    }

    /// Keeps the folders on PATH out of `default`'s scratch trees.
    fn guard_programs(
        &self,
        context: &Context,
        spare: &[PathPattern],
        bound: &Bound,
    ) -> Option<BoundRule> {
        let (mut write, mut except_paths) = (Vec::new(), Vec::new());
        let path = context.variables.get("PATH").map_or("", String::as_str);
        for folder in path.split(':').filter(|folder| folder.starts_with('/')) {
            let Ok(folder) = self.links.resolve(folder, true) else { continue };
            let (bytes, pattern) = (folder.as_bytes(), PathPattern::literal(&folder));
            let nearest = bound
                .write
                .iter()
                .filter_map(|it| Some((it.depth_in(bytes)?, it)))
                .max_by_key(|it| it.0);
            if nearest.is_some_and(|(depth, tree)| depth < bytes.len() && spare.contains(tree)) {
                except_paths
                    .extend(bound.write.iter().filter(|it| pattern.matches(it.stem())).cloned());
                write.push(pattern);
            }
        }
        (!write.is_empty()).then(|| BoundRule {
            id: builtin::PROGRAMS_ON_PATH.into(),
            reason: Some(ON_PATH.into()),
            write: distinct(write),
            except_paths,
            ..BoundRule::default()
        })
    }
}
