//! A session's own view of the file system, in which the links of a call's string are resolved.

use fence_model::Time;
use fence_policy::{NoSymlinks, Symlinks};
use fence_sandbox::as_user;
use fence_sandbox::spec::Account;
use rustix::fs::{
    AtFlags, Mode, OFlags, ResolveFlags, StatVfsMountFlags, StatxFlags, StatxTimestamp,
};
use rustix::io::Errno;
use std::os::fd::OwnedFd;
use std::sync::Arc;

#[derive(Default)]
pub struct Root {
    folder: Option<OwnedFd>,
    /// Keeps the mounts in place after the session's last process has gone.
    namespace: Option<Arc<OwnedFd>>,
    /// The pid whose root `folder` is. Only in an attached session can that differ by process.
    borrowed_from: Option<u32>,
    /// Set if the owner is not root, who must not learn what links lie beyond their reach.
    limited_to: Option<Account>,
}

fn of_process(pid: u32, name: &str, flags: OFlags) -> Option<OwnedFd> {
    rustix::fs::open(format!("/proc/{pid}/{name}"), flags | OFlags::CLOEXEC, Mode::empty()).ok()
}

impl Root {
    pub fn of_supervisor(pid: u32, limited_to: Option<Account>) -> Self {
        let namespace = of_process(pid, "ns/mnt", OFlags::RDONLY).map(Arc::new);
        Self {
            folder: of_process(pid, "root", OFlags::PATH),
            namespace,
            borrowed_from: None,
            limited_to,
        }
    }

    pub fn of_attached() -> Self {
        let mut root = Self { borrowed_from: Some(0), ..Self::default() };
        root.look_through(std::process::id());
        root
    }

    /// Closing the last descriptor of a mount namespace takes milliseconds, so a thread other than
    /// the pipeline holds one too.
    pub fn namespace(&self) -> Option<Arc<OwnedFd>> {
        self.namespace.clone()
    }

    pub(super) fn look_through(&mut self, pid: u32) {
        if self.borrowed_from.is_some_and(|last| last != pid) {
            self.borrowed_from = Some(pid);
            self.folder = of_process(pid, "root", OFlags::PATH).or(self.folder.take());
        }
    }

    /// Symlinks that were made after `time` are not followed.
    pub(super) fn resolve(&self, path: &[u8], follow_last: bool, time: Time) -> Vec<u8> {
        let last = if follow_last { OFlags::empty() } else { OFlags::NOFOLLOW };
        let has_no_link =
            matches!(self.open(path, last), Ok(_) | Err(Errno::NOENT | Errno::NOTDIR));
        let followed = || fence_policy::resolve(&AsOf(self, time), path, follow_last);
        let resolved = match &self.limited_to {
            _ if has_no_link && !path.starts_with(b"/proc/") => None,
            Some(user) => as_user(user.uid, user.gid, &user.groups, followed).ok(),
            None => Some(followed()),
        };
        resolved.unwrap_or_else(|| fence_policy::resolve(&NoSymlinks, path, follow_last))
    }

    /// Fails with `ELOOP` at any link.
    fn open(&self, path: &[u8], flags: OFlags) -> Result<OwnedFd, Errno> {
        let (flags, root) = (flags | OFlags::PATH | OFlags::CLOEXEC, self.folder.as_ref());
        let within = ResolveFlags::IN_ROOT | ResolveFlags::NO_SYMLINKS;
        rustix::fs::openat2(root.ok_or(Errno::BADF)?, path, flags, Mode::empty(), within)
    }

    /// The file, or else the nearest folder above it that exists; and which of the two it is.
    pub(super) fn nearest(&self, path: &[u8]) -> Option<(OwnedFd, bool)> {
        let folders = memchr::memrchr_iter(b'/', path).map(|slash| &path[..slash.max(1)]);
        let mut places = std::iter::once(path).chain(folders).enumerate();
        places.find_map(|(up, place)| Some((self.open(place, OFlags::NOFOLLOW).ok()?, up == 0)))
    }

    pub(super) fn is_read_only(&self, path: &[u8]) -> bool {
        let mount = self.nearest(path).and_then(|(file, _)| rustix::fs::fstatvfs(file).ok());
        mount.is_some_and(|mount| mount.f_flag.contains(StatVfsMountFlags::RDONLY))
    }

    /// Whether what is at `path` now accounts for an `EACCES` at `time`, with no link between.
    pub(super) fn may_have_denied(&self, path: &[u8], uid: u32, writes: bool, time: Time) -> bool {
        let Some((file, is_itself)) = self.nearest(path) else { return false };
        let wanted = StatxFlags::BASIC_STATS | StatxFlags::BTIME;
        let Ok(found) = rustix::fs::statx(file, "", AtFlags::EMPTY_PATH, wanted) else {
            return false;
        };
        if is_itself {
            return instant(found.stx_btime) <= time;
        }
        let rights = if found.stx_uid == uid { found.stx_mode >> 6 } else { found.stx_mode };
        let needed = if writes { 0o3 } else { 0o1 };
        rights & needed != needed
    }
}

fn instant(stamp: StatxTimestamp) -> Time {
    Time(stamp.tv_sec.saturating_mul(1_000_000_000).saturating_add(stamp.tv_nsec.into()))
}

struct AsOf<'a>(&'a Root, Time);

impl Symlinks for AsOf<'_> {
    fn read_link(&self, path: &[u8]) -> Option<Vec<u8>> {
        let Self(root, time) = *self;
        if let Some(below) = path.strip_prefix(b"/proc/") {
            // The process may be gone, but a session has only one root.
            let is_root = below.ends_with(b"/root") && !below.starts_with(b"sys/");
            return is_root.then(|| b"/".to_vec());
        }
        // This call is quick but follows symlinks in the folders, so only a failure is trusted.
        rustix::fs::readlinkat(root.folder.as_ref()?, &path[1..], Vec::new()).ok()?;
        let link = root.open(path, OFlags::NOFOLLOW).ok()?;
        let found = rustix::fs::statx(&link, "", AtFlags::EMPTY_PATH, StatxFlags::BTIME).ok()?;
        // A link from the future is one that was made before the clock was set back.
        let born = instant(found.stx_btime);
        let target = rustix::fs::readlinkat(&link, "", Vec::new()).ok()?.into_bytes();
        (born <= time || born > Time::now()).then_some(target)
    }
}
