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
    Lsm(&'static str),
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

/// The BPF LSM layer, which is attached whole or not at all.
pub const LSM: &[Entry] = &[
    ("fence_lsm_open", Hook::Lsm("file_open")),
    ("fence_lsm_mknod", Hook::Lsm("path_mknod")),
    ("fence_lsm_mkdir", Hook::Lsm("path_mkdir")),
    ("fence_lsm_symlink", Hook::Lsm("path_symlink")),
    ("fence_lsm_unlink", Hook::Lsm("path_unlink")),
    ("fence_lsm_rmdir", Hook::Lsm("path_rmdir")),
    ("fence_lsm_truncate", Hook::Lsm("path_truncate")),
    ("fence_lsm_chmod", Hook::Lsm("path_chmod")),
    ("fence_lsm_chown", Hook::Lsm("path_chown")),
    ("fence_lsm_link", Hook::Lsm("path_link")),
    ("fence_lsm_rename", Hook::Lsm("path_rename")),
    ("fence_lsm_setattr", Hook::Lsm("inode_setattr")),
    ("fence_lsm_setxattr", Hook::Lsm("inode_setxattr")),
    ("fence_lsm_removexattr", Hook::Lsm("inode_removexattr")),
    ("fence_lsm_set_acl", Hook::Lsm("inode_set_acl")),
    ("fence_lsm_remove_acl", Hook::Lsm("inode_remove_acl")),
    ("fence_lsm_file_setattr", Hook::Lsm("inode_file_setattr")),
    ("fence_lsm_ioctl", Hook::Lsm("file_ioctl")),
    ("fence_lsm_unix_connect", Hook::Lsm("unix_stream_connect")),
    ("fence_lsm_unix_send", Hook::Lsm("unix_may_send")),
];

/// A kernel that lacks one of these has no such act, or passes it through another hook.
pub const NEWER_LSM_HOOKS: [&str; 3] = ["inode_set_acl", "inode_remove_acl", "inode_file_setattr"];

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

/// The programs that this kernel always gets, in the order of attaching.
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
