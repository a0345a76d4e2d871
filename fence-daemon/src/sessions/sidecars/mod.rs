//! Giving an attached session a resolver in each of its network namespaces, and its containers their
//! masks. The session's own thread does it, through `fence-daemon sidecar`.

mod resolvers;
mod stored;

use super::Registry;
use super::live::Live;
use super::rules::Origin;
use crate::kernel::Waiter;
use crate::pipeline::{Arrival, lower_coverage};
use anyhow::Result;
use fence_model::Time;
use fence_policy::Compiled;
use fence_sandbox::fork_server::Role;
use fence_sandbox::sidecar::{Done, Job, MountJob, ResolverJob, Serving, Target};
use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, mpsc};
use stored::{Mounts, Stored};

/// In nanoseconds. A file's times can be a tick behind the clock.
const FILE_TIME_LAG: i64 = 10_000_000;

pub enum Errand {
    Serve(Arrival),
    /// For the processes that were there before the attach. The sender is dropped once it is done.
    Survey(mpsc::Sender<()>),
}

pub struct Sidecars {
    policy: Arc<Compiled>,
    stored: Stored,
    /// By the inode of their network namespace: pids and pidfds. `None` where there can be none.
    resolvers: BTreeMap<u64, Option<(u32, OwnedFd)>>,
    /// The rule of a session whose policy has yet to be bound to a container.
    origin: Option<Arc<Origin>>,
    is_recovered: bool,
}

impl Sidecars {
    pub(super) fn new(
        policy: Arc<Compiled>,
        needs_masks: bool,
        trusted_until: Option<Time>,
        origin: Option<Arc<Origin>>,
    ) -> Self {
        let stored = Stored::new(needs_masks, trusted_until);
        Self { policy, stored, resolvers: BTreeMap::new(), origin, is_recovered: false }
    }

    pub fn recover(policy: Arc<Compiled>, live: &Live) -> Self {
        let mut sidecars = Self { is_recovered: true, ..Self::new(policy, false, None, None) };
        match Stored::read(&live.folder) {
            Ok(Some(stored)) => sidecars.stored = stored,
            Ok(None) => {}
            Err(error) => {
                log::warn!("session {} may keep its masks once it has ended: {error:#}", live.id)
            }
        }
        sidecars.show_masks(live);
        sidecars
    }

    pub fn serve_until_end(&mut self, registry: &Registry, live: &Live) {
        let warn = |error| log::warn!("session {}: {error:#}", live.id);
        if self.is_recovered {
            self.take_back(registry, live).unwrap_or_else(warn);
        } else if self.stored.needs_masks {
            self.stored.write(&live.folder).unwrap_or_else(warn);
        }
        while let Some(errands) = live.take_errands() {
            self.bury_dead(registry, live).unwrap_or_else(warn);
            for errand in errands {
                match errand {
                    Errand::Serve(arrival) => self.welcome(registry, live, arrival),
                    Errand::Survey(_done) => self.survey(registry, live),
                }
                .unwrap_or_else(warn);
            }
            live.wait_for_reason_or(self.resolvers.values().flatten().map(|(_, it)| it.as_fd()));
        }
    }

    /// Lets the resolvers report their last lookups, and takes the masks from what runs on.
    pub fn finish(self, registry: &Registry, live: &Live) {
        self.await_last_lookups();
        let mut mounts = self.stored.mounts.clone();
        mounts.retain(|_, it| !it.laid.is_empty() && !live.agent.is_gone(live.key));
        for target in if mounts.is_empty() { Vec::new() } else { targets(live) } {
            let Some(Mounts { laid, .. }) = mounts.remove(&target.mounts) else { continue };
            let done = self.run(registry, target, None, Some(MountJob::Lift(laid)));
            if let Some(why) = done.map_or_else(|error| Some(format!("{error:#}")), |it| it.unlaid)
            {
                add_warning(
                    registry,
                    live,
                    format!("the container keeps its masks until it restarts: {why}"),
                );
            }
        }
    }

    fn take_back(&mut self, registry: &Registry, live: &Live) -> Result<()> {
        self.take_back_resolvers(registry, live)?;
        // The last daemon may have ended just as a container began.
        let mut targets = targets(live);
        targets.retain(|it| registry.is_contained(*it, &live.agent));
        for target in targets {
            self.stored.trusted_until.get_or_insert(live.session.lock().started);
            self.serve(registry, live, target, true)?;
        }
        Ok(())
    }

    fn welcome(&mut self, registry: &Registry, live: &Live, arrival: Arrival) -> Result<()> {
        let Arrival { pid, is_payload, time } = arrival;
        let waiters = registry.kernel.attachments.waiters()?;
        let is_stopped = waiters.iter().any(|it| (it.pid, it.key) == (pid, live.key));
        let has_run = !(is_stopped && is_payload);
        self.stored.trusted_until.get_or_insert(Time(time.0 - i64::from(has_run) * FILE_TIME_LAG));
        // In this order, since the pid may have been reused.
        let target = Target::of(pid).ok().filter(|_| registry.is_within(pid, &live.agent));
        let served = target.map_or(Ok(()), |target| self.serve(registry, live, target, is_payload));
        if is_stopped {
            registry.kernel.attachments.release(pid)?;
        }
        served
    }

    fn survey(&mut self, registry: &Registry, live: &Live) -> Result<()> {
        self.stored.trusted_until.get_or_insert(live.session.lock().started);
        let targets = targets(live);
        if targets.is_empty() {
            // Whatever joins it is likely to be in the daemon's own network.
            return self.serve(registry, live, Target::of(std::process::id())?, false);
        }
        targets.into_iter().try_for_each(|target| self.serve(registry, live, target, true))
    }

    /// `is_given` says that the agent did not make the target's namespaces.
    fn serve(
        &mut self,
        registry: &Registry,
        live: &Live,
        target: Target,
        is_given: bool,
    ) -> Result<()> {
        let is_witness =
            |it: &Mounts| Target::of(it.witness).is_ok_and(|it| it.mounts == target.mounts);
        let needs_masks = is_given
            && !self.stored.mounts.get(&target.mounts).is_some_and(is_witness)
            && registry.is_contained(target, &live.agent);
        if let Some(origin) = self.origin.take_if(|_| needs_masks) {
            match registry.rebind(live, &origin, &self.policy, target.pid) {
                Ok(rebound) => self.policy = rebound.unwrap_or(self.policy.clone()),
                Err(_) if Target::of(target.pid).is_err() => {}
                Err(error) => add_warning(
                    registry,
                    live,
                    format!(
                        "the policy does not follow the container's home and symlinks: {error:#}"
                    ),
                ),
            }
        }
        self.stored.networks.extend(is_given.then_some(target.network));
        let resolver = match self.resolvers.contains_key(&target.network) {
            true => None,
            false => self
                .resolver_job(registry, live, target)
                .map_err(|error| format!("{error:#}"))
                .into(),
        };
        let (job, refusal) = match resolver {
            Some(Ok(job)) => (Some(job), None),
            other => (None, other.and_then(Result::err)),
        };
        let (has_job, mounts) = (job.is_some(), needs_masks.then_some(MountJob::Lay));
        let done = match has_job || needs_masks {
            true => self.run(registry, target, job, mounts),
            false => Ok(Done::default()),
        };
        let Done { resolver, laid, unlaid } = done.unwrap_or_else(|error| {
            let why = format!("{error:#}");
            Done {
                resolver: has_job.then(|| Err(why.clone())),
                laid: Vec::new(),
                unlaid: Some(why),
            }
        });
        // A process that has left has no use for what failed.
        let is_there = || Target::of(target.pid).ok() == Some(target);
        if needs_masks {
            if !self.stored.mounts.is_empty() {
                let used = targets(live);
                self.stored.mounts.retain(|mounts, _| used.iter().any(|it| it.mounts == *mounts));
            }
            let mounts = self.stored.mounts.entry(target.mounts).or_default();
            mounts.laid.retain(|old| laid.iter().all(|new| new.id != old.id));
            mounts.laid.extend(laid);
            mounts.witness = target.pid;
            self.show_masks(live);
            unlaid.filter(|_| is_there()).inspect(|why| self.note_unmasked(registry, live, why));
        }
        if (has_job || needs_masks)
            && let Err(error) = self.stored.write(&live.folder)
        {
            log::warn!("session {}: {error:#}", live.id);
        }
        match resolver.or(refusal.map(Err)) {
            Some(Ok(serving)) => self.enter(registry, live, target.network, serving),
            Some(Err(why)) if is_there() => {
                let weakened = fence_policy::without_resolver(self.policy.bound(), &why);
                registry
                    .pipeline
                    .queue_update(live.key, move |session| lower_coverage(session, &weakened));
                self.enter(registry, live, target.network, Serving { pid: 0, port: 0 })
            }
            _ => Ok(()),
        }
    }

    fn note_unmasked(&self, registry: &Registry, live: &Live, why: &str) {
        let outcome = match self.stored.needs_masks {
            true => "was killed, since it cannot have",
            false => "lacks some of",
        };
        if self.stored.needs_masks {
            live.agent.kill();
        }
        let warning = format!("the container {outcome} its masks and read-only mounts: {why}");
        log::warn!("session {}: {}", live.id, fence_model::text::printable(&warning));
        add_warning(registry, live, warning);
    }

    fn run(
        &self,
        registry: &Registry,
        target: Target,
        resolver: Option<ResolverJob>,
        mounts: Option<MountJob>,
    ) -> Result<Done> {
        let launch = registry.launcher.spawn(Role::Sidecar, None)?;
        launch.run(&Job { target, bound: self.policy.bound().clone(), resolver, mounts }, || {})
    }

    fn show_masks(&self, live: &Live) {
        let laid = self.stored.mounts.values().flat_map(|it| &it.laid);
        live.masks.replace(&laid.map(|it| (it.id, it.path.clone())).collect::<Vec<_>>());
    }
}

impl Registry {
    /// For a stopped process whose record was lost, or whose session has gone.
    pub(crate) fn attend_to_waiters(&self) -> Result<()> {
        for Waiter { pid, key, is_payload } in self.kernel.attachments.waiters()? {
            match self.by_key(key) {
                Some(live) => {
                    live.send(Errand::Serve(Arrival { pid, is_payload, time: Time::now() }))
                }
                None if self.kernel.try_session(key)?.is_none() => {
                    self.kernel.attachments.release(pid)?
                }
                None => {}
            }
        }
        Ok(())
    }
}

/// When the agent of this session first ran, if it has.
pub fn trusted_until(live: &Live) -> Option<Time> {
    Stored::read(&live.folder).ok()??.trusted_until
}

fn add_warning(registry: &Registry, live: &Live, warning: String) {
    const MAX_WARNINGS: usize = 16;
    registry.pipeline.queue_update(live.key, move |session| {
        session.warnings.extend((session.warnings.len() < MAX_WARNINGS).then_some(warning));
        Vec::new()
    });
}

/// One process for each pair of namespaces that the session has.
pub fn targets(live: &Live) -> Vec<Target> {
    let all = live.agent.processes().into_iter().rev().filter_map(|pid| Target::of(pid).ok());
    all.map(|it| ((it.mounts, it.network), it)).collect::<BTreeMap<_, _>>().into_values().collect()
}
