//! What a session's resolver has said of an address.
//!
//! Once a session's policy is amended, only the name counts, and the kernel judges that itself.

use crate::kernel;
use crate::maps::{GRANTS, HOSTS};
use crate::stage::Stage;
use fence_common::maps::{Effect, Grant, GrantKey};
use fence_common::sockets::Peer;

/// The grant for this port of the address, or else for all its ports.
#[inline(always)]
pub fn for_peer(session: u64, stage: Stage, peer: &Peer) -> Option<&'static Grant> {
    let mut key = GrantKey { session, peer: *peer.endpoint(), padding: [0; 6] };
    let now = kernel::now();
    let own = find(&key).filter(|grant| grant.expires > now);
    let still_counts =
        |grant| !stage.is_amended() || effect(grant, stage, peer.port) != Effect::NAMES;
    if own.is_some_and(still_counts) {
        return own;
    }
    key.peer.port = [0; 2];
    find(&key).filter(|grant| grant.expires > now).or(own)
}

#[inline(always)]
pub fn effect(grant: &Grant, stage: Stage, port: u32) -> Effect {
    if stage.is_amended() { stage.effect_on(&grant.name, port) } else { grant.effect }
}

#[inline(never)]
pub fn effect_on(session: u64, stage: Stage, peer: &Peer) -> Effect {
    for_peer(session, stage, peer).map_or(Effect::NAMES, |grant| effect(grant, stage, peer.port))
}

#[inline(always)]
pub fn find(key: &GrantKey) -> Option<&'static Grant> {
    HOSTS.get(key).or_else(|| GRANTS.get(key))
}
