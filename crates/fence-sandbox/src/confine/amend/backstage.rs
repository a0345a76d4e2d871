//! Mounts that no path of the session leads to, since they are among the [stubs](super::super::stubs).

use crate::confine::mounts::{self, from_root};
use crate::confine::stubs::Stubs;
use crate::confine::user::as_user;
use crate::spec::Account;
use anyhow::{Context, Result};
use rustix::fs::{Mode, OFlags};
use rustix::io::{self, Errno};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

#[derive(Default)]
pub struct Backstage {
    has_host: bool,
}

impl Backstage {
    /// Attaches or moves a mount there. Each has a place of its own, so `..` leads to no other.
    pub fn put(stubs: &Stubs, tree: impl AsFd) -> io::Result<()> {
        let (_, place) = stubs.add(mounts::kind(&tree)?, Mode::empty())?;
        mounts::attach(tree, place)
    }

    /// What the user would find at `path` in `host`, a copy of the host's mounts. It can be cloned,
    /// which before Linux 6.15 takes an attached mount.
    pub fn find(
        &mut self,
        (stubs, host): (&Stubs, &OwnedFd),
        account: &Account,
        path: &Path,
    ) -> Result<Option<OwnedFd>> {
        if !self.has_host {
            Self::put(stubs, host).context("cannot reach the host's mounts")?;
            self.has_host = true;
        }
        as_user(account, || match mounts::open_at(host, from_root(path), OFlags::PATH) {
            Err(Errno::NOENT) => Ok(None),
            found => found.map(Some).with_context(|| format!("cannot look up {}", path.display())),
        })
    }
}
