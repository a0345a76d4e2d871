//! What the programs keep about attached sessions alone: their resolvers, and who waits for one.

use super::perf::unpreempted;
use super::pins::Pins;
use super::session_maps::{Plain, found};
use anyhow::{Context, Result};
use aya::maps::{Array, HashMap, Map, MapData};
use fence_common::attached::{Attachment, Network, Resolver};
use fence_common::record::Subject;
use parking_lot::Mutex;
use rustix::process::{Pid, Signal};
use rustix::thread::CapabilitySet;

/// A process that the programs have stopped.
pub struct Waiter {
    pub pid: u32,
    pub key: u64,
    pub is_payload: bool,
}

pub struct Attachments {
    attachments: Mutex<HashMap<MapData, u64, Plain<Attachment>>>,
    resolvers: Mutex<HashMap<MapData, Plain<Network>, Plain<Resolver>>>,
    waiters: Mutex<HashMap<MapData, u32, Plain<Network>>>,
    daemon: Mutex<Array<MapData, u32>>,
}

impl Attachments {
    pub fn open(pins: &Pins) -> Result<Self> {
        let hash = |name| MapData::from_pin(pins.map(name)).map(Map::HashMap);
        Ok(Self {
            attachments: Mutex::new(hash("ATTACHMENTS")?.try_into()?),
            resolvers: Mutex::new(hash("RESOLVERS")?.try_into()?),
            waiters: Mutex::new(hash("WAITERS")?.try_into()?),
            daemon: Mutex::new(Map::Array(MapData::from_pin(pins.map("DAEMON"))?).try_into()?),
        })
    }

    /// From now on the programs stop a process that needs a resolver, for this one to wake.
    pub fn answer_waiters(&self) -> Result<()> {
        if !rustix::thread::capabilities(None)?.effective.contains(CapabilitySet::KILL) {
            log::warn!(
                "the daemon lacks CAP_KILL, so a container may run for a moment before it has its \
                 masks and its resolver"
            );
            return Ok(());
        }
        self.set_daemon(std::process::id())
    }

    pub fn stop_answering(&self) -> Result<()> {
        self.set_daemon(0)?;
        self.waiters()?.into_iter().try_for_each(|it| self.release(it.pid))
    }

    fn set_daemon(&self, pid: u32) -> Result<()> {
        unpreempted(|| self.daemon.lock().set(0, pid, 0))
            .context("cannot tell the programs its pid")
    }

    pub fn update(&self, key: u64, change: impl FnOnce(&mut Attachment)) -> Result<()> {
        let mut all = self.attachments.lock();
        let update = || {
            let mut attachment = found(all.get(&key, 0))?.map(|it| it.0).unwrap_or_default();
            change(&mut attachment);
            all.insert(key, Plain(attachment), 0)
        };
        unpreempted(update).context("cannot give the kernel an attached session")
    }

    /// By network namespace.
    pub fn resolvers(&self, key: u64) -> Result<Vec<(u32, Resolver)>> {
        let all: Result<Vec<_>, _> = unpreempted(|| self.resolvers.lock().iter().collect());
        let own = all.context("cannot list the resolvers")?.into_iter();
        Ok(own.filter(|it| it.0.0.session == key).map(|(at, it)| (at.0.namespace, it.0)).collect())
    }

    pub fn set_resolver(&self, key: u64, namespace: u32, resolver: Option<Resolver>) -> Result<()> {
        let network = Plain(Network { session: key, namespace, stopped_for: 0 });
        let set = || match resolver {
            Some(resolver) => self.resolvers.lock().insert(network, Plain(resolver), 0),
            None => found(self.resolvers.lock().remove(&network)).map(drop),
        };
        unpreempted(set).context("cannot tell the kernel of a resolver")
    }

    pub fn waiters(&self) -> Result<Vec<Waiter>> {
        let all: Result<Vec<_>, _> = unpreempted(|| self.waiters.lock().iter().collect());
        let all = all.context("cannot list the processes that wait for a resolver")?.into_iter();
        let waiter = |(pid, Plain(Network { session, stopped_for, .. }))| {
            let is_payload = stopped_for == u32::from(Subject::PAYLOAD.0);
            (stopped_for != 0).then_some(Waiter { pid, key: session, is_payload })
        };
        Ok(all.filter_map(waiter).collect())
    }

    pub fn release(&self, pid: u32) -> Result<()> {
        // In this order, since the programs enter a process again after they have stopped it.
        let removed = unpreempted(|| found(self.waiters.lock().remove(&pid)));
        Pid::from_raw(pid as i32).map(|pid| rustix::process::kill_process(pid, Signal::CONT));
        removed.map(drop).context("cannot remove a process that waited for a resolver")
    }

    /// For a session that the programs no longer know.
    pub fn remove(&self, key: u64) -> Result<()> {
        let mut waiters = self.waiters()?.into_iter().filter(|it| it.key == key);
        waiters.try_for_each(|it| self.release(it.pid))?;
        self.resolvers(key)?
            .into_iter()
            .try_for_each(|(at, _)| self.set_resolver(key, at, None))?;
        unpreempted(|| found(self.attachments.lock().remove(&key)))?;
        Ok(())
    }
}
