//! The resolver's process. What it answers is `fence-gateway`'s business, which this crate must
//! not depend on.

use crate::host_handles::HostHandles;
use crate::spec::Spec;
use crate::{privileges, process};
use anyhow::Result;
use rustix::process::Pid;
use std::io;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

/// The resolver's status if it failed before it read a packet. Another would fail the same way.
pub(crate) const CANNOT_START: i32 = 2;

/// Runs as root before the session has mounts of its own, so that it can read the host's files.
pub type OpenNameServer = fn(&Spec) -> io::Result<Box<dyn NameServer>>;

pub trait NameServer: Sync {
    /// 0 if it has no socket.
    fn port(&self) -> u16;

    /// When one turns readable, it is time to serve.
    fn sockets(&self) -> Vec<BorrowedFd<'_>>;

    /// Every descriptor that it owns.
    fn descriptors(&self) -> Vec<BorrowedFd<'_>>;

    /// Runs in the supervisor before each command and after each grant. It must start no thread.
    fn before_command(&self);

    /// Runs in the supervisor, with the host's `resolv.conf` and `hosts` as they have become.
    fn take_settings(&mut self, settings: &[String; 2]);

    /// Runs in the supervisor, and returns once the process that serves has recorded all that was
    /// sent to it before.
    fn await_earlier_lookups(&self, patience: Duration) -> io::Result<()>;

    /// Runs in a process of its own, with no privilege, no file and a syscall filter.
    fn serve(&self) -> io::Result<()>;
}

/// The host's `resolv.conf` and `hosts`, which a VPN or DHCP may change at any time.
pub(crate) struct HostSettings {
    known: [String; 2],
    pub next_look: Instant,
}

impl HostSettings {
    const PAUSE: Duration = Duration::from_secs(1);

    pub fn new(host: &HostHandles) -> Self {
        Self {
            known: host.name_settings().unwrap_or_default(),
            next_look: Instant::now() + Self::PAUSE,
        }
    }

    pub fn changed(&mut self, host: &HostHandles) -> Option<[String; 2]> {
        (self.next_look <= Instant::now())
            .then(|| self.next_look = Instant::now() + Self::PAUSE)?;
        self.known = host.name_settings().ok().filter(|now| *now != self.known)?;
        Some(self.known.clone())
    }
}

/// # Safety
/// As for [`process::fork`].
pub(crate) unsafe fn spawn(server: &dyn NameServer) -> io::Result<Pid> {
    // SAFETY: the caller has one thread.
    if let Some(pid) = unsafe { process::fork() }? {
        return Ok(pid);
    }
    let prepare = || -> Result<()> {
        // SAFETY: the child uses nothing else of the supervisor's, and exits without dropping it.
        unsafe { process::close_all_but(&server.descriptors()) }?;
        rustix::thread::set_name(c"fence-resolver")?;
        privileges::restrict_resolver()
    };
    if let Err(error) = prepare() {
        log::error!("the resolver cannot give up its privileges: {error:#}");
        process::exit(CANNOT_START);
    }
    if let Err(error) = server.serve() {
        log::warn!("the resolver cannot answer lookups: {error}");
    }
    process::exit(1)
}
