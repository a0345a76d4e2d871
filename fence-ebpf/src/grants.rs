//! What a session's resolver has said of an address.

use crate::kernel;
use crate::maps::{GRANTS, HOSTS};
use fence_common::maps::{Effect, Grant, GrantKey};
use fence_common::sockets::Peer;

/// The grant for this port of the address, or else for all its ports.
#[inline(always)]
pub fn for_peer(session: u64, peer: &Peer) -> Option<&'static Grant> {
    let mut key = GrantKey { session, peer: *peer.endpoint(), padding: [0; 6] };
    let now = kernel::now();
    if let Some(grant) = find(&key).filter(|grant| grant.expires > now) {
        return Some(grant);
    }
    key.peer.port = [0; 2];
    find(&key).filter(|grant| grant.expires > now)
}

#[inline(never)]
pub fn effect_on(session: u64, peer: &Peer) -> Effect {
    for_peer(session, peer).map_or(Effect::NAMES, |grant| grant.effect)
}

#[inline(always)]
pub fn find(key: &GrantKey) -> Option<&'static Grant> {
    HOSTS.get(key).or_else(|| GRANTS.get(key))
}
