//! Which program goes on which hook, on this kernel.

use super::sys;
use aya::programs::{CgroupSkbAttachType, CgroupSockAddrAttachType as Address};
use std::io;
use std::sync::LazyLock;

#[derive(Clone, Copy)]
pub enum Hook {
    Raw(&'static str),
    /// A raw tracepoint whose program only stands in for another.
    Spare(&'static str),
    /// A tracepoint's perf event, by its folder in tracefs.
    Perf(&'static str),
    Address(Address),
    NewSocket,
    Packet(CgroupSkbAttachType),
}

pub type Entry = (&'static str, Hook);

/// How the programs on syscalls and processes are attached. docs/kernels.md has the reasons.
#[derive(Clone, Copy, PartialEq)]
pub enum Tracepoints {
    Raw,
    Perf,
}

const RAW: &[Entry] = &[
    ("fence_sys_exit", Hook::Raw("sys_exit")),
    ("fence_fork", Hook::Raw("sched_process_fork")),
    ("fence_exec", Hook::Raw("sched_process_exec")),
    ("fence_exit", Hook::Raw("sched_process_exit")),
];

/// A tracepoint runs its programs in the order of their attaching, so the spares come last.
const PERF: &[Entry] = &[
    ("fence_perf_sys_exit", Hook::Perf("raw_syscalls/sys_exit")),
    ("fence_perf_fork", Hook::Perf("task/task_newtask")),
    ("fence_perf_exec", Hook::Perf("sched/sched_process_exec")),
    ("fence_perf_exit", Hook::Perf("sched/sched_process_exit")),
    ("fence_spare_fork", Hook::Spare("sched_process_fork")),
    ("fence_spare_exec", Hook::Spare("sched_process_exec")),
    ("fence_last_exec", Hook::Spare("sched_process_exec")),
];

/// The two tracepoints here fire with interrupts off, and the kernel never skips the rest.
const CGROUPS: &[Entry] = &[
    ("fence_mkdir", Hook::Raw("cgroup_mkdir")),
    ("fence_rmdir", Hook::Raw("cgroup_rmdir")),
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

impl Tracepoints {
    pub fn of_this_kernel() -> Self {
        static KIND: LazyLock<Tracepoints> = LazyLock::new(|| {
            Tracepoints::of(&rustix::system::uname().release().to_string_lossy(), sys::kernel_log)
        });
        *KIND
    }

    /// Raw only with proof. The command line is none, since stock kernels ignore `preempt=none`.
    fn of(release: &str, log: impl FnOnce() -> io::Result<String>) -> Self {
        let never_preempts = |log: String| {
            let mut messages = log.lines().rev().filter_map(|line| line.split_once("] "));
            let model = messages.find_map(|(_, message)| message.strip_prefix("Dynamic Preempt: "));
            matches!(model, Some("none" | "voluntary"))
        };
        if release.starts_with("6.") || log().is_ok_and(never_preempts) {
            Self::Raw
        } else {
            Self::Perf
        }
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Raw => "raw",
            Self::Perf => "perf",
        }
    }
}

/// The programs that this kernel gets, in the order of attaching.
pub fn in_use() -> impl Iterator<Item = Entry> {
    let tracepoints = if Tracepoints::of_this_kernel() == Tracepoints::Raw { RAW } else { PERF };
    tracepoints.iter().chain(CGROUPS).copied()
}

/// The programs, of any build, that lose an event when the kernel skips them.
pub fn skippable() -> impl Iterator<Item = &'static str> {
    let all = [RAW, PERF, CGROUPS].into_iter().flatten();
    all.filter(|(_, hook)| matches!(hook, Hook::Raw(_) | Hook::Perf(_))).map(|&(name, _)| name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn from_linux_7_raw_tracepoints_need_the_kernels_own_word() {
        let of = |release, messages: &[&str]| {
            let log = messages.iter().map(|it| format!("<6>[    0.07] {it}\n")).collect();
            Tracepoints::of(release, || Ok(log)).as_str()
        };
        let (none, lazy) = ("Dynamic Preempt: none", "Dynamic Preempt: lazy");
        assert_eq!([of("6.12.1", &["Dynamic Preempt: full"]), of("7.3.0", &[none])], ["raw"; 2]);
        let ignored = "Dynamic Preempt: unsupported mode: none";
        let imitated = "x[7]: segfault at 0 in a] Dynamic Preempt: none";
        for log in [&[][..], &[lazy], &[none, lazy], &[ignored], &[lazy, imitated]] {
            assert_eq!([of("7.3.0", log), of("10.0.1", log)], ["perf"; 2], "{log:?}");
        }
        assert!(Tracepoints::of("7.0.4", || Err(io::Error::other("closed"))) == Tracepoints::Perf);
    }
}
