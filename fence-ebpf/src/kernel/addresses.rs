//! The addresses of a network namespace's devices.

use super::{OFFSETS, Sock, read};
use crate::verifier::repeat;
use fence_common::sockets::Peer;

/// Devices and addresses together. Any after these are not found.
const MAX_STEPS: u32 = 4096;

impl Sock {
    /// Whether a device in this socket's namespace has the peer's address. `state` must be in a map.
    #[inline(never)]
    pub fn is_beside(self, peer: &Peer, state: &mut [u64; 8]) -> bool {
        let [head, device, address, end, is_found, ..] = state;
        *head = read::<u64>(self.0 + offset!(sock_network)) + offset!(network_devices);
        (*device, *address, *end, *is_found) = (*head, 0, 0, 0);
        repeat(MAX_STEPS, |_| {
            let at = *address;
            if at == *end {
                *device = read(*device);
                let own = device.wrapping_sub(offset!(device_list));
                (*address, *end) = addresses_of(own, peer.is_v4());
                return *device != *head;
            }
            let is_it = if peer.is_v4() {
                *address = read(at + offset!(address4_next));
                read::<u32>(at + offset!(address4)) == peer.words[3]
            } else {
                *address = read(at);
                let own = at.wrapping_sub(offset!(address6_list)) + offset!(address6);
                let half = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
                read::<u64>(own) == half(peer.words[0], peer.words[1])
                    && read::<u64>(own + 8) == half(peer.words[2], peer.words[3])
            };
            *is_found = is_it.into();
            !is_it
        });
        *is_found != 0
    }
}

/// The first link of a device's list, and the one that ends it.
#[inline(always)]
fn addresses_of(device: u64, is_v4: bool) -> (u64, u64) {
    match read::<u64>(device + if is_v4 { offset!(device_ip4) } else { offset!(device_ip6) }) {
        0 => (0, 0),
        own if is_v4 => (read(own + offset!(ip4_addresses)), 0),
        own => (read(own + offset!(ip6_addresses)), own + offset!(ip6_addresses)),
    }
}
