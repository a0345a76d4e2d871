//! Building one filter.

use anyhow::Result;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, sock_filter,
};
use std::collections::BTreeMap;
use syscalls::Sysno;

const RETURN_ENOSYS: u32 = libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32;

/// By syscall number. A call matches if any of its rules does, or if it has none.
pub type Rules = BTreeMap<i64, Vec<SeccompRule>>;

/// Unlike seccompiler's, it does not set `no_new_privs`. The caller has that, or `CAP_SYS_ADMIN`.
pub fn install(filter: &BpfProgram) -> Result<()> {
    let program = libc::sock_fprog {
        len: filter.len().try_into()?,
        filter: filter.as_ptr().cast_mut().cast(),
    };
    // SAFETY: seccompiler's steps have the kernel's layout, and the kernel only reads them.
    let result =
        unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, 0, &program) };
    Ok(crate::process::checked(result).map(drop)?)
}

/// The kernel reads only the low half of these arguments, so the high half must not count.
pub fn argument(index: u8, test: SeccompCmpOp, value: libc::c_int) -> Result<SeccompCondition> {
    Ok(SeccompCondition::new(index, SeccompCmpArgLen::Dword, test, value as u32 as u64)?)
}

pub fn number(call: Sysno) -> i64 {
    call.id().into()
}

/// A rule on one argument.
pub fn rule(index: u8, test: SeccompCmpOp, value: libc::c_int) -> Result<SeccompRule> {
    Ok(SeccompRule::new(vec![argument(index, test, value)?])?)
}

/// Refuses the calls that match with `errno`, and allows the rest.
pub fn deny_list(rules: Rules, errno: libc::c_int) -> Result<BpfProgram> {
    compile(rules, SeccompAction::Errno(errno as u32), SeccompAction::Allow)
}

/// Allows the calls that match. The rest get ENOSYS, on which the C library falls back to older calls.
pub fn allow_list(rules: Rules) -> Result<BpfProgram> {
    compile(rules, SeccompAction::Allow, SeccompAction::Errno(libc::ENOSYS as u32))
}

fn compile(rules: Rules, on_match: SeccompAction, otherwise: SeccompAction) -> Result<BpfProgram> {
    let filter =
        SeccompFilter::new(rules, otherwise, on_match, std::env::consts::ARCH.try_into()?)?;
    let mut program = BpfProgram::try_from(filter)?;
    // seccompiler kills a caller of another ABI, which would leave no record. A refused call
    // reaches the exit tracepoint, which records it and then kills.
    for step in &mut program {
        if u32::from(step.code) == libc::BPF_RET && step.k == libc::SECCOMP_RET_KILL_PROCESS {
            step.k = RETURN_ENOSYS;
        }
    }
    Ok(program)
}

/// One program in which each takes over what the one before it allows. The kernel compiles every
/// filter that is installed, which costs far more than its length does.
pub fn chain(programs: impl IntoIterator<Item = BpfProgram>) -> BpfProgram {
    let mut all = BpfProgram::new();
    for next in programs {
        for (distance, step) in all.iter_mut().rev().enumerate() {
            if u32::from(step.code) == libc::BPF_RET && step.k == libc::SECCOMP_RET_ALLOW {
                (step.code, step.k) = ((libc::BPF_JMP | libc::BPF_JA) as u16, distance as u32);
            }
        }
        all.extend(next);
    }
    all
}

/// Refuses calls that are newer than fence, and x32 calls, which pass for x86-64's under high numbers.
pub fn refuse_unreviewed() -> BpfProgram {
    let step = |code: u32, k, jf| sock_filter { code: code as u16, jt: 0, jf, k };
    vec![
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JGT | libc::BPF_K, fence_common::calls::LAST_REVIEWED, 1),
        step(libc::BPF_RET | libc::BPF_K, RETURN_ENOSYS, 0),
    ]
}
