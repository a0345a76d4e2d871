//! `fence-daemon supervise`: `fence-sandbox`'s supervisor, with `fence-gateway`'s resolver.

use fence_common::maps::Effect;
use fence_gateway::{Reporter, Resolver, System};
use fence_sandbox::{Messenger, NameServer};
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::time::Duration;

/// It never returns, and fails unless the process has one thread.
pub fn main() -> i32 {
    fence_sandbox::main(|spec| {
        let reporter = Box::new(KernelReporter(Messenger(spec.key)));
        let resolver = Resolver::open(spec.bound.host_rules(), spec.resolver, reporter)?;
        Ok(Box::new(SessionResolver(resolver, spec.resolver)))
    })
}

/// `fence-daemon sidecar`, likewise.
pub fn sidecar() -> i32 {
    fence_sandbox::sidecar::main(|key, bound, settings| {
        let system = System::new(&settings.resolv_conf, &settings.hosts, settings.upstream);
        let reporter = Box::new(KernelReporter(Messenger(key)));
        Ok(Box::new(SessionResolver(
            Resolver::with_system(bound.host_rules(), system, reporter)?,
            settings.upstream,
        )))
    })
}

/// With the server that takes the place of the host's.
struct SessionResolver(Resolver, Option<SocketAddr>);

impl NameServer for SessionResolver {
    fn port(&self) -> u16 {
        self.0.port()
    }

    fn sockets(&self) -> Vec<BorrowedFd<'_>> {
        self.0.sockets().collect()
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

struct KernelReporter(Messenger);

impl Reporter for KernelReporter {
    fn lookup(&self, name: &str, asker: SocketAddr, errno: i32) {
        self.0.lookup(name, asker, errno);
    }

    fn grant(&self, name: &str, peer: SocketAddr, effect: Effect, seconds: u32) {
        self.0.grant(name, peer, effect, seconds);
    }

    fn forget(&self, peer: SocketAddr) {
        self.0.forget(peer);
    }
}
