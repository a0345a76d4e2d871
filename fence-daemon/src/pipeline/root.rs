//! A session's own view of the file system, in which the links of a call's string are resolved.

use fence_model::Time;
use fence_sandbox::as_user;
use fence_sandbox::spec::Account;
use rustix::fs::{
    AtFlags, FileType, Mode, OFlags, ResolveFlags, StatVfsMountFlags, StatxFlags, StatxTimestamp,
};
use rustix::io::Errno;
use rustix::time::ClockId::RealtimeCoarse;
use rustix::time::clock_getres;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

#[derive(Default)]
pub struct Root {
    folder: Option<OwnedFd>,
    /// Keeps the mounts in place after the session's last process has gone.
    namespace: Option<Arc<OwnedFd>>,
    /// The pid whose root `folder` is. Only in an attached session can that differ by process.
    borrowed_from: Option<u32>,
    /// Set if the owner is not root, who must not learn what links lie beyond their reach.
    limited_to: Option<Account>,
    is_stand_in: bool,
    /// It finds nothing meanwhile.
    pub(super) is_hurried: bool,
    lookups: AtomicU32,
}

pub(super) enum Seen {
    Link {
        text: Vec<u8>,
        /// It may have been made or moved after the time that was asked about.
        is_fresh: bool,
    },
    Folder,
    Other,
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
            limited_to,
            ..Self::default()
        }
    }

    pub fn of_attached() -> Self {
        let mut root = Self { borrowed_from: Some(0), ..Self::default() };
        root.look_through(std::process::id());
        root
    }

    /// Finds nothing, for a session whose file system does not answer.
    pub(super) fn stand_in() -> Self {
        Self { is_stand_in: true, ..Self::default() }
    }

    pub(super) fn is_stand_in(&self) -> bool {
        self.is_stand_in
    }

    pub(super) fn is_blind(&self) -> bool {
        self.is_stand_in || self.is_hurried
    }

    /// How often it has asked the file system since the last call.
    pub(super) fn take_lookups(&mut self) -> u32 {
        std::mem::take(self.lookups.get_mut())
    }

    /// Closing the last descriptor of a mount namespace takes milliseconds, so a thread other than
    /// the pipeline holds one too.
    pub fn namespace(&self) -> Option<Arc<OwnedFd>> {
        self.namespace.clone()
    }

    /// Takes a container's view, and keeps it for the records that are read after its end.
    pub(crate) fn move_into(&mut self, pid: u32) {
        if self.borrowed_from.is_some() {
            self.borrowed_from = Some(0);
            self.look_through(pid);
            self.namespace = of_process(pid, "ns/mnt", OFlags::RDONLY).map(Arc::new);
        }
    }

    /// A process that is gone is taken to have had the last one's root.
    pub(super) fn look_through(&mut self, pid: u32) {
        if self.borrowed_from.is_some_and(|last| last != pid) {
            self.borrowed_from = Some(pid);
            self.folder = of_process(pid, "root", OFlags::PATH).or(self.folder.take());
        }
    }

    /// Runs `work` with no more access to files than the session's owner has. `None` if it cannot.
    pub(super) fn as_owner<T>(&self, work: impl FnOnce() -> T) -> Option<T> {
        match &self.limited_to {
            Some(user) => as_user(user.uid, user.gid, &user.groups, work).ok(),
            None => Some(work()),
        }
    }

    /// Whether a call would now meet no symlink in `path`.
    pub(super) fn has_no_link(&self, path: &[u8], follows: bool, may_be_missing: bool) -> bool {
        let folder = memchr::memrchr(b'/', path).map_or(path, |slash| &path[..=slash]);
        match self.open(if follows { path } else { folder }, OFlags::empty()) {
            // The processes that a call went through may be gone.
            _ if path.starts_with(b"/proc/") => false,
            Ok(_) => true,
            Err(error) => may_be_missing && matches!(error, Errno::NOENT | Errno::NOTDIR),
        }
    }

    /// What is at `path`, in whose folders there must be no symlink.
    pub(super) fn entry(&self, path: &[u8], time: Time) -> Result<Seen, Errno> {
        let entry = self.open(path, OFlags::NOFOLLOW)?;
        let wanted = StatxFlags::TYPE | StatxFlags::CTIME;
        let found = rustix::fs::statx(&entry, "", AtFlags::EMPTY_PATH, wanted)?;
        Ok(match FileType::from_raw_mode(found.stx_mode.into()) {
            FileType::Directory => Seen::Folder,
            FileType::Symlink => {
                let text = rustix::fs::readlinkat(&entry, "", Vec::new())?.into_bytes();
                // A file's times lag by up to a tick. One from the future is from before the clock
                // was set back.
                let (changed, tick) = (instant(found.stx_ctime), clock_getres(RealtimeCoarse));
                let is_fresh = changed.0 + 2 * tick.tv_nsec >= time.0 && changed <= Time::now();
                Seen::Link { text, is_fresh }
            }
            _ => Seen::Other,
        })
    }

    /// Fails with `ELOOP` at any link.
    fn open(&self, path: &[u8], flags: OFlags) -> Result<OwnedFd, Errno> {
        let root = self.folder.as_ref().filter(|_| !self.is_blind());
        self.lookups.fetch_add(root.is_some().into(), Relaxed);
        let flags = flags | OFlags::PATH | OFlags::CLOEXEC;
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
