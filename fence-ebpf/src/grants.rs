//! What a session's resolver has said of an address, even if `GRANTS` has evicted it.

use crate::kernel;
use crate::maps::{EFFECTS, GRANTS};
use crate::overflows;
use fence_common::maps::{Effect, FullTable, GrantKey};
use fence_common::sockets::Peer;

/// The effect of the grant for this port of the address, or else for all its ports.
#[inline(never)]
pub fn effect_on(session: u64, peer: &Peer) -> Effect {
    let mut key = GrantKey { session, peer: *peer.endpoint(), padding: [0; 6] };
    let now = kernel::now();
    if let Some(effect) = effect_of(&key, now) {
        return effect;
    }
    key.peer.port = [0; 2];
    effect_of(&key, now).unwrap_or(Effect::NAMES)
}

#[inline(always)]
fn effect_of(key: &GrantKey, now: u64) -> Option<Effect> {
    if let Some(grant) = GRANTS.get(key).filter(|grant| grant.expires > now) {
        return Some(grant.effect);
    }
    let effect = EFFECTS.get(key).filter(|evicted| evicted.expires > now)?.effect;
    // Without the host's name, the daemon cannot tell which rules the act falls under.
    overflows::count(key.session, FullTable::Grants);
    Some(effect)
}
