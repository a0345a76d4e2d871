//! Forking, signals and waiting.

use rustix::event::{PollFd, Timespec};
use rustix::io::Errno;
use rustix::process::{Pid, Signal, Uid, WaitOptions, WaitStatus};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::time::Instant;

/// The real and saved uid of a supervisor. No account has it, so no agent may signal one.
pub const NOBODYS_UID: Uid = Uid::from_raw_unchecked(0x7ff0_fe2c);
const CLONE_INTO_CGROUP: u64 = 1 << 33;
const SIGNAL_SET_BYTES: usize = 8;

/// The result of a `libc::syscall`.
pub fn checked(result: libc::c_long) -> rustix::io::Result<libc::c_long> {
    match result {
        -1 => Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO)),
        result => Ok(result),
    }
}

/// `None` in the child.
///
/// # Safety
/// No other thread may hold a lock that the child takes, since it would be held for ever.
pub(super) unsafe fn fork() -> io::Result<Option<Pid>> {
    // SAFETY: the caller has seen to the locks.
    Ok(Pid::from_raw(checked(unsafe { libc::fork() }.into())? as i32))
}

/// As [`fork`], but the child is born in that cgroup and in these new namespaces.
///
/// # Safety
/// As for [`fork`].
pub(super) unsafe fn fork_into(cgroup: BorrowedFd, namespaces: i32) -> io::Result<Option<Pid>> {
    #[repr(C)]
    #[derive(Default)]
    struct Arguments {
        flags: u64,
        pidfd_and_tids: [u64; 3],
        exit_signal: u64,
        stack_tls_and_set_tid: [u64; 5],
        cgroup: u64,
    }
    let arguments = Arguments {
        flags: namespaces as u64 | CLONE_INTO_CGROUP,
        exit_signal: libc::SIGCHLD as u64,
        cgroup: cgroup.as_raw_fd() as u64,
        ..Arguments::default()
    };
    // SAFETY: `Arguments` is the kernel's `clone_args`; without CLONE_VM this is a fork.
    let pid = unsafe { libc::syscall(libc::SYS_clone3, &arguments, size_of::<Arguments>()) };
    Ok(Pid::from_raw(checked(pid)? as i32))
}

/// A user namespace that maps only an id that nobody has. The process must have one thread.
pub(crate) fn user_namespace_of_strangers() -> io::Result<std::fs::File> {
    let flags = libc::CLONE_NEWUSER | libc::SIGCHLD;
    // SAFETY: without CLONE_VM this is a fork, and the child makes only system calls.
    let pid = checked(unsafe { libc::syscall(libc::SYS_clone, flags, 0, 0, 0, 0) })?;
    let Some(child) = Pid::from_raw(pid as i32) else {
        let _ = rustix::process::set_parent_process_death_signal(Some(Signal::KILL));
        let _ = rustix::event::poll(&mut [], Some(&Timespec { tv_sec: 60, tv_nsec: 0 }));
        exit(0)
    };
    let map = |name| {
        std::fs::write(format!("/proc/{pid}/{name}"), format!("{0} {0} 1", NOBODYS_UID.as_raw()))
    };
    let mapped = map("uid_map").and_then(|()| map("gid_map"));
    let namespace = mapped.and_then(|()| std::fs::File::open(format!("/proc/{pid}/ns/user")));
    rustix::process::kill_process(child, Signal::KILL)?;
    rustix::process::waitpid(Some(child), WaitOptions::empty())?;
    namespace
}

pub(super) fn has_one_thread() -> io::Result<bool> {
    Ok(std::fs::read_dir("/proc/self/task")?.count() == 1)
}

/// Leaves without running anything that the parent had registered.
pub fn exit(status: i32) -> ! {
    // SAFETY: it has no precondition.
    unsafe { libc::_exit(status) }
}

/// Closes every descriptor above stderr but these.
///
/// # Safety
/// Whatever owns a closed descriptor must never be used or dropped again.
pub unsafe fn close_all_but(kept: &[BorrowedFd]) -> io::Result<()> {
    let mut kept: Vec<u32> = kept.iter().map(|fd| fd.as_raw_fd() as u32).collect();
    kept.sort_unstable();
    let mut first = 3;
    for next in kept.into_iter().chain([u32::MAX]) {
        if first < next {
            // SAFETY: the caller has given these descriptors up.
            checked(unsafe { libc::syscall(libc::SYS_close_range, first, next - 1, 0) })?;
        }
        first = first.max(next.saturating_add(1));
    }
    Ok(())
}

fn signal_set(signals: &[i32]) -> u64 {
    signals.iter().fold(0, |set, signal| set | 1 << (signal - 1))
}

fn set_signal_mask(set: u64) -> io::Result<()> {
    let old = std::ptr::null_mut::<u64>();
    // SAFETY: the set has the size that is passed.
    checked(unsafe {
        libc::syscall(libc::SYS_rt_sigprocmask, libc::SIG_SETMASK, &set, old, SIGNAL_SET_BYTES)
    })?;
    Ok(())
}

/// For this thread, and those that it goes on to start.
pub fn block_only(signals: &[i32]) -> io::Result<()> {
    set_signal_mask(signal_set(signals))
}

/// Blocks every signal, and gives each its default action. An ignored SIGCHLD would lose statuses.
pub fn block_signals() -> io::Result<()> {
    set_signal_mask(u64::MAX)?;
    set_actions(&[]);
    Ok(())
}

/// Lets signals in again, for a process about to exec.
pub fn unblock_signals(ignored: &[i32]) -> io::Result<()> {
    set_actions(ignored);
    set_signal_mask(0)
}

fn set_actions(ignored: &[i32]) {
    for signal in 1..=libc::SIGRTMAX() {
        let action = if ignored.contains(&signal) { libc::SIG_IGN } else { libc::SIG_DFL };
        // Not through glibc, which hides the two signals that its `posix_spawn` leaves ignored.
        let (new, old) = ([action, 0, 0, 0], std::ptr::null_mut::<usize>());
        // SAFETY: the kernel's `sigaction` is a handler and three more words. Neither action runs code.
        unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, &new, old, SIGNAL_SET_BYTES) };
    }
}

/// Blocked signals, as a descriptor to poll.
pub struct Signals(pub OwnedFd);

impl Signals {
    pub fn new(signals: &[i32]) -> io::Result<Self> {
        let (set, flags) = (signal_set(signals), libc::SFD_CLOEXEC | libc::SFD_NONBLOCK);
        // SAFETY: the set has the size that is passed.
        let fd = checked(unsafe {
            libc::syscall(libc::SYS_signalfd4, -1, &set, SIGNAL_SET_BYTES, flags)
        })?;
        // SAFETY: the call above has just made it.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(fd as i32) }))
    }

    pub fn take(&self) -> Option<i32> {
        self.take_with_sender().map(|(signal, _)| signal)
    }

    /// The sender's pid is 0 if it is outside our PID namespace.
    pub fn take_with_sender(&self) -> Option<(i32, i32)> {
        let mut info = [0i32; size_of::<libc::signalfd_siginfo>() / size_of::<i32>()];
        rustix::io::read(&self.0, bytemuck::cast_slice_mut::<_, u8>(&mut info)).ok()?;
        let [signal, _, _, sender, ..] = info;
        Some((signal, sender))
    }

    /// Forgets those that wait, and lets later ones act on this thread.
    pub fn stop_holding(&self) -> io::Result<()> {
        while self.take().is_some() {}
        block_only(&[])
    }
}

/// Waits until a descriptor is ready or the deadline has passed.
pub fn poll_until(fds: &mut [PollFd], deadline: Option<Instant>) -> io::Result<()> {
    let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
    let left = left.and_then(|left| Timespec::try_from(left).ok());
    match rustix::event::poll(fds, left.as_ref()) {
        Ok(_) | Err(Errno::INTR) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

pub fn has_passed(deadline: Option<Instant>) -> bool {
    deadline.is_some_and(|deadline| deadline <= Instant::now())
}

/// As a shell gives it.
pub fn exit_status(status: WaitStatus) -> i32 {
    status.exit_status().unwrap_or_else(|| 128 + status.terminating_signal().unwrap_or(0))
}
