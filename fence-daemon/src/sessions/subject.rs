//! Finding what a caller wants to attach to, and binding the policy to its files.

use super::cgroup::{self, Cgroup};
use super::container::{self, Links};
use super::request::{self, Named, User};
use super::{Registry, invalid, tags, unavailable};
use crate::engine::{self, Container, Inspected};
use crate::service::{Caller, Refusal};
use anyhow::{Context as _, Result, anyhow};
use fence_model::{CreatedContainer, Mode, NewSession};
use fence_policy::host::HostSymlinks;
use fence_policy::{Bound, Compiled, Context, NoSymlinks};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

/// Stands for the work folder of an attached session that was given none.
const NO_WORKDIR: &str = "/nonexistent";
/// Where a container is looked for by its name if the config lists no engine.
const USUAL_ENGINES: [&str; 2] = ["/run/docker.sock", "/run/podman/podman.sock"];
/// podman says nothing of a container while its runtime runs, and that waits for this.
const PATIENCE_IN_A_RUNTIME: Duration = Duration::from_millis(200);

pub struct Subject {
    pub cgroup: Cgroup,
    pub bound: Bound,
    pub kind: Kind,
}

pub enum Kind {
    Cgroup,
    Running { container: Container, engines: Vec<PathBuf> },
    Created(CreatedContainer),
}

impl Registry {
    pub(super) fn subject(
        self: &Arc<Self>,
        caller: Caller,
        request: &NewSession,
        named: &Named,
    ) -> Result<Subject, Refusal> {
        match (&request.cgroup, &request.container, &request.created) {
            (Some(folder), None, None) => {
                let cgroup = self.foreign_cgroup(folder).map_err(invalid)?;
                let home = User::find(request.user.as_deref(), caller)?.home;
                let home = request.home.clone().unwrap_or_else(|| home.to_string_lossy().into());
                let bound =
                    self.bind_attached(named, request.mode, request.workdir.as_deref(), &home);
                self.wait_for_engine(&cgroup, tags::PATIENCE);
                Ok(Subject { cgroup, bound: bound.map_err(invalid)?, kind: Kind::Cgroup })
            }
            (None, Some(_), _) | (None, _, Some(_)) if request.user.is_some() => {
                Err(Refusal::Invalid(
                    "a container has its own users, so `user` does not apply; give its `home`"
                        .into(),
                ))
            }
            (None, Some(name), None) => self.running(name, request, named),
            (None, None, Some(created)) => self.created(created, request, named).map_err(invalid),
            _ => {
                Err(Refusal::Invalid("give only one of `cgroup`, `container` and `created`".into()))
            }
        }
    }

    fn running(&self, name: &str, request: &NewSession, named: &Named) -> Result<Subject, Refusal> {
        request::check_name("the container's name", name).map_err(invalid)?;
        let mut engines = self.tagger.engines();
        if engines.is_empty() {
            engines =
                USUAL_ENGINES.into_iter().map(PathBuf::from).filter(|it| it.exists()).collect();
        }
        let unknown = || match engines.iter().map(|it| it.to_string_lossy()).collect::<Vec<_>>() {
            none if none.is_empty() => anyhow!(
                "the config has no `containers`, and there is no {}",
                USUAL_ENGINES.join(" or ")
            ),
            asked => anyhow!("there is no such container at {}", asked.join(" or ")),
        };
        let what = || format!("cannot attach to the container `{name}`");
        let found = engine::inspect(&engines, name).with_context(what).map_err(unavailable)?;
        let find = || {
            let Inspected { container, pid, workdir } = found.ok_or_else(unknown)?;
            anyhow::ensure!(pid != 0, "it is not running");
            let cgroup = self.cgroup_of_container(&container.id, pid)?;
            let cgroup = self.foreign_cgroup(&cgroup.0.to_string_lossy())?;
            let own_workdir = Some(workdir).filter(|it| !matches!(&**it, "" | "/"));
            let home = request.home.clone().or_else(|| container::home_of(pid));
            let folders = [request.workdir.clone().or(own_workdir), home];
            let bound =
                self.bind_in_container(named, request.mode, folders, Links::of(pid, "/")?)?;
            Ok(Subject {
                cgroup,
                bound,
                kind: Kind::Running { container, engines: engines.clone() },
            })
        };
        find().with_context(what).map_err(invalid)
    }

    fn created(
        self: &Arc<Self>,
        created: &CreatedContainer,
        request: &NewSession,
        named: &Named,
    ) -> Result<Subject> {
        let (CreatedContainer { pid, rootfs, .. }, cgroup) =
            (created, self.cgroup_of_created(created)?);
        let folders = [request.workdir.clone(), request.home.clone()];
        let bound =
            self.bind_in_container(named, request.mode, folders, Links::of(*pid, rootfs)?)?;
        Ok(Subject { cgroup, bound, kind: Kind::Created(created.clone()) })
    }

    fn cgroup_of_created(
        &self,
        &CreatedContainer { ref id, pid, .. }: &CreatedContainer,
    ) -> Result<Cgroup> {
        let cgroup = self.cgroup_of_container(id, pid).or_else(|_| {
            let own = cgroup::of_process(pid).context("its first process is gone")?;
            let own = self.cgroup_root.child(own);
            anyhow::ensure!(
                own.processes() == [pid],
                "the container has no cgroup of its own in cgroup v2"
            );
            Ok(own)
        })?;
        self.foreign_cgroup(&cgroup.0.to_string_lossy())
    }

    /// A container of the shim's that names no policy gets the terms of its attach rule.
    pub(super) fn fill_in_from_rule(self: &Arc<Self>, request: &mut NewSession) -> Result<()> {
        let Some(created) = &request.created else { return Ok(()) };
        let (cgroup, rules) = (self.cgroup_of_created(created)?, self.rules.lock().clone());
        self.wait_for_engine(&cgroup, PATIENCE_IN_A_RUNTIME);
        let rule =
            self.choose(&rules, &cgroup).and_then(|choice| Some(choice.origin?.rule.clone()));
        if let Some(rule) = rule.filter(|_| request.policy.is_none()) {
            (request.policy, request.mode) = (Some(rule.policy), request.mode.or(rule.mode));
            request.workdir = rule.workdir.or(request.workdir.take());
            request.home = rule.home.or(request.home.take());
        }
        Ok(())
    }

    pub(super) fn bind_attached(
        &self,
        named: &Named,
        mode: Option<Mode>,
        workdir: Option<&str>,
        home: &str,
    ) -> Result<Bound> {
        let context = named.policy.context(workdir.unwrap_or(NO_WORKDIR), home, mode);
        let context = self.site.context(Context { attached: true, ..context }, &named.files);
        named.policy.bind(&context, &HostSymlinks)
    }

    pub(super) fn bind_in_container(
        &self,
        named: &Named,
        mode: Option<Mode>,
        [workdir, home]: [Option<String>; 2],
        mut links: Links,
    ) -> Result<Bound> {
        let context = Context {
            workdir: workdir.unwrap_or_else(|| NO_WORKDIR.into()),
            home: home.unwrap_or_else(|| "/root".into()),
            mode: mode.unwrap_or(named.policy.mode),
            attached: true,
            ..Context::default()
        };
        let context = self.site.context(context, &named.files);
        let written =
            Some(named.policy.bind(&context, &NoSymlinks)?).filter(|it| !it.writes_everything());
        links.unresolved = written.map(Compiled::new).transpose()?.map(Into::into);
        named.policy.bind(&context, &links)
    }
}
