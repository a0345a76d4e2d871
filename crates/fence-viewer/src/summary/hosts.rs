//! The addresses and names that a session contacted, listened on or was refused.

use super::budget::{Budget, clip};
use fence_model::{Event, Kind, Outcome, Verdict};
use serde::{Serialize, Serializer};
use std::collections::BTreeMap;

/// Once for violations and once for the rest, so that neither crowds out the other.
const MAX_BYTES: usize = 100_000;

#[derive(Serialize)]
pub struct Hosts {
    #[serde(serialize_with = "as_list")]
    peers: BTreeMap<Peer, u64>,
    /// Calls to peers for which there was no room.
    left_out: u64,
    #[serde(skip)]
    budgets: [Budget; 2],
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
struct Peer {
    kind: Kind,
    host: Option<String>,
    target: String,
    verdict: Verdict,
    outcome: Outcome,
    own: bool,
}

fn as_list<S: Serializer>(peers: &BTreeMap<Peer, u64>, to: S) -> Result<S::Ok, S::Error> {
    to.collect_seq(peers)
}

impl Default for Hosts {
    fn default() -> Self {
        let budgets = [Budget::new(MAX_BYTES), Budget::new(MAX_BYTES)];
        Self { peers: BTreeMap::new(), left_out: 0, budgets }
    }
}

impl Hosts {
    pub fn add(&mut self, event: &Event) {
        let peer = Peer {
            kind: event.kind,
            host: event.details().host.as_deref().map(clip),
            target: clip(&event.target),
            verdict: event.verdict,
            outcome: event.outcome,
            own: event.details().own,
        };
        let budget = &mut self.budgets[usize::from(event.is_violation())];
        if self.peers.contains_key(&peer) || budget.admits(&peer) {
            super::tally(self.peers.entry(peer).or_default(), event);
        } else {
            super::tally(&mut self.left_out, event);
        }
    }
}
