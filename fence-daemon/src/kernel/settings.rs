//! Reading a file of the kernel's own file systems, which need not be mounted.

use rustix::fs::{Mode, OFlags};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

const READ: OFlags = OFlags::RDONLY.union(OFlags::CLOEXEC);

pub fn in_tracefs(name: &str) -> io::Result<String> {
    read("tracefs", "/sys/kernel/tracing", name)
}

pub fn in_securityfs(name: &str) -> io::Result<String> {
    read("securityfs", "/sys/kernel/security", name)
}

fn read(file_system: &str, usual_place: &str, name: &str) -> io::Result<String> {
    let file = rustix::fs::open(format!("{usual_place}/{name}"), READ, Mode::empty())
        .or_else(|_| rustix::fs::openat(own_mount(file_system)?, name, READ, Mode::empty()))?;
    io::read_to_string(File::from(file))
}

/// It is attached nowhere, and goes with its descriptor.
fn own_mount(file_system: &str) -> rustix::io::Result<OwnedFd> {
    let context = rustix::mount::fsopen(file_system, FsOpenFlags::FSOPEN_CLOEXEC)?;
    rustix::mount::fsconfig_create(context.as_fd())?;
    let (flags, read_only) = (FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::MOUNT_ATTR_RDONLY);
    rustix::mount::fsmount(context, flags, read_only)
}
