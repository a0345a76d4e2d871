//! Giving back the memory that the daemon no longer uses.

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

/// For a constant that only the start needs. A later read brings its pages back from the program's file.
///
/// # Safety
/// It must be in a read-only part of that file.
pub unsafe fn unmap(constant: &'static [u8]) {
    let page = rustix::param::page_size();
    let pages = constant.get(constant.as_ptr().align_offset(page)..).unwrap_or_default();
    // SAFETY: they are whole pages of a file, which nothing has written to.
    unsafe { libc::madvise(pages.as_ptr() as _, pages.len() / page * page, libc::MADV_DONTNEED) };
}
