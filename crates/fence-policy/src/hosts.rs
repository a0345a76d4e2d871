//! The rules on host names, which a session's resolver applies.

use super::bound::{Bound, BoundRule};
use super::pattern::{Peer, PeerPattern};
use fence_model::Mode;
use serde::{Deserialize, Serialize};

const ALL_PORTS: u16 = 0;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostRules {
    /// A name that nothing allows is still looked up.
    audit: bool,
    allowed: Vec<PeerPattern>,
    /// The rules that stop something, with only their `connect` entries and exceptions.
    denies: Vec<BoundRule>,
    /// The hosts of the session's gateway.
    #[serde(default)]
    pub gated: Vec<PeerPattern>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HostDecision {
    /// The lookup may go upstream.
    pub forward: bool,
    /// The ports that the name opens on its addresses; 0 is all of them.
    pub ports: Vec<u16>,
    /// The ports that stay closed even so; 0 is all of them.
    pub denied_ports: Vec<u16>,
}

impl Bound {
    pub fn host_rules(&self) -> HostRules {
        let denies = self.denies.iter().filter(|r| r.stops(self.mode) && !r.connect.is_empty());
        let denies = denies.map(|rule| BoundRule {
            connect: rule.connect.clone(),
            except_peers: rule.except_peers.clone(),
            ..BoundRule::default()
        });
        let is_for_names = |pattern: &&PeerPattern| !matches!(pattern.peer, Peer::Range { .. });
        HostRules {
            audit: self.mode == Mode::Audit,
            allowed: self.connect.iter().filter(is_for_names).cloned().collect(),
            denies: denies.collect(),
            gated: self.gated_hosts(),
        }
    }
}

impl BoundRule {
    /// Whether it denies `name` on every port, and so its lookup.
    pub fn names_lookup(&self, name: &str) -> bool {
        let lifts = |pattern: &PeerPattern| match pattern.peer {
            // An excepted address may be the one that the name leads to.
            Peer::Range { .. } => !self.connect.iter().any(|p| p.is_name() && p.matches_name(name)),
            _ => pattern.matches_name(name),
        };
        ports(&self.connect, name).any(|port| port == ALL_PORTS)
            && !self.except_peers.iter().any(lifts)
    }

    /// Whether it denies this port by the host's name. `*` is matched as an address instead.
    pub fn names_host(&self, name: &str, port: u16) -> bool {
        let covers = |pattern: &PeerPattern| pattern.matches_name(name) && pattern.has_port(port);
        self.connect.iter().any(|pattern| pattern.is_name() && covers(pattern))
            && !self.except_peers.iter().any(covers)
    }
}

impl HostRules {
    pub fn decide(&self, name: &str) -> HostDecision {
        if self.denies.iter().any(|rule| rule.names_lookup(name)) {
            return HostDecision { denied_ports: vec![ALL_PORTS], ..HostDecision::default() };
        }
        let is_denied = |&port: &u16| self.denies.iter().any(|rule| rule.names_host(name, port));
        let mut allowed: Vec<u16> = ports(&self.allowed, name).collect();
        let forward = self.audit || !allowed.is_empty();
        let named = self.denies.iter().flat_map(|rule| ports(&rule.connect, name));
        let denied = named.chain(allowed.clone()).filter(|&port| port != ALL_PORTS);
        let denied_ports = sorted(denied.filter(is_denied).collect());
        if allowed.contains(&ALL_PORTS) {
            allowed = match is_denied(&ALL_PORTS) {
                true => self.denies.iter().flat_map(|r| ports(&r.except_peers, name)).collect(),
                false => vec![ALL_PORTS],
            };
        }
        allowed.retain(|port| !is_denied(port));
        HostDecision { forward, ports: sorted(allowed), denied_ports }
    }
}

fn ports<'a>(patterns: &'a [PeerPattern], name: &'a str) -> impl Iterator<Item = u16> + 'a {
    let matching = patterns.iter().filter(move |pattern| pattern.matches_name(name));
    matching.map(|pattern| pattern.port.unwrap_or(ALL_PORTS))
}

fn sorted(mut ports: Vec<u16>) -> Vec<u16> {
    ports.sort_unstable();
    ports.dedup();
    ports
}
