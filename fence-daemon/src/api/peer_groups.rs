//! The groups that a caller on the unix socket really has.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

/// Its supplementary groups when it connected.
#[derive(Clone, Default)]
pub struct PeerGroups(pub Arc<[u32]>);

impl PeerGroups {
    pub fn of(socket: impl AsFd) -> io::Result<Self> {
        let (socket, mut groups) = (socket.as_fd().as_raw_fd(), Vec::<u32>::new());
        loop {
            let mut size = size_of_val(&*groups) as libc::socklen_t;
            let buffer = groups.as_mut_ptr().cast();
            // SAFETY: the buffer has the size that is passed.
            let result = unsafe {
                libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERGROUPS, buffer, &mut size)
            };
            let error = io::Error::last_os_error();
            // With ERANGE, the kernel gives the size that it needs.
            groups.resize(size as usize / size_of::<u32>(), 0);
            match result {
                0 => return Ok(Self(groups.into())),
                _ if error.raw_os_error() == Some(libc::ERANGE) => {}
                _ => return Err(error),
            }
        }
    }
}
