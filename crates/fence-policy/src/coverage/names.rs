//! A denied host name is refused at its lookup, so a program that knows the address goes round it.

use super::Assessment;
use crate::{Bound, BoundRule, Peer, PeerPattern};
use fence_model::Coverage::{Detected, Prevented};
use fence_model::Mode;
use std::net::{Ipv4Addr, SocketAddr};

const METADATA: Ipv4Addr = Ipv4Addr::new(169, 254, 169, 254);
/// Names whose provider fixes their address, so that a rule can deny that too.
const FIXED: [(&str, Ipv4Addr); 5] = [
    ("instance-data", METADATA),
    ("metadata.google.internal", METADATA),
    ("metadata.goog", METADATA),
    ("api.metadata.cloud.ibm.com", METADATA),
    ("metadata.tencentyun.com", Ipv4Addr::new(169, 254, 0, 23)),
];

/// The host names among `denied` whose addresses it is not known to deny as well.
fn by_name_alone(denied: &[PeerPattern]) -> impl Iterator<Item = &PeerPattern> {
    let closes = |entry: &PeerPattern, name: &PeerPattern| {
        let is_its_address = |&(fixed, address): &(&str, Ipv4Addr)| {
            matches!(&name.peer, Peer::Host(host) if host == fixed)
                && entry.matches_address(SocketAddr::from((address, name.port.unwrap_or(0))))
        };
        (entry.port.is_none() || entry.port == name.port)
            && (entry.peer == Peer::Any || FIXED.iter().any(is_its_address))
    };
    let addresses: Vec<_> = denied.iter().filter(|entry| !entry.is_name()).collect();
    let is_open = move |name: &&PeerPattern| !addresses.iter().any(|entry| closes(entry, name));
    denied.iter().filter(|entry| entry.is_name()).filter(is_open)
}

fn share_port(one: &PeerPattern, other: &PeerPattern) -> bool {
    one.port.is_none_or(|port| other.has_port(port))
}

/// A denied host name, and an allowed address or range that may be that host's.
pub fn reachable_by_address<'a>(
    denied: &'a [PeerPattern],
    allowed: &'a [PeerPattern],
) -> Option<(&'a PeerPattern, &'a PeerPattern)> {
    let addresses: Vec<_> = allowed.iter().filter(|entry| !entry.is_name()).collect();
    by_name_alone(denied)
        .find_map(|name| Some((name, *addresses.iter().find(|entry| share_port(name, entry))?)))
}

pub fn needs_resolver(rule: &BoundRule) -> bool {
    by_name_alone(&rule.connect).next().is_some()
}

pub fn assess(bound: &Bound, rule: &BoundRule, all: &mut Assessment) {
    let unseen = "a program that knows the host's address is neither stopped nor reported under \
                  this rule. Deny the addresses too.";
    let first = by_name_alone(&rule.connect).next();
    if let Some(name) = first.filter(|_| bound.mode == Mode::Audit) {
        let text = format!("`{name}` is matched at its lookup. In audit mode, {unseen}");
        all.qualify(&rule.id, Detected, text);
    } else if let Some((name, open)) = reachable_by_address(&rule.connect, &bound.connect) {
        let held = if rule.stops(bound.mode) { "refused" } else { "recorded" };
        let text = format!("A lookup of `{name}` is {held}. But `{open}` is allowed, so {unseen}");
        all.qualify(&rule.id, Detected, text);
    } else if let Some(name) =
        first.filter(|name| bound.connect.iter().any(|entry| share_port(name, entry)))
    {
        let text = format!("`{name}` can be reached at an address that an allowed name shares.");
        all.qualify(&rule.id, Prevented, text);
    }
}
