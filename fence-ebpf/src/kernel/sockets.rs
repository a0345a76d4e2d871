//! Sockets.

use super::{AF_INET6, Cgroup, OFFSETS, Path, Pid, Sock, read};
use fence_common::automaton::Endpoint;

impl Sock {
    /// From the address of a `struct socket`.
    #[inline(always)]
    pub fn of_socket(socket: u64) -> Self {
        Self(read(socket + offset!(socket_sock)))
    }

    #[inline(always)]
    pub fn has_unix_address(self) -> bool {
        read::<u64>(self.0 + offset!(unix_address)) != 0
    }

    #[inline(always)]
    pub fn family(self) -> u16 {
        read(self.0 + offset!(sock_family))
    }

    #[inline(always)]
    pub fn is_listening(self) -> bool {
        const TCP_LISTEN: u8 = 10;
        read::<u8>(self.0 + offset!(sock_state)) == TCP_LISTEN
    }

    /// The address that an IP socket is bound to.
    #[inline(always)]
    pub fn local(self) -> Endpoint {
        let port = read::<u16>(self.0 + offset!(sock_port)).to_be_bytes();
        if self.family() == AF_INET6 {
            return Endpoint { address: read(self.0 + offset!(sock_address6)), port };
        }
        let [a, b, c, d]: [u8; 4] = read(self.0 + offset!(sock_address4));
        Endpoint { address: [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, a, b, c, d], port }
    }

    #[inline(always)]
    pub fn has_cookie(self) -> bool {
        read::<u64>(self.0 + offset!(sock_cookie)) != 0
    }

    /// The process that listened, for a connected unix stream; else 0.
    #[inline(always)]
    pub fn peer_pid(self) -> Pid {
        Pid(read(self.0 + offset!(sock_peer_pid)))
    }

    #[inline(always)]
    pub fn cgroup(self) -> Cgroup {
        Cgroup(read(self.0 + offset!(sock_cgroup)))
    }

    #[inline(always)]
    pub fn unix_peer(self) -> Self {
        Self(read(self.0 + offset!(unix_peer)))
    }

    /// Its dentry is 0 for an abstract socket.
    #[inline(always)]
    pub fn unix_path(self) -> Path {
        read(self.0 + offset!(unix_path))
    }

    /// The address and length of its `sockaddr_un`.
    #[inline(always)]
    pub fn unix_address(self) -> (u64, u32) {
        let address: u64 = read(self.0 + offset!(unix_address));
        (address + offset!(unix_address_name), read(address + offset!(unix_address_length)))
    }
}
