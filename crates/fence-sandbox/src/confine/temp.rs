//! The session's temp folders. They are in memory, and share one file system so as to share one bound.

use super::mounts::{self, NO_DEVICES};
use crate::spec::Spec;
use anyhow::{Context, Result};
use rustix::fs::{AtFlags, CWD, Mode, OFlags};
use std::os::fd::OwnedFd;

/// By default a session may fill this part of the machine's memory.
const PARTS: u64 = 4;
/// An empty file takes about a quarter of this in the kernel, which `size` does not count.
const BYTES_FOR_A_FILE: u64 = 4096;
/// Enough for the mount points of a staged folder.
const SPARE_FILES: u64 = 8192;

pub struct TempSpace {
    root: OwnedFd,
    folders: u32,
}

pub fn bounded_tmpfs(spec: &Spec, options: &[(&str, &str)]) -> Result<OwnedFd> {
    let machine = rustix::system::sysinfo();
    let bytes = spec.temp_bytes.unwrap_or(machine.totalram * u64::from(machine.mem_unit) / PARTS);
    let (size, files) = (bytes.to_string(), (bytes / BYTES_FOR_A_FILE + SPARE_FILES).to_string());
    mounts::create(
        "tmpfs",
        &[options, &[("size", &size), ("nr_inodes", &files)]].concat(),
        NO_DEVICES,
    )
}

impl TempSpace {
    /// Before Linux 6.15 only an attached mount can be cloned. The session's `/dev` will cover it.
    pub fn mount(spec: &Spec) -> Result<Self> {
        let root = bounded_tmpfs(spec, &[("mode", "0700")])?;
        let attach = || mounts::attach(&root, mounts::open_at(CWD, "/dev", OFlags::PATH)?);
        attach().context("cannot mount the temp folders' file system")?;
        Ok(Self { root, folders: 0 })
    }

    /// A mount of a new folder that anyone can write.
    pub fn new_folder(&mut self) -> Result<OwnedFd> {
        self.folders += 1;
        let (name, mode) = (self.folders.to_string(), Mode::from_raw_mode(0o1777));
        rustix::fs::mkdirat(&self.root, &name, mode)?;
        rustix::fs::chmodat(&self.root, &name, mode, AtFlags::empty())?;
        Ok(mounts::clone_one(&self.root, &name)?)
    }
}
