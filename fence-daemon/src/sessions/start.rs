//! Starting a session of fence's own.

use super::gateway::Secrets;
use super::launcher::Launch;
use super::live::Live;
use super::policy_cache::InstalledPolicy;
use super::request::{self, Named, User};
use super::saved::Saved;
use super::site::scratch_folder;
use super::{Registry, environment, invalid, traps, unavailable};
use crate::kernel::{LsmState, rules_of};
use crate::pipeline::{Root, Watched};
use crate::service::{Caller, Refusal};
use anyhow::{Context, Result};
use fence_common::maps::SessionFlags;
use fence_model::{End, NewSession, Session};
use fence_policy::host::{self, CheckedSymlinks};
use fence_policy::{Assessment, Bound};
use fence_sandbox::fork_server::Role;
use fence_sandbox::grant_log::GrantLog;
use fence_sandbox::protocol::SOCKET_NAME;
use fence_sandbox::spec::{Ready, Spec};
use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;

impl Registry {
    /// `session` has its id, name, labels and owner.
    pub(super) fn start(
        self: &Arc<Self>,
        caller: Caller,
        groups: &[u32],
        request: &NewSession,
        named: Named,
        mut session: Session,
    ) -> Result<Session, Refusal> {
        let mut user = User::find(request.user.as_deref(), caller)?;
        if !caller.is_root() {
            // The account may have groups that the caller has dropped.
            (user.account.gid, user.account.groups) = (caller.gid, groups.to_vec());
        }
        request::check_variables(&request.env).map_err(invalid)?;
        let timeout = request::timeout(request.timeout.as_deref()).map_err(invalid)?;
        let workdir = match &request.workdir {
            Some(workdir) => workdir.clone(),
            None => make_scratch(&session.id, &user).map_err(invalid)?,
        };
        user.check_workdir(&workdir).map_err(invalid)?;
        let home = request.home.as_ref().or(request.env.get("HOME")).cloned();
        let home = home.unwrap_or_else(|| user.home.to_string_lossy().into());
        if named.policy.sudo && !caller.is_root() {
            let why = format!(
                "the policy `{}` has `sudo`, whose root can read the whole machine, so only root may start it. \
                 Use `sudo fencectl`",
                named.name
            );
            return Err(Refusal::Forbidden(why));
        }
        let (mut env, withheld) = user.environment(request, &named.policy, &home);
        let secrets = Secrets::hide(&named.policy, request, &mut env).map_err(invalid)?;
        session.warnings.extend(secrets.warning(&named.policy, &env));
        session.variables = fence_policy::path_variables(&env);
        if let Some(parent) = &request.cgroup_parent {
            self.place_below(&session.id, parent, caller, &user)?;
        }
        let (folder, cgroup) = (self.folder_of(&session.id), self.own_cgroup(&session.id));
        self.make_cgroups(&cgroup, &named.policy.limits)?;
        // Early, so that it is forked while the policy is bound.
        let launch = self.launcher.spawn(Role::Supervisor, Some(&cgroup.child("supervisor")));
        let launch = launch.map_err(unavailable)?;
        let bind = || {
            let own = named.policy.context(&workdir, &home, request.mode);
            let own = fence_policy::Context { variables: session.variables.clone(), ..own };
            let context = self.site.context(own, &named.files);
            let entries = request.allow_read.iter().chain(&request.allow_write);
            let links = CheckedSymlinks::new(&context, entries, &request.allow_connect)?;
            let bound = self.bind_cache.bind(&named.policy, &context, &links)?;
            request::check_options(request, &bound, &context, &links).map(|()| bound)
        };
        // Symlinks are read with the caller's rights, or root's would show where they lead.
        let bound = if caller.is_root() { bind() } else { user.acts(bind).flatten() };
        let mut bound = bound.map_err(invalid)?;
        self.guard_other_homes(&mut bound, caller);
        secrets.prune(&mut bound).map_err(invalid)?;
        session.hidden_env = secrets.names();
        session.gateway_hosts = bound.gated_hosts().iter().map(ToString::to_string).collect();
        let installed = self.policy_cache.get(&self.kernel, bound).map_err(invalid)?;
        environment::drop_unwritable_temp(&mut env, request, &installed.policy);
        session.warnings.extend(traps::of(&installed.policy, &env, request.ephemeral));

        let spec = Spec {
            id: session.id.clone(),
            agent_cgroup: cgroup.child("agent").0,
            supervisor_cgroup: cgroup.child("supervisor").0,
            key: 0,
            owner: caller.uid,
            account: user.account,
            bound: installed.policy.bound().clone(),
            hide_accounts: named.policy.hide_accounts,
            resolver: self.site.resolver,
            single_command: request.single_command,
            ephemeral: request.ephemeral,
            temp_bytes: named.policy.temp_limit,
            scratch_bytes: named.policy.scratch_limit,
            gateway_ca: None,
            secret_names: named.policy.secrets.iter().map(|it| it.env.clone()).collect(),
            folder,
            env,
            timeout,
        };
        describe(&mut session, &spec.bound, &spec.agent_cgroup);
        session.user.clone_from(&spec.account.name);
        session.control = Some(spec.folder.join(SOCKET_NAME).to_string_lossy().into());
        session.single_command = spec.single_command;
        (session.ephemeral, session.withheld_env) = (spec.ephemeral, withheld);
        host::mark_writable(spec.account.uid, &spec.bound)
            .context("cannot note in the state folder where the session may write")
            .map_err(unavailable)?;
        self.supervise(launch, spec, secrets, &named, &installed, session).map_err(unavailable)
    }

    /// A policy's `~` is this session's home, and another session's may hold the same secrets.
    fn guard_other_homes(&self, bound: &mut Bound, caller: Caller) {
        const MAX_HOMES: usize = 32;
        let mut others = BTreeMap::new();
        for live in self.all().into_iter().filter(|live| !live.masks.is_empty()) {
            let session = live.session.lock();
            let is_shown = caller.is_root() || session.owner == caller.uid;
            if is_shown && session.home != bound.home && !bound.is_private(session.home.as_bytes())
            {
                others.insert(session.home.clone(), live.masks.clone());
            }
        }
        for (home, masks) in
            others.into_iter().filter(|(home, masks)| masks.has_below(home)).take(MAX_HOMES)
        {
            bound.guard_home(&home, |path| masks.has_below(path));
        }
    }

    fn supervise(
        self: &Arc<Self>,
        launch: Launch,
        mut spec: Spec,
        secrets: Secrets,
        named: &Named,
        installed: &InstalledPolicy,
        session: Session,
    ) -> Result<Session> {
        let own = self.own_cgroup(&spec.id);
        spec.key = own.child("agent").id()?;
        make_folder(&spec.folder)?;
        make_grant_log(&spec.folder);
        let supervisor = own.child("supervisor").id()?;
        let started = self.start_gateway(&spec, &own, secrets).and_then(|certificate| {
            spec.gateway_ca = certificate;
            self.run_supervisor(launch, &spec, named, installed, supervisor, session)
        });
        started.inspect_err(|_| match own.empty() {
            Ok(()) => self.kernel.remove_session(spec.key),
            Err(error) => log::warn!("session {} keeps its rules: {error:#}", spec.id),
        })
    }

    fn run_supervisor(
        self: &Arc<Self>,
        launch: Launch,
        spec: &Spec,
        named: &Named,
        installed: &InstalledPolicy,
        supervisor: u64,
        mut session: Session,
    ) -> Result<Session> {
        // The rules come first, since the owner can use the control socket as soon as it exists.
        let mut rules = rules_of(&installed.policy, &installed.lease, supervisor);
        self.kernel.put_session(spec.key, rules)?;
        let bpf_links = self.kernel.wake()?;
        let ready: Ready = launch.run(spec, || session.policy_digest = named.digest())?;
        rules.resolver_port = ready.resolver_port.to_be().into();
        let Assessment { coverage, caveats } = match self.kernel.lsm() {
            LsmState::On => fence_policy::assess_with_lsm(&spec.bound),
            _ => ready.assessment,
        };
        let has_gap = fence_policy::has_unheld_files(&spec.bound, &coverage);
        rules.flags.set(SessionFlags::CHECKS_LINKS, has_gap);
        self.kernel.put_session(spec.key, rules)?;
        (session.coverage, session.caveats) = (coverage, caveats);
        session.redacted_files = ready.redacted_files;
        session.warnings.extend(ready.warnings);

        let saved = Saved::new(spec.key, &session, &spec.bound, spec.account.clone(), None);
        let unsaved = saved.write(&spec.folder)?;
        let live =
            self.new_live(spec.key, session, (installed.policy.clone(), spec.account.uid), None)?;
        live.save_later(unsaved);
        let session = live.snapshot();
        live.masks.replace(&ready.status.masks);
        let root = Root::of_supervisor(ready.pid, (spec.owner != 0).then(|| spec.account.clone()));
        let namespace = root.namespace();
        self.pipeline.watch(self.watched(&live, root, true));
        // This lets commands start, so it comes after the pipeline knows the session.
        let links: Vec<_> = bpf_links.iter().map(AsFd::as_fd).collect();
        let held = live.control().and_then(|mut control| control.hold(&links));
        held.and_then(|()| self.keep(&live, namespace, None)).inspect_err(|_| {
            self.pipeline.finish(spec.key, End::Broken);
        })?;
        Ok(session)
    }

    pub(super) fn watched(&self, live: &Live, root: Root, is_new: bool) -> Watched {
        let session = live.session.lock();
        self.metrics.expect_rules(&session.policy, session.coverage.keys().map(String::as_str));
        let (session, masks) = (live.session.clone(), live.masks.clone());
        let (policies, uid) = (live.grants.policies.clone(), live.uid);
        Watched {
            key: live.key,
            session,
            policy: policies.base(),
            policies,
            root,
            masks,
            uid,
            is_new,
        }
    }
}

pub fn describe(session: &mut Session, bound: &Bound, cgroup: &Path) {
    session.mode = bound.mode;
    session.workdir.clone_from(&bound.workdir);
    session.home.clone_from(&bound.home);
    session.cgroup = cgroup.to_string_lossy().into();
}

/// Anyone may pass through it to the control socket, which checks its callers.
pub fn make_folder(folder: &Path) -> Result<()> {
    std::fs::create_dir_all(folder)
        .and_then(|()| std::fs::set_permissions(folder, PermissionsExt::from_mode(0o711)))
        .with_context(|| format!("cannot make {}", folder.display()))
}

/// A full disk is no reason to refuse the session.
pub fn make_grant_log(folder: &Path) {
    if let Err(error) = GrantLog::create(folder) {
        log::warn!("a session will take no grants: cannot write in {}: {error}", folder.display());
    }
}

fn make_scratch(id: &str, user: &User) -> Result<String> {
    let folder = scratch_folder(id);
    let made = user.acts(|| std::fs::DirBuilder::new().mode(0o700).create(&folder))?;
    made.with_context(|| format!("cannot make {}; name a `workdir`", folder.display()))?;
    Ok(folder.to_string_lossy().into())
}
