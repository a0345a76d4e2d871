//! The agent's filter. seccompiler gives a program one errno, so it is a chain of one for each.

use super::program::{Rules, argument, chain, deny_list, number, refuse_unreviewed, rule};
use anyhow::Result;
use fence_common::calls;
use fence_policy::Bound;
use fence_policy::syscalls::on_this_processor;
use seccompiler::{BpfProgram, SeccompCmpOp, SeccompRule};
use syscalls::Sysno;

/// A filter cannot read their arguments. Programs fall back to older calls on ENOSYS alone.
pub const OPAQUE_CALLS: [Sysno; 4] =
    [Sysno::clone3, Sysno::io_uring_setup, Sysno::io_uring_enter, Sysno::io_uring_register];

pub struct AgentFilters(BpfProgram);

impl AgentFilters {
    pub fn new(bound: &Bound) -> Result<Self> {
        let opaque = OPAQUE_CALLS.iter().map(|&call| (number(call), Vec::new())).collect();
        Ok(Self(chain([
            deny_list(forbidden(bound)?, libc::EPERM)?,
            [refuse_unreviewed(), deny_list(opaque, libc::ENOSYS)?].concat(),
            deny_list(other_families()?, libc::EAFNOSUPPORT)?,
        ])))
    }

    pub fn install(&self) -> Result<()> {
        super::install(&self.0)
    }
}

/// The calls that are refused for some of their arguments, whatever the policy says.
pub(super) fn dangerous_arguments() -> Result<Rules> {
    let flags = (0..u32::BITS).map(|bit| (calls::NEW_NAMESPACES & 1 << bit) as libc::c_int);
    let has_flag = |flag| rule(0, SeccompCmpOp::MaskedEq(flag as u64), flag);
    let requests = calls::TYPING_IOCTLS.into_iter().chain(calls::SNAPSHOT_IOCTLS);
    let is_request = |request| rule(1, SeccompCmpOp::Eq, request as libc::c_int);
    let is_vsock = vec![rule(0, SeccompCmpOp::Eq, libc::AF_VSOCK)?];
    // With no value, the option is being cleared.
    let sets = |(level, name)| {
        Ok(SeccompRule::new(vec![
            argument(1, SeccompCmpOp::Eq, level as libc::c_int)?,
            argument(2, SeccompCmpOp::Eq, name as libc::c_int)?,
            argument(4, SeccompCmpOp::Ne, 0)?,
        ])?)
    };
    let routing = calls::ROUTING_OPTIONS.into_iter().map(sets);
    Ok(Rules::from([
        (
            number(Sysno::clone),
            flags.filter(|&flag| flag != 0).map(has_flag).collect::<Result<_>>()?,
        ),
        (number(Sysno::ioctl), requests.map(is_request).collect::<Result<_>>()?),
        (number(Sysno::socket), is_vsock.clone()),
        (number(Sysno::socketpair), is_vsock),
        (number(Sysno::setsockopt), routing.collect::<Result<_>>()?),
    ]))
}

fn forbidden(bound: &Bound) -> Result<Rules> {
    let mut rules = dangerous_arguments()?;
    let stopping = bound.denies.iter().filter(|rule| rule.stops(bound.mode));
    // A policy may name a call that only another architecture has.
    let named = stopping.flat_map(|rule| &rule.syscalls).filter_map(|name| on_this_processor(name));
    rules.extend(named.map(|call| (number(call), Vec::new())));
    Ok(rules)
}

fn other_families() -> Result<Rules> {
    // A packet socket needs a capability, so the kernel refuses it.
    let passed = calls::WATCHED_FAMILIES.map(|family| family as libc::c_int);
    let passed = passed.into_iter().chain([libc::AF_PACKET]);
    let differs = passed.map(|family| argument(0, SeccompCmpOp::Ne, family));
    let rule = SeccompRule::new(differs.collect::<Result<_>>()?)?;
    // `su` and `useradd` do without auditing only if the kernel seems to lack it.
    let audit = SeccompRule::new(vec![
        argument(0, SeccompCmpOp::Eq, libc::AF_NETLINK)?,
        argument(2, SeccompCmpOp::Eq, libc::NETLINK_AUDIT)?,
    ])?;
    Ok([Sysno::socket, Sysno::socketpair]
        .map(|call| (number(call), vec![rule.clone(), audit.clone()]))
        .into())
}
