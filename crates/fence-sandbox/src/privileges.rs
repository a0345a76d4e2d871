//! What each of fence's processes in a session keeps of root's powers. docs/processes.md has the table.

use crate::process::{NOBODYS_UID, checked};
use crate::{log_file, seccomp};
use anyhow::{Context, Result};
use rustix::io::Errno;
use rustix::process::{DumpableBehavior, Gid, Resource, Rlimit, Uid};
use rustix::rand::GetRandomFlags;
use rustix::thread::{self, CapabilitiesSecureBits as Bits, CapabilitySet, CapabilitySets};
use seccompiler::BpfProgram;

const SUPERVISOR: CapabilitySet = CapabilitySet::empty()
    // To lay masks over denied paths that appear later, and to find those paths.
    .union(CapabilitySet::SYS_ADMIN)
    .union(CapabilitySet::DAC_OVERRIDE)
    // To save staged files as the session's user, and to start commands as that user.
    .union(CapabilitySet::SETUID)
    .union(CapabilitySet::SETGID)
    // To give a command its terminal and pipes, and the limits and priority of a caller who is root.
    .union(CapabilitySet::CHOWN)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::SYS_RESOURCE)
    .union(CapabilitySet::SYS_NICE)
    .union(CapabilitySet::KILL);

/// What root has under a policy with `sudo`: enough to install and run software, as in a container.
const MACHINES_ROOT: CapabilitySet = CapabilitySet::empty()
    .union(CapabilitySet::CHOWN)
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::KILL)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETUID)
    .union(CapabilitySet::NET_BIND_SERVICE)
    .union(CapabilitySet::SETFCAP);

/// Those of them that reading and writing files takes.
pub const OVER_FILES: CapabilitySet =
    CapabilitySet::CHOWN.union(CapabilitySet::DAC_OVERRIDE).union(CapabilitySet::FOWNER);

/// After this, no exec in this process or below it gives a capability, even to uid 0. The
/// capabilities that it already holds stay.
pub fn forbid_gaining() -> Result<()> {
    bound_to(CapabilitySet::empty()).context("cannot empty the capability bounding set")?;
    let bits = Bits::NO_ROOT
        | Bits::NO_ROOT_LOCKED
        | Bits::KEEP_CAPS_LOCKED
        | Bits::NO_CAP_AMBIENT_RAISE
        | Bits::NO_CAP_AMBIENT_RAISE_LOCKED;
    thread::set_capabilities_secure_bits(bits).context("cannot lock the secure bits")?;
    thread::set_no_new_privs(true).context("cannot set no_new_privs")
}

/// In place of that: an exec can give [`MACHINES_ROOT`], and no more.
pub fn limit_gaining() -> Result<()> {
    anyhow::ensure!(
        !thread::no_new_privs()?,
        "the policy has `sudo`, which cannot work since the daemon was started with no_new_privs"
    );
    bound_to(MACHINES_ROOT).context("cannot narrow the capability bounding set")
}

/// Goes by number, so that capabilities newer than this program are dropped too.
fn bound_to(kept: CapabilitySet) -> rustix::io::Result<()> {
    for capability in (0..libc::c_ulong::from(u64::BITS)).filter(|bit| kept.bits() >> bit & 1 == 0)
    {
        // SAFETY: this operation takes one integer.
        let result = unsafe { libc::prctl(libc::PR_CAPBSET_DROP, capability, 0, 0, 0) };
        match checked(result.into()) {
            Err(Errno::INVAL) if capability > 0 => break,
            other => other?,
        };
    }
    Ok(())
}

/// Drops every other capability for good.
pub fn keep_only(wanted: CapabilitySet) -> Result<()> {
    let kept = wanted & thread::capabilities(None)?.permitted;
    let sets =
        CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() };
    thread::set_capabilities(None, sets).context("cannot drop the capabilities")
}

/// Once the session's mounts are made.
pub fn restrict_supervisor() -> Result<()> {
    thread::set_thread_res_uid(NOBODYS_UID, None, NOBODYS_UID)
        .context("cannot put the supervisor beyond the session's signals")?;
    keep_only(SUPERVISOR)
}

/// Runs `work` for a supervisor under a uid that no account has, and hardly any other session. The
/// kernel lets each user have 128 inotify instances, and root's are the whole machine's.
pub fn with_own_quota<T: Send>(
    work: impl FnOnce() -> rustix::io::Result<T> + Send,
) -> rustix::io::Result<T> {
    let mut random = [0; 2];
    rustix::rand::getrandom(&mut random, GetRandomFlags::empty())?;
    let own = Uid::from_raw(NOBODYS_UID.as_raw() + 1 + u32::from(u16::from_ne_bytes(random)));
    // On a thread, which need not get its uid back.
    let result = std::thread::scope(|scope| {
        let work = || thread::set_thread_res_uid(own, own, own).and_then(|()| work());
        let thread = std::thread::Builder::new().spawn_scoped(scope, work);
        thread.ok().and_then(|thread| thread.join().ok()).unwrap_or(Err(Errno::AGAIN))
    });
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable).and(result)
}

/// Before it accepts the first caller.
pub fn seal_supervisor() -> Result<()> {
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    seccomp::install(&seccomp::helpers::supervisor()?).context("cannot install the syscall filter")
}

/// Once its command has been forked. It then only passes signals on and reaps.
pub fn restrict_monitor() -> Result<()> {
    // Its effective uid stays 0, since a process with no uid 0 loses CAP_KILL too.
    let no_group = Gid::from_raw(NOBODYS_UID.as_raw());
    thread::set_thread_groups(&[])?;
    thread::set_thread_res_gid(no_group, no_group, no_group)?;
    // It finds what to kill in /proc, whose mode an agent with uid 0 can change.
    keep_only(CapabilitySet::KILL | CapabilitySet::DAC_OVERRIDE)?;
    seal(seccomp::helpers::monitor()?)
}

/// Before it reads the first packet.
pub fn restrict_resolver() -> Result<()> {
    become_nobody()?;
    seal(seccomp::helpers::resolver()?)
}

/// Likewise.
pub fn restrict_gateway() -> Result<()> {
    become_nobody()?;
    seal(seccomp::helpers::gateway()?)
}

fn become_nobody() -> Result<()> {
    // The log is the one file that it can write.
    let most = Some(
        log_file::MAX_BYTES
            .min(rustix::process::getrlimit(Resource::Fsize).maximum.unwrap_or(u64::MAX)),
    );
    rustix::process::setrlimit(Resource::Fsize, Rlimit { current: most, maximum: most })?;
    let no_group = Gid::from_raw(NOBODYS_UID.as_raw());
    thread::set_thread_groups(&[])?;
    thread::set_thread_res_gid(no_group, no_group, no_group)?;
    thread::set_thread_res_uid(NOBODYS_UID, NOBODYS_UID, NOBODYS_UID)?;
    keep_only(CapabilitySet::empty())
}

/// The last step, since a change of ids can make a process dumpable again.
fn seal(filter: BpfProgram) -> Result<()> {
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    seccompiler::apply_filter(&filter).context("cannot install the syscall filter")
}
