//! Looking at files with a session's rights rather than root's.

use anyhow::{Context, Result};
use rustix::process::Gid;
use rustix::thread::{CapabilitySet, CapabilitySets};

/// Runs `work` on this thread with that user's access to files, and no capability.
pub fn as_user<T>(uid: u32, gid: u32, groups: &[u32], work: impl FnOnce() -> T) -> Result<T> {
    let (own_groups, capabilities) =
        (rustix::process::getgroups()?, rustix::thread::capabilities(None)?);
    let groups: Vec<_> = groups.iter().map(|&group| Gid::from_raw(group)).collect();
    rustix::thread::set_thread_groups(&groups).context("cannot take a user's groups")?;
    let own = Own { groups: own_groups, capabilities };
    let is_taken = set_file_ids(uid, gid);
    let none = CapabilitySets { effective: CapabilitySet::empty(), ..own.capabilities };
    rustix::thread::set_capabilities(None, none).context("cannot put capabilities aside")?;
    anyhow::ensure!(is_taken, "cannot take the rights of uid {uid}");
    Ok(work())
}

/// Gives the thread its rights back when dropped. If it cannot, the process aborts: the thread would
/// do its next job, perhaps for another user, with the wrong rights.
struct Own {
    groups: Vec<Gid>,
    capabilities: CapabilitySets,
}

impl Drop for Own {
    fn drop(&mut self) {
        let (uid, gid) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
        let is_restored = rustix::thread::set_capabilities(None, self.capabilities).is_ok()
            && set_file_ids(uid, gid)
            && rustix::thread::set_thread_groups(&self.groups).is_ok();
        if !is_restored {
            log::error!("cannot take root's rights back after acting as a user");
            std::process::abort();
        }
    }
}

/// Each call gives the id that was in force, so only a second one shows whether the first worked.
fn set_file_ids(uid: u32, gid: u32) -> bool {
    // SAFETY: it takes a plain number, and changes only this thread.
    let [_, group] = [(); 2].map(|()| unsafe { libc::setfsgid(gid) });
    // SAFETY: as above.
    let [_, user] = [(); 2].map(|()| unsafe { libc::setfsuid(uid) });
    (user as u32, group as u32) == (uid, gid)
}
