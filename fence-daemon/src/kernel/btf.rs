//! Reading the offsets of kernel structs from the running kernel's type information.

use anyhow::{Context, Result, anyhow};
use btfparse::{Offset, Readable, TypeInformation, TypeVariant};
use bytemuck::Zeroable;
use fence_common::offsets::{CAST_CALL, Offsets, PREEMPT_CALLS};
use rustc_hash::FxHashMap;

const VMLINUX: &str = "/sys/kernel/btf/vmlinux";

pub fn read() -> Result<Vec<u8>> {
    let remedy = || {
        format!(
            "cannot read the kernel's type information (BTF) at {VMLINUX}; \
             use a kernel built with CONFIG_DEBUG_INFO_BTF, as those of Debian and Ubuntu are"
        )
    };
    let bytes = std::fs::read(VMLINUX).with_context(remedy)?;
    if bytes.is_empty() { Err(anyhow!("it is empty").context(remedy())) } else { Ok(bytes) }
}

struct Bytes<'a>(&'a [u8]);

impl Readable for Bytes<'_> {
    fn read(&self, offset: u64, buffer: &mut [u8]) -> btfparse::Result<()> {
        let bytes = self.0.get(offset as usize..).and_then(|rest| rest.get(..buffer.len()));
        let cut_short = || btfparse::Error::new(btfparse::ErrorKind::EOF, "it is cut short");
        buffer.copy_from_slice(bytes.ok_or_else(cut_short)?);
        Ok(())
    }
}

/// The number by which the programs call each kernel function, and its id where they can use it.
pub type Functions = [(u32, Option<u32>); 3];

pub fn offsets(btf: &[u8]) -> Result<(Offsets, Functions)> {
    let types = TypeInformation::new(&Bytes(btf))
        .map_err(|error| anyhow!("cannot parse {VMLINUX}: {}", error.message()))?;
    // Names are not unique, neither across kinds nor among structs.
    let mut structs = FxHashMap::<String, Vec<u32>>::default();
    for (&id, kind) in types.get() {
        if let TypeVariant::Struct(structure) = kind
            && let Some(name) = structure.name()
        {
            structs.entry(name.to_owned()).or_default().push(id);
        }
    }
    let find = |structure: &str, member: &str| {
        let offset = |&id: &u32| match types.offset_of(id, member) {
            Ok((_, Offset::ByteOffset(bytes))) => Some(bytes),
            _ => None,
        };
        let found = structs.get(structure).and_then(|ids| ids.iter().find_map(offset));
        found.with_context(|| {
            format!("this kernel's `struct {structure}` has no `{member}`; fence needs Linux 6.1 or newer")
        })
    };
    let mut offsets = Offsets::zeroed().with_portable(find)?;
    offsets.dentry_children = find("dentry", "d_children").or(find("dentry", "d_subdirs"))?;
    offsets.dentry_sibling = find("dentry", "d_sib").or(find("dentry", "d_child"))?;
    if cfg!(target_arch = "aarch64") {
        const TIF_32BIT: u32 = 1 << 22;
        let registers = find("pt_regs", "regs")?;
        offsets.register_number = find("pt_regs", "syscallno")?;
        offsets.register_result = registers;
        offsets.register_arguments = std::array::from_fn(|index| registers + 8 * index as u32);
        // By the call's exit, its result has taken the first argument's place.
        offsets.register_arguments[0] = find("pt_regs", "orig_x0")?;
        offsets.task_compat = find("task_struct", "thread_info.flags")?;
        offsets.compat_bit = TIF_32BIT;
    } else {
        const TS_COMPAT: u32 = 2;
        offsets.register_number = find("pt_regs", "orig_ax")?;
        offsets.register_result = find("pt_regs", "ax")?;
        let names = ["di", "si", "dx", "r10", "r8", "r9"];
        for (offset, name) in offsets.register_arguments.iter_mut().zip(names) {
            *offset = find("pt_regs", name)?;
        }
        offsets.task_compat = find("task_struct", "thread_info.status")?;
        offsets.compat_bit = TS_COMPAT;
    }
    // The kernel's interpreter cannot call kernel functions.
    let jit = std::fs::read("/proc/sys/net/core/bpf_jit_enable");
    let has_jit = !jit.is_ok_and(|setting| setting.starts_with(b"0"));
    let [cast, disable, enable] = ["bpf_rdonly_cast", "bpf_preempt_disable", "bpf_preempt_enable"]
        .map(|name| types.id_of(name).filter(|_| has_jit));
    let words = structs.get("pt_regs").and_then(|ids| ids.first().copied());
    offsets.words_type = cast.and(words).unwrap_or(0);
    offsets.setattr_arguments = argument_count(&types, "bpf_lsm_inode_setattr").unwrap_or(0);
    Ok((offsets, [(CAST_CALL, cast), (PREEMPT_CALLS[0], disable), (PREEMPT_CALLS[1], enable)]))
}

fn argument_count(types: &TypeInformation, function: &str) -> Option<u32> {
    let TypeVariant::Func(function) = types.from_id(types.id_of(function)?)? else { return None };
    match types.from_id(*function.prototype_tid())? {
        TypeVariant::FuncProto(prototype) => Some(prototype.parameter_list().len() as u32),
        _ => None,
    }
}
