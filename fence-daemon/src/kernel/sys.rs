//! What aya does not offer: untyped access to pins and links, a program's misses, the kernel's log, and part of a map in
//! memory.

use rustix::mm::{MapFlags, ProtFlags};
use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

const BPF_MAP_DELETE_ELEM: i32 = 3;
const BPF_MAP_GET_NEXT_KEY: i32 = 4;
const BPF_OBJ_PIN: i32 = 6;
const BPF_OBJ_GET: i32 = 7;
const BPF_OBJ_GET_INFO_BY_FD: i32 = 15;
const BPF_LINK_CREATE: i32 = 28;

/// # Safety
/// Every address in `attributes` must be valid for what `command` does with it.
unsafe fn bpf<T>(command: i32, attributes: &mut T) -> io::Result<i32> {
    // SAFETY: the caller vouches for the addresses, and the size is the attributes' own.
    match unsafe { libc::syscall(libc::SYS_bpf, command, &raw mut *attributes, size_of::<T>()) } {
        -1 => Err(io::Error::last_os_error()),
        result => Ok(result as i32),
    }
}

pub fn open_pin(path: &Path) -> io::Result<OwnedFd> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: the path outlives the call.
    let descriptor = unsafe { bpf(BPF_OBJ_GET, &mut [path.as_ptr() as u64, 0]) }?;
    // SAFETY: the kernel has just opened it for us.
    Ok(unsafe { OwnedFd::from_raw_fd(descriptor) })
}

pub fn pin(object: OwnedFd, path: &Path) -> io::Result<()> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: the path outlives the call.
    unsafe { bpf(BPF_OBJ_PIN, &mut [path.as_ptr() as u64, object.as_raw_fd() as u64]) }.map(drop)
}

pub fn link_to_perf_event(program: OwnedFd, event: OwnedFd) -> io::Result<OwnedFd> {
    const BPF_PERF_EVENT: i32 = 41;
    let mut request = [program.as_raw_fd(), event.as_raw_fd(), BPF_PERF_EVENT, 0];
    // SAFETY: the request holds no address.
    let descriptor = unsafe { bpf(BPF_LINK_CREATE, &mut request) }?;
    // SAFETY: the kernel has just opened it for us.
    Ok(unsafe { OwnedFd::from_raw_fd(descriptor) })
}

/// Empties the pinned hash map, whatever its keys and values are.
pub fn clear(pin: &Path) -> anyhow::Result<()> {
    let pinned = aya::maps::MapData::from_pin(pin)?;
    let mut key = vec![0u8; pinned.info()?.key_size() as usize];
    let (map, key) = (pinned.fd().as_fd().as_raw_fd() as u64, key.as_mut_ptr() as u64);
    loop {
        // SAFETY: `key` has room for a key, and outlives the call.
        match unsafe { bpf(BPF_MAP_GET_NEXT_KEY, &mut [map, 0, key]) } {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            found => found?,
        };
        // SAFETY: as above.
        match unsafe { bpf(BPF_MAP_DELETE_ELEM, &mut [map, key]) } {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error.into()),
            _ => {}
        }
    }
}

/// How full the pinned hash map is, from 0 to 1.
pub fn fill(pin: &Path) -> anyhow::Result<f64> {
    let pinned = aya::maps::MapData::from_pin(pin)?;
    let info = pinned.info()?;
    let mut key = vec![0u8; info.key_size() as usize];
    let (map, key) = (pinned.fd().as_fd().as_raw_fd() as u64, key.as_mut_ptr() as u64);
    let mut count = 0;
    while count < info.max_entries() {
        // SAFETY: `key` has room for a key, and outlives the call.
        match unsafe {
            bpf(BPF_MAP_GET_NEXT_KEY, &mut [map, if count == 0 { 0 } else { key }, key])
        } {
            Err(error) if error.kind() == io::ErrorKind::NotFound => break,
            found => found?,
        };
        count += 1;
    }
    Ok(f64::from(count) / f64::from(info.max_entries()))
}

/// How often the kernel passed over a program because its guard on that CPU was taken.
pub fn recursion_misses(program: impl AsFd) -> io::Result<u64> {
    /// `bpf_prog_info`, up to and including `recursion_misses`.
    type Info = [u64; 27];
    #[repr(C)]
    struct Request(i32, u32, *mut Info);
    let mut info: Info = [0; _];
    let mut request = Request(program.as_fd().as_raw_fd(), size_of::<Info>() as u32, &raw mut info);
    // SAFETY: `info` is as long as the request says, and outlives the call.
    unsafe { bpf(BPF_OBJ_GET_INFO_BY_FD, &mut request) }?;
    Ok(info[26])
}

/// What is left of the kernel's log, oldest line first.
pub fn kernel_log() -> io::Result<String> {
    const READ_ALL: i32 = 3;
    let mut text = vec![0u8; 4 << 20];
    // SAFETY: the buffer has the size that is passed.
    let length = unsafe { libc::klogctl(READ_ALL, text.as_mut_ptr().cast(), text.len() as i32) };
    let length = usize::try_from(length).map_err(|_| io::Error::last_os_error())?;
    Ok(String::from_utf8_lossy(&text[..length]).into_owned())
}

/// Memory that is shared with the programs. Every mapped page counts as the daemon's own, so
/// large maps are mapped a part at a time.
pub struct Mapping {
    address: *mut u8,
    length: usize,
}

// SAFETY: the mapping belongs to no thread, and only gives out raw pointers.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// `offset` is a multiple of the page size.
    pub fn new(
        map: impl AsFd,
        offset: usize,
        length: usize,
        access: ProtFlags,
    ) -> io::Result<Self> {
        let anywhere = std::ptr::null_mut();
        // SAFETY: a new mapping at an address of the kernel's choosing disturbs nothing.
        let address = unsafe {
            rustix::mm::mmap(anywhere, length, access, MapFlags::SHARED, map, offset as u64)
        }?;
        Ok(Self { address: address.cast(), length })
    }

    /// Panics unless `length` bytes at `offset` are mapped.
    pub fn at(&self, offset: usize, length: usize) -> *mut u8 {
        assert!(offset + length <= self.length, "outside the mapping");
        self.address.wrapping_add(offset)
    }

    /// `T` is an atomic integer, since the programs change this memory too.
    pub fn atomic<T: Atomic>(&self, offset: usize) -> &T {
        assert!(offset.is_multiple_of(align_of::<T>()), "misaligned");
        // SAFETY: the place is mapped and aligned, and any bits are a value of `T`.
        unsafe { &*self.at(offset, size_of::<T>()).cast() }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: nothing borrowed from the mapping outlives it.
        let _ = unsafe { rustix::mm::munmap(self.address.cast(), self.length) };
    }
}

/// # Safety
/// Any bits must be a value, and it must be sound to change one through a shared reference.
pub unsafe trait Atomic {}
// SAFETY: it is an atomic integer.
unsafe impl Atomic for std::sync::atomic::AtomicU8 {}
// SAFETY: it is an atomic integer.
unsafe impl Atomic for std::sync::atomic::AtomicU32 {}
// SAFETY: it is an atomic integer.
unsafe impl Atomic for std::sync::atomic::AtomicU64 {}
