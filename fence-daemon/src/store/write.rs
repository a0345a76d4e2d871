//! Adding to the record.

use super::{codec, is_notable, kind_bit, schema};
use anyhow::Result;
use fence_model::{Event, Session, State};
use rusqlite::types::{FromSql, ToSql};
use rusqlite::{Connection, OpenFlags, OptionalExtension, params};
use rustc_hash::FxHashMap;
use std::path::Path;

/// A reader unpacks at most this many events that it does not want.
const MAX_OVERLAP_EVENTS: usize = 2048;
const PAGE_BYTES: usize = 4096;

/// What is stored together or not at all.
#[derive(Default)]
pub struct Commit<'a> {
    pub sessions: Vec<&'a Session>,
    /// In the order of their `seq`.
    pub events: &'a [Event],
    /// `lost` events for what could not be stored earlier. They add to their sessions' `lost`.
    pub gaps: Vec<&'a Event>,
    pub cursor: Option<&'a [u8]>,
    pub last_seq: u64,
}

/// The one connection that writes.
pub struct Store {
    pub(super) db: Connection,
    /// Unfinished sessions as their rows have them, with zero for each count.
    written: FxHashMap<String, (i64, Session)>,
    is_new: bool,
}

impl Store {
    pub fn open(path: &Path) -> Result<Self> {
        let (db, is_new) = schema::open_for_writing(path)?;
        Ok(Self { db, written: FxHashMap::default(), is_new })
    }

    /// It was made when it was opened, and has had no commit since.
    pub fn is_new(&self) -> bool {
        self.is_new
    }

    pub fn last_seq(&self) -> Result<u64> {
        Ok(self.get::<i64>("last_seq")?.unwrap_or(0) as u64)
    }

    pub fn cursor(&self) -> Result<Option<Vec<u8>>> {
        self.get("cursor")
    }

    pub fn get<T: FromSql>(&self, name: &str) -> Result<Option<T>> {
        let mut select = self.db.prepare_cached("SELECT value FROM meta WHERE name = ?")?;
        Ok(select.query_row([name], |row| row.get(0)).optional()?)
    }

    pub fn set(&self, name: &str, value: impl ToSql) -> Result<()> {
        set(&self.db, name, value)
    }

    /// Returns roughly how many bytes it added to the write-ahead log.
    pub fn commit(&mut self, commit: &Commit) -> Result<usize> {
        let result = self.try_commit(commit);
        if result.is_err() {
            self.written.clear();
        }
        result
    }

    fn try_commit(&mut self, commit: &Commit) -> Result<usize> {
        let db = self.db.transaction()?;
        let mut bytes = 5 * PAGE_BYTES;
        for session in &commit.sessions {
            put_session(&db, &mut self.written, session)?;
        }
        let key_of = |id: &str| match self.written.get(id) {
            Some((key, _)) => Ok(*key),
            None => session_key(&db, id),
        };
        for events in commit.events.chunks(MAX_OVERLAP_EVENTS) {
            for (id, events) in by_session(events) {
                let key = key_of(id)?;
                // Each session has its own place in the indexes.
                bytes += PAGE_BYTES;
                let (notable, ordinary): (Vec<_>, Vec<_>) =
                    events.all.into_iter().partition(|event| is_notable(event));
                let mut own = put_batch(&db, key, events.floor, &ordinary)?;
                for event in notable {
                    own += put_notable(&db, key, event)?;
                }
                add_bytes(&db, key, own as i64)?;
                bytes += own;
            }
        }
        for gap in &commit.gaps {
            let key = key_of(&gap.session)?;
            add_bytes(&db, key, put_notable(&db, key, gap)? as i64)?;
            db.prepare_cached("UPDATE counts SET unstored = unstored + ? WHERE session = ?")?
                .execute([gap.count as i64, key])?;
        }
        if let Some(cursor) = commit.cursor {
            set(&db, "cursor", cursor)?;
        }
        set(&db, "last_seq", commit.last_seq as i64)?;
        db.commit()?;
        self.is_new = false;
        for session in commit.sessions.iter().filter(|session| session.state == State::Ended) {
            self.written.remove(&session.id);
        }
        Ok(bytes)
    }

    /// Moves everything into the main file and empties the log.
    pub fn finish(&self) -> Result<()> {
        Ok(self.db.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |_| Ok(()))?)
    }
}

fn set(db: &Connection, name: &str, value: impl ToSql) -> Result<()> {
    db.prepare_cached("INSERT OR REPLACE INTO meta VALUES (?, ?)")?
        .execute(params![name, value])?;
    Ok(())
}

pub(super) fn add_bytes(db: &Connection, session: i64, bytes: i64) -> Result<()> {
    db.prepare_cached("UPDATE counts SET bytes = bytes + ? WHERE session = ?")?
        .execute([bytes, session])?;
    Ok(())
}

struct Group<'a> {
    floor: u64,
    all: Vec<&'a Event>,
}

fn by_session(events: &[Event]) -> FxHashMap<&str, Group<'_>> {
    let mut groups = FxHashMap::default();
    for run in events.chunk_by(|a, b| a.session == b.session) {
        let new = || Group { floor: events[0].seq, all: Vec::new() };
        groups.entry(&*run[0].session).or_insert_with(new).all.extend(run);
    }
    groups
}

/// Makes the rows if need be, so that an event is kept even if its session was never described.
fn session_key(db: &Connection, id: &str) -> Result<i64> {
    let mut select = db.prepare_cached("SELECT key FROM sessions WHERE id = ?")?;
    if let Some(key) = select.query_row([id], |row| row.get(0)).optional()? {
        return Ok(key);
    }
    let key = db.prepare_cached("INSERT INTO sessions (id) VALUES (?)")?.insert([id])?;
    db.prepare_cached("INSERT INTO counts (session) VALUES (?)")?.execute([key])?;
    Ok(key)
}

fn put_session(
    db: &Connection,
    written: &mut FxHashMap<String, (i64, Session)>,
    session: &Session,
) -> Result<()> {
    let bare = Session { events: 0, violations: 0, lost: 0, unresolved: 0, ..session.clone() };
    let key = match written.get(&session.id) {
        Some((key, old)) if *old == bare => *key,
        _ => {
            let key = session_key(db, &session.id)?;
            // The fields alone: a conclusion without the counts would be wrong.
            let mut json = Vec::new();
            Session::serialize(&bare, &mut serde_json::Serializer::new(&mut json))?;
            db.prepare_cached(
                "UPDATE sessions SET name = ?, owner = ?, state = ?, started = ?, ended = ?,
                 labels = ?, json = ? WHERE key = ?",
            )?
            .execute(params![
                session.name,
                session.owner,
                session.state.as_str(),
                session.started.0,
                session.ended.map(|time| time.0),
                serde_json::to_string(&session.labels)?,
                str::from_utf8(&json)?,
                key,
            ])?;
            written.insert(session.id.clone(), (key, bare));
            key
        }
    };
    let Session { events, violations, lost, unresolved, .. } = *session;
    db.prepare_cached(
        "UPDATE counts SET events = ?, violations = ?, lost = ?, unresolved = ? WHERE session = ?",
    )?
    .execute([events as i64, violations as i64, lost as i64, unresolved as i64, key])?;
    Ok(())
}

pub(super) fn put_notable(db: &Connection, session: i64, event: &Event) -> Result<usize> {
    let json = serde_json::to_string(event)?;
    db.prepare_cached("INSERT INTO notable VALUES (?, ?, ?, ?, ?, ?, ?, ?)")?.execute(params![
        event.seq as i64,
        session,
        event.time.0,
        event.kind as u8,
        event.verdict as u8,
        event.call,
        event.command,
        json,
    ])?;
    Ok(json.len())
}

fn put_batch(db: &Connection, session: i64, floor: u64, events: &[&Event]) -> Result<usize> {
    let Some(last) = events.last() else { return Ok(0) };
    let calls = || events.iter().filter_map(|event| event.call);
    let commands = || events.iter().filter_map(|event| event.command);
    let packed = codec::encode(events)?;
    db.prepare_cached("INSERT INTO batches VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)")?.execute(
        params![
            last.seq as i64,
            floor as i64,
            session,
            last.time.0,
            events.len() as i64,
            events.iter().fold(0, |kinds, event| kinds | kind_bit(event.kind)),
            calls().min(),
            calls().max(),
            commands().min(),
            commands().max(),
            packed,
        ],
    )?;
    Ok(packed.len())
}

/// Copies the write-ahead log into the main file, on a connection that holds up no commit.
pub struct Checkpointer(Connection);

impl Checkpointer {
    pub fn open(path: &Path) -> Result<Self> {
        let db = schema::connect(path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
        db.execute_batch("PRAGMA synchronous = NORMAL")?;
        Ok(Self(db))
    }

    /// Returns the length of the log in bytes.
    pub fn run(&self) -> Result<u64> {
        let sql = "PRAGMA wal_checkpoint(PASSIVE)";
        let pages: i64 = self.0.query_row(sql, [], |row| row.get(1))?;
        Ok(pages.max(0) as u64 * PAGE_BYTES as u64)
    }
}
