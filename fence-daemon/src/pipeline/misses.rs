//! Events for which the kernel skipped the programs, and which sessions they may have been of.
//!
//! The kernel counts the skips of all tasks together. But a session that has used no CPU time since
//! before them cannot have had one.

use super::batch_builder::BatchBuilder;
use super::session_events::lower_coverage;
use crate::kernel::Tracepoints;
use anyhow::Result;
use fence_model::{Coverage, Session};
use fence_policy::Assessment;
use std::time::{Duration, Instant};

const SAMPLE_PAUSE: Duration = Duration::from_secs(1);
/// A running task's CPU time shows at the next tick, which comes well within this.
const ACCOUNTING_DELAY: Duration = Duration::from_millis(100);

const LOST: &str = "the kernel skipped fence's programs while this session ran; some of the skips \
                    may have been another task's";
const UNTRIPPED: &str = "The kernel skipped fence's programs while the session ran, so a process \
                         that broke this rule may have lived.";

/// What is known of one session's use of the CPU.
#[derive(Default)]
pub struct Activity {
    /// In microseconds, from before the last count of the skips.
    used: Option<u64>,
    /// The session's number of events when two samples in a row agreed.
    settled_at: Option<u64>,
    /// The skips that it is not cleared of yet, and when the last of them were counted.
    suspected: Option<(u64, Instant)>,
}

impl Activity {
    /// For a cgroup in which nothing has run yet.
    pub fn unused() -> Self {
        Self { used: Some(0), ..Self::default() }
    }

    /// The skips that the session may have had, given its CPU time now.
    fn charge(&mut self, used: impl FnOnce() -> Option<u64>, now: Instant) -> u64 {
        let Some((count, since)) = self.suspected else { return 0 };
        let has_run = self.used.is_none() || used() != self.used;
        if has_run || now >= since + ACCOUNTING_DELAY {
            self.suspected = None;
        }
        self.settled_at = self.settled_at.filter(|_| !has_run);
        if has_run { count } else { 0 }
    }

    pub fn suspect(&mut self, count: u64, now: Instant) {
        if count > 0 {
            self.suspected = Some((self.suspected.map_or(0, |(old, _)| old) + count, now));
        }
    }

    fn note(&mut self, used: Option<u64>, events: u64) {
        if self.suspected.is_none() {
            self.settled_at = (self.used == used).then_some(events);
            self.used = used;
        }
    }
}

impl BatchBuilder {
    pub fn count_misses(&mut self) -> Result<()> {
        // Before the count, or a sample could include a skip that the count does not.
        let samples = self.sample_activity();
        let (missed, now) = (self.new_misses()?, Instant::now());
        self.metrics.kernel_misses.inc_by(missed);
        self.losses.early_misses += missed;
        let mut concerned = Vec::new();
        if std::mem::take(&mut self.losses.has_suspects) || missed > 0 {
            for (&key, tracker) in &mut self.trackers {
                tracker.activity.suspect(missed, now);
                let count = tracker.activity.charge(|| cpu_time(&tracker.session), now);
                concerned.extend((count > 0).then_some((key, count)));
                self.losses.has_suspects |= tracker.activity.suspected.is_some();
            }
        }
        for (key, count) in concerned {
            self.lose(key, "kernel", count, LOST);
            self.update(key, |session| lower_coverage(session, &without_tripwire(session)));
        }
        for (key, used) in samples {
            if let Some(tracker) = self.trackers.get_mut(&key) {
                tracker.activity.note(used, tracker.session.events);
            }
        }
        Ok(())
    }

    fn sample_activity(&mut self) -> Vec<(u64, Option<u64>)> {
        if self.losses.sampled.is_some_and(|last| last.elapsed() < SAMPLE_PAUSE) {
            return Vec::new();
        }
        self.losses.sampled = Some(Instant::now());
        let all = self.trackers.iter();
        let unsettled = all.filter(|(_, it)| it.activity.settled_at != Some(it.session.events));
        unsettled.map(|(&key, tracker)| (key, cpu_time(&tracker.session))).collect()
    }

    fn new_misses(&mut self) -> Result<u64> {
        let own = (self.kernel.generation(), self.kernel.try_misses()?);
        let (generation, seen) = std::mem::replace(&mut self.cursor.misses, own);
        let unseen = |(number, count): (u32, u64)| {
            count.saturating_sub(if number == generation { seen } else { 0 })
        };
        let replaced = self.kernel.replaced().filter(|_| generation != own.0);
        // A start that failed may have removed that generation, and its count with it.
        let is_known =
            [0, own.0].contains(&generation) || replaced.is_some_and(|it| it.0 == generation);
        let unknown = !is_known && Tracepoints::of_this_kernel() == Tracepoints::Perf;
        Ok(unseen(own) + replaced.map_or(0, unseen) + u64::from(unknown))
    }
}

fn cpu_time(session: &Session) -> Option<u64> {
    let stat = std::fs::read_to_string(format!("{}/cpu.stat", session.cgroup)).ok()?;
    stat.lines().find_map(|line| line.strip_prefix("usage_usec "))?.parse().ok()
}

fn without_tripwire(session: &Session) -> Assessment {
    let mut all = Assessment::default();
    let killing = session.coverage.iter().filter(|(_, held)| **held == Coverage::Killed);
    killing.for_each(|(rule, _)| all.qualify(rule, Coverage::Detected, UNTRIPPED));
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_session_that_may_have_run_is_charged() {
        let (mut activity, start) = (Activity::default(), Instant::now());
        activity.suspect(1, start);
        assert_eq!(activity.charge(|| Some(5), start), 1, "nothing was known of it");

        activity.note(Some(5), 0);
        activity.suspect(2, start);
        assert_eq!(activity.charge(|| Some(5), start + ACCOUNTING_DELAY), 0);
        assert_eq!(activity.charge(|| Some(6), start + ACCOUNTING_DELAY), 0, "it was cleared");

        activity.suspect(3, start);
        assert_eq!(activity.charge(|| Some(5), start), 0);
        activity.suspect(4, start);
        activity.note(Some(6), 0);
        assert_eq!(activity.charge(|| Some(6), start), 7, "its time showed late");

        activity.suspect(1, start);
        assert_eq!(activity.charge(|| None, start), 1, "its cgroup is gone");
    }
}
