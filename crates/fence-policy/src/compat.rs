//! The released names of methods that have been renamed. See docs/compatibility.md.

use crate::Compiled;
use fence_common::automaton::MatchResult;
use std::net::SocketAddr;

#[doc(hidden)]
impl Compiled {
    pub fn cells(&self) -> &[u32] {
        self.dfa_table()
    }

    pub fn path_ruling(&self, path: &[u8]) -> MatchResult {
        self.match_path(path)
    }

    pub fn unix_ruling(&self, name: &[u8]) -> MatchResult {
        self.match_unix(name)
    }

    pub fn connect_ruling(&self, peer: SocketAddr) -> MatchResult {
        self.match_connect(peer)
    }

    pub fn listen_ruling(&self, address: SocketAddr) -> MatchResult {
        self.match_listen(address)
    }
}
