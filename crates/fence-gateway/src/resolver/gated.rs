//! Which addresses belong to the gateway's hosts. Another name that shares one must not be a way round.

use super::system::System;
use super::upstream;
use fence_policy::{HostRules, Peer};
use hickory_proto::rr::{Name, RecordType};
use parking_lot::Mutex;
use std::collections::HashSet;
use std::net::IpAddr;
use std::time::{Duration, Instant};

const FRESH_FOR: Duration = Duration::from_secs(30);
/// A name server that does not answer holds up other lookups.
const RETRY_AFTER: Duration = Duration::from_secs(600);
const MAX_ADDRESSES: usize = 4096;

#[derive(Default)]
pub struct GatedAddresses {
    known: Mutex<HashSet<IpAddr>>,
    /// Until when the last lookups count, and whether all of them were answered.
    looked_up: Mutex<Option<(Instant, bool)>>,
}

/// `None` if no name server answers. It blocks.
pub fn addresses_of(system: &System, name: &str) -> Option<Vec<IpAddr>> {
    let listed = system.listed(name);
    if !listed.is_empty() {
        return Some(listed);
    }
    let name = Name::from_ascii(format!("{name}.")).ok()?;
    let answers =
        [RecordType::A, RecordType::AAAA].map(|kind| upstream::ask(&system.servers, &name, kind));
    let records = answers.iter().flatten().flat_map(|reply| &reply.answers);
    answers[0].is_some().then(|| records.filter_map(|record| record.data.ip_addr()).collect())
}

impl GatedAddresses {
    /// True if it is new.
    pub fn add(&self, address: IpAddr) -> bool {
        let mut known = self.known.lock();
        known.len() >= MAX_ADDRESSES || known.insert(address.to_canonical())
    }

    /// Whether it is certain to be none of theirs. It may block on lookups, and gives `found` each
    /// address that those add.
    pub fn lacks(
        &self,
        address: IpAddr,
        rules: &HostRules,
        system: &System,
        found: impl Fn(IpAddr),
    ) -> bool {
        let mut looked_up = self.looked_up.lock();
        if looked_up.is_none_or(|(until, _)| until < Instant::now()) {
            let mut is_whole = true;
            for host in &rules.gated {
                let listed = system.hosts.iter().filter(|(name, _)| host.matches_name(name));
                let addresses = match &host.peer {
                    Peer::Range { address, .. } => {
                        Some(vec![IpAddr::from(*address).to_canonical()])
                    }
                    Peer::Host(name) if rules.decide(name).forward => addresses_of(system, name),
                    _ => Some(listed.map(|&(_, address)| address).collect()),
                };
                is_whole &= addresses.is_some();
                addresses.into_iter().flatten().filter(|&it| self.add(it)).for_each(&found);
            }
            *looked_up =
                Some((Instant::now() + if is_whole { FRESH_FOR } else { RETRY_AFTER }, is_whole));
        }
        let known = self.known.lock();
        looked_up.is_some_and(|(_, is_whole)| is_whole)
            && known.len() < MAX_ADDRESSES
            && !known.contains(&address.to_canonical())
    }
}
