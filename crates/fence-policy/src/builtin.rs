//! What every policy has, whatever it says.

use super::language::Rule;

pub const DEFAULT_READ: &str = "default-read";
pub const DEFAULT_WRITE: &str = "default-write";
pub const DEFAULT_EXEC: &str = "default-exec";
pub const DEFAULT_CONNECT: &str = "default-connect";
pub const DEFAULT_LISTEN: &str = "default-listen";
/// The rules that deny whatever nothing allows.
pub const DEFAULT_RULES: [&str; 5] =
    [DEFAULT_READ, DEFAULT_WRITE, DEFAULT_EXEC, DEFAULT_CONNECT, DEFAULT_LISTEN];
/// Only a session with a gateway has these three.
pub const DEFAULT_HTTP: &str = "default-http";
pub const AMBIGUOUS_REQUEST: &str = "ambiguous-request";
pub const OTHER_CREDENTIALS: &str = "other-credentials";
pub const GATEWAY_RULES: [&str; 3] = [DEFAULT_HTTP, AMBIGUOUS_REQUEST, OTHER_CREDENTIALS];

/// The reason that such a rule gives after a revoke.
pub const REVOKED: &str = "The session's user has revoked this.";

pub const PROTECTED: &str = "fence-protected";
pub const SYSCALLS: &str = "dangerous-syscalls";
pub const FOREIGN_ABI: &str = "foreign-abi";
pub const RAW_SOCKETS: &str = "raw-sockets";
/// Only sessions that have such a folder in a scratch tree of `default` have this rule.
pub const PROGRAMS_ON_PATH: &str = "programs-on-path";
/// The shipped rule on a shared git folder. Unlike any other, it lets branches' settings through.
pub const GIT_HOOKS: &str = "git-hooks";
/// No rule, but what the record names when an allowed act fails because it is in a session.
pub const CONFINEMENT: &str = "confinement";

/// The machine's own secrets, which a session with `sudo` has replaced.
pub const SYSTEM_SECRETS: [&str; 12] = [
    "/etc/shadow",
    "/etc/shadow-",
    "/etc/gshadow",
    "/etc/gshadow-",
    "/etc/security/opasswd",
    "/var/backups/shadow.bak",
    "/var/backups/gshadow.bak",
    "/var/cache/debconf/passwords.dat",
    "/etc/ssh/ssh_host_rsa_key",
    "/etc/ssh/ssh_host_ecdsa_key",
    "/etc/ssh/ssh_host_ed25519_key",
    "/etc/ssl/private",
];

/// The syscalls that are refused whatever their arguments.
pub const DANGEROUS_SYSCALLS: &[&str] = &[
    "mount",
    "umount2",
    "move_mount",
    "open_tree",
    "open_tree_attr",
    "mount_setattr",
    "fsopen",
    "fsconfig",
    "fsmount",
    "fspick",
    "unshare",
    "setns",
    "pivot_root",
    "chroot",
    "bpf",
    "init_module",
    "finit_module",
    "delete_module",
    "kexec_load",
    "kexec_file_load",
    "add_key",
    "request_key",
    "keyctl",
    "reboot",
    "swapon",
    "swapoff",
    "open_by_handle_at",
];

/// The syscalls that are refused, and reported, only for namespace flags, vsock, and the requests
/// and options in `fence_common::calls`.
pub const SOMETIMES_DANGEROUS_SYSCALLS: &[&str] =
    &["clone", "ioctl", "socket", "socketpair", "setsockopt"];

/// Read and written by ordinary programs, with all below them.
pub const OPEN_PATHS: &[&str] = &[
    "/dev/null",
    "/dev/zero",
    "/dev/full",
    "/dev/random",
    "/dev/urandom",
    "/dev/tty",
    "/dev/ptmx",
    "/dev/pts",
    "/dev/fd",
    "/dev/stdin",
    "/dev/stdout",
    "/dev/stderr",
    "/proc/self",
    "/proc/thread-self",
];

const RAW_DEVICES: &[&str] = &[
    "/dev/sd*",
    "/dev/vd*",
    "/dev/xvd*",
    "/dev/nvme*",
    "/dev/mmcblk*",
    "/dev/md*",
    "/dev/loop*",
    "/dev/dm-*",
    "/dev/mem",
    "/dev/kmem",
    "/dev/port",
];

/// Whether it denies what nothing allows.
pub fn is_default(id: &str) -> bool {
    DEFAULT_RULES.contains(&id) || id == DEFAULT_HTTP
}

pub fn is_reserved(id: &str) -> bool {
    is_default(id)
        || [PROTECTED, SYSCALLS, FOREIGN_ABI, RAW_SOCKETS, PROGRAMS_ON_PATH].contains(&id)
}

/// The temp folders of which a session gets its own.
pub(super) fn private_folders(workdir: &str, home: &str) -> Vec<String> {
    let is_real = |folder: &str| {
        [workdir, home]
            .iter()
            .any(|path| *path == folder || (folder == "/var/tmp" && path.starts_with("/var/tmp/")))
    };
    ["/tmp", "/dev/shm", "/var/tmp"].into_iter().filter(|f| !is_real(f)).map(Into::into).collect()
}

/// The built-in deny rules. `hidden` and `read_only` are patterns for fence's own files.
pub(super) fn rules(
    mut hidden: Vec<String>,
    mut read_only: Vec<String>,
    attached: bool,
) -> [Rule; 4] {
    let owned =
        |entries: &[&str]| entries.iter().map(|&entry| entry.to_owned()).collect::<Vec<_>>();
    let rule = |id: &str, reason: &str| Rule {
        id: id.to_owned(),
        reason: Some(reason.to_owned()),
        always: id != RAW_SOCKETS,
        ..Rule::default()
    };
    let sockets = hidden.iter().map(|path| format!("unix:{path}")).collect();
    if !attached {
        hidden.extend(owned(&["/sys/fs/bpf"]).into_iter().chain(owned(RAW_DEVICES)));
        read_only.extend(owned(&["/proc/sys", "/proc/sysrq-trigger", "/sys"]));
    }
    // It tries this as it starts.
    let quiet_for = owned(&["bun /sys/kernel/debug/tracing/trace_marker"]);
    let protected = "A session cannot reach fence's own files, its policy, the kernel's settings \
                     or raw devices.";
    let dangerous = "This call could undo the confinement, so mounts and nested sandboxes such as \
                     bubblewrap cannot work here. Do such steps before the session, and \
                     turn the tool's own sandbox off (for Chromium, --no-sandbox).";
    let dangerous = match attached {
        true => {
            "This call could undo the confinement. Turn a tool's own sandbox off (for Chromium, --no-sandbox)."
        }
        false => dangerous,
    };
    [
        Rule {
            read: hidden,
            write: read_only,
            connect: sockets,
            quiet_for,
            ..rule(PROTECTED, protected)
        },
        Rule { syscall: owned(DANGEROUS_SYSCALLS), ..rule(SYSCALLS, dangerous) },
        rule(FOREIGN_ABI, "fence cannot follow 32-bit or x32 syscalls. Use a 64-bit program."),
        rule(RAW_SOCKETS, "Raw and ICMP sockets would go round the rules on addresses."),
    ]
}
