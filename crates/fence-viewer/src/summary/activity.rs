//! How busy the session was over time.

use fence_model::{Event, Kind, Time};
use serde::Serialize;

const MAX_BUCKETS: usize = 240;
const FIRST_WIDTH_NS: u64 = 100_000;

/// Equal spans of time from the first event on. They double in width as the session grows.
#[derive(Serialize)]
pub struct Activity {
    pub start: Option<Time>,
    pub end: Option<Time>,
    width_ns: u64,
    buckets: Vec<Bucket>,
}

#[derive(Clone, Copy, Default, Serialize)]
struct Bucket {
    events: u64,
    violations: u64,
    lost: u64,
}

impl Default for Activity {
    fn default() -> Self {
        Self { start: None, end: None, width_ns: FIRST_WIDTH_NS, buckets: Vec::new() }
    }
}

impl Activity {
    pub fn add(&mut self, event: &Event) {
        // A log without timestamps leaves the time at zero.
        if event.time == Time::default() {
            return;
        }
        let start = *self.start.get_or_insert(event.time);
        self.end = self.end.max(Some(event.time));
        let offset = event.time.max(start).0.abs_diff(start.0);
        while offset / self.width_ns >= MAX_BUCKETS as u64 {
            self.widen();
        }
        let index = (offset / self.width_ns) as usize;
        if index >= self.buckets.len() {
            self.buckets.resize(index + 1, Bucket::default());
        }
        let bucket = &mut self.buckets[index];
        let counter = if event.kind == Kind::Lost { &mut bucket.lost } else { &mut bucket.events };
        super::tally(counter, event);
        if event.is_violation() {
            super::tally(&mut bucket.violations, event);
        }
    }

    fn widen(&mut self) {
        let join = |sum: Bucket, next: &Bucket| Bucket {
            events: sum.events.saturating_add(next.events),
            violations: sum.violations.saturating_add(next.violations),
            lost: sum.lost.saturating_add(next.lost),
        };
        let pairs = self.buckets.chunks(2);
        self.buckets = pairs.map(|pair| pair.iter().fold(Bucket::default(), join)).collect();
        self.width_ns *= 2;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_session_keeps_every_event_in_few_buckets() {
        let mut activity = Activity::default();
        for second in [5, 1, 7, 60, 86_400, 31_536_000] {
            activity.add(&Event { time: Time(second * 1_000_000_000), ..Event::default() });
        }
        assert!((MAX_BUCKETS / 2..=MAX_BUCKETS).contains(&activity.buckets.len()));
        assert_eq!(activity.buckets.iter().map(|bucket| bucket.events).sum::<u64>(), 6);
        assert_eq!(activity.buckets.last().unwrap().events, 1);
    }
}
