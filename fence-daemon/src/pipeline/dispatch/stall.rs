//! Telling a worker that waits on a file system from one that is only slow.

use std::time::Duration;

/// A worker that is this long at one task, and hardly uses the CPU, is stuck.
const LIMIT: Duration = Duration::from_secs(1);
const LITTLE_CPU: Duration = Duration::from_millis(10);
/// Its CPU time is first read after this, which few tasks take.
const SUSPICION: Duration = Duration::from_millis(100);
/// A longer time between two looks at it means that the whole daemon stood still.
const MAX_STEP: Duration = Duration::from_millis(50);

/// A thread's clock of CPU time, which any thread can read.
#[derive(Clone, Copy, Default)]
pub struct CpuClock(libc::clockid_t);

impl CpuClock {
    pub fn of_this_thread() -> Self {
        let mut clock = Self::default();
        // SAFETY: the thread is alive, and `clock.0` is a valid place for the result.
        unsafe { libc::pthread_getcpuclockid(libc::pthread_self(), &mut clock.0) };
        clock
    }

    fn read(self) -> Duration {
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: `time` is a valid place for the result.
        unsafe { libc::clock_gettime(self.0, &mut time) };
        Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
    }
}

/// Of one task.
#[derive(Default)]
pub struct Stall {
    clock: CpuClock,
    waited: Duration,
    used: Option<Duration>,
}

impl Stall {
    pub fn of(clock: CpuClock) -> Self {
        Self { clock, ..Self::default() }
    }

    /// `passed` is the time since the last call.
    pub fn is_stuck(&mut self, passed: Duration) -> bool {
        self.waited += passed.min(MAX_STEP);
        if self.waited >= SUSPICION {
            let used = self.clock.read();
            if used.saturating_sub(*self.used.get_or_insert(used)) > LITTLE_CPU {
                *self = Self::of(self.clock);
            }
        }
        self.waited >= LIMIT
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_worker_that_leaves_the_cpu_alone_is_stuck() {
        let clock = CpuClock::of_this_thread();
        let mut idle = Stall::of(clock);
        assert!(!idle.is_stuck(60 * LIMIT), "the daemon was stopped");
        assert_eq!((2..).find(|_| idle.is_stuck(MAX_STEP)), Some(20));

        let mut busy = Stall::of(clock);
        for _ in 0..40 {
            let until = clock.read() + LITTLE_CPU / 4;
            while clock.read() < until {}
            assert!(!busy.is_stuck(MAX_STEP));
        }
    }
}
