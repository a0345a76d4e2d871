//! How a gateway reads the kernel's table of where connections were bound.
//!
//! One thread does nothing else, so that it alone needs real-time priority.

use bytemuck::{Zeroable, bytes_of, bytes_of_mut};
use fence_common::gateway::OriginKey;
use fence_common::sockets::Connection;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;

/// The scheduling policies that a thread may return to from real-time priority.
pub const ORDINARY_POLICIES: [i32; 3] = [libc::SCHED_OTHER, libc::SCHED_BATCH, libc::SCHED_IDLE];
pub(crate) const BPF_MAP_LOOKUP_ELEM: i32 = 1;
const BPF_MAP_GET_FD_BY_ID: i32 = 14;
const BPF_F_RDONLY: u32 = 1 << 3;

/// Asks the [`Reader`]. Over a socket, since a channel would have that spin while it waits.
pub struct Origins(UnixStream);

pub struct Reader {
    map: OwnedFd,
    questions: UnixStream,
}

/// `map` is the table's id.
pub fn open(map: u32) -> io::Result<(Origins, Reader)> {
    let attributes = [map, 0, BPF_F_RDONLY];
    // SAFETY: the attributes hold no address.
    let opened = unsafe {
        libc::syscall(libc::SYS_bpf, BPF_MAP_GET_FD_BY_ID, &attributes, size_of_val(&attributes))
    };
    if opened < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the kernel has just opened it for us.
    let map = unsafe { OwnedFd::from_raw_fd(opened as i32) };
    let (asker, questions) = UnixStream::pair()?;
    Ok((Origins(asker), Reader { map, questions }))
}

impl Origins {
    pub fn get(&mut self, key: &OriginKey) -> io::Result<Option<Connection>> {
        let (mut is_found, mut found) = ([0], Connection::zeroed());
        self.0.write_all(bytes_of(key))?;
        self.0.read_exact(&mut is_found)?;
        self.0.read_exact(bytes_of_mut(&mut found))?;
        Ok((is_found == [1]).then_some(found))
    }

    pub fn descriptor(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

impl Reader {
    pub fn descriptors(&self) -> [RawFd; 2] {
        [self.map.as_raw_fd(), self.questions.as_raw_fd()]
    }

    /// The thread inherits the caller's priority.
    pub fn start(mut self) -> io::Result<()> {
        let answer_all = move || while self.answer().is_ok() {};
        std::thread::Builder::new().spawn(answer_all).map(drop)
    }

    fn answer(&mut self) -> io::Result<()> {
        let (mut key, mut found) = (OriginKey::zeroed(), Connection::zeroed());
        self.questions.read_exact(bytes_of_mut(&mut key))?;
        let attributes =
            [self.map.as_raw_fd() as u64, &raw const key as u64, &raw mut found as u64, 0];
        // SAFETY: the daemon has checked that the map's keys and values have these sizes.
        let result = unsafe {
            libc::syscall(libc::SYS_bpf, BPF_MAP_LOOKUP_ELEM, &attributes, size_of_val(&attributes))
        };
        self.questions.write_all(&[&[u8::from(result == 0)], bytes_of(&found)].concat())
    }
}
