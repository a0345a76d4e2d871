//! `fence-daemon supervise`: `fence-sandbox`'s supervisor, with `fence-gateway`'s resolver.

use fence_common::maps::Effect;
use fence_gateway::{Reporter, Resolver, System};
use fence_policy::{Bound, History, HostRules, PeerPattern};
use fence_sandbox::grant_log::{self, GrantLog};
use fence_sandbox::{Messenger, NameServer, OpenNameServer, fork_server};
use parking_lot::Mutex;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

/// It never returns, and fails unless the process has one thread.
pub fn main() -> i32 {
    let open: OpenNameServer = |spec| {
        let reporter = KernelReporter::open(spec.key, &spec.bound, &spec.folder)?;
        let log = reporter.log.clone();
        let resolver = Resolver::open(spec.bound.host_rules(), spec.resolver, reporter)?;
        Ok(Box::new(SessionResolver(resolver, spec.resolver, log)))
    };
    match std::env::args_os().nth(2) {
        Some(flag) if flag == fork_server::FLAG => fork_server::main(open),
        _ => fence_sandbox::main(open),
    }
}

/// `fence-daemon sidecar`, likewise.
pub fn sidecar() -> i32 {
    fence_sandbox::sidecar::main(|job, bound, settings| {
        let system = System::new(&settings.resolv_conf, &settings.hosts, settings.upstream);
        let reporter = KernelReporter::open(job.key, bound, &job.folder)?;
        let log = reporter.log.clone();
        let resolver = Resolver::with_system(bound.host_rules(), system, reporter)?;
        Ok(Box::new(SessionResolver(resolver, settings.upstream, log)))
    })
}

/// With the server that takes the place of the host's, and the file of the session's grants.
struct SessionResolver(Resolver, Option<SocketAddr>, Option<Arc<std::fs::File>>);

impl NameServer for SessionResolver {
    fn port(&self) -> u16 {
        self.0.port()
    }

    fn sockets(&self) -> Vec<BorrowedFd<'_>> {
        self.0.sockets().collect()
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        self.0.sockets().chain(self.2.as_ref().map(AsFd::as_fd)).collect()
    }

    fn before_command(&self) {
        self.0.grant_listed_hosts();
    }

    fn take_settings(&mut self, [resolv_conf, hosts]: &[String; 2]) {
        self.0.set_system(System::new(resolv_conf, hosts, self.1));
    }

    fn await_earlier_lookups(&self, patience: Duration) -> std::io::Result<()> {
        self.0.await_earlier_lookups(patience)
    }

    fn serve(&self) -> std::io::Result<()> {
        self.0.serve()
    }
}

struct KernelReporter {
    messenger: Messenger,
    base: Bound,
    gated: Vec<PeerPattern>,
    log: Option<Arc<std::fs::File>>,
    grants: Mutex<Grants>,
}

struct Grants {
    log: Option<GrantLog>,
    history: History,
    /// Of the rules that were last given. `None` while the log cannot be read.
    generation: Option<u32>,
}

impl KernelReporter {
    fn open(key: u64, bound: &Bound, folder: &Path) -> io::Result<Box<Self>> {
        let log = GrantLog::open(folder, false)?;
        Ok(Box::new(Self {
            messenger: Messenger(key),
            base: bound.for_names(),
            gated: bound.gated_hosts(),
            log: log.as_ref().map(GrantLog::file),
            grants: Grants { log, history: History::default(), generation: Some(0) }.into(),
        }))
    }
}

impl Reporter for KernelReporter {
    fn new_rules(&self) -> Option<HostRules> {
        let Grants { log, history, generation } = &mut *self.grants.lock();
        if let Err(error) = log.as_mut()?.read_into(history) {
            generation.take()?;
            log::error!("no name is allowed while the grants cannot be read: {error}");
            return Some(Bound::default().host_rules());
        }
        let now = history.generation_at(grant_log::now());
        (generation.replace(now) != Some(now)).then(|| {
            let mut rules =
                self.base.amended(history.in_force(now).iter().map(|it| &**it)).host_rules();
            rules.gated.clone_from(&self.gated);
            rules
        })
    }

    fn mark_direct(&self, address: IpAddr, seconds: Option<u32>) {
        self.messenger.mark_direct(address, seconds);
    }

    fn lookup(&self, name: &str, asker: SocketAddr, errno: i32) {
        let generation = self.grants.lock().generation;
        self.messenger.lookup(name, asker, errno, generation.unwrap_or(0));
    }

    fn grant(&self, name: &str, peer: SocketAddr, effect: Effect, seconds: u32) {
        self.messenger.grant(name, peer, effect, seconds);
    }

    fn forget(&self, peer: SocketAddr) {
        self.messenger.forget(peer);
    }
}
