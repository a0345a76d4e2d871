//! The filters of the supervisor, its monitors, the resolver and the gateway.

#[cfg(not(target_env = "gnu"))]
compile_error!("the helpers' syscall filters list the calls that glibc makes");

use super::agent::{OPAQUE_CALLS, dangerous_arguments};
use super::program::{Rules, allow_list, argument, deny_list, number, refuse_unreviewed, rule};
use crate::origins::{BPF_MAP_LOOKUP_ELEM, ORDINARY_POLICIES};
use anyhow::Result;
use fence_common::message::PRCTL_MESSAGE;
use fence_policy::DANGEROUS_SYSCALLS;
use fence_policy::syscalls::on_this_processor;
use seccompiler::SeccompCmpOp::{Eq, MaskedEq};
use seccompiler::{BpfProgram, SeccompRule};
use syscalls::Sysno;

/// What the supervisor needs of the calls that no agent may make: to lay masks, to stage a folder
/// for a grant, and to start a command in its cgroup.
const SUPERVISOR_NEEDS: [Sysno; 7] = [
    Sysno::open_tree,
    Sysno::move_mount,
    Sysno::mount_setattr,
    Sysno::fsopen,
    Sysno::fsconfig,
    Sysno::fsmount,
    Sysno::clone3,
];

/// What any Rust program needs in order to allocate, wait, log and exit or abort.
const RUNTIME: &str = "brk mmap mremap munmap madvise futex getrandom clock_gettime poll ppoll read \
    write writev lseek fcntl close restart_syscall rt_sigaction rt_sigprocmask rt_sigreturn \
    sigaltstack getpid gettid tgkill exit exit_group";
/// To talk to the caller, to signal and reap the command, to find its processes in /proc, and to
/// spool its streams.
const MONITOR: &str =
    "recvmsg sendmsg wait4 kill getdents64 fstat newfstatat statx pread64 fallocate";
/// To start threads, to answer and forward lookups, and to read the grants.
const RESOLVER: &str = "mprotect rseq set_robust_list sched_getaffinity sched_yield accept4 bind \
    connect getpeername getsockname getsockopt setsockopt recvfrom sendto pread64";
/// Besides the resolver's, to wait on many sockets.
const GATEWAY: &str = "epoll_ctl epoll_wait epoll_pwait shutdown readv sendmsg recvmsg";

/// Agents inherit this filter, so it can refuse only what every agent is refused too.
pub fn supervisor() -> Result<BpfProgram> {
    let dangerous = DANGEROUS_SYSCALLS.iter().filter_map(|name| name.parse().ok());
    let refused = dangerous.chain(OPAQUE_CALLS).filter(|call| !SUPERVISOR_NEEDS.contains(call));
    let mut rules = dangerous_arguments()?;
    rules.extend(refused.map(|call| (number(call), Vec::new())));
    Ok([refuse_unreviewed(), deny_list(rules, libc::EPERM)?].concat())
}

pub fn monitor() -> Result<BpfProgram> {
    let changes = libc::O_ACCMODE | libc::O_CREAT | libc::O_TRUNC;
    let requests = [libc::TIOCGPGRP, libc::TIOCSPGRP].map(|request| rule(1, Eq, request as _));
    let mut rules = named(&[RUNTIME, MONITOR]);
    rules.insert(number(Sysno::openat), vec![rule(2, MaskedEq(changes as u64), libc::O_RDONLY)?]);
    rules.insert(number(Sysno::ioctl), requests.into_iter().collect::<Result<_>>()?);
    allow_list(rules)
}

pub fn resolver() -> Result<BpfProgram> {
    allow_list(on_the_network(&[RUNTIME, RESOLVER])?)
}

pub fn gateway() -> Result<BpfProgram> {
    let mut rules = on_the_network(&[RUNTIME, RESOLVER, GATEWAY])?;
    rules.insert(number(Sysno::bpf), vec![rule(0, Eq, BPF_MAP_LOOKUP_ELEM)?]);
    let lower = |policy| Ok(SeccompRule::new(vec![argument(0, Eq, 0)?, argument(1, Eq, policy)?])?);
    let lowerings = ORDINARY_POLICIES.into_iter().map(lower).collect::<Result<_>>()?;
    rules.insert(number(Sysno::sched_setscheduler), lowerings);
    allow_list(rules)
}

fn on_the_network(lists: &[&str]) -> Result<Rules> {
    let families = [libc::AF_INET, libc::AF_INET6].map(|family| rule(0, Eq, family));
    let thread = libc::CLONE_THREAD;
    let mut rules = named(lists);
    rules.insert(number(Sysno::socket), families.into_iter().collect::<Result<_>>()?);
    rules.insert(number(Sysno::clone), vec![rule(0, MaskedEq(thread as u64), thread)?]);
    rules.insert(number(Sysno::ioctl), vec![rule(1, Eq, libc::FIONBIO as _)?]);
    rules.insert(number(Sysno::prctl), vec![rule(0, Eq, PRCTL_MESSAGE as _)?]);
    Ok(rules)
}

/// A name that this architecture lacks is passed over.
fn named(lists: &[&str]) -> Rules {
    let names = lists.iter().flat_map(|list| list.split_whitespace());
    names.filter_map(on_this_processor).map(|call| (number(call), Vec::new())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use rustix::io::Errno;
    use rustix::net::{AddressFamily, SocketType};
    use std::fs::File;

    /// A filter holds for one thread and those that it starts.
    fn under<T: Send + 'static>(filter: BpfProgram, work: fn() -> T) -> T {
        let filtered = move || seccompiler::apply_filter(&filter).map(|()| work()).unwrap();
        std::thread::spawn(filtered).join().unwrap()
    }

    fn errno<T>(result: std::io::Result<T>) -> Option<i32> {
        result.err().and_then(|error| error.raw_os_error())
    }

    /// Reading a file, writing one, running a program, and making a unix and an IP socket.
    fn attempts() -> [Option<i32>; 5] {
        let socket = |family| {
            errno(rustix::net::socket(family, SocketType::DGRAM, None).map_err(Into::into))
        };
        [
            errno(File::open("/dev/null")),
            errno(File::options().write(true).open("/dev/null")),
            errno(std::process::Command::new("true").status()),
            socket(AddressFamily::UNIX),
            socket(AddressFamily::INET),
        ]
    }

    const REFUSED: Option<i32> = Some(libc::ENOSYS);

    #[test]
    fn a_monitor_can_only_read_files() {
        assert_eq!(attempts(), [None; 5]);
        assert_eq!(under(monitor().unwrap(), attempts), [None, REFUSED, REFUSED, REFUSED, REFUSED]);
    }

    #[test]
    fn the_resolver_and_the_gateway_can_only_make_ip_sockets() {
        for filter in [resolver(), gateway()] {
            assert_eq!(
                under(filter.unwrap(), attempts),
                [REFUSED, REFUSED, REFUSED, REFUSED, None]
            );
        }
    }

    #[test]
    fn the_supervisor_is_refused_what_agents_are_and_nothing_else() {
        let chroot = || rustix::process::chroot("/nonexistent");
        assert_eq!(chroot(), Err(Errno::NOENT));
        assert_eq!(under(supervisor().unwrap(), chroot), Err(Errno::PERM));
        assert_eq!(under(supervisor().unwrap(), attempts), [None; 5]);
    }

    #[test]
    fn every_listed_name_is_a_syscall_of_x86_64() {
        for name in
            [RUNTIME, MONITOR, RESOLVER, GATEWAY].iter().flat_map(|list| list.split_whitespace())
        {
            assert!(name.parse::<syscalls::x86_64::Sysno>().is_ok(), "{name}");
        }
    }
}
