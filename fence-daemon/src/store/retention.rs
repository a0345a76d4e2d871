//! Keeping the store within its size and age, in steps short enough to hold up no commit.

use super::write::{add_bytes, put_notable};
use super::{EXPIRED, Store, gap};
use crate::config::StoreConfig;
use anyhow::Result;
use fence_model::Time;
use rusqlite::{Connection, OptionalExtension, params_from_iter};
use rustc_hash::FxHashMap;

/// A session that holds more than this part of the store is the first to lose events.
const SHARES: u64 = 8;

/// Rows to drop, oldest first. The conditions are those of partial indexes.
struct Tier {
    table: &'static str,
    seq: &'static str,
    condition: &'static str,
    /// A row's number of events, and of bytes.
    sizes: &'static str,
    step: u32,
}

const ORDINARY: Tier = Tier {
    table: "batches",
    seq: "last_seq",
    condition: "true",
    sizes: "events, length(packed)",
    step: 48,
};
/// Not `lost` events (kind 10): they stay for as long as their session does.
const OTHER_NOTABLE: Tier = Tier {
    table: "notable",
    seq: "seq",
    condition: "verdict != 2 AND kind != 10",
    sizes: "1, octet_length(json)",
    step: 128,
};
const VIOLATIONS: Tier = Tier { condition: "verdict = 2", ..OTHER_NOTABLE };
const LOSSES: Tier = Tier {
    condition: "kind = 10 AND json ->> 'op' != 'retention'",
    sizes: "json ->> 'count', octet_length(json)",
    ..OTHER_NOTABLE
};

impl Tier {
    /// Gives each row's `seq`, session, time and sizes.
    fn oldest(&self, is_of_one_session: bool) -> String {
        let Self { table, seq, condition, sizes, step } = self;
        let own = if is_of_one_session { "AND session = ?" } else { "" };
        format!(
            "SELECT {seq}, session, time, {sizes} FROM {table} WHERE {condition} {own}
             ORDER BY {seq} LIMIT {step}"
        )
    }
}

/// Which rows may go.
#[derive(Clone, Copy)]
enum Scope {
    Before(i64),
    /// That session's, until they add up to this many bytes.
    Excess {
        session: i64,
        bytes: i64,
    },
}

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
            return match self.trim_largest(keep.max_size / SHARES)? {
                None => self.drop_step(i64::MAX, &[LOSSES]),
                dropped => Ok(dropped),
            };
        }
        // Free pages are reused, so the file is cut only when it is well over its limit.
        if free > 0 && size > keep.max_size + keep.max_size / 16 {
            self.db.pragma(None, "incremental_vacuum", 64, |_| Ok(()))?;
            return Ok((pragma("freelist_count")? < free as i64).then_some(0));
        }
        Ok(None)
    }

    /// Drops a little of the largest session that has more than `share` bytes.
    fn trim_largest(&mut self, share: u64) -> Result<Option<u64>> {
        let db = self.db.transaction()?;
        let largest = "SELECT session, bytes - ?1 FROM counts WHERE bytes > 65536 AND bytes > ?1
                       ORDER BY bytes DESC LIMIT 1";
        let found = db.prepare_cached(largest)?.query_row([share as i64], |row| row.try_into());
        let Some((session, bytes)) = found.optional()? else { return Ok(None) };
        let mut dropped = None;
        for tier in [ORDINARY, OTHER_NOTABLE, VIOLATIONS, LOSSES] {
            if dropped.is_none() {
                dropped = drop_events(&db, &tier, Scope::Excess { session, bytes })?;
            }
        }
        db.commit()?;
        Ok(dropped)
    }

    fn drop_step(&mut self, before: i64, last_resort: &[Tier]) -> Result<Option<u64>> {
        let db = self.db.transaction()?;
        let mut dropped = drop_events(&db, &ORDINARY, Scope::Before(before))?;
        if dropped.is_none() {
            dropped = drop_empty_sessions(&db, before)?;
        }
        for tier in [OTHER_NOTABLE, VIOLATIONS].iter().chain(last_resort) {
            if dropped.is_none() {
                dropped = drop_events(&db, tier, Scope::Before(before))?;
            }
        }
        db.commit()?;
        Ok(dropped)
    }
}

fn drop_events(db: &Connection, tier: &Tier, scope: Scope) -> Result<Option<u64>> {
    let Tier { table, seq, .. } = tier;
    let (session, before, mut excess) = match scope {
        Scope::Before(time) => (None, time, i64::MAX),
        Scope::Excess { session, bytes } => (Some(session), i64::MAX, bytes),
    };
    let mut select = db.prepare_cached(&tier.oldest(session.is_some()))?;
    let rows = select.query_map(params_from_iter(session), |row| row.try_into())?;
    let rows: Vec<(i64, i64, i64, i64, i64)> = rows.collect::<Result<_, _>>()?;
    let mut delete = db.prepare_cached(&format!("DELETE FROM {table} WHERE {seq} = ?"))?;
    let mut gaps = FxHashMap::default();
    for (seq, session, time, events, bytes) in rows {
        if time >= before || excess <= 0 {
            break;
        }
        delete.execute([seq])?;
        excess -= bytes;
        let gap = gaps.entry(session).or_insert((0, 0, 0, 0));
        *gap = (seq, time, gap.2 + events, gap.3 + bytes);
    }
    for (&session, &(seq, time, events, bytes)) in &gaps {
        if !drop_if_empty(db, session)? {
            add_bytes(db, session, -bytes)?;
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
    db.prepare_cached("DELETE FROM notable WHERE seq = ?")?.execute([old_seq])?;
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_step_looks_through_the_rows_that_it_keeps() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(&folder.path().join("store")).unwrap();
        for (tier, session, index) in [
            (OTHER_NOTABLE, None, "expendable"),
            (OTHER_NOTABLE, Some(1), "expendable_by_session"),
            (VIOLATIONS, None, "violations"),
            (VIOLATIONS, Some(1), "violations_by_session"),
            (ORDINARY, Some(1), "batches_by_session"),
        ] {
            let explain = format!("EXPLAIN QUERY PLAN {}", tier.oldest(session.is_some()));
            let plan = store.db.query_row(&explain, params_from_iter(session), |row| row.get(3));
            let plan: String = plan.unwrap();
            assert!(plan.split(' ').any(|word| word == index), "{plan}");
        }
    }
}
