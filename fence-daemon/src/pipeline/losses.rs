//! Finding out what did not reach a session's record, and saying so in it.

use super::Owner;
use super::batch_builder::BatchBuilder;
use super::cursor::Past;
use super::dispatch::Stranger;
use super::session_events::loss;
use super::tracker::Watched;
use anyhow::Result;
use fence_common::maps::{FullTable, MAX_SESSIONS};
use std::collections::VecDeque;
use std::time::Instant;

const FULL_TABLES: [(FullTable, &str); 8] = [
    (FullTable::Sessions, "the kernel's table of sessions was full, so the cgroup was not watched"),
    (FullTable::Processes, "the kernel's table of processes was full"),
    (FullTable::Shells, "the kernel's table of shells was full, so commands are missing"),
    (FullTable::Pending, "the kernel's table of connections in progress was full"),
    (FullTable::Grants, "its share of the kernel's table of host names was full"),
    (FullTable::Askers, "the kernel's table of lookups no longer said who had asked"),
    (FullTable::Sockets, "the kernel had no room to follow a socket, so the call was refused"),
    (FullTable::Scratch, "the programs had no working memory free, so a call was not judged"),
];

#[derive(Default)]
pub struct Losses {
    /// The programs' total when the sessions' counts were last read.
    counted: Option<u64>,
    /// The same, when cgroups without a session were last looked for.
    searched: Option<u64>,
    /// The keys of the sessions that ended last. An attached one's processes go on.
    ended: VecDeque<u64>,
    /// When the sessions' CPU times were last read.
    pub sampled: Option<Instant>,
    /// The skips since the urgent ring was last read to its end. A session may be waiting in it.
    pub early_misses: u64,
    /// Some session has not been cleared of a skip yet.
    pub has_suspects: bool,
}

impl BatchBuilder {
    /// For a session that an earlier daemon left.
    pub fn admit_recovered(&mut self, watched: Watched) {
        let (key, is_in_store) = (watched.key, !watched.is_new);
        self.admit(watched);
        let parked = self.cursor.parked.remove(&key).unwrap_or(0);
        self.lose(
            key,
            "pipeline",
            parked,
            "the daemon ended while the session's backlog was in its memory",
        );
        match (self.cursor.past, is_in_store) {
            (Past::Stored, _) | (Past::Unproven, true) => {}
            _ => self.lose(key, "store", 1, "the store lacks an unknown number of earlier events"),
        }
    }

    /// Takes on what a session lost before it was known.
    pub fn claim_losses(&mut self, key: u64) {
        self.losses.counted = None;
        if let Some(tracker) = self.trackers.get_mut(&key).filter(|it| it.session.attached) {
            tracker.activity.suspect(self.losses.early_misses, Instant::now());
            self.losses.has_suspects = true;
        }
        self.losses.ended.retain(|&ended| ended != key);
        if let Some(count) = self.cursor.unclaimed.remove(&key) {
            self.lose(key, "decode", count, "records came before their session was known");
        }
    }

    /// Finds the session of records before `ends`, or else counts them.
    pub fn meet_stranger(&mut self, stranger: Stranger, ends: [u64; 2], owner: &dyn Owner) {
        let (key, has_ended) = (stranger.key, self.losses.ended.contains(&stranger.key));
        // If it does not become a session, that is because no rule selects it, or is on record.
        let is_announced = stranger.cgroup.is_some();
        let watched = match stranger.cgroup {
            Some(cgroup) if owner.awaits_labels(&cgroup) => {
                return self.dispatcher.lock().keep_waiting(key);
            }
            Some(cgroup) => owner.adopt(key, &cgroup),
            None if has_ended || self.cursor.unclaimed.contains_key(&key) => None,
            None => owner.adopt_unannounced(key),
        };
        if let Some(watched) = watched {
            return self.admit(watched);
        }
        let acts = self.dispatcher.lock().turn_away(key, ends);
        if acts > 0 && !has_ended && !is_announced {
            *self.cursor.unclaimed.entry(key).or_default() += acts;
        }
    }

    /// Call it once the urgent ring is read, since an announcement may be waiting in it.
    pub fn adopt_unannounced(&mut self, owner: &dyn Owner) -> Result<()> {
        let losses = self.kernel.control().losses();
        if losses > 0 && self.losses.searched.replace(losses) != Some(losses) {
            for key in self.kernel.cgroups()? {
                if !self.trackers.contains_key(&key)
                    && let Some(watched) = owner.adopt_unannounced(key)
                {
                    self.admit(watched);
                }
            }
        }
        self.losses.early_misses = 0;
        Ok(())
    }

    pub fn count_losses(&mut self, owner: &dyn Owner) -> Result<()> {
        let losses = self.kernel.control().losses();
        if losses > 0 && self.losses.counted.replace(losses) != Some(losses) {
            for key in self.keys() {
                if self.count_ring_losses(key)? {
                    owner.check_cgroup(key);
                }
                self.count_overflows(key)?;
            }
        }
        self.count_misses()?;
        self.give_up_unclaimed()
    }

    /// True if there are new ones.
    fn count_ring_losses(&mut self, key: u64) -> Result<bool> {
        // An attached session is watched a moment before the kernel has it.
        let rules = self.kernel.try_session(key)?;
        let Some(lost) = rules.map(|rules| rules.lost).filter(|&lost| lost > 0) else {
            return Ok(false);
        };
        let new = lost.saturating_sub(self.cursor.lost.insert(key, lost).unwrap_or(0));
        self.lose(key, "ring", new, "its share of the kernel's ring was full");
        Ok(new > 0)
    }

    fn count_overflows(&mut self, key: u64) -> Result<()> {
        let counts = self.kernel.overflows(key)?;
        if counts.iter().any(|&count| count > 0) {
            let seen = self.cursor.overflows.insert(key, counts).unwrap_or_default();
            for (table, why) in FULL_TABLES {
                let new = counts[table as usize].saturating_sub(seen[table as usize]);
                self.lose(key, "kernel", new.into(), why);
            }
        }
        Ok(())
    }

    /// Once the kernel has no such session, none will come for its records.
    fn give_up_unclaimed(&mut self) -> Result<()> {
        for (key, count) in self.cursor.unclaimed.clone() {
            if self.kernel.try_session(key)?.is_none() {
                self.cursor.unclaimed.remove(&key);
                self.metrics.count_lost("decode", count);
                log::warn!("{count} records were of cgroup {key}, which is no session");
            }
        }
        Ok(())
    }

    /// Before a session's last event.
    pub fn close_losses(&mut self, key: u64) {
        if self.kernel.session(key).is_none() {
            self.lose(key, "kernel", 1, "the kernel did not have the session's rules at its end");
        }
        self.cursor.lost.remove(&key);
        self.cursor.overflows.remove(&key);
        if self.losses.ended.len() == MAX_SESSIONS as usize {
            self.losses.ended.pop_back();
        }
        self.losses.ended.push_front(key);
    }

    pub fn lose(&mut self, key: u64, stage: &'static str, count: u64, why: &str) {
        if let Some(tracker) = self.trackers.get(&key).filter(|_| count > 0) {
            self.add(key, loss(tracker.profile.id.clone(), stage, count, why));
        }
    }

    fn keys(&self) -> Vec<u64> {
        self.trackers.keys().copied().collect()
    }
}
