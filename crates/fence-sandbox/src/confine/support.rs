//! Whether this kernel can confine a session at all.

use super::{landlock, mounts};
use anyhow::{Result, bail, ensure};
use rustix::io::Errno;

/// Before this ABI, Landlock refuses every rename across folders.
const OLDEST_LANDLOCK: u32 = 2;

/// Gives the Landlock ABI, or says why no session can be confined here and what to do about it.
pub fn check_kernel() -> Result<u32> {
    let abi = match landlock::abi() {
        Ok(abi) => abi,
        Err(Errno::OPNOTSUPP) => bail!(
            "Landlock is turned off in this kernel. Boot with `lsm=` set to the list in \
             /sys/kernel/security/lsm, followed by `,landlock`"
        ),
        Err(Errno::NOSYS) => bail!(
            "this kernel has no Landlock. Use Linux 6.1 or newer, built with \
             CONFIG_SECURITY_LANDLOCK"
        ),
        Err(error) => bail!(
            "Landlock cannot be used: {error}. In a container, allow the landlock_* syscalls, or \
             run fence on the host"
        ),
    };
    ensure!(
        abi >= OLDEST_LANDLOCK,
        "this kernel has Landlock ABI {abi}, and fence needs {OLDEST_LANDLOCK}. Use Linux 6.1 or newer"
    );
    ensure!(
        has_seccomp_filters(),
        "this kernel has no seccomp filters. Use one built with CONFIG_SECCOMP_FILTER"
    );
    ensure!(
        mounts::has_mount_setattr(),
        "this kernel has no mount_setattr. Use Linux 6.1 or newer"
    );
    Ok(abi)
}

/// `modes` is the text of `lockdown` in securityfs. The kernel asks only when it loads a program.
pub fn check_lockdown(modes: &str) -> Result<()> {
    ensure!(
        !modes.contains("[confidentiality]"),
        "`lockdown=confidentiality` keeps eBPF from reading kernel memory, so no rule on files or \
         commands can be held; boot with `lockdown=integrity`"
    );
    Ok(())
}

fn has_seccomp_filters() -> bool {
    let action = libc::SECCOMP_RET_ERRNO;
    // SAFETY: this operation only reads the `u32` that it is pointed to.
    let result =
        unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_GET_ACTION_AVAIL, 0, &action) };
    // The daemon's own filter may refuse the question. Supervisors do not inherit that filter.
    matches!(mounts::checked(result), Ok(_) | Err(Errno::PERM))
}
