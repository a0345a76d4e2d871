//! The agent's filters. seccompiler gives a filter one errno, so there is one filter for each.

use super::program::{Rules, argument, deny_list, number, refuse_x32, rule};
use anyhow::Result;
use fence_policy::Bound;
use seccompiler::{BpfProgram, SeccompCmpOp, SeccompRule};
use syscalls::Sysno;

/// A filter cannot read their arguments. Programs fall back to older calls on ENOSYS alone.
pub(super) const OPAQUE_CALLS: [Sysno; 4] =
    [Sysno::clone3, Sysno::io_uring_setup, Sysno::io_uring_enter, Sysno::io_uring_register];

const NAMESPACE_FLAGS: [libc::c_int; 7] = [
    libc::CLONE_NEWNS,
    libc::CLONE_NEWCGROUP,
    libc::CLONE_NEWUTS,
    libc::CLONE_NEWIPC,
    libc::CLONE_NEWUSER,
    libc::CLONE_NEWPID,
    libc::CLONE_NEWNET,
];

/// Others, such as SMC, RDS and TIPC, reach the network without passing the cgroup hooks.
/// A packet socket needs a capability, so the kernel refuses it.
const SOCKET_FAMILIES: [libc::c_int; 5] =
    [libc::AF_UNIX, libc::AF_INET, libc::AF_INET6, libc::AF_NETLINK, libc::AF_PACKET];

/// In the order of installation. Where two refuse a call, the later one's errno is returned.
pub struct AgentFilters([BpfProgram; 3]);

impl AgentFilters {
    pub fn new(bound: &Bound) -> Result<Self> {
        let opaque = OPAQUE_CALLS.iter().map(|&call| (number(call), Vec::new())).collect();
        Ok(Self([
            deny_list(other_families()?, libc::EAFNOSUPPORT)?,
            [refuse_x32(), deny_list(opaque, libc::ENOSYS)?].concat(),
            deny_list(forbidden(bound)?, libc::EPERM)?,
        ]))
    }

    pub fn install(&self) -> Result<()> {
        Ok(self.0.iter().try_for_each(|filter| seccompiler::apply_filter(filter))?)
    }
}

/// The calls that are refused for some of their arguments, whatever the policy says.
pub(super) fn dangerous_arguments() -> Result<Rules> {
    let has_flag = |&flag: &libc::c_int| rule(0, SeccompCmpOp::MaskedEq(flag as u64), flag);
    let is_request = |request| rule(1, SeccompCmpOp::Eq, request as libc::c_int);
    Ok(Rules::from([
        (number(Sysno::clone), NAMESPACE_FLAGS.iter().map(has_flag).collect::<Result<_>>()?),
        (number(Sysno::ioctl), vec![is_request(libc::TIOCSTI)?, is_request(libc::TIOCLINUX)?]),
        (number(Sysno::socket), vec![rule(0, SeccompCmpOp::Eq, libc::AF_VSOCK)?]),
    ]))
}

fn forbidden(bound: &Bound) -> Result<Rules> {
    let mut rules = dangerous_arguments()?;
    let stopping = bound.denies.iter().filter(|rule| rule.stops(bound.mode));
    // A policy may name a call that only another architecture has.
    let named = stopping.flat_map(|rule| &rule.syscalls).filter_map(|name| name.parse().ok());
    rules.extend(named.map(|call| (number(call), Vec::new())));
    Ok(rules)
}

fn other_families() -> Result<Rules> {
    let differs = SOCKET_FAMILIES.iter().map(|&family| argument(0, SeccompCmpOp::Ne, family));
    let rule = SeccompRule::new(differs.collect::<Result<_>>()?)?;
    Ok(Rules::from([(number(Sysno::socket), vec![rule])]))
}
