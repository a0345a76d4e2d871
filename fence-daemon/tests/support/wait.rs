//! Waiting for a condition, with a limit that a loaded machine can meet. The guests raise it.

use std::time::{Duration, Instant};

/// How long anything may take before the test fails.
pub fn patience() -> Duration {
    Duration::from_secs(std::env::var("FENCE_TEST_SECONDS").map_or(120, |it| it.parse().unwrap()))
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}

/// The first value that `look` finds.
#[track_caller]
pub fn wait_for<T>(what: &str, look: impl FnMut() -> Option<T>) -> T {
    let Some(found) = poll(patience(), look) else { panic!("gave up waiting for {what}") };
    found
}

pub(super) fn poll<T>(limit: Duration, mut look: impl FnMut() -> Option<T>) -> Option<T> {
    let deadline = Instant::now() + limit;
    let mut pause = Duration::from_millis(2);
    loop {
        let found = look();
        if found.is_some() || Instant::now() > deadline {
            return found;
        }
        std::thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(50));
    }
}
