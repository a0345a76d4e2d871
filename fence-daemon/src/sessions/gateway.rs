//! Giving a session placeholders for its secrets, and a gateway if any of its hosts needs one.

use super::live::Live;
use super::{Cgroup, Registry};
use crate::gateway::{ENDED, Job, Started};
use crate::pipeline::bare_event;
use anyhow::{Context, Result, ensure};
use fence_common::gateway::{Gate, MAX_GATED_PORTS};
use fence_model::{Kind, NewSession};
use fence_policy::{Bound, Policy};
use fence_sandbox::fork_server::Role;
use fence_sandbox::spec::Spec;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

const CGROUP: &str = "gateway";
/// How long it may take over the requests that are open when its session ends.
const SETTLING_TIME: Duration = Duration::from_secs(5);
const DIED: &str = "its gateway has died, so the hosts that have a secret or a rule on requests are \
                    closed, and a request may be missing from the record";

/// Each variable's name, value and placeholder.
pub struct Secrets(Vec<[String; 3]>);

impl Secrets {
    /// Puts placeholders in `env`, also where another variable holds the same secret.
    pub fn hide(
        policy: &Policy,
        request: &NewSession,
        env: &mut BTreeMap<String, String>,
    ) -> Result<Self> {
        let mut hidden: Vec<[String; 3]> = Vec::new();
        for name in BTreeSet::from_iter(policy.secrets.iter().map(|secret| &secret.env)) {
            // A key that was pasted, or read from a file, often ends in a line break.
            let value = env.get(name).map(|value| value.trim()).filter(|value| !value.is_empty());
            let is_named = request.secrets.iter().any(|it| it.split('@').next() == Some(name));
            // What was given for a name may be the secret itself.
            let is_name =
                name.len() < 16 || !name.contains(char::is_lowercase) && name.contains('_');
            ensure!(
                value.is_some() || !is_named,
                "{} is not set, or is empty; give its name and not its value, and in the API put it in `env`",
                if is_name {
                    format!("the secret's variable {name}")
                } else {
                    "the secret's variable".into()
                }
            );
            let Some(value) = value else { continue };
            let known =
                hidden.iter().find(|[_, other, _]| other == value).map(|[.., it]| it.clone());
            let placeholder = known.map_or_else(|| fence_gateway::placeholder_for(name, value), Ok);
            hidden.push([
                name.clone(),
                value.into(),
                placeholder.with_context(|| format!("cannot hide ${name}"))?,
            ]);
        }
        hidden.sort_by_key(|[_, value, _]| std::cmp::Reverse(value.len()));
        for [name, value, placeholder] in &hidden {
            env.values_mut().for_each(|text| *text = text.replace(value, placeholder));
            env.insert(name.clone(), placeholder.clone());
        }
        Ok(Self(hidden))
    }

    pub fn names(&self) -> Vec<String> {
        Vec::from_iter(BTreeSet::from_iter(self.0.iter().map(|[name, ..]| name.clone())))
    }

    /// Under a policy that hides some keys, one that it does not may be a slip.
    pub fn warning(&self, policy: &Policy, env: &BTreeMap<String, String>) -> Option<String> {
        let is_bare = |(name, value): &(&String, &String)| {
            fence_model::secrets::is_secret_variable(name, value)
                && !self.0.iter().any(|[.., placeholder]| value.contains(placeholder))
        };
        let names = Vec::from_iter(env.iter().filter(is_bare).map(|(name, _)| &**name));
        (!policy.secrets.is_empty() && !names.is_empty()).then(|| {
            format!(
                "no `[[secret]]` names these, so it has their real values: {}",
                names.join(", ")
            )
        })
    }

    /// A secret that is not passed in binds no host.
    pub fn prune(&self, bound: &mut Bound) -> Result<()> {
        bound.secrets.retain(|secret| self.0.iter().any(|[name, ..]| *name == secret.env));
        let ports = gated_ports(bound).len();
        ensure!(
            ports <= MAX_GATED_PORTS,
            "secrets and `http` entries name {ports} ports, and may name {MAX_GATED_PORTS}"
        );
        Ok(())
    }
}

fn gated_ports(bound: &Bound) -> BTreeSet<u16> {
    bound.gated_hosts().iter().filter_map(|host| host.port).collect()
}

impl Registry {
    /// Gives its CA's certificate, or `None` if the session needs no gateway.
    pub(super) fn start_gateway(
        &self,
        spec: &Spec,
        own: &Cgroup,
        secrets: Secrets,
    ) -> Result<Option<String>> {
        let wanted = gated_ports(&spec.bound);
        if wanted.is_empty() {
            return Ok(None);
        }
        let (launch, cgroup) = (self.launcher.spawn(Role::Gateway, None)?, own.child(CGROUP));
        cgroup.make()?;
        let job = Job {
            id: spec.id.clone(),
            key: spec.key,
            cgroup: cgroup.0.clone(),
            folder: spec.folder.clone(),
            bound: spec.bound.for_requests(),
            secrets: secrets.0,
            origins: self.kernel.origins_id()?,
            resolver: self.site.resolver,
            upstream_ca: self.site.upstream_ca.clone(),
        };
        let Started { port, certificate } = launch.run(&job, || {})?;
        let mut ports = [0; _];
        ports.iter_mut().zip(wanted).for_each(|(place, port)| *place = port.to_be());
        self.kernel.put_gate(
            spec.key,
            Gate { cgroup: cgroup.id()?, port: port.to_be().into(), padding: 0, ports },
        )?;
        Ok(Some(certificate))
    }

    pub(crate) fn notice_dead_gateways(&self) {
        let all = self.all();
        all.iter().filter(|live| !live.has_ended()).for_each(|live| self.check_gateway(live));
    }

    /// Once the agent is gone: lets the gateway record the requests that are still open, and leave.
    pub(super) fn settle_gateway(&self, live: &Live) {
        if !live.session.lock().gateway_hosts.is_empty() {
            let cgroup = live.own.child(CGROUP);
            let _ = cgroup.watch_events("populated 0", SETTLING_TIME).or_else(|_| cgroup.empty());
            self.check_gateway(live);
        }
    }

    fn check_gateway(&self, live: &Live) {
        let session = live.session.lock();
        let is_expected =
            !session.gateway_hosts.is_empty() && !session.warnings.iter().any(|it| it == DIED);
        drop(session);
        let has_left = || live.folder.join(ENDED).metadata().is_ok_and(|it| it.len() > 0);
        if is_expected && live.own.child(CGROUP).any_process().is_none() && !has_left() {
            self.pipeline.update(live.key, |session| {
                let is_new = !session.warnings.iter().any(|it| it == DIED);
                session.warnings.extend(is_new.then(|| DIED.into()));
                Vec::from_iter(is_new.then(|| bare_event(Kind::Lost, "gateway", "", DIED.into())))
            });
        }
    }
}
