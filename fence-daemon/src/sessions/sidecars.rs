//! Giving an attached session a resolver in each of its network namespaces, and its containers their
//! masks. The session's own thread does it, through `fence-daemon sidecar`.

use super::Registry;
use super::launcher::{Launcher, Role};
use super::live::Live;
use super::saved::write_whole;
use crate::pipeline::{Arrival, bare_event, lower_coverage};
use anyhow::{Context, Result, ensure};
use fence_common::attached::Resolver;
use fence_model::{Kind, Time};
use fence_policy::Compiled;
use fence_sandbox::confine::container::Laid;
use fence_sandbox::log_file;
use fence_sandbox::sidecar::{Done, Job, MountJob, ResolverJob, Serving, Target};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, PidfdFlags, Signal};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

const VERSION: u32 = 1;
const FILE_NAME: &str = "sidecars.json";
const MAX_NETWORKS: usize = 64;
/// How long a resolver may take over the lookups that it has when its session ends.
const SETTLING_TIME: Duration = Duration::from_millis(200);
const DIED: &str = "its resolver died, so a lookup may be missing; the next socket starts another";

pub enum Errand {
    Serve(Arrival),
    /// For the processes that were there before the attach. The sender is dropped once it is done.
    Survey(mpsc::Sender<()>),
}

/// What the next daemon needs, beside what the kernel has.
#[derive(Default, Serialize, Deserialize)]
struct Stored {
    version: u32,
    /// When the agent first ran.
    trusted_until: Option<Time>,
    /// A container that cannot have its masks is killed.
    needs_masks: bool,
    /// By the inode of their mount namespace.
    mounts: BTreeMap<u64, Vec<Laid>>,
}

pub struct Sidecars {
    policy: Arc<Compiled>,
    stored: Stored,
    /// By the inode of their network namespace: pids and pidfds. `None` where there can be none.
    resolvers: BTreeMap<u64, Option<(u32, OwnedFd)>>,
}

impl Sidecars {
    pub fn new(policy: Arc<Compiled>, needs_masks: bool) -> Self {
        let stored = Stored { version: VERSION, needs_masks, ..Stored::default() };
        Self { policy, stored, resolvers: BTreeMap::new() }
    }

    pub fn recover(policy: Arc<Compiled>, live: &Live) -> Self {
        let mut sidecars = Self::new(policy, false);
        match read(&live.folder.join(FILE_NAME)) {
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
        self.take_back_resolvers(registry, live).unwrap_or_else(warn);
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
        let began = Instant::now();
        for &(pid, _) in self.resolvers.values().flatten() {
            while is_running(pid) && began.elapsed() < SETTLING_TIME {
                std::thread::sleep(Duration::from_millis(1));
            }
        }
        let mut mounts = self.stored.mounts.clone();
        mounts.retain(|_, laid| !laid.is_empty() && !live.agent.is_gone(live.key));
        for target in if mounts.is_empty() { Vec::new() } else { targets(live) } {
            let Some(laid) = mounts.remove(&target.mounts) else { continue };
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

    fn take_back_resolvers(&mut self, registry: &Registry, live: &Live) -> Result<()> {
        for (namespace, Resolver { port, pid }) in
            registry.kernel.attachments.resolvers(live.key)?
        {
            let process = open(pid).filter(|_| live.own.processes().contains(&pid));
            if port != 0 && process.is_none() {
                self.note_death(registry, live, namespace.into())?;
            } else {
                self.resolvers.insert(namespace.into(), process.map(|process| (pid, process)));
            }
        }
        Ok(())
    }

    fn bury_dead(&mut self, registry: &Registry, live: &Live) -> Result<()> {
        let has_died = |process: &OwnedFd| {
            let now = Some(&Timespec::default());
            rustix::event::poll(&mut [PollFd::new(process, PollFlags::IN)], now) == Ok(1)
        };
        let dead =
            self.resolvers.extract_if(.., |_, it| it.as_ref().is_some_and(|it| has_died(&it.1)));
        let dead: Vec<_> = dead.collect();
        dead.into_iter().try_for_each(|(network, _)| self.note_death(registry, live, network))
    }

    fn note_death(&self, registry: &Registry, live: &Live, network: u64) -> Result<()> {
        let removed = registry.kernel.attachments.set_resolver(live.key, network as u32, None);
        registry
            .pipeline
            .update(live.key, |_| vec![bare_event(Kind::Lost, "resolver", "", DIED.into())]);
        removed
    }

    fn welcome(&mut self, registry: &Registry, live: &Live, arrival: Arrival) -> Result<()> {
        let Arrival { pid, is_payload, time } = arrival;
        self.stored.trusted_until.get_or_insert(time);
        // In this order, since the pid may have been reused.
        let target = Target::of(pid).ok().filter(|_| registry.is_within(pid, &live.agent));
        let served = target.map_or(Ok(()), |target| self.serve(registry, live, target, is_payload));
        if registry.kernel.attachments.waiters()?.contains(&(pid, live.key)) {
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

    fn serve(
        &mut self,
        registry: &Registry,
        live: &Live,
        target: Target,
        may_mask: bool,
    ) -> Result<()> {
        let needs_masks = may_mask
            && !self.stored.mounts.contains_key(&target.mounts)
            && registry.is_contained(target, &live.agent);
        let resolver = match self.resolvers.contains_key(&target.network) {
            true => None,
            false => self.resolver_job(registry, live).map_err(|error| format!("{error:#}")).into(),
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
            self.stored.mounts.insert(target.mounts, laid);
            self.show_masks(live);
            unlaid.filter(|_| is_there()).inspect(|why| self.note_unmasked(registry, live, why));
        }
        if (has_job || needs_masks)
            && let Err(error) = self.save(live)
        {
            log::warn!("session {}: cannot write {FILE_NAME}: {error:#}", live.id);
        }
        match resolver.or(refusal.map(Err)) {
            Some(Ok(serving)) => self.enter(registry, live, target.network, serving),
            Some(Err(why)) if is_there() => {
                let weakened = fence_policy::without_resolver(self.policy.bound(), &why);
                registry
                    .pipeline
                    .update(live.key, move |session| lower_coverage(session, &weakened));
                self.enter(registry, live, target.network, Serving { pid: 0, port: 0 })
            }
            _ => Ok(()),
        }
    }

    fn resolver_job(&mut self, registry: &Registry, live: &Live) -> Result<ResolverJob> {
        if self.resolvers.len() >= MAX_NETWORKS {
            self.end_unused(registry, live)?;
        }
        ensure!(self.resolvers.len() < MAX_NETWORKS, "it has {MAX_NETWORKS} network namespaces");
        let cgroup = registry.make_supervisors_cgroup(&live.own)?;
        let id = cgroup.id()?;
        registry.kernel.attachments.update(live.key, |attachment| attachment.sidecars = id)?;
        Ok(ResolverJob {
            key: live.key,
            cgroup: cgroup.0,
            log: live.folder.join(log_file::NAME),
            upstream: registry.site.resolver,
            trusted_until: self.stored.trusted_until.unwrap_or_default(),
        })
    }

    /// Ends the resolvers of the namespaces that have no process left.
    fn end_unused(&mut self, registry: &Registry, live: &Live) -> Result<()> {
        let used = targets(live);
        let is_unused = |network: &u64, _: &mut _| used.iter().all(|it| it.network != *network);
        for (network, resolver) in self.resolvers.extract_if(.., is_unused) {
            registry.kernel.attachments.set_resolver(live.key, network as u32, None)?;
            resolver.map(|(_, process)| rustix::process::pidfd_send_signal(process, Signal::KILL));
        }
        self.stored.mounts.retain(|mounts, _| used.iter().any(|it| it.mounts == *mounts));
        Ok(())
    }

    fn enter(
        &mut self,
        registry: &Registry,
        live: &Live,
        network: u64,
        serving: Serving,
    ) -> Result<()> {
        let (Serving { pid, port }, process) = (serving, open(serving.pid));
        if self.resolvers.len() >= MAX_NETWORKS {
            return Ok(());
        } else if port != 0 && process.is_none() {
            return self.note_death(registry, live, network);
        }
        self.resolvers.insert(network, process.map(|process| (pid, process)));
        let resolver = Resolver { port: port.to_be().into(), pid };
        registry.kernel.attachments.set_resolver(live.key, network as u32, Some(resolver))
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
        let launcher = Launcher::spawn(Role::Sidecar, registry.site.through_systemd)?;
        launcher
            .launch(&Job { target, bound: self.policy.bound().clone(), resolver, mounts }, || {})
    }

    fn show_masks(&self, live: &Live) {
        let laid = self.stored.mounts.values().flatten();
        live.masks.replace(&laid.map(|it| (it.id, it.path.clone())).collect::<Vec<_>>());
    }

    fn save(&self, live: &Live) -> Result<()> {
        Ok(write_whole(&live.folder, FILE_NAME, &serde_json::to_vec(&self.stored)?)?)
    }
}

impl Registry {
    /// For a stopped process whose record was lost, or whose session has gone.
    pub(crate) fn attend_to_waiters(&self) -> Result<()> {
        for (pid, key) in self.kernel.attachments.waiters()? {
            match self.by_key(key) {
                Some(live) => {
                    live.send(Errand::Serve(Arrival { pid, is_payload: true, time: Time::now() }))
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

fn add_warning(registry: &Registry, live: &Live, warning: String) {
    const MAX_WARNINGS: usize = 16;
    registry.pipeline.update(live.key, move |session| {
        session.warnings.extend((session.warnings.len() < MAX_WARNINGS).then_some(warning));
        Vec::new()
    });
}

fn read(path: &Path) -> Result<Option<Stored>> {
    let read = || {
        let stored: Stored = serde_json::from_slice(&std::fs::read(path)?)?;
        ensure!(stored.version == VERSION, "it has version {}", stored.version);
        Ok(stored)
    };
    path.exists().then(read).transpose().with_context(|| format!("cannot read {}", path.display()))
}

/// One process for each pair of namespaces that the session has.
pub fn targets(live: &Live) -> Vec<Target> {
    let all = live.agent.processes().into_iter().rev().filter_map(|pid| Target::of(pid).ok());
    all.map(|it| ((it.mounts, it.network), it)).collect::<BTreeMap<_, _>>().into_values().collect()
}

fn open(pid: u32) -> Option<OwnedFd> {
    rustix::process::pidfd_open(Pid::from_raw(pid as i32)?, PidfdFlags::empty()).ok()
}

/// Whether any of its threads has work to do.
fn is_running(pid: u32) -> bool {
    let threads = std::fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let mut states = threads.filter_map(|it| std::fs::read_to_string(it.path().join("stat")).ok());
    states.any(|stat| stat.contains(") R "))
}
