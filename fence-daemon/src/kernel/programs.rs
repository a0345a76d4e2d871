//! One generation of the programs: loaded once, pinned, and attached while they are needed.

use super::hooks::{self, Entry, Hook};
use super::pins::{Pins, make_folder};
use super::{btf, offsets, perf, settings, sys};
use anyhow::{Context, Result, anyhow};
use aya::programs::links::FdLink;
use aya::programs::{
    BtfTracePoint, CgroupAttachMode, CgroupSkb, CgroupSock, CgroupSockAddr, CgroupSockAttachType,
    Lsm, Program, ProgramError, ProgramInfo,
};
use aya::{Btf, Ebpf, EbpfLoader, Endianness};
use aya_obj::btf::BtfKind;
use fence_common::maps::SCRATCH_OWNERS;
use fence_common::pinned::{PINNED_MAPS, PinnedMap};
use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

static OBJECT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/fence-ebpf.o"));

/// For the BPF LSM programs that are preempted before Linux 6.10.
const SPARE_SCRATCH_SLOTS: u32 = 16;

/// Some kernels release an unpinned link a while later, and refuse its program a new one until then.
const RELEASE_TIME: std::time::Duration = std::time::Duration::from_millis(500);

/// Its folder of pins is named for its number, and for the daemon's build that loaded it.
pub struct Generation {
    pub number: u32,
    pub build: String,
    folder: PathBuf,
}

impl Generation {
    pub fn all(pins: &Pins) -> Result<Vec<Self>> {
        let parse = |folder: PathBuf| {
            let name = folder.file_name()?.to_str()?.strip_prefix("programs-")?;
            let (number, build) = name.split_once('-')?;
            Some(Self { number: number.parse().ok()?, build: build.to_owned(), folder })
        };
        let entries = std::fs::read_dir(pins.folder()).context("cannot list the pins")?;
        let entries: Vec<_> = entries.collect::<Result<_, _>>().context("cannot list the pins")?;
        Ok(entries.iter().filter_map(|entry| parse(entry.path())).collect())
    }

    /// Makes whichever shared maps do not exist yet.
    /// A kernel that refuses the BPF LSM layer gets the rest.
    pub fn load(
        pins: &Pins,
        number: u32,
        build: String,
        ring_size: u32,
        with_lsm: bool,
    ) -> Result<Self> {
        let types = btf::read()?;
        let (offsets, functions) = offsets::find(&types)?;
        let types = Btf::parse(&types, Endianness::default())?;
        let slots = aya::util::nr_cpus().map_err(|(_, error)| error)? as u32 * SCRATCH_OWNERS;
        let can_be_preempted = with_lsm && functions.iter().any(|(_, id)| id.is_none());
        let slots = slots + if can_be_preempted { SPARE_SCRATCH_SLOTS } else { 0 };
        let mut loader = EbpfLoader::new();
        loader
            .btf(Some(&types))
            .override_global("OFFSETS", bytemuck::bytes_of(&offsets), true)
            .override_global("GENERATION", &number, true)
            .override_global("SCRATCH_SLOTS", &slots, true)
            .map_max_entries("SCRATCH", slots)
            .map_max_entries("URGENT", ring_size)
            .map_max_entries("BULK", ring_size);
        for PinnedMap { name, .. } in PINNED_MAPS {
            loader.map_pin_path(name, pins.map(name));
        }
        let mut object = loader.load(bytemuck::cast_slice(&linked(functions))).context(
            "cannot make the eBPF maps; fence needs root with CAP_BPF and CAP_PERFMON on Linux 6.1 or newer",
        )?;
        pins.check_layouts()?;
        let folder = pins.folder().join(format!("programs-{number}-{build}"));
        make_folder(&folder)?;
        let own = Self { number, build, folder };
        hooks::in_use().try_for_each(|entry| own.load_one(&mut object, entry, &types))?;
        if with_lsm && let Err(error) = own.load_lsm(&mut object, &types) {
            log::warn!("sessions get no BPF LSM layer: {error:#}");
            own.remove_lsm();
        }
        Ok(own)
    }

    fn load_one(&self, object: &mut Ebpf, (name, hook): Entry, types: &Btf) -> Result<()> {
        let program = object.program_mut(name).context("the eBPF object is incomplete")?;
        verify(program, hook, types)
            .with_context(|| format!("the kernel refuses the eBPF program {name}"))?;
        program.pin(self.folder.join(name)).with_context(|| format!("cannot pin {name}"))
    }

    /// It attaches them too, since some kernels load what they cannot attach.
    fn load_lsm(&self, object: &mut Ebpf, types: &Btf) -> Result<()> {
        let is_absent = |hook| match hook {
            Hook::Lsm(hook) if hooks::NEWER_LSM_HOOKS.contains(&hook) => {
                types.id_by_type_name_kind(&format!("bpf_lsm_{hook}"), BtfKind::Func).is_err()
            }
            _ => false,
        };
        for &(name, hook) in hooks::LSM.iter().filter(|(_, hook)| !is_absent(*hook)) {
            self.load_one(object, (name, hook), types)?;
            attach_lsm(&self.folder.join(name), &self.link(name))
                .with_context(|| format!("cannot attach {name}"))?;
        }
        Ok(())
    }

    fn remove_lsm(&self) {
        let pins =
            hooks::LSM.iter().flat_map(|(name, _)| [self.link(name), self.folder.join(name)]);
        pins.for_each(|pin| drop(std::fs::remove_file(pin)));
    }

    pub fn has_lsm(&self) -> bool {
        self.lsm().next().is_some()
    }

    fn lsm(&self) -> impl Iterator<Item = Entry> {
        hooks::LSM.iter().copied().filter(|(name, _)| self.folder.join(name).exists())
    }

    fn hooks(&self) -> impl Iterator<Item = Entry> {
        hooks::in_use().chain(self.lsm())
    }

    /// Attaches the programs that are not attached.
    pub fn attach(&self, cgroup_root: &Path) -> Result<()> {
        let cgroup = File::open(cgroup_root).context("cannot open the root cgroup")?;
        for (name, hook) in self.hooks().filter(|(name, _)| !self.link(name).exists()) {
            let once = || attach(&self.folder.join(name), hook, &cgroup, &self.link(name));
            let attached = once().or_else(|_| {
                std::thread::sleep(RELEASE_TIME);
                once()
            });
            attached.with_context(|| match hook {
                Hook::Raw(point) | Hook::Spare(point) => format!(
                    "cannot attach {name} to the tracepoint {point}; use a kernel built with CONFIG_BPF_EVENTS"
                ),
                Hook::Lsm(hook) => format!("cannot attach {name} to the LSM hook {hook}"),
                Hook::Perf(point) => format!(
                    "cannot attach {name} to the tracepoint {point}; from Linux 7.0, rules on files and \
                     commands need tracefs and `perf_event_open`"
                ),
                _ => format!(
                    "cannot attach {name} to {}; the kernel needs CONFIG_CGROUP_BPF, and no other \
                     program may hold that hook for itself (see `bpftool cgroup show`)",
                    cgroup_root.display()
                ),
            })?;
        }
        Ok(())
    }

    pub fn detach(&self) {
        self.hooks().for_each(|(name, _)| drop(std::fs::remove_file(self.link(name))));
    }

    pub fn remove(self) -> Result<()> {
        std::fs::remove_dir_all(&self.folder).context("cannot unpin the earlier programs")
    }

    fn link(&self, name: &str) -> PathBuf {
        self.folder.join(format!("{name}-link"))
    }

    pub fn bpf_links(&self) -> Result<Vec<OwnedFd>> {
        self.hooks().map(|(name, _)| Ok(sys::open_pin(&self.link(name))?)).collect()
    }

    /// The programs that the kernel may skip.
    pub fn tracers(&self) -> Result<Vec<OwnedFd>> {
        let pins = hooks::skippable().map(|name| self.folder.join(name)).filter(|pin| pin.exists());
        pins.map(|pin| Ok(sys::open_pin(&pin)?)).collect()
    }

    pub fn logger(&self) -> Result<super::Logger> {
        let mut names = hooks::in_use().map(|(name, _)| name);
        let logs = names.find(|name| name.ends_with("_fork")).context("no program has a log")?;
        let id = ProgramInfo::from_pin(self.folder.join(logs))?.id();
        aya_log::EbpfLogger::init_from_id(id).context("cannot read the programs' log")
    }
}

/// The object, aligned, with each call of a stand-in number calling the kernel function with that
/// id. Without one the call becomes a plain move.
fn linked(functions: offsets::Functions) -> Vec<u64> {
    const CALL: u64 = 0x85;
    const CALL_KERNEL_FUNCTION: u64 = 0x2085;
    const CLEAR_R0: u64 = 0xb7;
    let instruction = |code: u64, operand: u32| code | u64::from(operand) << 32;
    let mut words = vec![0u64; OBJECT.len().div_ceil(8)];
    bytemuck::cast_slice_mut(&mut words)[..OBJECT.len()].copy_from_slice(OBJECT);
    // SAFETY: `include_bytes` puts it among the program's read-only data.
    unsafe { crate::memory::unmap(OBJECT) };
    for (stand_in, id) in functions {
        let linked = id.map_or(CLEAR_R0, |id| instruction(CALL_KERNEL_FUNCTION, id));
        let calls = words.iter_mut().filter(|word| **word == instruction(CALL, stand_in));
        calls.for_each(|word| *word = linked);
    }
    words
}

fn verify(program: &mut Program, hook: Hook, types: &Btf) -> Result<()> {
    let loaded = match (program, hook) {
        (Program::BtfTracePoint(program), Hook::Raw(point) | Hook::Spare(point)) => {
            program.load(point, types)
        }
        (Program::Lsm(program), Hook::Lsm(hook)) => program.load(hook, types),
        (Program::TracePoint(program), _) => program.load(),
        (Program::CgroupSockAddr(program), _) => program.load(),
        (Program::CgroupSock(program), _) => program.load(),
        (Program::CgroupSkb(program), _) => program.load(),
        _ => Err(ProgramError::UnexpectedProgramType),
    };
    loaded.map_err(|error| match error {
        ProgramError::LoadError { io_error, verifier_log } => {
            log::debug!("{verifier_log}");
            anyhow!(refusal(&io_error, &verifier_log.to_string()))
        }
        other => other.into(),
    })
}

/// Why the kernel refused a program, in one line.
fn refusal(error: &std::io::Error, log: &str) -> String {
    let modes = settings::in_securityfs("lockdown").unwrap_or_default();
    if let Err(why) = fence_sandbox::confine::check_lockdown(&modes) {
        return why.to_string();
    }
    let is_statistic = |line: &str| {
        ["processed ", "verification time", "stack depth", "subprog "]
            .iter()
            .any(|it| line.starts_with(it))
    };
    match log.lines().rfind(|line| !line.is_empty() && !is_statistic(line)) {
        Some(verdict) => format!("{verdict}; RUST_LOG=debug shows the verifier's whole log"),
        None => error.to_string(),
    }
}

fn attach(pin: &Path, hook: Hook, cgroup: &File, link: &Path) -> Result<()> {
    macro_rules! link {
        ($program:expr, $($place:expr),*) => {{
            let mut program = $program?;
            let id = program.attach($($place),*)?;
            program.take_link(id)?
        }};
    }
    // A link always lets other programs share the hook; the kernel rejects the flag that says so.
    let mode = CgroupAttachMode::Single;
    let made: FdLink = match hook {
        Hook::Lsm(_) => return attach_lsm(pin, link),
        Hook::Perf(point) => return perf::attach(pin, point, link),
        Hook::Raw(_) | Hook::Spare(_) => link!(BtfTracePoint::from_pin(pin),).into(),
        Hook::Address(kind) => {
            link!(CgroupSockAddr::from_pin(pin, kind), cgroup, mode).try_into()?
        }
        Hook::NewSocket => {
            link!(CgroupSock::from_pin(pin, CgroupSockAttachType::SockCreate), cgroup, mode)
                .try_into()?
        }
        Hook::Packet(way) => link!(CgroupSkb::from_pin(pin, way), cgroup, way, mode).try_into()?,
    };
    Ok(made.pin(link).map(drop)?)
}

fn attach_lsm(pin: &Path, link: &Path) -> Result<()> {
    let mut program = Lsm::from_pin(pin)?;
    let id = program.attach()?;
    Ok(FdLink::from(program.take_link(id)?).pin(link).map(drop)?)
}
