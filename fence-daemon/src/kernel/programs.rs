//! One generation of the programs: loaded once, pinned, and attached while they are needed.

use super::pins::{Pins, make_folder};
use super::{btf, sys};
use anyhow::{Context, Result, anyhow};
use aya::programs::links::FdLink;
use aya::programs::{
    BtfTracePoint, CgroupAttachMode, CgroupSkb, CgroupSkbAttachType, CgroupSock, CgroupSockAddr,
    CgroupSockAddrAttachType as Address, CgroupSockAttachType, Program, ProgramError, ProgramInfo,
};
use aya::{Btf, EbpfLoader, Endianness};
use fence_common::maps::SCRATCH_OWNERS;
use fence_common::offsets::CAST_CALL;
use fence_common::pinned::{PINNED_MAPS, PinnedMap};
use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

static OBJECT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/fence-ebpf.o"));

const VERIFIER_LINES_SHOWN: usize = 12;

#[derive(Clone, Copy)]
enum Hook {
    Tracepoint(&'static str),
    Address(Address),
    NewSocket,
    Packet(CgroupSkbAttachType),
}

const HOOKS: [(&str, Hook); 17] = [
    ("fence_sys_exit", Hook::Tracepoint("sys_exit")),
    ("fence_fork", Hook::Tracepoint("sched_process_fork")),
    ("fence_exec", Hook::Tracepoint("sched_process_exec")),
    ("fence_exit", Hook::Tracepoint("sched_process_exit")),
    ("fence_mkdir", Hook::Tracepoint("cgroup_mkdir")),
    ("fence_rmdir", Hook::Tracepoint("cgroup_rmdir")),
    ("fence_connect4", Hook::Address(Address::Connect4)),
    ("fence_connect6", Hook::Address(Address::Connect6)),
    ("fence_sendmsg4", Hook::Address(Address::UDPSendMsg4)),
    ("fence_sendmsg6", Hook::Address(Address::UDPSendMsg6)),
    ("fence_bind4", Hook::Address(Address::Bind4)),
    ("fence_bind6", Hook::Address(Address::Bind6)),
    ("fence_recvmsg4", Hook::Address(Address::UDPRecvMsg4)),
    ("fence_recvmsg6", Hook::Address(Address::UDPRecvMsg6)),
    ("fence_socket", Hook::NewSocket),
    ("fence_egress", Hook::Packet(CgroupSkbAttachType::Egress)),
    ("fence_ingress", Hook::Packet(CgroupSkbAttachType::Ingress)),
];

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
        let cpus = aya::util::nr_cpus().map_err(|(_, error)| error)? as u32;
        let mut loader = EbpfLoader::new();
        loader
            .btf(Some(&types))
            .override_global("OFFSETS", bytemuck::bytes_of(&offsets), true)
            .override_global("GENERATION", &number, true)
            .map_max_entries("SCRATCH", cpus * SCRATCH_OWNERS)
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
        for (name, hook) in HOOKS {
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
        for (name, hook) in HOOKS.into_iter().filter(|(name, _)| !self.link(name).exists()) {
            let link = attach(&self.folder.join(name), hook, &cgroup).with_context(|| match hook {
                Hook::Tracepoint(point) => format!(
                    "cannot attach {name} to the tracepoint {point}; use a kernel built with CONFIG_BPF_EVENTS"
                ),
                _ => format!(
                    "cannot attach {name} to {}; the kernel needs CONFIG_CGROUP_BPF, and no other \
                     program may hold that hook for itself (see `bpftool cgroup show`)",
                    cgroup_root.display()
                ),
            })?;
            link.pin(self.link(name)).with_context(|| format!("cannot pin the link of {name}"))?;
        }
        Ok(())
    }

    pub fn detach(&self) {
        HOOKS.iter().for_each(|(name, _)| drop(std::fs::remove_file(self.link(name))));
    }

    pub fn remove(self) -> Result<()> {
        std::fs::remove_dir_all(&self.folder).context("cannot unpin the earlier programs")
    }

    fn link(&self, name: &str) -> PathBuf {
        self.folder.join(format!("{name}-link"))
    }

    pub fn bpf_links(&self) -> Result<Vec<OwnedFd>> {
        HOOKS.iter().map(|(name, _)| Ok(sys::open_pin(&self.link(name))?)).collect()
    }

    /// The programs that the kernel passes over if they would recurse.
    pub fn tracers(&self) -> Result<Vec<OwnedFd>> {
        let tracers = HOOKS.iter().filter(|(_, hook)| matches!(hook, Hook::Tracepoint(_)));
        tracers.map(|(name, _)| Ok(sys::open_pin(&self.folder.join(name))?)).collect()
    }

    pub fn logger(&self) -> Result<super::Logger> {
        let id = ProgramInfo::from_pin(self.folder.join("fence_fork"))?.id();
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
        (Program::BtfTracePoint(program), Hook::Tracepoint(point)) => program.load(point, types),
        (Program::CgroupSockAddr(program), _) => program.load(),
        (Program::CgroupSock(program), _) => program.load(),
        (Program::CgroupSkb(program), _) => program.load(),
        _ => Err(ProgramError::UnexpectedProgramType),
    };
    loaded.map_err(|error| match error {
        ProgramError::LoadError { io_error, verifier_log } => {
            let log = verifier_log.to_string();
            log::debug!("{log}");
            let lines: Vec<_> = log.trim_end().lines().collect();
            let last = &lines[lines.len().saturating_sub(VERIFIER_LINES_SHOWN)..];
            anyhow!("{io_error}\n{}", last.join("\n"))
        }
        other => other.into(),
    })
}

fn attach(pin: &Path, hook: Hook, cgroup: &File) -> Result<FdLink> {
    macro_rules! link {
        ($program:expr, $($place:expr),*) => {{
            let mut program = $program?;
            let id = program.attach($($place),*)?;
            program.take_link(id)?
        }};
    }
    // A link always lets other programs share the hook; the kernel rejects the flag that says so.
    let mode = CgroupAttachMode::Single;
    Ok(match hook {
        Hook::Tracepoint(_) => link!(BtfTracePoint::from_pin(pin),).into(),
        Hook::Address(kind) => {
            link!(CgroupSockAddr::from_pin(pin, kind), cgroup, mode).try_into()?
        }
        Hook::NewSocket => {
            link!(CgroupSock::from_pin(pin, CgroupSockAttachType::SockCreate), cgroup, mode)
                .try_into()?
        }
        Hook::Packet(way) => link!(CgroupSkb::from_pin(pin, way), cgroup, way, mode).try_into()?,
    })
}
