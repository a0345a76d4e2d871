//! Taking hold of a process's stderr, without ever waiting for its file system.

use rustix::fs::{AtFlags, CWD, FileType, Statx, StatxFlags};
use rustix::net::AddressFamily;
use rustix::net::sockopt::socket_domain;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags};
use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// By name and magic number. On others, such as procfs, a write by root can do more than one by the
/// agent.
pub const PLAIN_FILE_SYSTEMS: [(&str, u32); 7] = [
    ("ext2", 0xef53),
    ("ext3", 0xef53),
    ("ext4", 0xef53),
    ("tmpfs", 0x0102_1994),
    ("xfs", 0x5846_5342),
    ("btrfs", 0x9123_683e),
    ("overlay", 0x794c_7630),
];

/// A device's two numbers, and an inode.
pub type Identity = (u32, u32, u64);

/// While this many threads wait to close a file, only pipes are taken.
const MAX_CLOSING: usize = 64;
static CLOSING: AtomicUsize = AtomicUsize::new(0);

/// A process's stderr, as it was when its command started. To close it never waits.
pub struct StderrHandle {
    pub pid: u32,
    pub stderr: OwnedFd,
    pub identity: Identity,
    pub cgroups: String,
}

impl StderrHandle {
    /// The process may be gone in a moment, so all that is slow comes last.
    pub fn from_process(pid: u32) -> Option<Self> {
        let process =
            rustix::process::pidfd_open(Pid::from_raw(pid as i32)?, PidfdFlags::empty()).ok()?;
        if CLOSING.load(Relaxed) >= MAX_CLOSING
            && status_for(pid).is_none_or(|it| kind(&it) != FileType::Fifo)
        {
            return None;
        }
        let stderr = rustix::process::pidfd_getfd(process, 2, PidfdGetfdFlags::empty()).ok()?;
        let mounts = File::open(format!("/proc/{pid}/mountinfo"));
        let cgroups = std::fs::read_to_string(format!("/proc/{pid}/cgroup"));
        let is_safe = |it: &Statx| match kind(it) {
            FileType::RegularFile => mounts.is_ok_and(|all| is_plain(it, all)),
            // Any other may linger.
            FileType::Socket => socket_domain(&stderr) == Ok(AddressFamily::UNIX),
            _ => true,
        };
        let Some(found) = cached_status(&stderr, "").filter(is_safe) else {
            close_elsewhere(stderr);
            return None;
        };
        Some(Self { pid, stderr, identity: identity(&found), cgroups: cgroups.ok()? })
    }
}

/// That of the process's stderr now.
pub fn identity_for(pid: u32) -> Option<Identity> {
    status_for(pid).as_ref().map(identity)
}

fn identity(found: &Statx) -> Identity {
    (found.stx_dev_major, found.stx_dev_minor, found.stx_ino)
}

fn status_for(pid: u32) -> Option<Statx> {
    cached_status(CWD, &format!("/proc/{pid}/fd/2"))
}

/// It asks no file server.
fn cached_status(base: impl AsFd, path: &str) -> Option<Statx> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    let wanted = StatxFlags::TYPE | StatxFlags::INO | StatxFlags::MNT_ID;
    rustix::fs::statx(base, path, flags, wanted).ok()
}

fn kind(found: &Statx) -> FileType {
    FileType::from_raw_mode(found.stx_mode.into())
}

/// By a process's table of mounts, since `statfs` would ask the file's server.
fn is_plain(found: &Statx, mut mountinfo: File) -> bool {
    let mut mounts = Vec::new();
    let _ = mountinfo.read_to_end(&mut mounts);
    let mounts = String::from_utf8_lossy(&mounts);
    let id = format!("{} ", found.stx_mnt_id);
    let device = format!("{}:{}", found.stx_dev_major, found.stx_dev_minor);
    let is_its = |line: &&str| line.starts_with(&id) || line.split(' ').nth(2) == Some(&device);
    let kind = mounts.lines().find(is_its).and_then(|it| it.split_once(" - ")?.1.split(' ').next());
    PLAIN_FILE_SYSTEMS.iter().any(|&(name, _)| Some(name) == kind)
}

/// It cannot be kept, since each supervisor that starts would close it too.
fn close_elsewhere(file: OwnedFd) {
    CLOSING.fetch_add(1, Relaxed);
    let close = move || {
        drop(file);
        CLOSING.fetch_sub(1, Relaxed);
    };
    if std::thread::Builder::new().name("close".into()).spawn(close).is_err() {
        CLOSING.fetch_sub(1, Relaxed);
    }
}
