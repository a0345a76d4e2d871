//! Changing a session's mounts and Landlock ruleset while it runs.
//!
//! Each step looks at what the session sees and makes that what the policy says, so one function
//! serves a grant, a revoke and the end of either. Landlock never widens for a running process, so
//! what it lacks takes a new domain, which only later calls are in.

mod backstage;
mod flags;
mod reveal;

use super::mounts::{self, bytes};
use super::user::as_user;
use super::{Confinement, landlock, plan, scan};
use crate::spec::Spec;
use anyhow::{Context, Result, bail, ensure};
use backstage::Backstage;
use fence_model::Coverage::{Detected, Killed};
use fence_model::{Mode, Reach};
use fence_policy::builtin::{DEFAULT_READ, DEFAULT_WRITE};
use fence_policy::{Bound, BoundRule, PathPattern};
use std::collections::BTreeSet;
use std::path::PathBuf;

const STILL_OPEN: &str = "A process that had a file or folder open where writing was later taken away \
    can go on changing it. If it opens a file there, it is killed.";
const STILL_READABLE: &str = "A process that ran before reading was taken away keeps its open files. If it \
    opens another there, it may be killed.";

/// What earlier changes have done to the mounts.
#[derive(Default)]
pub struct Amends {
    backstage: Backstage,
    /// The host's files that are mounted where the session had its own, or none.
    revealed: BTreeSet<PathBuf>,
    /// The mount points that were made for those.
    made: BTreeSet<PathBuf>,
    /// The mounts that a grant has made writable, and those that a revoke has made read-only.
    opened: BTreeSet<PathBuf>,
    closed: BTreeSet<PathBuf>,
    /// The folders that are staged for grants alone.
    stand_ins: BTreeSet<PathBuf>,
    /// The folders at which a copy of the mounts has covered those in which processes may be.
    copied: BTreeSet<PathBuf>,
    /// Some writable mount is out of reach.
    is_leaky: bool,
}

/// One pass over the mounts.
struct Amender<'a> {
    own: &'a mut Confinement,
    spec: &'a Spec,
    base: &'a Bound,
    /// The entries of `write` that grants have added.
    granted: Vec<PathPattern>,
    /// It refuses a new entry that it cannot hold, which it would otherwise pass over.
    before: Option<&'a Bound>,
}

fn added<T: Clone + PartialEq>(now: &[T], before: &[T]) -> Vec<T> {
    now.iter().filter(|entry| !before.contains(entry)).cloned().collect()
}

/// The rules that revokes have added, if they stop anything.
fn cuts<'a>(bound: &'a Bound, base: &Bound) -> impl Iterator<Item = &'a BoundRule> + use<'a> {
    bound.denies[base.denies.len()..].iter().filter(|rule| rule.stops(bound.mode))
}

impl Confinement {
    /// `spec` has the amended policy. With `is_new`, a change that cannot be held is an error, after
    /// which the caller amends it back.
    pub(crate) fn amend(&mut self, spec: &Spec, base: &Bound, is_new: bool) -> Result<Reach> {
        let before = self.masks.bound().clone();
        if before.has_same_files(&spec.bound) {
            return Ok(Reach::Running);
        }
        // While the names are still allowed.
        self.sync_back();
        let umask = rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
        let granted = added(&spec.bound.write, &base.write);
        let mut amender =
            Amender { own: self, spec, base, granted, before: is_new.then_some(&before) };
        let amended = amender.run(&before);
        rustix::process::umask(umask);
        self.watch.refresh_soon();
        amended
    }

    pub(crate) fn note_unamended(&mut self, why: &str) {
        let why = format!("The mounts could not be changed as a grant or revoke needs: {why}");
        log::warn!("{why}");
        self.assessment.qualify(DEFAULT_WRITE, Detected, why);
        self.assessment.limit(DEFAULT_READ, Killed);
    }
}

impl Amender<'_> {
    fn run(&mut self, before: &Bound) -> Result<Reach> {
        let (spec, bound) = (self.spec, &self.spec.bound);
        self.check()?;
        let lifted = self.own.masks.amend(bound, self.base, &self.own.layout);
        lifted.iter().try_for_each(|path| self.put_away(path))?;
        self.conceal_withdrawn()?;
        self.reveal_granted()?;
        self.stage_granted()?;
        self.set_flags(before)?;
        let own = &mut *self.own;
        own.masks.cover_sockets(&own.host_sockets)?;
        let failures = own.masks.cover();
        own.layout.granted =
            own.amends.opened.iter().chain(&own.amends.stand_ins).cloned().collect();
        own.layout.granted.extend(
            own.amends
                .revealed
                .iter()
                .filter(|it| plan::is_device(it) && scan::any_matches(&bound.write, it))
                .cloned(),
        );
        let ruleset =
            landlock::Ruleset::new(spec, &own.layout).context("cannot set up Landlock")?;
        let (lacking, lacked) =
            (own.first_rules.lacking(&ruleset), own.first_rules.lacking(&own.ruleset));
        let reach = if own.ruleset.rules.lacking(&ruleset).is_empty() {
            Reach::Running
        } else {
            Reach::Later
        };
        if lacking != lacked {
            own.ruleset = ruleset;
            own.domains += 1;
            own.domain.iter_mut().for_each(|domain| domain.renew());
        }
        if let Some(failure) = failures.first().filter(|_| self.before.is_some()) {
            bail!("{:#}", failure.error);
        }
        own.lower_coverage(&failures);
        self.note_leaks(before);
        Ok(reach)
    }

    fn is_new<T: PartialEq>(&self, entry: &T, list: fn(&Bound) -> &Vec<T>) -> bool {
        self.before.is_some_and(|before| !list(before).contains(entry))
    }

    fn check(&self) -> Result<()> {
        let (Some(before), bound) = (self.before, &self.spec.bound) else { return Ok(()) };
        for entry in self.granted.iter().filter(|entry| !before.write.contains(entry)) {
            ensure!(
                !self.spec.ephemeral,
                "an ephemeral session keeps its writes apart, in layers that are made as it starts"
            );
            ensure!(!entry.matches(b"/"), "all of `/` can be allowed only as a session starts");
            let is_kernels =
                ["/proc", "/sys"].iter().any(|it| PathBuf::from(entry.prefix()).starts_with(it));
            ensure!(!is_kernels, "the kernel's own files stay read-only");
        }
        let is_open = self.base.any_unix || bound.mode == Mode::Audit;
        ensure!(is_open || !bound.any_unix, "the session has a /run of its own; name each socket");
        ensure!(
            !self.own.abstract_sockets_scoped()
                || added(&bound.abstract_names, &before.abstract_names).is_empty(),
            "Landlock keeps the session from all of the host's abstract sockets"
        );
        Ok(())
    }

    /// The paths that these entries name, as far as the user can see.
    fn paths_of(&self, entries: &[PathPattern]) -> Result<BTreeSet<PathBuf>> {
        as_user(&self.spec.account, || Ok(scan::existing(entries, &self.spec.bound)))
    }

    /// Takes the topmost mount at `path` out of the session's sight.
    fn put_away(&mut self, path: &std::path::Path) -> Result<()> {
        let Some(top) = mounts::find(path)? else { return Ok(()) };
        if mounts::is_mount_root(&top)? {
            self.own.amends.is_leaky |= mounts::restrict_tree(&top, mounts::READ_ONLY).is_err();
            let put = Backstage::put(self.own.masks.stubs(), &top);
            put.with_context(|| format!("cannot uncover {}", path.display()))?;
        }
        Ok(())
    }

    fn note_leaks(&mut self, before: &Bound) {
        let (own, bound) = (&mut *self.own, &self.spec.bound);
        if std::mem::take(&mut own.amends.is_leaky) {
            own.assessment.qualify(DEFAULT_WRITE, Detected, STILL_OPEN);
        }
        let denied = |bound| Vec::from_iter(cuts(bound, self.base).flat_map(|it| it.read.clone()));
        let listed = |it: &Bound| [&*it.read, &it.write].concat();
        let is_unlisted = |entry: &PathPattern| !bound.allows_read(bytes(entry.prefix().as_ref()));
        let has_lost = added(&listed(before), &listed(bound)).iter().any(is_unlisted);
        if bound.mode != Mode::Audit
            && (has_lost || !added(&denied(bound), &denied(before)).is_empty())
        {
            own.assessment.qualify(DEFAULT_READ, Killed, STILL_READABLE);
        }
    }
}
