//! Acting as the session's user: for a moment, or for good.

use crate::privileges;
use crate::spec::Account;
use anyhow::{Context, Result};
use rustix::io;
use rustix::process::{DumpableBehavior, Gid, Uid};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

/// Runs `work` with only the user's rights over files, so that root opens nothing on a user's
/// behalf that the user could not. Only the calling thread is affected. Calls cannot be nested.
pub fn as_user<T>(account: &Account, work: impl FnOnce() -> Result<T>) -> Result<T> {
    crate::as_user(account.uid, account.gid, &account.groups, work)?
}

/// Within [`as_user`], makes one call with one of root's capabilities.
pub fn with_capability<T>(
    capability: CapabilitySet,
    call: impl FnOnce() -> io::Result<T>,
) -> io::Result<T> {
    let before = thread::capabilities(None)?;
    thread::set_capabilities(
        None,
        CapabilitySets { effective: before.effective | capability, ..before },
    )?;
    let result = call();
    thread::set_capabilities(None, before).and(result)
}

/// Leaves the process with the user's ids and no other capability, even as uid 0.
pub(super) fn become_user(account: &Account, kept: CapabilitySet) -> Result<()> {
    let (uid, gid) = (Uid::from_raw(account.uid), Gid::from_raw(account.gid));
    thread::set_thread_groups(&groups(account))
        .and_then(|()| thread::set_thread_res_gid(gid, gid, gid))
        .and_then(|()| thread::set_thread_res_uid(uid, uid, uid))
        .with_context(|| format!("cannot become the user {}", account.name))?;
    // It still holds the supervisor's memory, and `fs.suid_dumpable` may have opened that.
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    privileges::keep_only(kept)
}

fn groups(account: &Account) -> Vec<Gid> {
    account.groups.iter().map(|&group| Gid::from_raw(group)).collect()
}

/// The user and group to give a file to.
pub fn owner(account: &Account) -> (Option<Uid>, Option<Gid>) {
    (Some(Uid::from_raw(account.uid)), Some(Gid::from_raw(account.gid)))
}
