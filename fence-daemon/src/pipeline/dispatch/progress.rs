//! How far the rings may be freed, while sessions go through them at different speeds.
//!
//! A record keeps its place in its ring until its event is stored, so that the next daemon finds it.
//! But a ring is freed in order, and a session that lags would keep the others' space too. Once
//! that is a third of the ring, its records give up their places, and wait in memory alone.

use super::Lanes;
use std::collections::BTreeMap;
use std::time::Duration;

/// A session that has been busy for less than this is not lagging.
const MIN_LAG: Duration = Duration::from_millis(20);

#[derive(Clone, Default)]
pub struct Progress {
    /// By ring: no record before this is needed in it any more.
    pub positions: [u64; 2],
    /// By session: its records before these later positions are done with too.
    pub ahead: BTreeMap<u64, [u64; 2]>,
    /// By session: how many of its records wait in memory alone.
    pub parked: BTreeMap<u64, u64>,
}

impl Lanes {
    pub(super) fn advance(&mut self) {
        let Progress { positions, ahead, parked } = &mut self.progress;
        let discarded = self.busy.iter().map(|key| (*key, self.all[key].discarded));
        *parked = discarded.filter(|&(_, count)| count > 0).collect();
        for (number, (ring, position)) in self.rings.iter().zip(&mut *positions).enumerate() {
            let lanes = self.busy.iter().map(|key| (*key, &self.all[key]));
            let starts = lanes.clone().filter_map(|(_, lane)| {
                let start = lane.queues[number].records.front()?.position;
                let is_lagging = lane.busy_since.is_some_and(|since| since.elapsed() >= MIN_LAG);
                let holds_too_much = ring.position() - start >= ring.size() as u64 / 3;
                (start >= *position && !(is_lagging && holds_too_much)).then_some(start)
            });
            let last = self.last_ends.map_or(ring.position(), |ends| ends[number]);
            *position = starts.fold(last, u64::min);
            for (key, lane) in lanes {
                let records = &lane.queues[number].records;
                match records.partition_point(|record| record.position < *position) {
                    0 => {}
                    count => *parked.entry(key).or_default() += count as u64,
                }
            }
        }
        ahead.retain(|_, marks| marks.iter().zip(&*positions).any(|(mark, at)| mark > at));
    }
}
