//! Reading the offsets of kernel structs from the running kernel's type information.

use super::btf::Types;
use anyhow::{Context, Result};
use bytemuck::Zeroable;
use fence_common::offsets::{CAST_CALL, Offsets, PREEMPT_CALLS};

/// The number by which the programs call each kernel function, and its id where they can use it.
pub type Functions = [(u32, Option<u32>); 3];

pub fn find(btf: &[u8]) -> Result<(Offsets, Functions)> {
    let types = Types::new(btf)?;
    let find = |structure: &str, member: &str| {
        let found = types.structs(structure).iter().find_map(|&id| types.offset(id, member));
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
    let [setattr, callable @ ..] = types.functions([
        "bpf_lsm_inode_setattr",
        "bpf_rdonly_cast",
        "bpf_preempt_disable",
        "bpf_preempt_enable",
    ]);
    let [cast, disable, enable] = callable.map(|id| id.filter(|_| has_jit));
    offsets.words_type = cast.and(types.structs("pt_regs").first().copied()).unwrap_or(0);
    offsets.setattr_arguments = setattr.and_then(|id| types.parameter_count(id)).unwrap_or(0);
    Ok((offsets, [(CAST_CALL, cast), (PREEMPT_CALLS[0], disable), (PREEMPT_CALLS[1], enable)]))
}
