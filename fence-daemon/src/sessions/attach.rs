//! Making a session of a cgroup that someone else made.

use super::cgroup::{self, Cgroup};
use super::followed::Terms;
use super::live::Live;
use super::policy_cache::InstalledPolicy;
use super::request::{self, Named};
use super::rules::Origin;
use super::saved::Saved;
use super::sidecars::{self, Errand, Sidecars};
use super::start::{describe, make_grant_log};
use super::subject::{Kind, Subject};
use super::tags::Answer;
use super::{Registry, container, invalid, unavailable};
use crate::kernel::{LsmState, clock, rules_of};
use crate::pipeline::{Root, Watched};
use crate::service::{Caller, Refusal};
use anyhow::{Context, Result, ensure};
use fence_common::maps::MAX_CGROUP_DEPTH;
use fence_model::{End, NewSession, Session, State, Time};
use fence_policy::{Attached, NoSymlinks};
use fence_sandbox::spec::Account;
use std::sync::{Arc, mpsc};
use std::time::Duration;

/// How a cgroup becomes a session.
#[derive(Default)]
pub(super) struct Manner<'a> {
    pub timeout: Option<Duration>,
    /// The rule that has matched it.
    pub origin: Option<Arc<Origin>>,
    /// It has run under rules that had no BPF LSM layer.
    pub lacks_lsm: bool,
    /// It may have processes already.
    pub is_late: bool,
    /// When its agent first ran, if that was in an earlier session.
    pub trusted_until: Option<Time>,
    /// As [`Attached::filtered`].
    pub filtered: Option<&'a [String]>,
}

impl Registry {
    pub(super) fn attach(
        self: &Arc<Self>,
        caller: Caller,
        request: &NewSession,
        named: Named,
        mut session: Session,
    ) -> Result<Session, Refusal> {
        check_applies(request, &named).map_err(invalid)?;
        let timeout = request::timeout(request.timeout.as_deref()).map_err(invalid)?;
        let Subject { cgroup, bound, kind } = self.subject(caller, request, &named)?;
        let (workdir, home) = (bound.workdir.clone(), bound.home.clone());
        let context = fence_policy::Context { workdir, home, attached: true, ..Default::default() };
        request::check_options(request, &bound, &context, &NoSymlinks).map_err(invalid)?;
        let installed = self.policy_cache.get(&self.kernel, bound).map_err(invalid)?;
        let key = cgroup.id().map_err(|error| invalid(error.into()))?;
        // A rule may have matched it a moment ago.
        self.pipeline.sync_session(key);
        if let (Kind::Created(_), Some(by_rule)) = (&kind, self.by_key(key)) {
            session.labels = by_rule.snapshot().labels.into_iter().chain(session.labels).collect();
            let why = format!(
                "session {}, of fence-runtime's, took its place before the container started",
                session.id
            );
            self.pipeline.update(key, |replaced| {
                replaced.warnings = vec![why];
                Vec::new()
            });
            self.end(&by_rule, End::Stopped).map_err(unavailable)?;
            session.started = Time::now();
        }

        let alone = self.attaching.lock();
        if let Some(other) = self.overlapping(&cgroup) {
            let (own, id, theirs) = (cgroup.0.display(), &other.id, other.agent.0.display());
            return Err(Refusal::Conflict(match other.agent == cgroup {
                true => format!("{own} is attached already, as session {id}"),
                false => format!("{own} overlaps session {id}, in {theirs}"),
            }));
        }
        cgroup.limit(&named.policy.limits, &[]).map_err(invalid)?;
        session.labels =
            container::labels_in(&cgroup.0).into_iter().chain(session.labels).collect();
        match (&kind, self.answer_about(&cgroup)) {
            (Kind::Running { container, .. }, _) => self.tagger.add(container, &mut session.labels),
            (_, Answer::Found(container)) => self.tagger.add(&container, &mut session.labels),
            _ => {}
        }
        let created = if let Kind::Created(created) = &kind { Some(created) } else { None };
        let filtered = created.map(|created| &*created.refused_syscalls);
        let manner = Manner { timeout, is_late: created.is_none(), filtered, ..Manner::default() };
        let watched =
            self.register(key, &cgroup, &installed, session, manner).map_err(unavailable)?;
        let session = watched.session.lock().clone();
        self.pipeline.watch(watched);
        let in_force = self.enforce(key, &installed).and_then(|()| match kind {
            Kind::Cgroup => Ok(()),
            Kind::Created(created) => self.kernel.excuse_runtime(key, created.pid),
            Kind::Running { container, engines } => {
                let terms =
                    Terms { container: container.id, engines, session: session.clone(), timeout };
                self.follow(terms, installed)
            }
        });
        drop(alone);
        self.confirm(key, &cgroup, in_force)?;
        if request.created.is_none() {
            let _ = self.survey(key).recv();
        }
        Ok(self.by_key(key).map_or(session, |live| live.snapshot()))
    }

    /// Puts the rules in force on a cgroup that may have processes, all of which are the agent's.
    pub(super) fn enforce(&self, key: u64, installed: &InstalledPolicy) -> Result<()> {
        // Until the kernel has the session, the agent's own programs can be marked as a runtime's.
        self.kernel.attachments.update(key, |attachment| attachment.since = u64::MAX)?;
        self.kernel.put_session(key, rules_of(&installed.policy, &installed.lease, 0))?;
        self.kernel.attachments.update(key, |attachment| attachment.since = clock::now())?;
        self.kernel.wake().map(drop)
    }

    /// Has the processes that a session has already given their resolvers and masks. The channel
    /// closes when they have them.
    pub(super) fn survey(&self, key: u64) -> mpsc::Receiver<()> {
        let (done, is_done) = mpsc::channel();
        self.by_key(key).inspect(|live| live.send(Errand::Survey(done)));
        is_done
    }

    /// Ends a new session if its rules did not take hold, or its cgroup went before they did.
    pub(super) fn confirm(
        &self,
        key: u64,
        cgroup: &Cgroup,
        in_force: Result<()>,
    ) -> Result<(), Refusal> {
        let is_gone = cgroup.is_gone(key);
        if let Some(live) = self.by_key(key).filter(|_| is_gone || in_force.is_err()) {
            live.ask_to_end(if is_gone { End::Exited } else { End::Broken });
        }
        in_force.map_err(unavailable)
    }

    pub(super) fn foreign_cgroup(&self, folder: &str) -> Result<Cgroup> {
        let check = || {
            let (cgroup, depth) = self.cgroup_at(folder)?;
            ensure!(depth > 0, "that is the root cgroup, which holds the whole machine");
            ensure!(
                depth <= MAX_CGROUP_DEPTH as usize,
                "it lies more than {MAX_CGROUP_DEPTH} deep"
            );
            let own =
                cgroup::of_process(std::process::id()).context("the daemon's own is unknown")?;
            ensure!(
                !self.cgroup_root.0.join(own).starts_with(&cgroup.0),
                "the daemon itself is in it"
            );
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

    /// Lists and saves the session. The caller tells the kernel and the pipeline.
    pub(super) fn register(
        self: &Arc<Self>,
        key: u64,
        cgroup: &Cgroup,
        installed: &InstalledPolicy,
        mut session: Session,
        manner: Manner,
    ) -> Result<Watched> {
        let (policy, timeout, filtered) = (&installed.policy, manner.timeout, manner.filtered);
        let deadline = timeout.map(|timeout| Time(Time::now().0 + timeout.as_nanos() as i64));
        describe(&mut session, policy.bound(), &cgroup.0);
        session.attached = true;
        session.state = if cgroup.is_frozen() { State::Frozen } else { State::Running };
        let has_lsm = !manner.lacks_lsm && self.kernel.lsm() == LsmState::On;
        let assessed =
            fence_policy::assess_attached(policy.bound(), Attached { has_lsm, filtered });
        (session.coverage, session.caveats) = (assessed.coverage, assessed.caveats);
        let saved = Saved::new(key, &session, policy.bound(), Account::default(), deadline);
        let unsaved = saved.write(&self.folder_of(&session.id))?;
        make_grant_log(&self.folder_of(&session.id));
        let live = self.new_live(key, session, (policy.clone(), 0), deadline)?;
        live.save_later(unsaved);
        self.keep(
            &live,
            None,
            Some(Sidecars::new(
                policy.clone(),
                filtered.is_some(),
                manner.trusted_until,
                manner.origin,
            )),
        )?;
        let root = if manner.is_late { self.root_of(&live) } else { Root::of_attached() };
        Ok(self.watched(&live, root, true))
    }

    /// Whoever made a cgroup may thaw it.
    pub(crate) fn notice_thaws(&self) {
        let is_thawed = |live: &&Arc<Live>| {
            live.is_attached
                && live.session.lock().state == State::Frozen
                && !live.agent.is_frozen()
        };
        self.all()
            .iter()
            .filter(is_thawed)
            .for_each(|live| self.pipeline.set_state(live.key, State::Running));
    }

    /// That of the session's container, if it has one.
    pub(super) fn root_of(&self, live: &Live) -> Root {
        let mut root = Root::of_attached();
        let contained =
            sidecars::targets(live).into_iter().find(|it| self.is_contained(*it, &live.agent));
        contained.inspect(|target| root.move_into(target.pid));
        root
    }
}

fn check_applies(request: &NewSession, named: &Named) -> Result<()> {
    ensure!(
        !request.ephemeral
            && !request.single_command
            && request.env.is_empty()
            && request.cgroup_parent.is_none(),
        "an attached cgroup's processes are not fence's to start, so `ephemeral`, `single_command`, \
         `env` and `cgroup_parent` do not apply"
    );
    ensure!(
        named.policy.temp_limit.is_none(),
        "an attached session has no temp folders of its own for `temp` to limit"
    );
    ensure!(
        request.cgroup.is_some() || named.policy.limits == fence_policy::Limits::default(),
        "the policy has [limits], which the engine would overwrite; set them on the container"
    );
    Ok(())
}
