//! Which cgroups are sessions, and under which compiled policy.

use super::dfa_tables::{DfaTables, Lease};
use super::perf::unpreempted;
use super::pins::Pins;
use super::{bash, sys, syscalls};
use anyhow::{Context, Result, bail};
use aya::maps::{HashMap, Map, MapData, MapError};
use bytemuck::Zeroable;
use fence_common::amended::Amended;
use fence_common::automaton::KernelAction;
use fence_common::gateway::Gate;
use fence_common::maps::{Process, ProcessFlags, SessionFlags, SessionRules, template_key};
use fence_model::Mode;
use fence_policy::Compiled;
use rustc_hash::FxHashMap;
use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Plain<T>(pub T);

// SAFETY: `bytemuck::Pod` promises all that aya's trait asks for.
unsafe impl<T: bytemuck::Pod> aya::Pod for Plain<T> {}

pub struct SessionMaps {
    sessions: HashMap<MapData, u64, Plain<SessionRules>>,
    processes: HashMap<MapData, u32, Plain<Process>>,
    amended: HashMap<MapData, u64, Plain<Amended>>,
    pub gates: HashMap<MapData, u64, Plain<Gate>>,
    pub dfa_tables: DfaTables,
    /// Keeps each session's cells from being given to another.
    leases: FxHashMap<u64, Arc<Lease>>,
    /// Likewise for its amended policy, and the one before, which a program may still be reading.
    stages: FxHashMap<u64, [Arc<Lease>; 2]>,
}

impl SessionMaps {
    pub fn open(pins: &Pins) -> Result<Self> {
        let hash = |name| MapData::from_pin(pins.map(name)).map(Map::HashMap);
        let mut session_maps = Self {
            sessions: hash("SESSIONS")?.try_into()?,
            processes: hash("PROCESSES")?.try_into()?,
            amended: hash("AMENDED")?.try_into()?,
            gates: hash("GATES")?.try_into()?,
            dfa_tables: DfaTables::new(
                sys::open_pin(&pins.map("CELLS"))?,
                hash("PAGES")?.try_into()?,
            ),
            leases: FxHashMap::default(),
            stages: FxHashMap::default(),
        };
        for entry in session_maps.sessions.iter() {
            let (key, Plain(rules)) = entry?;
            session_maps
                .leases
                .insert(key, session_maps.dfa_tables.claim(rules.table, rules.table_length));
        }
        for entry in session_maps.amended.iter() {
            let (key, Plain(amended)) = entry?;
            let lease = session_maps.dfa_tables.claim(amended.start(), amended.length);
            session_maps.stages.insert(key, [lease.clone(), lease]);
        }
        session_maps.dfa_tables.remove_unclaimed_pages()?;
        Ok(session_maps)
    }

    pub fn keys(&self) -> Result<Vec<u64>> {
        self.sessions.keys().collect::<Result<_, _>>().context("cannot list the kernel's sessions")
    }

    pub fn get(&self, key: u64) -> Result<Option<SessionRules>> {
        let rules =
            found(self.sessions.get(&key, 0)).context("cannot read the kernel's sessions")?;
        Ok(rules.map(|rules| rules.0))
    }

    pub fn put(&mut self, key: u64, rules: SessionRules) -> Result<()> {
        match self.sessions.insert(key, Plain(rules), 0) {
            Err(error) if failed_with(&error, ErrorKind::ArgumentListTooLong) => {
                bail!("the kernel's table of sessions is full; end some sessions")
            }
            put => put.context("cannot give the kernel the session")?,
        }
        self.keep(key, &rules);
        Ok(())
    }

    /// For a session that the programs entered themselves.
    pub fn keep(&mut self, key: u64, rules: &SessionRules) {
        self.leases.insert(key, self.dfa_tables.claim(rules.table, rules.table_length));
    }

    pub fn amend(&mut self, key: u64, stages: Arc<Lease>) -> Result<()> {
        let amended = Plain(Amended::new(key, stages.start, stages.length));
        self.amended.insert(key, amended, 0).context("cannot give the kernel the new policy")?;
        let before = self.stages.remove(&key).map_or(stages.clone(), |[before, _]| before);
        self.stages.insert(key, [stages, before]);
        Ok(())
    }

    pub fn excuse_runtime(&mut self, session: u64, pid: u32) -> Result<()> {
        let flags = ProcessFlags::RUNTIME | ProcessFlags::RUNTIME_INIT;
        let process = Plain(Process { session, flags, ..Process::zeroed() });
        self.processes.insert(pid, process, 0).context("cannot give the kernel the first process")
    }

    pub fn remove(&mut self, key: u64) -> Result<()> {
        let was_attached = self.get(key)?.is_some_and(|rules| rules.supervisor == 0);
        found(self.sessions.remove(&key))?;
        found(self.gates.remove(&key))?;
        if self.stages.contains_key(&key) {
            found(self.amended.remove(&key))?;
            self.stages.remove(&key);
        }
        self.leases.remove(&key);
        self.dfa_tables.remove_free_pages()?;
        if was_attached {
            // Its processes may live on, and their children would inherit these entries.
            let all: Vec<_> = self.processes.iter().collect::<Result<_, _>>()?;
            for (pid, _) in all.iter().filter(|(_, process)| process.0.session == key) {
                found(self.processes.remove(pid))?;
            }
        }
        Ok(())
    }
}

/// Tells a key that is not there from a failure.
pub fn found<T>(result: Result<T, MapError>) -> Result<Option<T>, MapError> {
    match result {
        Err(MapError::KeyNotFound) => Ok(None),
        Err(error) if failed_with(&error, ErrorKind::NotFound) => Ok(None),
        other => other.map(Some),
    }
}

fn failed_with(error: &MapError, kind: ErrorKind) -> bool {
    matches!(error, MapError::SyscallError(call) if call.io_error.kind() == kind)
}

/// The kernel's view of a session. `supervisor` is a cgroup's id, or 0 for an attached session.
pub fn rules_of(policy: &Compiled, lease: &Lease, supervisor: u64) -> SessionRules {
    let bound = policy.bound();
    let unbound = policy.match_listen(SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0)));
    let mut rules = SessionRules {
        supervisor,
        bash: bash::symbols(),
        table: lease.start,
        table_length: lease.length,
        roots: policy.roots(),
        ..SessionRules::zeroed()
    };
    rules.flags.set(SessionFlags::ENFORCING, bound.mode != Mode::Audit);
    rules.flags.set(SessionFlags::ATTACHED, supervisor == 0);
    rules.flags.set(SessionFlags::CHECKS_LINKS, supervisor == 0);
    rules.flags.set(SessionFlags::HAS_SIDECARS, supervisor == 0);
    rules.flags.set(SessionFlags::NAMES_HOSTS, supervisor == 0 && bound.names_hosts());
    rules.flags.set(SessionFlags::REACHES_SELF, bound.connect_self);
    let is_local = unbound.is_local_only() && bound.mode != Mode::Audit;
    rules
        .flags
        .set(SessionFlags::MUTES_UNBOUND, is_local || unbound.stranger() == KernelAction::Stop);
    let named = bound.denies.iter().flat_map(|rule| &rule.syscalls);
    for number in named.filter_map(|name| syscalls::number(name)) {
        rules.syscalls[number / 64] |= 1 << (number % 64);
    }
    rules
}

/// The attach rules' templates do not count, since each daemon writes its own.
pub fn any_has_lsm(pins: &Pins) -> Result<bool> {
    let sessions: HashMap<_, u64, Plain<SessionRules>> =
        Map::HashMap(MapData::from_pin(pins.map("SESSIONS"))?).try_into()?;
    let all: Vec<_> = sessions.iter().collect::<Result<_, _>>()?;
    Ok(all
        .iter()
        .any(|(key, rules)| *key < template_key(0) && rules.0.flags.has(SessionFlags::BPF_LSM)))
}

pub fn clear(pins: &Pins, name: &str) -> Result<()> {
    unpreempted(|| sys::clear(&pins.map(name))).with_context(|| format!("cannot empty {name}"))
}
