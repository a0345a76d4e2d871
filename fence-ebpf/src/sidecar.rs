//! Asking the daemon for an attached session's resolver and masks, which it can put in place only
//! once it knows the namespaces. A process that needs them sooner is stopped until they are there.

use crate::kernel::{self, Task};
use crate::maps::{DAEMON, RESOLVERS, WAITERS};
use crate::records::{Priority, Small};
use crate::session::Session;
use fence_common::attached::Network;
use fence_common::maps::SessionFlags;
use fence_common::record::Subject;

#[inline(always)]
fn network(session: u64) -> Network {
    Network { session, namespace: Task::current().network_namespace(), stopped_for: 0 }
}

/// Big-endian; 0 if the current network namespace has no resolver.
#[inline(never)]
pub fn resolver_port(session: u64) -> u32 {
    RESOLVERS.get(&network(session)).map_or(0, |resolver| resolver.port)
}

/// The current process has come in from outside, or is about to use the network.
#[inline(never)]
pub fn call(session: &mut Session, subject: Subject, may_wait: bool) {
    let (pid, network) = (kernel::pid(), network(session.key));
    let is_served = subject != Subject::PAYLOAD && RESOLVERS.get(&network).is_some();
    if !session.is(SessionFlags::HAS_SIDECARS) || is_served {
        return;
    }
    let has_daemon = DAEMON.get(0).is_some_and(|daemon| *daemon != 0);
    if may_wait && has_daemon && WAITERS.put(&pid, &network) {
        kernel::stop_current();
        // Only now may the daemon send SIGCONT.
        WAITERS.put(&pid, &Network { stopped_for: subject.0.into(), ..network });
    }
    Small::send(session, pid, subject, Priority::AtOnce, |_| {});
}

/// The cgroups that the daemon makes match no rule.
#[inline(always)]
pub fn is_daemon() -> bool {
    DAEMON.get(0).is_some_and(|daemon| *daemon == kernel::pid())
}

/// No process may be stopped for a daemon that is gone.
#[inline(always)]
pub fn on_exit(pid: u32) {
    if let Some(daemon) = DAEMON.get_ptr_mut(0) {
        // SAFETY: an array's values live as long as the map.
        if unsafe { *daemon } == pid && Task::current().final_status().is_some() {
            // SAFETY: as above.
            unsafe { *daemon = 0 };
        }
    }
}
