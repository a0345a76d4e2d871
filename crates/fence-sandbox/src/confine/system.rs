//! The session's `/dev`, `/run` and `/proc`, and the kernel's other file systems.

use super::mounts::{self, Mount, NO_DEVICES, NO_EXEC, READ_ONLY};
use super::stubs::{self, Stubs};
use crate::spec::Spec;
use crate::tool_env;
use anyhow::{Context, Result};
use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

const DEVICES: [(&str, u32, u32); 6] = [
    ("null", 1, 3),
    ("zero", 1, 5),
    ("full", 1, 7),
    ("random", 1, 8),
    ("urandom", 1, 9),
    ("tty", 5, 0),
];

const DEVICE_LINKS: [(&str, &str); 5] = [
    ("ptmx", "pts/ptmx"),
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
];

/// These show the host's processes, or hold the programs and maps that enforce the rules.
const HIDDEN_FILE_SYSTEMS: [&str; 2] = ["proc", "bpf"];

/// uid 0 needs no capability to change the kernel's settings through these.
const SETTINGS_FILE_SYSTEMS: &[&str] = &[
    "sysfs",
    "cgroup",
    "cgroup2",
    "tracefs",
    "debugfs",
    "securityfs",
    "configfs",
    "binfmt_misc",
    "efivarfs",
    "pstore",
    "fusectl",
    "selinuxfs",
    "resctrl",
    "devtmpfs",
    "devpts",
    "mqueue",
];

/// What every session may open for writing.
pub fn open_paths() -> impl Iterator<Item = PathBuf> {
    let devices = DEVICES.iter().map(|(name, ..)| Path::new("/dev").join(name));
    devices.chain(["/dev/pts", "/proc"].map(PathBuf::from))
}

/// Whether the session's `/dev` has its own `path`, in place of the host's.
pub fn is_own_device(path: &Path) -> bool {
    let names =
        DEVICES.iter().map(|(name, ..)| name).chain(DEVICE_LINKS.iter().map(|(name, _)| name));
    names.chain(&["pts"]).any(|name| path.starts_with(Path::new("/dev").join(name)))
}

pub fn new_dev(spec: &Spec) -> Result<OwnedFd> {
    let dev = mounts::create("tmpfs", &[("mode", "0755")], NO_EXEC)?;
    for (name, major, minor) in DEVICES {
        let (mode, number) = (Mode::from_raw_mode(0o666), rustix::fs::makedev(major, minor));
        rustix::fs::mknodat(&dev, name, FileType::CharacterDevice, mode, number)
            .and_then(|()| rustix::fs::chmodat(&dev, name, mode, AtFlags::empty()))
            .with_context(|| format!("cannot make /dev/{name}"))?;
    }
    for (name, target) in DEVICE_LINKS {
        rustix::fs::symlinkat(target, &dev, name)?;
    }
    for name in ["pts", "shm"] {
        rustix::fs::mkdirat(&dev, name, Mode::from_raw_mode(0o755))?;
    }
    if let Some(name) = tool_env::gemini_defaults(spec).and_then(Path::file_name) {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::CLOEXEC;
        let file = rustix::fs::openat(&dev, name, flags, Mode::from_raw_mode(0o444))?;
        rustix::io::write(file, tool_env::GEMINI_DEFAULTS.as_bytes())?;
    }
    Ok(dev)
}

pub fn new_terminals() -> Result<OwnedFd> {
    mounts::create("devpts", &[("ptmxmode", "0666"), ("mode", "0620")], NO_EXEC)
}

/// An empty `/run`, but for the links through which some systems find their programs.
pub fn new_run(spec: &Spec) -> Result<OwnedFd> {
    let run = super::temp::bounded_tmpfs(spec, &[("mode", "0755")])?;
    if spec.bound.is_scratch(b"/run") {
        stubs::make_node(&run, "lock", FileType::Directory, Mode::from_raw_mode(0o1777))?;
    }
    for (name, kind) in mounts::list(CWD, "/run")? {
        if kind == FileType::Symlink
            && name != "lock"
            && let Ok(target) = std::fs::read_link(Path::new("/run").join(&name))
        {
            rustix::fs::symlinkat(target, &run, name)?;
        }
    }
    Ok(run)
}

/// Mounts a `/proc` for the caller's PID namespace, and lists its entries that are not processes.
///
/// uid 0 owns those entries, and even a change of their mode would be seen by the host.
pub fn mount_proc(for_root: bool) -> Result<Vec<PathBuf>> {
    let mount = || -> Result<_> {
        let proc = mounts::create("proc", &[], NO_DEVICES | NO_EXEC)?;
        mounts::attach(&proc, mounts::open_at(CWD, "/proc", OFlags::PATH)?)?;
        // A bind mount takes its source's flags, so each entry costs one call.
        if for_root {
            mounts::restrict_one(&proc, READ_ONLY)?;
        }
        let mut shared = Vec::new();
        for (name, kind) in mounts::list(&proc, ".")? {
            if kind == FileType::Symlink {
                continue;
            }
            let path = Path::new("/proc").join(&name);
            if for_root {
                rustix::mount::mount_bind(&path, &path)?;
            }
            if !name.as_encoded_bytes()[0].is_ascii_digit() {
                shared.push(path);
            }
        }
        mounts::allow_writing(&proc)?;
        Ok(shared)
    };
    mount().context("cannot mount the session's /proc")
}

pub fn is_kernels(mount: &Mount) -> bool {
    HIDDEN_FILE_SYSTEMS.iter().chain(SETTINGS_FILE_SYSTEMS).any(|name| *name == mount.file_system)
}

/// Closes the kernel's file systems wherever the host has them mounted, as in a chroot.
pub fn cover_kernel_mounts(host_mounts: &[Mount], stubs: &Stubs) -> Result<()> {
    for mount in host_mounts.iter().filter(|mount| is_kernels(mount)) {
        let Mount { path, file_system } = mount;
        if path.starts_with("/proc") || path.starts_with("/dev") {
            continue;
        }
        let Some(handle) = mounts::find(path)? else { continue };
        cover(mount, &handle, stubs)
            .with_context(|| format!("cannot close the {file_system} at {}", path.display()))?;
    }
    Ok(())
}

fn cover(mount: &Mount, handle: &OwnedFd, stubs: &Stubs) -> Result<()> {
    let attempt = |handle: &OwnedFd| match HIDDEN_FILE_SYSTEMS.contains(&&*mount.file_system) {
        true => stubs.hide(handle),
        false if mounts::is_read_only(handle)? => Ok(()),
        false => mounts::attach(mounts::read_only_clone(handle)?, handle),
    };
    if attempt(handle).is_ok() {
        return Ok(());
    }
    // The host may have just unmounted it, as when a container ends, or then removed its folder.
    match mounts::find(&mount.path)? {
        Some(now) if mounts::is_mount_root(&now)? => Ok(attempt(&now)?),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rustix::mount::{MountPropagationFlags, UnmountFlags};

    #[test]
    fn a_mount_that_the_host_takes_away_meanwhile_is_no_failure() {
        let test = || {
            let own = rustix::thread::UnshareFlags::NEWNS | rustix::thread::UnshareFlags::FS;
            // SAFETY: the descriptor table stays shared.
            unsafe { rustix::thread::unshare_unsafe(own) }.unwrap();
            let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
            rustix::mount::mount_change("/", private).unwrap();
            let (stubs, path) = (Stubs::mount().unwrap(), Path::new("/dev/place"));
            let find = || mounts::find(path).unwrap().unwrap();
            for file_system in ["bpf", "mqueue"] {
                let mount = Mount { path: path.into(), file_system: file_system.into() };
                std::fs::create_dir(path).unwrap();
                let folder = find();
                mounts::attach(mounts::create(file_system, &[], NO_EXEC).unwrap(), &folder)
                    .unwrap();
                let root = find();
                rustix::mount::unmount(path, UnmountFlags::DETACH).unwrap();
                assert!(stubs.hide(&root).is_err());
                cover(&mount, &root, &stubs).unwrap();
                std::fs::remove_dir(path).unwrap();
                cover(&mount, &root, &stubs).unwrap();
                cover(&mount, &folder, &stubs).unwrap();
            }
        };
        std::thread::spawn(test).join().unwrap();
    }
}
