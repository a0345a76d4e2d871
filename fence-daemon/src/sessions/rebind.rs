//! An attach rule's policy is bound before any container exists. This binds it again, to the home and
//! the symlinks of the one that has come.

use super::Registry;
use super::cgroup;
use super::container::{self, Links};
use super::live::Live;
use super::rules::Origin;
use super::saved::Saved;
use anyhow::{Context, Result};
use fence_common::maps::SessionRules;
use fence_policy::Compiled;
use std::borrow::Cow;
use std::sync::Arc;

impl Registry {
    /// `None` if nothing changes, as for a session that may hold several containers.
    pub(super) fn rebind(
        &self,
        live: &Live,
        origin: &Origin,
        old: &Compiled,
        pid: u32,
    ) -> Result<Option<Arc<Compiled>>> {
        let is_in_it =
            cgroup::of_process(pid).is_some_and(|own| self.cgroup_root.child(own) == live.agent);
        if !is_in_it && container::id_in(&live.agent.0).is_none() {
            return Ok(None);
        }
        let Origin { rule, named } = origin;
        let folders = [rule.workdir.clone(), rule.home.clone().or_else(|| container::home_of(pid))];
        let bound = self.bind_in_container(named, rule.mode, folders, Links::of(pid, "/")?)?;
        if bound == *old.bound() {
            return Ok(None);
        }
        let installed = self.policy_cache.get(&self.kernel, bound)?;
        if let Some(mut saved) = Saved::read(&live.folder)? {
            saved.bound = Cow::Borrowed(installed.policy.bound());
            saved.write(&live.folder)?;
        }
        self.pipeline.set_policy(live.key, installed.policy.clone());
        let held =
            self.kernel.try_session(live.key)?.context("the kernel does not have the session")?;
        let (table, table_length, roots) =
            (installed.lease.start, installed.lease.length, installed.policy.roots());
        self.kernel
            .replace_session(live.key, SessionRules { table, table_length, roots, ..held })?;
        self.rebase_grants(live, installed.policy.clone())?;
        Ok(Some(installed.policy))
    }
}
