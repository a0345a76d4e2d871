//! The daemon's side of the eBPF programs: loading them, filling their maps and reading their rings.

mod amendments;
mod attachments;
mod bash;
mod btf;
pub(crate) mod clock;
mod control;
mod dfa_tables;
mod fill;
mod handover;
mod hooks;
mod offsets;
mod overflows;
mod perf;
mod pins;
mod programs;
mod ring;
mod session_maps;
mod settings;
mod sys;
pub mod syscalls;

pub(crate) use amendments::Connections;
pub(crate) use attachments::Waiter;
pub use control::ControlMap;
pub use dfa_tables::Lease;
pub(crate) use hooks::Tracepoints;
pub(crate) use perf::unpreempted;
pub use ring::{Freed, Ring};
pub use session_maps::rules_of;

// The released names.
pub use {self::syscalls as calls, ControlMap as Control};

use crate::config::BpfLsm;
use anyhow::{Context, Result};
use attachments::Attachments;
use fence_common::gateway::Gate;
use fence_common::maps::{
    AttachMatcher, MAX_SYSCALLS, Overflows, SessionFlags, SessionRules, template_key,
};
use handover::{misses_of, take_over};
use overflows::OverflowMaps;
use parking_lot::Mutex;
use pins::Pins;
use programs::Generation;
use session_maps::SessionMaps;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub type Logger = aya_log::EbpfLogger<&'static dyn log::Log>;

/// Whether new sessions get the BPF LSM layer, and if not, why.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum LsmState {
    On,
    Off,
    /// The kernel's list of LSMs lacks it.
    Inactive,
    Refused,
}

impl LsmState {
    fn before_loading(setting: BpfLsm) -> Self {
        if setting == BpfLsm::Off {
            return Self::Off;
        }
        match settings::in_securityfs("lsm") {
            Ok(all) if all.trim().split(',').any(|it| it == "bpf") => Self::On,
            Ok(_) => Self::Inactive,
            Err(error) => {
                log::warn!("sessions get no BPF LSM layer: cannot list the kernel's LSMs: {error}");
                Self::Refused
            }
        }
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::On => "on",
            Self::Off => "off",
            Self::Inactive => "inactive",
            Self::Refused => "refused",
        }
    }
}

pub struct Kernel {
    pins: Pins,
    cgroup_root: PathBuf,
    programs: Generation,
    tracers: Vec<OwnedFd>,
    /// The generation that this one replaced, and how often the kernel had skipped it.
    replaced: Option<(u32, u64)>,
    lsm: LsmState,
    /// `None` while the programs are detached.
    bpf_links: Mutex<Option<Arc<[OwnedFd]>>>,
    control: ControlMap,
    session_maps: Mutex<SessionMaps>,
    overflows: OverflowMaps,
    pub(crate) attachments: Attachments,
}

impl Kernel {
    /// Puts this build's programs in force, taking over whatever an earlier daemon left.
    pub fn open(
        state_dir: &Path,
        instance: &str,
        cgroup_root: &Path,
        ring_size: u32,
    ) -> Result<Self> {
        Self::open_with(state_dir, instance, cgroup_root, ring_size, BpfLsm::Auto)
    }

    pub(crate) fn open_with(
        state_dir: &Path,
        instance: &str,
        cgroup_root: &Path,
        ring_size: u32,
        bpf_lsm: BpfLsm,
    ) -> Result<Self> {
        let pins = Pins::open(state_dir, instance)?;
        let wanted = LsmState::before_loading(bpf_lsm);
        let wants_lsm = wanted == LsmState::On;
        let was_empty = Generation::all(&pins)?.is_empty();
        let (programs, control, replaced) = take_over(&pins, cgroup_root, ring_size, wants_lsm)
            .inspect_err(|_| {
                if was_empty {
                    let _ = pins.remove();
                }
            })?;
        Ok(Self {
            cgroup_root: cgroup_root.to_owned(),
            tracers: programs.tracers()?,
            bpf_links: Mutex::new(Some(programs.bpf_links()?.into())),
            session_maps: Mutex::new(
                unpreempted(|| SessionMaps::open(&pins))
                    .context("cannot open the session table")?,
            ),
            overflows: OverflowMaps::open(&pins).context("cannot open the overflow maps")?,
            attachments: Attachments::open(&pins).context("cannot open the attachments")?,
            replaced,
            lsm: if wants_lsm && !programs.has_lsm() { LsmState::Refused } else { wanted },
            control,
            programs,
            pins,
        })
    }

    /// Attaches the programs if they are resting, and gives their BPF links.
    pub fn wake(&self) -> Result<Arc<[OwnedFd]>> {
        let mut bpf_links = self.bpf_links.lock();
        if let Some(bpf_links) = &*bpf_links {
            return Ok(bpf_links.clone());
        }
        // Processes came and went while the programs were detached, so these are stale.
        for map in ["PROCESSES", "SHELLS", "PENDING", "MARKS"] {
            session_maps::clear(&self.pins, map)?;
        }
        self.programs.attach(&self.cgroup_root).inspect_err(|_| self.programs.detach())?;
        Ok(bpf_links.insert(self.programs.bpf_links()?.into()).clone())
    }

    /// Detaches the programs if no session or attach rule needs them, so that they cost nothing.
    /// Whoever adds a session calls [`Self::wake`] afterwards.
    pub fn rest(&self) {
        let mut bpf_links = self.bpf_links.lock();
        if bpf_links.is_some() && self.is_unused() {
            self.programs.detach();
            *bpf_links = None;
        }
    }

    /// Leaves nothing of fence's in the kernel.
    pub fn remove(&self) -> Result<()> {
        self.bpf_links.lock().take();
        self.pins.remove()
    }

    pub fn control(&self) -> &ControlMap {
        &self.control
    }

    /// The urgent ring and the bulk one.
    pub fn rings(&self) -> Result<[Ring; 2]> {
        let open = |name| Ring::open(&self.pins.map(name)).context("cannot open a ring buffer");
        Ok([open("URGENT")?, open("BULK")?])
    }

    pub fn logger(&self) -> Result<Logger> {
        self.programs.logger()
    }

    pub fn generation(&self) -> u32 {
        self.programs.number
    }

    /// How often the kernel skipped this generation's programs, for any task on the machine.
    pub(crate) fn try_misses(&self) -> Result<u64> {
        misses_of(&self.tracers)
    }

    pub(crate) fn lsm(&self) -> LsmState {
        self.lsm
    }

    pub(crate) fn replaced(&self) -> Option<(u32, u64)> {
        self.replaced
    }

    /// The most there can be, if the kernel will not say.
    pub fn misses(&self) -> u64 {
        logged(self.try_misses()).unwrap_or(u64::MAX)
    }

    pub fn write_dfa_table(&self, cells: &[u32]) -> Result<Arc<Lease>> {
        unpreempted(|| self.session_maps.lock().dfa_tables.write(cells))
    }

    /// Of the sessions, and of the attach rules' templates.
    pub(crate) fn try_keys(&self) -> Result<Vec<u64>> {
        self.session_maps.lock().keys()
    }

    pub(crate) fn try_session(&self, key: u64) -> Result<Option<SessionRules>> {
        unpreempted(|| self.session_maps.lock().get(key))
    }

    /// Logs a failure, and gives none.
    pub fn keys(&self) -> Vec<u64> {
        logged(self.try_keys()).unwrap_or_default()
    }

    /// Logs a failure, and gives none.
    pub fn session(&self, key: u64) -> Option<SessionRules> {
        logged(self.try_session(key)).flatten()
    }

    /// A session that began without the BPF LSM layer stays without it.
    pub(crate) fn has_lsm(&self, key: u64) -> bool {
        self.session(key).is_some_and(|rules| rules.flags.has(SessionFlags::BPF_LSM))
    }

    /// Whether it is certain that no session or attach rule needs the programs.
    pub(crate) fn is_unused(&self) -> bool {
        logged(self.try_keys()).is_some_and(|keys| keys.is_empty())
    }

    pub(crate) fn overflows(&self, key: u64) -> Result<Overflows> {
        unpreempted(|| self.overflows.of(key))
    }

    /// The cgroups that the programs know of, if only as having found no room.
    pub(crate) fn cgroups(&self) -> Result<Vec<u64>> {
        let mut keys = [self.try_keys()?, self.overflows.keys()?].concat();
        keys.retain(|&key| key < template_key(0));
        keys.sort_unstable();
        keys.dedup();
        Ok(keys)
    }

    pub fn put_session(&self, key: u64, mut rules: SessionRules) -> Result<()> {
        rules.flags.set(SessionFlags::BPF_LSM, self.lsm == LsmState::On);
        self.replace_session(key, rules)
    }

    /// Takes the flags as they are, since an earlier daemon may have given it the BPF LSM layer.
    pub(crate) fn replace_session(&self, key: u64, rules: SessionRules) -> Result<()> {
        let is_named = |number: &usize| rules.syscalls[number / 64] >> (number % 64) & 1 != 0;
        (0..MAX_SYSCALLS).filter(is_named).for_each(|number| self.control.name_syscall(number));
        unpreempted(|| self.session_maps.lock().put(key, rules))
    }

    pub(crate) fn put_gate(&self, key: u64, gate: Gate) -> Result<()> {
        let put = unpreempted(|| {
            self.session_maps.lock().gates.insert(key, session_maps::Plain(gate), 0)
        });
        put.context("cannot give the kernel the session's gateway")
    }

    /// By which a gateway opens that map, wherever the pins are mounted.
    pub(crate) fn origins_id(&self) -> Result<u32> {
        Ok(aya::maps::MapInfo::from_pin(self.pins.map("ORIGINS"))
            .context("cannot open ORIGINS")?
            .id())
    }

    /// Takes charge of a session that the programs made from a template.
    pub fn keep_session(&self, key: u64, rules: &SessionRules) {
        self.session_maps.lock().keep(key, rules);
    }

    pub fn remove_session(&self, key: u64) {
        // To look for grants takes a millisecond, however few there are.
        let flags = self.session(key).map_or(SessionFlags::NONE, |rules| rules.flags);
        let mut removed = unpreempted(|| self.session_maps.lock().remove(key))
            .and_then(|()| self.overflows.remove(key, flags.has(SessionFlags::HAS_GRANTS)));
        if flags.has(SessionFlags::ATTACHED) {
            removed = removed.and(self.attachments.remove(key));
        }
        logged(removed.context("cannot remove a session from the kernel"));
    }

    /// Has the programs take a process of a session for a runtime's, until it runs the payload.
    pub(crate) fn excuse_runtime(&self, key: u64, pid: u32) -> Result<()> {
        unpreempted(|| self.session_maps.lock().excuse_runtime(key, pid))
    }

    pub(crate) fn sweep_grants(&self) {
        logged(self.overflows.sweep().context("cannot remove the grants that have ended"));
    }

    pub fn set_attach_rules(&self, matchers: &[AttachMatcher]) {
        self.control.set_attach_rules(matchers);
    }
}

fn logged<T>(result: Result<T>) -> Option<T> {
    result.inspect_err(|error| log::error!("{error:#}")).ok()
}
