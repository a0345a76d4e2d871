//! The coverage of an attached session, whose processes fence has not started.

use super::{Assessment, has_paths, has_sockets, names};
use crate::builtin::{
    DEFAULT_CONNECT, DEFAULT_LISTEN, DEFAULT_READ, DEFAULT_WRITE, FOREIGN_ABI, RAW_SOCKETS,
};
use crate::{Bound, BoundRule};
use fence_model::Coverage::{Detected, Killed, Prevented};
use fence_model::Mode;

const FILES: &str = "In a container, mounts refuse the forbidden paths that were there when fence \
    first saw it. Elsewhere a process that opens a forbidden file is killed, but the call is not \
    undone: the file may be made or emptied. Other changes, such as unlink, mkdir, chmod and some \
    renames, are only recorded.";
const SOCKETS: &str = "A process that connects to a forbidden unix socket is killed, but a \
    datagram to one is only recorded. Forbidden addresses are refused.";
const EARLIER: &str = "Connections and servers from before the attach carry on unseen.";
const PACKETS: &str = "Raw IP sockets are refused. A process that opens a packet socket is killed.";
const EARLIER_DATAGRAMS: &str =
    "A unix datagram is judged even on a socket that was connected before the attach.";
const OPEN_FILES: &str = "A file that was open before the attach can still be read and written.";
const SYSCALLS: &str = "The session has no filter of fence's, so these calls are only recorded. A \
    process that may mount or chroot can give a forbidden file an allowed name.";
const EXCUSES: &str = "The session can write the system's folders, so it can give a program a name \
    that `quiet_for` excuses. The act is then recorded as quiet, and is no violation.";
const AS_IT_CAME: &str = "The session keeps its own variables and accounts: `env`, \
    `hide_accounts`, `sudo` and `redact` do not apply.";
const NO_SCRATCH: &str = "fence cannot throw an attached session's writes away, so its scratch trees \
    are only readable.";

/// What a session has beyond the programs that every attached one has.
#[derive(Clone, Copy, Default)]
pub struct Attached<'a> {
    pub has_lsm: bool,
    /// For a container that has fence's syscall filter: the calls that it refuses by name.
    pub filtered: Option<&'a [String]>,
}

pub fn assess_attached(bound: &Bound, attached: Attached) -> Assessment {
    let Attached { has_lsm, filtered } = attached;
    let mut all = Assessment::at_best(bound);
    let is_enforcing = bound.mode != Mode::Audit;
    if is_enforcing && has_lsm {
        all.note_gaps_of_lsm();
        all.qualify(DEFAULT_CONNECT, Prevented, EARLIER_DATAGRAMS);
        all.qualify(DEFAULT_READ, Prevented, OPEN_FILES);
        all.qualify(DEFAULT_WRITE, Prevented, OPEN_FILES);
    } else if is_enforcing {
        if !bound.writes_everything() {
            all.limit(DEFAULT_READ, Killed);
            all.qualify(DEFAULT_WRITE, Detected, FILES);
        }
        if !bound.any_unix {
            all.qualify(DEFAULT_CONNECT, Detected, SOCKETS);
        }
    }
    all.qualify(DEFAULT_READ, Prevented, AS_IT_CAME);
    if bound.lacks_scratch {
        all.qualify(DEFAULT_WRITE, Prevented, NO_SCRATCH);
    }
    all.limit(FOREIGN_ABI, if is_enforcing { Killed } else { Detected });
    // Nothing has run in a container that gets the filter.
    let is_late = filtered.is_none();
    if is_late {
        all.qualify(DEFAULT_CONNECT, Prevented, EARLIER);
        all.qualify(DEFAULT_LISTEN, Prevented, EARLIER);
        all.qualify(RAW_SOCKETS, Killed, PACKETS);
    }
    for rule in &bound.denies {
        let stops = rule.stops(bound.mode);
        let limits = [
            (stops && !has_lsm && has_paths(rule), Detected, FILES),
            (stops && !has_lsm && has_sockets(rule), Detected, SOCKETS),
            (is_late && (rule.has_network() || rule.has_hosts()), Prevented, EARLIER),
            (bound.writes_everything() && !rule.quiet_for.is_empty(), Prevented, EXCUSES),
            (stops && !is_filtered(rule, filtered), Detected, SYSCALLS),
        ];
        for (_, held, text) in limits.into_iter().filter(|&(applies, ..)| applies) {
            all.qualify(&rule.id, held, text);
        }
        names::assess(bound, rule, &mut all);
    }
    all.limit_fallbacks(bound);
    all
}

fn is_filtered(rule: &BoundRule, filtered: Option<&[String]>) -> bool {
    rule.syscalls.iter().all(|name| filtered.unwrap_or_default().contains(name))
}

/// What a session loses when one of its network namespaces can have no resolver.
pub fn without_resolver(bound: &Bound, why: &str) -> Assessment {
    let text = format!("The session has no resolver, so no host name is allowed or denied: {why}");
    let mut all = Assessment::default();
    all.qualify(DEFAULT_CONNECT, Prevented, &text);
    for rule in bound.denies.iter().filter(|rule| names::needs_resolver(rule)) {
        all.qualify(&rule.id, Detected, &text);
    }
    all
}

impl Bound {
    /// Whether a session needs to see its lookups in order to hold or record its rules.
    pub fn names_hosts(&self) -> bool {
        self.connect.iter().any(|entry| !matches!(entry.peer, crate::Peer::Range { .. }))
            || self.denies.iter().any(names::needs_resolver)
    }
}
