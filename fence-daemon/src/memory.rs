//! Keeping glibc's allocator from holding on to what the daemon has freed.

/// Each session has a thread, and each arena keeps its own free memory.
const ARENAS: i32 = 4;

pub fn limit_arenas() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes plain numbers.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, ARENAS)
    };
}

pub fn give_back() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes a plain number.
    unsafe {
        libc::malloc_trim(0)
    };
}
