//! Noticing when a denied path appears, or is replaced or removed and so loses its mask.

use rustc_hash::FxHashMap;
use rustix::event::epoll;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::{self, Errno};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use std::ffi::OsStr;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// Closing an inotify descriptor takes the kernel milliseconds, so a short session never has one.
const FIRST_REFRESH: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };
/// For when the host has run out of inotify instances or watches.
const RETRY_PAUSE: Timespec = Timespec { tv_sec: 2, tv_nsec: 0 };
const MAX_WATCHES: usize = 1024;
const EVENTS_PER_TURN: usize = 1024;

pub struct MaskWatcher {
    epoll: OwnedFd,
    timer: OwnedFd,
    inotify: Option<OwnedFd>,
    folders: FxHashMap<i32, PathBuf>,
}

impl MaskWatcher {
    pub fn new() -> io::Result<Self> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let watch = Self {
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            timer: rustix::time::timerfd_create(TimerfdClockId::Monotonic, flags)?,
            inotify: None,
            folders: FxHashMap::default(),
        };
        watch.listen_to(&watch.timer)?;
        watch.refresh_soon();
        Ok(watch)
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    fn listen_to(&self, source: &OwnedFd) -> io::Result<()> {
        epoll::add(&self.epoll, source, epoll::EventData::new_u64(0), epoll::EventFlags::IN)
    }

    fn refresh_after(&self, delay: Timespec) {
        let once = Itimerspec { it_interval: Timespec::default(), it_value: delay };
        rustix::time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once)
            .expect("the timer is ours, and the delay is valid");
    }

    /// Whether the masks need another look. It never waits. `matters` is told whether the name is new.
    pub fn needs_refresh(&mut self, matters: impl Fn(&Path, bool) -> bool) -> bool {
        let mut needs_refresh = io::read(&self.timer, &mut [0; 8]).is_ok();
        let Some(inotify) = &self.inotify else { return needs_refresh };
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut reader = inotify::Reader::new(inotify, &mut buffer);
        let mut count = 0;
        while (count < EVENTS_PER_TURN || !reader.is_buffer_empty())
            && let Ok(event) = reader.next()
        {
            count += 1;
            if event.events().contains(ReadFlags::IGNORED) {
                self.folders.remove(&event.wd());
            }
            needs_refresh = needs_refresh
                || match self.folders.get(&event.wd()).zip(event.file_name()) {
                    Some((folder, name)) => {
                        let is_new =
                            event.events().intersects(ReadFlags::CREATE | ReadFlags::MOVED_TO);
                        matters(&folder.join(OsStr::from_bytes(name.to_bytes())), is_new)
                    }
                    None => event.events().contains(ReadFlags::QUEUE_OVERFLOW),
                };
        }
        needs_refresh
    }

    /// For folders that were found after the last [`Self::follow`].
    pub fn refresh_soon(&self) {
        self.refresh_after(FIRST_REFRESH);
    }

    /// If the folders cannot be watched, it looks again after a pause.
    pub fn follow(&mut self, folders: Vec<&Path>) -> io::Result<()> {
        self.add_watches(folders).inspect_err(|_| self.refresh_after(RETRY_PAUSE))
    }

    fn add_watches(&mut self, folders: Vec<&Path>) -> io::Result<()> {
        let inotify = match &self.inotify {
            Some(inotify) => inotify,
            None => {
                let flags = CreateFlags::CLOEXEC | CreateFlags::NONBLOCK;
                let inotify = crate::privileges::with_own_quota(|| inotify::init(flags))?;
                self.listen_to(&inotify)?;
                self.inotify.insert(inotify)
            }
        };
        let flags = WatchFlags::CREATE
            | WatchFlags::MOVED_TO
            | WatchFlags::DELETE
            | WatchFlags::MOVED_FROM
            | WatchFlags::ONLYDIR
            | WatchFlags::DONT_FOLLOW;
        for folder in folders.into_iter().take(MAX_WATCHES) {
            match inotify::add_watch(inotify, folder, flags) {
                Ok(number) => drop(self.folders.insert(number, folder.to_owned())),
                // There is no folder that the session could enter.
                Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::ACCESS) => {}
                Err(Errno::NAMETOOLONG) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}
