//! Making a session of a cgroup that someone else made.

use super::cgroup::{self, Cgroup};
use super::live::Live;
use super::policy_cache::InstalledPolicy;
use super::request::{self, Named, User};
use super::saved::Saved;
use super::start::describe;
use super::{Registry, invalid, unavailable};
use crate::kernel::{LsmState, rules_of};
use crate::pipeline::{Root, Watched};
use crate::service::{Caller, Refusal};
use anyhow::{Context, Result, ensure};
use fence_common::maps::MAX_CGROUP_DEPTH;
use fence_model::{Mode, NewSession, Session, State, Time};
use fence_policy::host::HostSymlinks;
use fence_policy::{Bound, Context as PolicyContext};
use fence_sandbox::spec::Account;
use std::path::Path;
use std::sync::Arc;

/// Stands for the work folder of an attached session that was given none.
const NO_WORKDIR: &str = "/nonexistent";

impl Registry {
    pub(super) fn attach(
        self: &Arc<Self>,
        caller: Caller,
        request: &NewSession,
        folder: &str,
        named: Named,
        session: Session,
    ) -> Result<Session, Refusal> {
        if request.ephemeral || request.single_command || !request.env.is_empty() {
            let why = "an attached cgroup's processes are not fence's to start, so `ephemeral`, \
                       `single_command` and `env` do not apply";
            return Err(Refusal::Invalid(why.into()));
        }
        let cgroup = self.foreign_cgroup(folder).map_err(invalid)?;
        let timeout = request::timeout(request.timeout.as_deref()).map_err(invalid)?;
        let deadline = timeout.map(|timeout| Time(Time::now().0 + timeout.as_nanos() as i64));
        let home = User::find(request.user.as_deref(), caller)?.home;
        let home = request.home.clone().unwrap_or_else(|| home.to_string_lossy().into());
        let bound = self.bind_attached(&named, request.mode, request.workdir.as_deref(), &home);
        let installed =
            bound.and_then(|bound| self.policy_cache.get(&self.kernel, bound)).map_err(invalid)?;
        let key = cgroup.id().map_err(|error| invalid(error.into()))?;

        let alone = self.attaching.lock();
        if let Some(other) = self.overlapping(&cgroup) {
            let (own, id, theirs) = (cgroup.0.display(), &other.id, other.agent.0.display());
            return Err(Refusal::Conflict(format!("{own} overlaps session {id}, in {theirs}")));
        }
        if named.policy.temp_limit.is_some() {
            let why = "an attached session has no temp folders of its own for `temp` to limit";
            return Err(Refusal::Invalid(why.into()));
        }
        cgroup.limit(&named.policy.limits, &[]).map_err(invalid)?;
        let watched = self
            .register(key, &cgroup, &installed, session, deadline, true)
            .map_err(unavailable)?;
        let session = watched.session.lock().clone();
        self.pipeline.watch(watched);
        let in_force =
            self.kernel.put_session(key, rules_of(&installed.policy, &installed.lease, 0));
        drop(alone);
        self.confirm(key, &cgroup, in_force.and_then(|()| self.kernel.wake().map(drop)))?;
        Ok(session)
    }

    /// Ends a new session if its rules did not take hold, or its cgroup went before they did.
    pub(super) fn confirm(
        &self,
        key: u64,
        cgroup: &Cgroup,
        in_force: Result<()>,
    ) -> Result<(), Refusal> {
        use fence_model::End;
        let is_gone = cgroup.is_gone(key);
        if let Some(live) = self.by_key(key).filter(|_| is_gone || in_force.is_err()) {
            live.ask_to_end(if is_gone { End::Exited } else { End::Broken });
        }
        in_force.map_err(unavailable)
    }

    pub(super) fn foreign_cgroup(&self, folder: &str) -> Result<Cgroup> {
        let check = || {
            ensure!(folder.starts_with('/'), "it is not an absolute path");
            let cgroup = Cgroup(Path::new(folder).canonicalize()?);
            let below = cgroup.0.strip_prefix(&self.cgroup_root.0).ok();
            let below =
                below.filter(|_| cgroup.is_v2() && cgroup.0.is_dir()).with_context(|| {
                    format!("it is not a cgroup v2 folder below {}", self.cgroup_root.0.display())
                })?;
            let depth = below.components().count();
            ensure!(depth > 0, "that is the root cgroup, which holds the whole machine");
            ensure!(
                depth <= MAX_CGROUP_DEPTH as usize,
                "it lies more than {MAX_CGROUP_DEPTH} deep"
            );
            ensure!(!cgroup.0.starts_with(&self.base.0), "it is one of fence's own");
            let own =
                cgroup::of_process(std::process::id()).context("the daemon's own is unknown")?;
            ensure!(!own.starts_with(below), "the daemon itself is in it");
            Ok(cgroup)
        };
        check().with_context(|| format!("cannot attach to {folder}"))
    }

    pub(super) fn overlapping(&self, cgroup: &Cgroup) -> Option<Arc<Live>> {
        let overlaps = |live: &&Arc<Live>| {
            let (own, other) = (&cgroup.0, &live.agent.0);
            // A cgroup of the same name may have been removed a moment ago.
            (own.starts_with(other) || other.starts_with(own)) && !live.agent.is_gone(live.key)
        };
        self.live.lock().values().find(overlaps).cloned()
    }

    pub(super) fn bind_attached(
        &self,
        named: &Named,
        mode: Option<Mode>,
        workdir: Option<&str>,
        home: &str,
    ) -> Result<Bound> {
        let context = named.policy.context(workdir.unwrap_or(NO_WORKDIR), home, mode);
        let context = self.site.context(PolicyContext { attached: true, ..context }, &named.files);
        named.policy.bind(&context, &HostSymlinks)
    }

    /// Lists and saves the session. The caller tells the kernel and the pipeline.
    pub(super) fn register(
        self: &Arc<Self>,
        key: u64,
        cgroup: &Cgroup,
        installed: &InstalledPolicy,
        mut session: Session,
        deadline: Option<Time>,
        may_have_lsm: bool,
    ) -> Result<Watched> {
        let (bound, folder) = (installed.policy.bound(), self.folder_of(&session.id));
        describe(&mut session, bound, &cgroup.0);
        session.attached = true;
        session.state = if cgroup.is_frozen() { State::Frozen } else { State::Running };
        let has_lsm = may_have_lsm && self.kernel.lsm() == LsmState::On;
        let assessed = fence_policy::assess_attached(bound, has_lsm);
        (session.coverage, session.caveats) = (assessed.coverage, assessed.caveats);
        let saved = Saved::new(key, &session, bound, Account::default(), deadline);
        let unsaved = saved.write(&folder)?;
        let live = Live::new(key, session, folder, deadline)?;
        live.save_later(unsaved);
        self.keep(&live, None)?;
        Ok(self.watched(&live, installed.policy.clone(), Root::of_attached(), 0, true))
    }
}
