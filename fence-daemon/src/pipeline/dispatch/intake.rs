//! Moving records from the rings to their sessions' lanes.

use super::super::naming;
use super::super::record::{self, Record};
use super::super::stderr_capture::StderrCapture;
use super::lane::{Lane, Waiting};
use super::{BULK, Lanes, URGENT};
use anyhow::{Context, Result};
use fence_common::record::Subject;

/// The waiting records of one ring take this many times its size at most, and one session's half.
const ROOM_IN_RINGS: usize = 2;
const MIN_ROOM_BYTES: usize = 16 << 20;
/// Each is a descriptor.
const MAX_STREAMS: usize = 64;

/// Records of no known session.
pub struct Stranger {
    pub key: u64,
    /// The path of its cgroup, if an attach rule has matched that.
    pub cgroup: Option<String>,
}

impl Lanes {
    /// Gives how far the rings have then been read.
    pub fn drain(&mut self) -> Result<[u64; 2]> {
        // The bulk ring's end is read first, so that a session's `ADOPTED` record, in the urgent
        // ring, is in range whenever its other records are.
        let bulk = self.rings[BULK].end();
        let ends = [self.rings[URGENT].end(), bulk];
        if self.rings[URGENT].position() < ends[URGENT] {
            self.stderr_capture.lock().capture_up_to(ends[URGENT])?;
        }
        self.drain_ring(URGENT, ends[URGENT])?;
        self.drain_ring(BULK, ends[BULK])?;
        Ok(ends)
    }

    fn drain_ring(&mut self, ring: usize, end: u64) -> Result<()> {
        let room = (ROOM_IN_RINGS * self.rings[ring].size()).max(MIN_ROOM_BYTES);
        let mut keys = Vec::new();
        // This passes over discarded records, so that the position is the next one's.
        while self.rings[ring].peek(end)?.is_some() {
            let position = self.rings[ring].position();
            let bytes = self.rings[ring].peek(end)?.unwrap_or_default();
            let header = record::header(bytes).context("a ring holds a record with no header")?;
            let (key, length) = (header.session, bytes.len());
            let stderr = StderrCapture::claim(&self.stderr_capture, bytes);
            let lane = self.all.entry(key).or_default();
            let is_stored = self.progress.ahead.get(&key).is_some_and(|at| position < at[ring]);
            let has_room = lane.queues[ring].bytes + self.waiting_bytes[ring] < room;
            if is_stored || lane.is_closing {
                lane.discarded += u64::from(!is_stored);
            } else if has_room || !is_act(header.subject) {
                lane.news.extend(Record::parse(header, bytes).as_ref().and_then(naming::change_in));
                let stderr = stderr.filter(|_| lane.streams < MAX_STREAMS).map(Box::new);
                lane.push(
                    ring,
                    Waiting { position, time: header.time, bytes: bytes.into(), stderr },
                );
                self.waiting_bytes[ring] += length;
            } else {
                lane.output.dropped += 1;
            }
            if keys.last() != Some(&key) {
                keys.push(key);
            }
            self.rings[ring].skip(length);
        }
        for key in keys {
            self.busy.insert(key);
            self.schedule(key, false);
            if self.all[&key].is_stranger() && !self.strangers.contains(&key) {
                self.strangers.push(key);
            }
        }
        Ok(())
    }

    /// Each must then be admitted or turned away. Those whose records all come after `ends` are left
    /// for later, since their sessions may be on their way.
    pub fn take_strangers(&mut self, ends: [u64; 2]) -> Vec<Stranger> {
        self.strangers.retain(|key| self.all.get(key).is_some_and(Lane::is_stranger));
        let is_due = |lane: &Lane| !lane.has_records() || !lane.has_passed(ends);
        let due = self.strangers.extract_if(.., |key| is_due(&self.all[key]));
        due.map(|key| Stranger { key, cgroup: announced_cgroup(&self.all[&key]) }).collect()
    }

    pub fn keep_waiting(&mut self, stranger: u64) {
        self.strangers.push(stranger);
    }

    /// Drops a stranger's records before `ends`, and gives how many were of acts.
    pub fn turn_away(&mut self, key: u64, ends: [u64; 2]) -> u64 {
        let Some(lane) = self.all.get_mut(&key) else { return 0 };
        let mut acts = std::mem::take(&mut lane.output.dropped);
        for (ring, end) in ends.into_iter().enumerate() {
            while let Some(front) = lane.queues[ring].records.front().filter(|it| it.position < end)
            {
                acts +=
                    u64::from(record::header(&front.bytes).is_some_and(|it| is_act(it.subject)));
                lane.streams -= usize::from(front.stderr.is_some());
                self.waiting_bytes[ring] -= lane.pop(ring);
            }
        }
        lane.catch_up(self.progress.ahead.entry(key).or_default());
        lane.news.clear();
        if lane.has_records() {
            self.strangers.push(key);
        } else {
            self.all.remove(&key);
        }
        acts
    }
}

fn is_act(subject: Subject) -> bool {
    ![Subject::ADOPTED, Subject::REMOVED, Subject::PAYLOAD, Subject::UNSERVED].contains(&subject)
}

fn announced_cgroup(lane: &Lane) -> Option<String> {
    let records = lane.queues[URGENT].records.iter();
    let mut records = records.filter_map(|it| Record::parse(record::header(&it.bytes)?, &it.bytes));
    let announcement = records.find(|record| record.subject == Subject::ADOPTED)?;
    Some(String::from_utf8_lossy(announcement.parts[0]).into_owned())
}
