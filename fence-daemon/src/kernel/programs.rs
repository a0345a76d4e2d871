//! One generation of the programs: loaded once, pinned, and attached while they are needed.

use super::hooks::{self, Hook};
use super::pins::{Pins, make_folder};
use super::{btf, perf, sys};
use anyhow::{Context, Result, anyhow};
use aya::programs::links::FdLink;
use aya::programs::{
    BtfTracePoint, CgroupAttachMode, CgroupSkb, CgroupSock, CgroupSockAddr, CgroupSockAttachType,
    Program, ProgramError, ProgramInfo,
};
use aya::{Btf, EbpfLoader, Endianness};
use fence_common::maps::SCRATCH_OWNERS;
use fence_common::offsets::CAST_CALL;
use fence_common::pinned::{PINNED_MAPS, PinnedMap};
use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

static OBJECT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/fence-ebpf.o"));

const LOCKDOWN: &str = "/sys/kernel/security/lockdown";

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
    pub fn load(pins: &Pins, number: u32, build: String, ring_size: u32) -> Result<Self> {
        let types = btf::read()?;
        let (offsets, cast) = btf::offsets(&types)?;
        let types = Btf::parse(&types, Endianness::default())?;
        let slots = aya::util::nr_cpus().map_err(|(_, error)| error)? as u32 * SCRATCH_OWNERS;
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
        let mut object = loader.load(bytemuck::cast_slice(&linked(cast))).context(
            "cannot make the eBPF maps; fence needs root with CAP_BPF and CAP_PERFMON on Linux 6.1 or newer",
        )?;
        pins.check_layouts()?;
        let folder = pins.folder().join(format!("programs-{number}-{build}"));
        make_folder(&folder)?;
        for (name, hook) in hooks::in_use() {
            let program = object.program_mut(name).context("the eBPF object is incomplete")?;
            verify(program, hook, &types)
                .with_context(|| format!("the kernel refuses the eBPF program {name}"))?;
            program.pin(folder.join(name)).with_context(|| format!("cannot pin {name}"))?;
        }
        Ok(Self { number, build, folder })
    }

    /// Attaches the programs that are not attached.
    pub fn attach(&self, cgroup_root: &Path) -> Result<()> {
        let cgroup = File::open(cgroup_root).context("cannot open the root cgroup")?;
        for (name, hook) in hooks::in_use().filter(|(name, _)| !self.link(name).exists()) {
            let attached = attach(&self.folder.join(name), hook, &cgroup, &self.link(name));
            attached.with_context(|| match hook {
                Hook::Raw(point) | Hook::Spare(point) => format!(
                    "cannot attach {name} to the tracepoint {point}; use a kernel built with CONFIG_BPF_EVENTS"
                ),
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
        hooks::in_use().for_each(|(name, _)| drop(std::fs::remove_file(self.link(name))));
    }

    pub fn remove(self) -> Result<()> {
        std::fs::remove_dir_all(&self.folder).context("cannot unpin the earlier programs")
    }

    fn link(&self, name: &str) -> PathBuf {
        self.folder.join(format!("{name}-link"))
    }

    pub fn bpf_links(&self) -> Result<Vec<OwnedFd>> {
        hooks::in_use().map(|(name, _)| Ok(sys::open_pin(&self.link(name))?)).collect()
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

/// The object, aligned, with each [`CAST_CALL`] calling the kernel function with this id. Without
/// one those calls are never reached, and become plain moves.
fn linked(cast: Option<u32>) -> Vec<u64> {
    const CALL: u64 = 0x85;
    const CALL_KERNEL_FUNCTION: u64 = 0x2085;
    const CLEAR_R0: u64 = 0xb7;
    let instruction = |code: u64, operand: u32| code | u64::from(operand) << 32;
    let linked = cast.map_or(CLEAR_R0, |id| instruction(CALL_KERNEL_FUNCTION, id));
    let mut words = vec![0u64; OBJECT.len().div_ceil(8)];
    bytemuck::cast_slice_mut(&mut words)[..OBJECT.len()].copy_from_slice(OBJECT);
    for word in words.iter_mut().filter(|word| **word == instruction(CALL, CAST_CALL)) {
        *word = linked;
    }
    words
}

fn verify(program: &mut Program, hook: Hook, types: &Btf) -> Result<()> {
    let loaded = match (program, hook) {
        (Program::BtfTracePoint(program), Hook::Raw(point) | Hook::Spare(point)) => {
            program.load(point, types)
        }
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
    let lockdown = std::fs::read_to_string(LOCKDOWN);
    if lockdown.is_ok_and(|modes| modes.contains("[confidentiality]")) {
        return "`lockdown=confidentiality` keeps it from reading kernel memory, so no rule on files \
                or commands can be held; boot with `lockdown=integrity`"
            .into();
    }
    let is_statistic = |line: &str| {
        ["processed ", "verification time", "stack depth"].iter().any(|it| line.starts_with(it))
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
