//! Reading the record. Readers hold up neither each other nor the writer.

use super::{Damaged, Found, Query, SessionFilter, codec, is_notable_kind, kind_bit, schema};
use anyhow::Result;
use fence_model::{Event, Kind, Search, Session, Verdict};
use rusqlite::types::Value;
use rusqlite::{Connection, OpenFlags, OptionalExtension, Row, params_from_iter};
use std::path::Path;

pub struct Reader(Connection);

/// A statement whose text holds only fixed conditions; every value is bound.
struct Select {
    sql: String,
    values: Vec<Value>,
}

impl Select {
    fn new(start: &str) -> Self {
        Self { sql: start.to_owned(), values: Vec::new() }
    }

    fn and<const N: usize>(&mut self, condition: &str, values: [Value; N]) {
        self.sql.push_str(" AND ");
        self.sql.push_str(condition);
        self.values.extend(values);
    }

    /// Adds the condition only if there is a value for it.
    fn and_given(&mut self, condition: &str, value: Option<impl Into<Value>>) {
        if let Some(value) = value {
            self.and(condition, [value.into()]);
        }
    }

    /// Calls `each` until it returns false.
    fn rows(
        self,
        db: &Connection,
        order: &str,
        mut each: impl FnMut(&Row) -> Result<bool>,
    ) -> Result<()> {
        let mut statement = db.prepare_cached(&format!("{} ORDER BY {order}", self.sql))?;
        let mut rows = statement.query(params_from_iter(self.values))?;
        while let Some(row) = rows.next()? {
            if !each(row)? {
                break;
            }
        }
        Ok(())
    }
}

const SESSIONS: &str = "SELECT json, events, violations, lost + unstored, unresolved
    FROM sessions CROSS JOIN counts ON session = key WHERE json IS NOT NULL";

impl Reader {
    pub fn open(path: &Path) -> Result<Self> {
        Ok(Self(schema::connect(path, OpenFlags::SQLITE_OPEN_READ_ONLY)?))
    }

    /// The first matches whose `seq` is at most `horizon`.
    pub fn events(&mut self, query: &Query, horizon: u64) -> Result<Found> {
        self.search(&query.clone().into(), horizon)
    }

    pub(crate) fn search(&mut self, query: &Search, horizon: u64) -> Result<Found> {
        // One snapshot, or retention could move events out of sight between the two reads.
        let db = self.0.transaction()?;
        let mut found = notable(&db, query, horizon)?;
        let horizon = found.cut_after.unwrap_or(horizon);
        found.merge(ordinary(&db, query, horizon)?);
        Ok(found)
    }

    /// The next page of the events that have rows of their own.
    pub(crate) fn notable_after(&self, after: u64) -> Result<Vec<Event>> {
        let query =
            Search::from(Query { after, limit: super::MAX_PAGE_EVENTS, ..Query::default() });
        Ok(notable(&self.0, &query, u64::MAX)?.into_page(&query).events)
    }

    pub fn session(&self, id: &str) -> Result<Option<Session>> {
        let mut select = self.0.prepare_cached(&format!("{SESSIONS} AND id = ?"))?;
        select.query([id])?.next()?.map(session_of).transpose()
    }

    /// How many of the session's events could not be stored, and how many retention has dropped.
    pub fn missing(&self, id: &str) -> Result<(u64, u64)> {
        let mut select = self.0.prepare_cached(
            "SELECT unstored, expired FROM sessions JOIN counts ON session = key WHERE id = ?",
        )?;
        let counts = select.query_row([id], |row| Ok((count(row, 0)?, count(row, 1)?)));
        Ok(counts.optional()?.unwrap_or_default())
    }

    pub fn sessions(&self, filter: &SessionFilter) -> Result<Vec<Session>> {
        let mut select = Select::new(SESSIONS);
        select.and_given("name = ?", filter.name.clone());
        select.and_given("owner = ?", filter.owner);
        select.and_given("state = ?", filter.state.map(|state| state.to_string()));
        if filter.unfinished {
            select.and("state != 'ended'", []);
        }
        // As `Session::conclusion`.
        let conclusion = "CASE WHEN violations > 0 THEN 'violated'
            WHEN lost + unstored + unresolved > 0 OR json ->> '$.end' = 'broken' THEN 'inconclusive'
            ELSE 'clean' END = ?";
        select.and_given(conclusion, filter.conclusion.map(|it| it.to_string()));
        if let Some((started, id)) = filter.before.clone() {
            select.and("(started, id) < (?, ?)", [started.into(), id.into()]);
        }
        for (key, value) in filter.labels.iter().cloned() {
            let has = "EXISTS (SELECT 1 FROM json_each(labels) l WHERE l.key = ? AND l.value = ?)";
            select.and(has, [key.into(), value.into()]);
        }
        for word in &filter.words {
            let has = "(instr(lower(id || ' ' || ifnull(name, '')), ?) OR EXISTS (SELECT 1 FROM
                json_each(labels) l WHERE instr(lower(l.key || '=' || l.value), ?)))";
            select.and(has, [word.to_ascii_lowercase().into(), word.to_ascii_lowercase().into()]);
        }
        let mut sessions = Vec::new();
        select.rows(&self.0, "started DESC, id DESC", |row| {
            sessions.push(session_of(row)?);
            Ok(filter.limit.is_none_or(|limit| sessions.len() < limit))
        })?;
        Ok(sessions)
    }
}

fn count(row: &Row, column: usize) -> rusqlite::Result<u64> {
    row.get::<_, i64>(column).map(|count| count as u64)
}

fn damaged(what: &str, cause: impl std::fmt::Display) -> Damaged {
    Damaged(format!("{what} is damaged ({cause})"))
}

fn session_of(row: &Row) -> Result<Session> {
    let session = serde_json::from_slice(row.get_ref(0)?.as_bytes()?)
        .map_err(|cause| damaged("a session", cause))?;
    Ok(Session {
        events: count(row, 1)?,
        violations: count(row, 2)?,
        lost: count(row, 3)?,
        unresolved: count(row, 4)?,
        ..session
    })
}

fn select_in_scope(start: &str, query: &Search) -> Select {
    let mut select = Select::new(start);
    select.and_given("session = (SELECT key FROM sessions WHERE id = ?)", query.session.clone());
    select.and_given("(SELECT owner FROM sessions WHERE key = session) = ?", query.owner);
    select
}

fn bound(seq: u64) -> Value {
    i64::try_from(seq).unwrap_or(i64::MAX).into()
}

fn notable(db: &Connection, query: &Search, horizon: u64) -> Result<Found> {
    let mut select = select_in_scope("SELECT seq, json FROM notable WHERE true", query);
    select.and("seq > ? AND seq <= ?", [bound(query.after), bound(horizon)]);
    if query.verdict == Some(Verdict::Violation) {
        // Spelt out, so that the partial indexes apply.
        select.and("verdict = 2", []);
    }
    let masks = [Verdict::Allow, Verdict::Quiet, Verdict::Violation].map(|v| query.kind_mask(v));
    let wanted = "(1 << kind) & CASE verdict WHEN 0 THEN ? WHEN 1 THEN ? ELSE ? END";
    select.and(wanted, masks.map(Value::from));
    select.and_given("call = ?", query.call);
    select.and_given("command = ?", query.command);
    select.and_given("time >= ?", query.since.map(|since| since.0));
    select.and_given("json ->> '$.rule' = ?", query.rule.clone());
    for (key, value) in query.labels.iter().cloned() {
        let has = "EXISTS (SELECT 1 FROM json_each(notable.json, '$.labels') l WHERE l.key = ? AND l.value = ?)";
        select.and(has, [key.into(), value.into()]);
    }
    let mut found = Found::default();
    select.rows(db, "seq", |row| {
        let event = serde_json::from_slice(row.get_ref(1)?.as_bytes()?);
        found.push(event.map_err(|cause| damaged("an event", cause))?);
        found.cut_after = Some(count(row, 0)?).filter(|_| found.fills(query));
        Ok(found.cut_after.is_none())
    })?;
    Ok(found)
}

fn ordinary(db: &Connection, query: &Search, horizon: u64) -> Result<Found> {
    let mut found = Found::default();
    let packed_kinds = Kind::ALL.iter().filter(|&&kind| !is_notable_kind(kind));
    let kinds = packed_kinds.fold(0, |all, &kind| all | kind_bit(kind));
    let kinds = kinds & query.kind_mask(Verdict::Allow);
    if kinds == 0 {
        return Ok(found);
    }
    let mut select = select_in_scope(
        "SELECT floor, (SELECT id FROM sessions WHERE key = session), packed FROM batches WHERE true",
        query,
    );
    select.and("last_seq > ? AND kinds & ?", [bound(query.after), kinds.into()]);
    select.and_given("? BETWEEN min_call AND max_call", query.call);
    select.and_given("? BETWEEN min_command AND max_command", query.command);
    // A batch has the time of its last event, and those before that may be a little later.
    select.and_given("time >= ? - 60000000000", query.since.map(|since| since.0));
    let mut last_floor = 0;
    select.rows(db, "last_seq", |row| {
        let floor = count(row, 0)?;
        if floor > horizon {
            return Ok(false);
        }
        if floor != last_floor && found.fills(query) {
            found.cut_after = Some(floor - 1);
            return Ok(false);
        }
        last_floor = floor;
        codec::decode(row.get_ref(2)?.as_blob()?, row.get_ref(1)?.as_str()?.into(), |event| {
            if event.seq <= horizon && query.matches(event) {
                found.push(event.clone());
            }
        })
        .map_err(|cause| damaged("a batch of events", cause))?;
        Ok(true)
    })?;
    Ok(found)
}
