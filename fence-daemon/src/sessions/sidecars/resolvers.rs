//! An attached session's resolvers, one for each of its network namespaces.

use super::super::Registry;
use super::super::live::Live;
use super::{Sidecars, targets};
use crate::pipeline::bare_event;
use anyhow::{Result, ensure};
use fence_common::attached::Resolver;
use fence_model::Kind;
use fence_sandbox::sidecar::{ResolverJob, Serving, Target};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, PidfdFlags, Signal};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

const MAX_NETWORKS: usize = 64;
/// How long a resolver may take over the lookups that it has when its session ends.
const SETTLING_TIME: Duration = Duration::from_millis(200);
const DIED: &str = "its resolver died, so a lookup may be missing; the next socket starts another";

impl Sidecars {
    pub(super) fn take_back_resolvers(&mut self, registry: &Registry, live: &Live) -> Result<()> {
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

    pub(super) fn await_last_lookups(&self) {
        let began = Instant::now();
        for &(pid, _) in self.resolvers.values().flatten() {
            while is_running(pid) && began.elapsed() < SETTLING_TIME {
                std::thread::sleep(Duration::from_millis(1));
            }
        }
    }

    pub(super) fn bury_dead(&mut self, registry: &Registry, live: &Live) -> Result<()> {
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
            .queue_update(live.key, |_| vec![bare_event(Kind::Lost, "resolver", "", DIED.into())]);
        removed
    }

    pub(super) fn resolver_job(
        &mut self,
        registry: &Registry,
        live: &Live,
        target: Target,
    ) -> Result<ResolverJob> {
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
            folder: live.folder.clone(),
            upstream: registry.site.resolver,
            trusted_until: self
                .stored
                .trusted_until
                .filter(|_| self.stored.networks.contains(&target.network)),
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
        self.stored.networks.retain(|network| used.iter().any(|it| it.network == *network));
        Ok(())
    }

    pub(super) fn enter(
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
