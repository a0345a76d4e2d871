//! The one place that reads kernel structs and calls helpers about the current task.
//!
//! Addresses are plain numbers. A read that faults gives zero, which no caller takes as an allow.

use aya_ebpf::helpers::generated as helper;
use core::mem::MaybeUninit;
use fence_common::offsets::{CAST_CALL, Offsets, PREEMPT_CALLS};

#[unsafe(no_mangle)]
static OFFSETS: MaybeUninit<Offsets> = MaybeUninit::zeroed();

/// Where a field lies. The daemon fills `OFFSETS` in, so the compiler must not assume zero.
macro_rules! offset {
    ($($field:tt)+) => {
        // SAFETY: the static is initialised, and the place is within it.
        u64::from(unsafe { (&raw const (*OFFSETS.as_ptr()).$($field)+).read_volatile() })
    };
}

// After the macro, which they use.
mod addresses;
mod files;
mod sockets;
mod tasks;

pub use files::{List, Path, setattr_has_idmap, sets_times};
pub use tasks::exec_filename;

/// A dentry holds at least this many bytes up to the end of its name.
pub const SHORT_NAME: usize = 32;

pub const AF_UNIX: u16 = 1;
pub const AF_INET: u16 = 2;
pub const AF_INET6: u16 = 10;

pub const EPERM: u16 = 1;
pub const EACCES: u16 = 13;
pub const EBUSY: u16 = 16;
pub const EXDEV: u16 = 18;
pub const EROFS: u16 = 30;
pub const ECONNREFUSED: u16 = 111;

/// Types for which any bits are a value.
pub trait Plain: Copy {}
impl Plain for u8 {}
impl Plain for u16 {}
impl Plain for u32 {}
impl Plain for u64 {}
impl Plain for Path {}
impl<T: Plain, const N: usize> Plain for [T; N] {}

#[inline(always)]
pub fn read<T: Plain>(address: u64) -> T {
    if let Some(direct) = readable(address).filter(|_| align_of::<T>() > 1) {
        // SAFETY: the kernel guards this load, and no `Plain` that is not bytes exceeds two words.
        return unsafe { direct.cast::<T>().read_volatile() };
    }
    let mut value = MaybeUninit::<T>::uninit();
    copy(value.as_mut_ptr().cast(), size_of::<T>(), address);
    // SAFETY: the helper fills the value, with zeroes if it fails.
    unsafe { value.assume_init() }
}

/// `address` as a pointer from which two words may be loaded. `None` before Linux 6.2.
#[inline(always)]
fn readable(address: u64) -> Option<*const u64> {
    // SAFETY: this is how every helper is called; the daemon replaces the number.
    let cast: extern "C" fn(u64, u64) -> *const u64 =
        unsafe { core::mem::transmute(CAST_CALL as usize) };
    let words_type = offset!(words_type);
    (words_type != 0).then(|| cast(address, words_type))
}

/// Copies the `SHORT_NAME` bytes before `name_end` to just before `end`, or else gives false.
#[inline(always)]
pub fn copy_short_name(end: *mut u8, name_end: u64) -> bool {
    for back in [16, SHORT_NAME] {
        let Some(words) = readable(name_end.wrapping_sub(back as u64)) else { return false };
        // SAFETY: as in `read`.
        let words = unsafe { words.cast::<[u64; 2]>().read_volatile() };
        // SAFETY: the verifier checks the destination, and allows it to be unaligned.
        unsafe { end.wrapping_sub(back).cast::<[u64; 2]>().write_volatile(words) };
    }
    true
}

#[inline(always)]
pub fn read_user<T: Plain>(address: u64) -> T {
    let mut value = MaybeUninit::<T>::uninit();
    copy_user(value.as_mut_ptr().cast(), size_of::<T>(), address);
    // SAFETY: the helper fills the value, with zeroes if it fails.
    unsafe { value.assume_init() }
}

/// The verifier checks the destination of this and the next three.
#[inline(always)]
pub fn copy(to: *mut u8, length: usize, from: u64) {
    // SAFETY: see above.
    unsafe { helper::bpf_probe_read_kernel(to.cast(), length as u32, from as _) };
}

#[inline(always)]
pub fn copy_user(to: *mut u8, length: usize, from: u64) -> bool {
    // SAFETY: see above.
    unsafe { helper::bpf_probe_read_user(to.cast(), length as u32, untagged(from)) == 0 }
}

/// On arm64 a syscall takes a pointer with a tag in its top byte, which the helpers do not.
#[inline(always)]
fn untagged(address: u64) -> *const core::ffi::c_void {
    (address << 8 >> 8) as _
}

/// The string's length without its zero byte.
#[inline(always)]
pub fn copy_string(to: *mut u8, capacity: usize, from: u64) -> Option<u32> {
    // SAFETY: see above.
    let copied =
        unsafe { helper::bpf_probe_read_kernel_str(to.cast(), capacity as u32, from as _) };
    (copied > 0).then(|| copied as u32 - 1)
}

#[inline(always)]
pub fn copy_user_string(to: *mut u8, capacity: usize, from: u64) -> Option<u32> {
    // SAFETY: see above.
    let copied =
        unsafe { helper::bpf_probe_read_user_str(to.cast(), capacity as u32, untagged(from)) };
    (copied > 0).then(|| copied as u32 - 1)
}

/// The address in a pointer that the verifier allows no arithmetic on.
#[inline(always)]
pub fn address_of<T>(pointer: *mut T) -> u64 {
    let mut address = 0u64;
    copy((&raw mut address).cast(), size_of::<u64>(), &raw const pointer as u64);
    address
}

/// Copies between map values by the helper, which is far faster than a loop over bytes.
#[inline(always)]
pub fn assign<T>(to: &mut T, from: &T) {
    copy(core::ptr::from_mut(to).cast(), size_of::<T>(), core::ptr::from_ref(from) as u64);
}

/// Zeroes a map value: the helper does so when its source is unreadable.
#[inline(always)]
pub fn clear<T>(value: &mut T) {
    copy(core::ptr::from_mut(value).cast(), size_of::<T>(), 0);
}

#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: the helper takes nothing.
    unsafe { helper::bpf_ktime_get_boot_ns() }
}

#[inline(always)]
pub fn cpu() -> u32 {
    // SAFETY: the helper takes nothing.
    unsafe { helper::bpf_get_smp_processor_id() }
}

#[inline(always)]
pub fn pid() -> u32 {
    (aya_ebpf::helpers::bpf_get_current_pid_tgid() >> 32) as u32
}

#[inline(always)]
pub fn thread_id() -> u32 {
    aya_ebpf::helpers::bpf_get_current_pid_tgid() as u32
}

#[inline(always)]
pub fn cgroup_id() -> u64 {
    // SAFETY: the helper takes nothing.
    unsafe { helper::bpf_get_current_cgroup_id() }
}

/// 0 if the current cgroup is not that deep.
#[inline(always)]
pub fn ancestor_cgroup_id(level: u32) -> u64 {
    // SAFETY: the helper checks the level.
    unsafe { helper::bpf_get_current_ancestor_cgroup_id(level as i32) }
}

/// Sends SIGKILL to the current process, which then never returns to user space.
#[inline(always)]
pub fn kill_current() -> bool {
    // SAFETY: the helper checks the signal.
    unsafe { helper::bpf_send_signal(9) == 0 }
}

/// Sends it SIGSTOP, which takes effect before it returns to user space.
#[inline(always)]
pub fn stop_current() {
    // SAFETY: the helper checks the signal.
    unsafe { helper::bpf_send_signal(19) };
}

/// Keeps other tasks off this CPU until it is dropped. It does nothing before Linux 6.10.
pub struct Unpreempted(());

impl Unpreempted {
    #[inline(always)]
    pub fn begin() -> Self {
        Self::call::<0>();
        Self(())
    }

    #[inline(always)]
    fn call<const WHICH: usize>() {
        // SAFETY: this is how every helper is called; the daemon replaces the number.
        let call: extern "C" fn() = unsafe { core::mem::transmute(PREEMPT_CALLS[WHICH] as usize) };
        call();
    }
}

impl Drop for Unpreempted {
    #[inline(always)]
    fn drop(&mut self) {
        Self::call::<1>();
    }
}

/// Whether the current call came through a 32-bit ABI. Every syscall pays for this, so it is a
/// plain load through a typed pointer; the verifier knows the offset as a constant.
#[inline(always)]
pub fn in_compat_call() -> bool {
    // SAFETY: the helper takes nothing.
    let task = unsafe { helper::bpf_get_current_task_btf() }.cast::<u8>();
    let word = task.wrapping_add(offset!(task_compat) as usize).cast::<u32>();
    // SAFETY: the verifier checks the load against the type of `task_struct`.
    u64::from(unsafe { word.read_volatile() }) & offset!(compat_bit) != 0
}

/// The registers of a syscall, by the typed pointer that the tracepoint passes.
#[derive(Clone, Copy)]
pub struct Registers(pub *const u8);

impl Registers {
    #[inline(always)]
    pub fn current() -> Self {
        // SAFETY: the second helper takes what the first gives.
        Self(unsafe { helper::bpf_task_pt_regs(helper::bpf_get_current_task_btf()) } as _)
    }

    #[inline(always)]
    fn load<T>(self, offset: u64) -> T {
        // SAFETY: the verifier checks the load against the type of `pt_regs`.
        unsafe { self.0.wrapping_add(offset as usize).cast::<T>().read_volatile() }
    }

    #[inline(always)]
    pub fn number(self) -> u32 {
        self.load(offset!(register_number))
    }

    #[inline(always)]
    pub fn result(self) -> i64 {
        self.load(offset!(register_result))
    }

    #[inline(always)]
    pub fn argument<const N: usize>(self) -> u64 {
        self.load(offset!(register_arguments[N]))
    }
}

/// What a tracepoint has written for a perf event's program.
#[derive(Clone, Copy)]
pub struct PerfEntry(pub u64);

impl PerfEntry {
    /// Of `sched_process_exec`: the address of the name that was given to exec.
    #[inline(always)]
    pub fn exec_filename(self) -> u64 {
        self.0 + u64::from(read::<u16>(self.0 + offset!(exec_filename_place)))
    }

    /// Of `task_newtask`, as is the next.
    #[inline(always)]
    pub fn new_thread_id(self) -> u32 {
        read(self.0 + offset!(new_task_id))
    }

    #[inline(always)]
    pub fn joins_process(self) -> bool {
        const CLONE_THREAD: u64 = 0x1_0000;
        read::<u64>(self.0 + offset!(new_task_flags)) & CLONE_THREAD != 0
    }

    #[inline(always)]
    pub fn shares_memory(self) -> bool {
        const CLONE_VM: u64 = 0x100;
        read::<u64>(self.0 + offset!(new_task_flags)) & CLONE_VM != 0
    }
}

macro_rules! handles {
    ($($name:ident),+) => {$(
        #[repr(transparent)]
        #[derive(Clone, Copy, PartialEq, Eq)]
        pub struct $name(pub u64);
    )+};
}
handles!(Task, Memory, File, Dentry, Mount, Sock, Pid, Cgroup);
