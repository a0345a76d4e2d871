//! What a session's earlier records say about its later sockets and lookups.

use std::collections::VecDeque;
use std::net::SocketAddr;

const MAX_REMEMBERED: usize = 256;

#[derive(Default)]
pub struct RecentPeers {
    pub own_sockets: VecDeque<Vec<u8>>,
    /// Binds that were violations and yet succeeded, by pid.
    pub flagged_binds: VecDeque<(u32, SocketAddr)>,
    /// The pid, the time and the name.
    pub lookups: VecDeque<(u32, u64, String)>,
}

pub fn remember<T>(recent: &mut VecDeque<T>, item: T) {
    recent.truncate(MAX_REMEMBERED - 1);
    recent.push_front(item);
}
