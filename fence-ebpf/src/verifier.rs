//! Ways to say ordinary things so that the verifier accepts them.

use aya_ebpf::helpers::generated::bpf_loop;
use core::ffi::c_void;

/// Runs `body` until it gives false, `limit` times at most.
///
/// Whatever `body` changes must live in a map, not on the stack: kernels before 6.7 check the body
/// as if it ran exactly once, and would treat a stack value as a known constant.
#[inline(always)]
pub fn repeat(limit: u32, body: impl FnMut(u32) -> bool) {
    count_turns(limit, body);
}

/// As [`repeat`], and gives how often `body` ran.
#[inline(always)]
pub fn count_turns<F: FnMut(u32) -> bool>(limit: u32, mut body: F) -> u32 {
    extern "C" fn turn<F: FnMut(u32) -> bool>(index: u32, body: &mut F) -> u64 {
        // The verifier must see that the result is 0 or 1.
        opaque(u64::from(!body(index))) & 1
    }
    // SAFETY: the kernel calls `turn` with the pointer given here, while `body` is alive.
    unsafe { bpf_loop(limit, turn::<F> as *mut c_void, (&raw mut body).cast(), 0) as u32 }
}

/// Hides a value from LLVM, which drops a mask or check that it can prove but the verifier cannot.
#[inline(always)]
pub fn opaque(mut value: u64) -> u64 {
    // Not empty, or two source lines would share one instruction, which the kernel rejects.
    // SAFETY: the assembly changes nothing.
    unsafe { core::arch::asm!("{0} = {0}", inout(reg) value, options(nomem, nostack)) };
    value
}

/// `value` modulo `LIMIT`, a power of two, in a way that the verifier can see.
#[inline(always)]
pub fn below<const LIMIT: usize>(value: u32) -> usize {
    const { assert!(LIMIT.is_power_of_two()) };
    opaque(value.into()) as usize & (LIMIT - 1)
}

/// A cgroup program's result, which the verifier must see to be 0 or 1. Linux 6.1 forgets that of
/// a value that has been on the stack.
#[inline(always)]
pub fn verdict(result: i32) -> i32 {
    below::<2>(result as u32) as i32
}

/// Adds one atomically, and gives the sum.
///
/// # Safety
/// `counter` must point to a `u32` or `u64` in a map.
#[inline(always)]
pub unsafe fn increment<T: Copy + From<u8> + core::ops::Add<Output = T>>(counter: *mut T) -> T {
    use core::intrinsics::{AtomicOrdering, atomic_xadd};
    // SAFETY: the caller vouches for the pointer and its type.
    unsafe { atomic_xadd::<T, T, { AtomicOrdering::SeqCst }>(counter, T::from(1)) + T::from(1) }
}

/// Stores `value` atomically, and gives what was there.
///
/// # Safety
/// `place` must point into a map.
#[inline(always)]
pub unsafe fn exchange(place: *mut u64, value: u64) -> u64 {
    use core::intrinsics::{AtomicOrdering, atomic_xchg};
    // SAFETY: the caller vouches for the pointer.
    unsafe { atomic_xchg::<u64, { AtomicOrdering::SeqCst }>(place, value) }
}
