//! Keeping the store within its size and age, in steps short enough to hold up no commit.

use super::write::put_notable;
use super::{EXPIRED, Store, gap};
use crate::config::StoreConfig;
use anyhow::Result;
use fence_model::Time;
use rusqlite::Connection;
use rustc_hash::FxHashMap;

/// Rows to drop, oldest first. Each query gives a row's `seq`, session, time and number of events.
struct Tier {
    oldest: &'static str,
    delete: &'static str,
}

const DELETE_NOTABLE: &str = "DELETE FROM notable WHERE seq = ?";
const ORDINARY: Tier = Tier {
    oldest: "SELECT last_seq, session, time, events FROM batches ORDER BY last_seq LIMIT 48",
    delete: "DELETE FROM batches WHERE last_seq = ?",
};
/// Not `lost` events (kind 10): they stay for as long as their session does.
const OTHER_NOTABLE: Tier = Tier {
    oldest: "SELECT seq, session, time, 1 FROM notable INDEXED BY expendable
             WHERE verdict != 2 AND kind != 10 ORDER BY seq LIMIT 128",
    delete: DELETE_NOTABLE,
};
const VIOLATIONS: Tier = Tier {
    oldest: "SELECT seq, session, time, 1 FROM notable WHERE verdict = 2 ORDER BY seq LIMIT 128",
    delete: DELETE_NOTABLE,
};
const LOSSES: Tier = Tier {
    oldest: "SELECT seq, session, time, json ->> 'count' FROM notable
             WHERE kind = 10 AND json ->> 'op' != 'retention' ORDER BY seq LIMIT 128",
    delete: DELETE_NOTABLE,
};

impl Store {
    /// Drops a little of what is too old. Returns the number of events dropped, or `None` if
    /// nothing is left to do.
    pub fn expire_step(&mut self, keep: StoreConfig, now: Time) -> Result<Option<u64>> {
        let age = i64::try_from(keep.max_age.as_nanos()).unwrap_or(i64::MAX);
        self.drop_step(now.0.saturating_sub(age), &[])
    }

    /// Like [`Store::expire_step`], for what does not fit.
    pub fn shrink_step(&mut self, keep: StoreConfig) -> Result<Option<u64>> {
        let pragma = |name| self.db.pragma_query_value(None, name, |row| row.get::<_, i64>(0));
        let (page, free) = (pragma("page_size")? as u64, pragma("freelist_count")? as u64);
        let size = pragma("page_count")? as u64 * page;
        if size - free * page > keep.max_size {
            return self.drop_step(i64::MAX, &[LOSSES]);
        }
        // Free pages are reused, so the file is cut only when it is well over its limit.
        if free > 0 && size > keep.max_size + keep.max_size / 16 {
            self.db.pragma(None, "incremental_vacuum", 64, |_| Ok(()))?;
            return Ok((pragma("freelist_count")? < free as i64).then_some(0));
        }
        Ok(None)
    }

    fn drop_step(&mut self, before: i64, last_resort: &[Tier]) -> Result<Option<u64>> {
        let db = self.db.transaction()?;
        let mut dropped = drop_events(&db, &ORDINARY, before)?;
        if dropped.is_none() {
            dropped = drop_empty_sessions(&db, before)?;
        }
        for tier in [OTHER_NOTABLE, VIOLATIONS].iter().chain(last_resort) {
            if dropped.is_none() {
                dropped = drop_events(&db, tier, before)?;
            }
        }
        db.commit()?;
        Ok(dropped)
    }
}

fn drop_events(db: &Connection, tier: &Tier, before: i64) -> Result<Option<u64>> {
    let mut select = db.prepare_cached(tier.oldest)?;
    let rows = select.query_map([], |row| <(i64, i64, i64, i64)>::try_from(row))?;
    let rows = rows.collect::<Result<Vec<_>, _>>()?;
    let mut gaps = FxHashMap::default();
    for (seq, session, time, events) in rows.into_iter().take_while(|row| row.2 < before) {
        db.prepare_cached(tier.delete)?.execute([seq])?;
        let gap = gaps.entry(session).or_insert((0, 0, 0));
        *gap = (seq, time, gap.2 + events);
    }
    for (&session, &(seq, time, events)) in &gaps {
        if !drop_if_empty(db, session)? {
            widen_gap(db, session, seq, time, events)?;
        }
    }
    Ok(gaps.values().map(|gap| gap.2 as u64).reduce(|all, events| all + events))
}

/// A session has one `lost` event for all that retention took from it.
fn widen_gap(db: &Connection, session: i64, seq: i64, time: i64, events: i64) -> Result<()> {
    let (id, expired, old_seq): (String, i64, i64) = db
        .prepare_cached(
            "SELECT id, expired, expired_seq FROM sessions JOIN counts ON session = key
             WHERE key = ?",
        )?
        .query_row([session], |row| row.try_into())?;
    let (seq, expired) = (seq.max(old_seq), expired + events);
    db.prepare_cached(DELETE_NOTABLE)?.execute([old_seq])?;
    put_notable(db, session, &gap(id.into(), EXPIRED, seq as u64, Time(time), expired as u64))?;
    db.prepare_cached("UPDATE counts SET expired = ?, expired_seq = ? WHERE session = ?")?
        .execute([expired, seq, session])?;
    Ok(())
}

/// Those that had no event to go with.
fn drop_empty_sessions(db: &Connection, before: i64) -> Result<Option<u64>> {
    let mut select = db.prepare_cached(
        "SELECT key FROM (SELECT key, ended FROM sessions WHERE state = 'ended' ORDER BY key LIMIT 32)
         WHERE coalesce(ended, 0) < ?",
    )?;
    let keys = select.query_map([before], |row| row.get(0))?.collect::<Result<Vec<i64>, _>>()?;
    let mut dropped = None;
    for key in keys {
        dropped = dropped.or(drop_if_empty(db, key)?.then_some(0));
    }
    Ok(dropped)
}

/// Drops an ended session of which nothing is left but the notes of its losses.
fn drop_if_empty(db: &Connection, session: i64) -> Result<bool> {
    let mut delete = db.prepare_cached(
        "DELETE FROM sessions WHERE key = ? AND state = 'ended'
         AND NOT EXISTS (SELECT 1 FROM batches WHERE session = key)
         AND NOT EXISTS (SELECT 1 FROM notable WHERE session = key AND kind != 10)",
    )?;
    let is_gone = delete.execute([session])? > 0;
    if is_gone {
        db.prepare_cached("DELETE FROM notable WHERE session = ?")?.execute([session])?;
        db.prepare_cached("DELETE FROM counts WHERE session = ?")?.execute([session])?;
    }
    Ok(is_gone)
}
