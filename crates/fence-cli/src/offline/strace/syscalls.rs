//! Finding a syscall by its name in a log from any architecture.

use fence_policy::syscalls::{self as meanings, Role};
use rustc_hash::FxHashMap;

/// Names from 32-bit architectures and from older releases of strace. None bears on a rule.
const OTHER_NAMES: &str = "_exit _llseek _newselect arm_fadvise64_64 cacheflush fadvise64_64 \
    fstat64 fstatat fstatat64 fstatfs64 getegid32 geteuid32 getgid32 getgroups32 getresgid32 getresuid32 \
    getuid32 lstat64 mmap2 newfstatat nice pread pwrite readdir set_tls setfsgid32 setfsuid32 setgid32 \
    setgroups32 setregid32 setresgid32 setresuid32 setreuid32 setuid32 sigaction signal sigpending \
    sigprocmask sigreturn sigsuspend stat64 statfs64 sync_file_range2 ugetrlimit waitpid";

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Syscall {
    pub name: &'static str,
    pub role: Role,
    /// The policy has a rule on the syscall itself.
    pub is_ruled: bool,
}

impl Syscall {
    pub fn matters(self) -> bool {
        self.is_ruled || !matches!(self.role, Role::Other | Role::Wait | Role::Prctl)
    }

    /// The call takes effect before strace prints its result, and the result is of no use.
    pub fn is_settled_on_entry(self) -> bool {
        matches!(self.role, Role::Close | Role::Write | Role::Exit)
    }
}

/// Every syscall that fence knows.
pub struct SyscallNames(FxHashMap<&'static [u8], Syscall>);

impl SyscallNames {
    pub fn new(is_ruled: impl Fn(&'static str) -> bool) -> Self {
        let x86 = syscalls::x86_64::Sysno::iter().map(|number| number.name());
        let arm = syscalls::aarch64::Sysno::iter().map(|number| number.name());
        let plain = x86.chain(arm).chain(OTHER_NAMES.split(' ')).map(|name| (name, Role::Other));
        let roles = meanings::all().map(|(name, meaning)| (name, meaning.role));
        let entry = |(name, role): (&'static str, Role)| {
            (name.as_bytes(), Syscall { name, role, is_ruled: is_ruled(name) })
        };
        Self(plain.chain(roles).map(entry).collect())
    }

    pub fn get(&self, name: &[u8]) -> Option<Syscall> {
        self.0.get(name).copied()
    }

    /// The call behind a name such as `syscall_0x1c4`, which an older strace prints for a newer
    /// call. From 424 on, the numbers are the same on every architecture.
    pub fn by_number(&self, number: i64) -> Option<Syscall> {
        let number = usize::try_from(number).ok().filter(|&number| number >= 424)?;
        self.get(syscalls::x86_64::Sysno::new(number)?.name().as_bytes())
    }
}
