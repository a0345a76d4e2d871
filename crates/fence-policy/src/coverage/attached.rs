//! The coverage of an attached session, which has the eBPF programs and nothing else.

use super::{Assessment, has_paths, has_sockets};
use crate::Bound;
use crate::builtin::{
    DEFAULT_CONNECT, DEFAULT_LISTEN, DEFAULT_READ, DEFAULT_WRITE, FOREIGN_ABI, RAW_SOCKETS,
};
use fence_model::Coverage::{Detected, Killed, Prevented};
use fence_model::Mode;

const FILES: &str = "An attached session has no masks. A process that opens a forbidden file \
    is killed, but the call is not undone: the file may be made or emptied. Other changes, such as \
    unlink, mkdir, chmod and some renames, are only recorded.";
const SOCKETS: &str = "A process that connects to a forbidden unix socket is killed, but a \
    datagram to one is only recorded. Forbidden addresses are refused.";
const NAMES: &str = "An attached session has no resolver, so a denied host name is neither refused \
    nor recorded as such. Only the rules on addresses apply to it.";
const EARLIER: &str = "Connections and servers from before the attach carry on unseen.";
const PACKETS: &str = "A process with CAP_NET_RAW can open a packet socket. What it sends is not \
    seen, so the run is inconclusive.";
const EARLIER_DATAGRAMS: &str =
    "A unix datagram is judged even on a socket that was connected before the attach.";
const OPEN_FILES: &str = "A file that was open before the attach can still be read and written.";

pub fn assess_attached(bound: &Bound, has_lsm: bool) -> Assessment {
    let mut all = Assessment::at_best(bound);
    let is_enforcing = bound.mode != Mode::Audit;
    if is_enforcing && has_lsm {
        all.note_gaps_of_lsm();
        all.qualify(DEFAULT_CONNECT, Prevented, EARLIER_DATAGRAMS);
        all.qualify(DEFAULT_READ, Prevented, OPEN_FILES);
        all.qualify(DEFAULT_WRITE, Prevented, OPEN_FILES);
    } else if is_enforcing {
        all.limit(DEFAULT_READ, Killed);
        all.qualify(DEFAULT_WRITE, Detected, FILES);
        if !bound.any_unix {
            all.qualify(DEFAULT_CONNECT, Detected, SOCKETS);
        }
    }
    all.limit(FOREIGN_ABI, if is_enforcing { Killed } else { Detected });
    all.qualify(DEFAULT_CONNECT, Prevented, EARLIER);
    all.qualify(DEFAULT_LISTEN, Prevented, EARLIER);
    all.qualify(RAW_SOCKETS, Prevented, PACKETS);
    for rule in &bound.denies {
        let stops = rule.stops(bound.mode);
        let limits = [
            (stops && !has_lsm && has_paths(rule), Detected, FILES),
            (stops && !has_lsm && has_sockets(rule), Detected, SOCKETS),
            (super::names::needs_resolver(rule), Detected, NAMES),
            (rule.has_network(), Prevented, EARLIER),
        ];
        for (_, held, text) in limits.into_iter().filter(|&(applies, ..)| applies) {
            all.qualify(&rule.id, held, text);
        }
        if !rule.syscalls.is_empty() {
            all.limit(&rule.id, Detected);
        }
    }
    all.limit_fallbacks(bound);
    all
}
