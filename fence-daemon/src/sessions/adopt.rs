//! Making sessions of the cgroups that attach rules match.

use super::attach::Manner;
use super::cgroup::Cgroup;
use super::choice::Choice;
use super::rules::Rule;
use super::{Registry, new_session, tags};
use crate::kernel::rules_of;
use crate::pipeline::Watched;
use crate::service::Caller;
use anyhow::{Context, Result};
use fence_common::maps::{FullTable, SessionFlags, SessionRules};
use fence_model::{End, Labels, Session, Time};
use std::sync::Arc;

/// Stands for the path of a cgroup that was removed before the daemon found it.
const NO_PATH: &str = "/nonexistent";

impl Registry {
    /// For the cgroups that were there before their rule. The pipeline must be running.
    pub fn attach_matches(self: &Arc<Self>) {
        self.pipeline.sync();
        let rules = self.rules.lock().clone();
        let mut cgroups: Vec<_> = self.within_reach(&rules).collect();
        cgroups.retain(|it| self.is_candidate(&rules, it) && self.overlapping(it).is_none());
        for cgroup in cgroups {
            self.wait_for_engine(&cgroup, tags::PATIENCE);
            self.attach_match(&rules, &cgroup, None);
        }
    }

    pub(super) fn attach_match(
        self: &Arc<Self>,
        rules: &[Rule],
        cgroup: &Cgroup,
        trusted_until: Option<Time>,
    ) {
        let manner = Manner { is_late: true, trusted_until, ..Manner::default() };
        if let Err(error) = self.try_attach_match(rules, cgroup, manner) {
            log::error!("cannot watch {}: {error:#}", cgroup.0.display());
            self.mark_unwatched(rules, Some(cgroup));
        }
    }

    fn try_attach_match(
        self: &Arc<Self>,
        rules: &[Rule],
        cgroup: &Cgroup,
        manner: Manner,
    ) -> Result<()> {
        let key = match cgroup.id() {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(()),
            key => key?,
        };
        let _alone = self.attaching.lock();
        if self.kernel.try_session(key)?.is_some() || self.is_watched(key, cgroup) {
            return Ok(());
        }
        let Some(choice) = self.choose(rules, cgroup) else { return Ok(()) };
        let installed = choice.installed.clone();
        self.pipeline.watch(self.register_match(key, cgroup, choice, manner)?);
        // It ends the session as broken, which is the report.
        let _ = self.confirm(key, cgroup, self.enforce(key, &installed));
        if !cgroup.processes().is_empty() {
            self.survey(key);
        }
        Ok(())
    }

    /// `path` is from the root of the hierarchy.
    pub(super) fn adopt_match(self: &Arc<Self>, key: u64, path: &str) -> Option<Watched> {
        self.adopt_cgroup(key, Some(self.cgroup_root.child(path.trim_start_matches('/'))))
    }

    /// A cgroup whose announcement was lost has a count of that, and only its id to be found by.
    pub(super) fn adopt_by_losses(self: &Arc<Self>, key: u64) -> Option<Watched> {
        let has_lost = |rules: SessionRules| rules.supervisor == 0 && rules.lost > 0;
        if self.by_key(key).is_some()
            || !(self.kernel.session(key).is_some_and(has_lost) || self.found_no_room(key))
        {
            return None;
        }
        let rules = self.rules.lock().clone();
        let cgroup = self.within_reach(&rules).find(|it| it.id().is_ok_and(|id| id == key));
        self.adopt_cgroup(key, cgroup)
    }

    fn found_no_room(&self, key: u64) -> bool {
        let counts = self.kernel.overflows(key).inspect_err(|error| log::error!("{error:#}"));
        counts.is_ok_and(|counts| counts[FullTable::Sessions as usize] > 0)
    }

    /// A match that cannot be watched is recorded as a session that broke.
    fn adopt_cgroup(self: &Arc<Self>, key: u64, cgroup: Option<Cgroup>) -> Option<Watched> {
        let _alone = self.attaching.lock();
        if self.by_key(key).is_some() {
            return None;
        }
        let rules = self.rules.lock().clone();
        let adopted = self.try_adopt(&rules, key, cgroup.as_ref()).unwrap_or_else(|error| {
            log::error!("cannot watch cgroup {key}, which matched an attach rule: {error:#}");
            self.mark_unwatched(&rules, cgroup.as_ref());
            None
        });
        if adopted.is_none() {
            self.kernel.remove_session(key);
        }
        adopted
    }

    fn mark_unwatched(self: &Arc<Self>, rules: &[Rule], cgroup: Option<&Cgroup>) {
        let chosen = cgroup.and_then(|cgroup| self.choose(rules, cgroup));
        let nameless = || new_session(Caller::ROOT, None, Labels::new(), "");
        self.mark_broken(Session {
            attached: true,
            cgroup: cgroup.map_or(NO_PATH.into(), |it| it.0.to_string_lossy().into()),
            ..chosen.map_or_else(nameless, |choice| choice.session)
        });
    }

    /// `cgroup` is `None` if it was removed before its path was known.
    fn try_adopt(
        self: &Arc<Self>,
        rules: &[Rule],
        key: u64,
        cgroup: Option<&Cgroup>,
    ) -> Result<Option<Watched>> {
        let held = self.kernel.try_session(key)?;
        if held.is_none() && !self.found_no_room(key) {
            // It was a session, and has ended.
            return Ok(None);
        }
        let nowhere = Cgroup(NO_PATH.into());
        let choice = match cgroup {
            Some(cgroup) if self.is_watched(key, cgroup) => return Ok(None),
            Some(cgroup) => match self.choose(rules, cgroup) {
                None if self.is_candidate(rules, cgroup) => return Ok(None),
                chosen => chosen.context("its rule has been removed")?,
            },
            None => {
                let rule = held.and_then(|held| rule_behind(rules, &held));
                rule.map(|rule| Choice::of(rule, rule.origin.rule.labels.clone()))
                    .context("its rule is unknown")?
            }
        };
        let cgroup = cgroup.unwrap_or(&nowhere);
        let current = rules_of(&choice.installed.policy, &choice.installed.lease, 0);
        match held {
            Some(held) if held.table == current.table => self.kernel.keep_session(key, &held),
            // It was matched under the config before this one, or a later rule selects it.
            Some(SessionRules { lost, commands, doomed, .. }) => {
                self.kernel.put_session(key, SessionRules { lost, commands, doomed, ..current })?
            }
            None => self.kernel.put_session(key, current)?,
        }
        // It may have run under an earlier daemon's rule.
        let lacks_lsm = held.is_some_and(|held| !held.flags.has(SessionFlags::BPF_LSM));
        let watched =
            self.register_match(key, cgroup, choice, Manner { lacks_lsm, ..Manner::default() })?;
        // Without an entry, or without room in the ring, its removal has no record.
        let may_be_unseen = held.is_none_or(|held| held.lost > 0);
        if let Some(live) = self.by_key(key).filter(|_| may_be_unseen && cgroup.is_gone(key)) {
            live.ask_to_end(End::Exited);
        }
        Ok(Some(watched))
    }

    /// Whether it is fence's own, or within or around a session.
    fn is_watched(&self, key: u64, cgroup: &Cgroup) -> bool {
        self.is_own(&cgroup.0)
            || self.by_key(key).is_some()
            || (!cgroup.is_gone(key) && self.overlapping(cgroup).is_some())
    }

    fn register_match(
        self: &Arc<Self>,
        key: u64,
        cgroup: &Cgroup,
        choice: Choice,
        manner: Manner,
    ) -> Result<Watched> {
        // A cgroup that is already removed still becomes a session, so that its records are kept.
        if let Err(error) = self.foreign_cgroup(&cgroup.0.to_string_lossy())
            && !cgroup.is_gone(key)
        {
            return Err(error);
        }
        let Choice { session, installed, timeout, origin } = choice;
        self.register(key, cgroup, &installed, session, Manner { timeout, origin, ..manner })
    }

    /// The cgroups that lie no deeper than a rule can match, and those of followed containers.
    fn within_reach(&self, rules: &[Rule]) -> impl Iterator<Item = Cgroup> {
        let depth = rules.iter().map(Rule::depth).max().unwrap_or(0);
        let walk = walkdir::WalkDir::new(&self.cgroup_root.0).max_depth(depth).into_iter();
        let note = |error: &walkdir::Error| {
            if error.io_error().is_none_or(|it| it.kind() != std::io::ErrorKind::NotFound) {
                log::error!("cannot look for cgroups that match an attach rule: {error}");
            }
        };
        walk.filter_map(move |entry| entry.inspect_err(note).ok())
            .filter(|entry| entry.depth() > 0 && entry.file_type().is_dir())
            .map(|entry| entry.into_path())
            .chain(self.followed.lock().keys().cloned().collect::<Vec<_>>())
            .map(Cgroup)
    }
}

/// The rule whose template the programs copied, if only one can have been. After a restart a rule's
/// table has another place, but the same shape.
fn rule_behind<'a>(rules: &'a [Rule], held: &SessionRules) -> Option<&'a Rule> {
    let has_its_shape = |rule: &&Rule| {
        rule.installed.lease.length == held.table_length
            && bytemuck::bytes_of(&rule.installed.policy.roots()) == bytemuck::bytes_of(&held.roots)
    };
    let alike: Vec<_> = rules.iter().filter(has_its_shape).collect();
    match alike[..] {
        [only] => Some(only),
        _ => alike.into_iter().find(|rule| rule.installed.lease.start == held.table),
    }
}
