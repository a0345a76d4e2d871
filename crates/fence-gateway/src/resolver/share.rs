//! Keeping a session's grants within its share of the kernel's table.

use fence_common::maps::MAX_GRANTS_OF_A_SESSION;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::SocketAddr;
use std::time::Instant;

/// The grants that the kernel holds.
#[derive(Default)]
pub struct Share {
    /// The number of each one's last renewal, and its end.
    all: HashMap<SocketAddr, (u64, Instant)>,
    by_renewal: BTreeMap<u64, SocketAddr>,
    by_end: BTreeSet<(Instant, SocketAddr)>,
    renewals: u64,
}

impl Share {
    /// Gives the grants that must go: those that have ended, and past the share the oldest.
    pub fn add(&mut self, peer: SocketAddr, now: Instant, end: Instant) -> Vec<SocketAddr> {
        let end = self.remove(peer).map_or(end, |earlier| earlier.max(end));
        self.renewals += 1;
        self.all.insert(peer, (self.renewals, end));
        self.by_renewal.insert(self.renewals, peer);
        self.by_end.insert((end, peer));
        std::iter::from_fn(|| {
            let ended = self.by_end.first().filter(|(end, _)| *end < now).map(|(_, peer)| peer);
            let is_over = self.all.len() > MAX_GRANTS_OF_A_SESSION as usize;
            let peer = *ended.or_else(|| self.by_renewal.values().next().filter(|_| is_over))?;
            self.remove(peer);
            Some(peer)
        })
        .collect()
    }

    fn remove(&mut self, peer: SocketAddr) -> Option<Instant> {
        let (renewal, end) = self.all.remove(&peer)?;
        self.by_renewal.remove(&renewal);
        self.by_end.remove(&(end, peer));
        Some(end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::net::Ipv4Addr;
    use std::time::Duration;

    #[test]
    fn ended_grants_go_at_once_and_the_oldest_only_past_the_share() {
        let (mut share, start) = (Share::default(), Instant::now());
        let peer = |number: u32| SocketAddr::from((Ipv4Addr::from(number), 443));
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut add = |number, now, end| share.add(peer(number), at(now), at(end));
        assert!(add(0, 0, 900).is_empty() && add(1, 0, 10).is_empty() && add(0, 0, 5).is_empty());
        assert_eq!(add(2, 11, 900), [peer(1)], "a shorter renewal does not shorten a grant");
        assert!((3..=MAX_GRANTS_OF_A_SESSION).all(|number| add(number, 11, 900).is_empty()));
        assert!(add(0, 11, 900).is_empty());
        assert_eq!(add(1, 11, 12), [peer(2)]);
    }
}
