//! Opening the database, and bringing its tables up to date.

use anyhow::{Result, bail};
use fence_model::{Kind, Verdict};
use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode, OpenFlags};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

pub const FILE_NAME: &str = "events.db";
/// "FENC", which tells fence's database from any other.
const APPLICATION_ID: i64 = 0x4645_4e43;
/// A larger store would delay the start too much; its damage is found when it is met.
const MAX_CHECKED_BYTES: u64 = 64 << 20;

// The SQL here and in this folder spells these numbers out, since partial indexes need literals.
const _: () = assert!(Kind::Lost as u8 == 10);
const _: () = assert!(
    Verdict::Allow as u8 == 0 && Verdict::Quiet as u8 == 1 && Verdict::Violation as u8 == 2
);

/// Entry `n` takes the schema from version `n` to `n + 1`. Released entries never change.
const MIGRATIONS: &[&str] = &[
    "
    CREATE TABLE meta (name TEXT PRIMARY KEY, value) WITHOUT ROWID;

    CREATE TABLE sessions (
        key INTEGER PRIMARY KEY AUTOINCREMENT,
        id TEXT NOT NULL UNIQUE,
        name TEXT,
        owner INTEGER NOT NULL DEFAULT 0,
        state TEXT NOT NULL DEFAULT 'ended',
        started INTEGER NOT NULL DEFAULT 0,
        ended INTEGER,
        labels TEXT NOT NULL DEFAULT '{}',
        json TEXT
    );
    CREATE INDEX sessions_by_name ON sessions (name, started) WHERE name IS NOT NULL;
    CREATE INDEX sessions_by_start ON sessions (started, id);
    CREATE INDEX sessions_unfinished ON sessions (started, id) WHERE state != 'ended';

    -- Apart from `sessions`, since these change with every commit.
    CREATE TABLE counts (
        session INTEGER PRIMARY KEY,
        events INTEGER NOT NULL DEFAULT 0,
        violations INTEGER NOT NULL DEFAULT 0,
        lost INTEGER NOT NULL DEFAULT 0,
        unresolved INTEGER NOT NULL DEFAULT 0,
        unstored INTEGER NOT NULL DEFAULT 0,
        expired INTEGER NOT NULL DEFAULT 0,
        expired_seq INTEGER NOT NULL DEFAULT 0
    );

    CREATE TABLE notable (
        seq INTEGER PRIMARY KEY,
        session INTEGER NOT NULL,
        time INTEGER NOT NULL,
        kind INTEGER NOT NULL,
        verdict INTEGER NOT NULL,
        call INTEGER,
        command INTEGER,
        json TEXT NOT NULL
    );
    CREATE INDEX notable_by_session ON notable (session, seq);
    CREATE INDEX expendable ON notable (seq) WHERE verdict != 2 AND kind != 10;
    CREATE INDEX violations ON notable (seq) WHERE verdict = 2;
    CREATE INDEX violations_by_session ON notable (session, seq) WHERE verdict = 2;

    -- Batches overlap only if they share a `floor`, the lowest seq that any of them may hold.
    CREATE TABLE batches (
        last_seq INTEGER PRIMARY KEY,
        floor INTEGER NOT NULL,
        session INTEGER NOT NULL,
        time INTEGER NOT NULL,
        events INTEGER NOT NULL,
        kinds INTEGER NOT NULL,
        min_call INTEGER,
        max_call INTEGER,
        min_command INTEGER,
        max_command INTEGER,
        packed BLOB NOT NULL
    );
    CREATE INDEX batches_by_session ON batches (session, last_seq, kinds);
",
    "
    -- Of its rows in `notable` and `batches`.
    ALTER TABLE counts ADD bytes INTEGER NOT NULL DEFAULT 0;
    UPDATE counts SET bytes =
        (SELECT coalesce(sum(octet_length(json)), 0) FROM notable WHERE session = counts.session) +
        (SELECT coalesce(sum(length(packed)), 0) FROM batches WHERE session = counts.session);
    CREATE INDEX large ON counts (bytes) WHERE bytes > 65536;
    CREATE INDEX expendable_by_session ON notable (session, seq) WHERE verdict != 2 AND kind != 10;
",
];

/// The file must not be written: it is damaged, or not this release's to change.
#[derive(Debug)]
pub struct Damaged(pub String);

impl std::fmt::Display for Damaged {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str(&self.0)
    }
}

impl std::error::Error for Damaged {}

pub fn is_damage(error: &anyhow::Error) -> bool {
    error.chain().any(|cause| {
        let code = cause.downcast_ref().and_then(rusqlite::Error::sqlite_error_code);
        cause.is::<Damaged>()
            || matches!(code, Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase))
    })
}

pub fn connect(path: &Path, access: OpenFlags) -> Result<Connection> {
    let db = Connection::open_with_flags(path, access | OpenFlags::SQLITE_OPEN_NO_MUTEX)?;
    // Otherwise closing a damaged store would write to it.
    db.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    db.busy_timeout(Duration::from_secs(2))?;
    db.set_prepared_statement_cache_capacity(32);
    db.execute_batch("PRAGMA cache_size = -1024; PRAGMA temp_store = MEMORY")?;
    Ok(db)
}

/// Also says whether the store is a new one.
pub fn open_for_writing(path: &Path) -> Result<(Connection, bool)> {
    const SMALLEST_PAGE_BYTES: u64 = 512;
    // SQLite would take these for a new database, and write over them.
    let length = match path.metadata() {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => 0,
        found => found?.len(),
    };
    match length {
        0 => set_stray_log_aside(path)?,
        1..SMALLEST_PAGE_BYTES => bail!(Damaged("it is cut short".into())),
        _ => {}
    }
    // Only a new file is opened here: closing a descriptor drops SQLite's locks on that file.
    if !path.exists() {
        // SQLite gives its other files this one's mode.
        std::fs::File::options().write(true).create_new(true).mode(0o600).open(path)?;
    }
    let mut db = connect(path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
    let version = version_of(&db, MIGRATIONS.len())?;
    if version > 0 && path.metadata()?.len() <= MAX_CHECKED_BYTES {
        let finding: String = db.query_row("PRAGMA quick_check(1)", [], |row| row.get(0))?;
        if finding != "ok" {
            bail!(Damaged(format!("it is damaged ({})", finding.replace('\n', " "))));
        }
    }
    if version == 0 {
        // There is nothing to lose yet, and a first run need not wait for the disk.
        db.execute_batch("PRAGMA synchronous = OFF; PRAGMA auto_vacuum = INCREMENTAL")?;
    }
    db.execute_batch("PRAGMA journal_mode = WAL; PRAGMA wal_autocheckpoint = 0")?;
    migrate(&mut db, version, MIGRATIONS)?;
    db.execute_batch("PRAGMA synchronous = NORMAL")?;
    Ok((db, version == 0))
}

/// A log without its database may hold the only copy of recent events.
pub fn set_stray_log_aside(path: &Path) -> Result<()> {
    let log = path.with_extension("db-wal");
    if log.metadata().is_ok_and(|log| log.len() > 0) {
        let aside = path.with_extension(format!("db-wal.{}", fence_model::Time::now().0));
        std::fs::rename(&log, &aside)?;
        log::warn!("{} had no database; it is now {}", log.display(), aside.display());
    }
    // Only an index of the log.
    let _ = std::fs::remove_file(path.with_extension("db-shm"));
    Ok(())
}

fn version_of(db: &Connection, newest: usize) -> Result<usize> {
    let number = |sql| db.query_row(sql, [], |row| row.get::<_, i64>(0));
    if number("SELECT count(*) FROM sqlite_schema")? == 0 {
        return Ok(0);
    }
    let version = number("PRAGMA user_version")?;
    if number("PRAGMA application_id")? != APPLICATION_ID || version < 1 {
        bail!(Damaged("it is not a store of fence's".into()));
    }
    if version > newest as i64 {
        bail!(Damaged(format!(
            "a newer release wrote it (schema {version}; this one knows up to {newest})"
        )));
    }
    Ok(version as usize)
}

/// All steps or none.
fn migrate(db: &mut Connection, from: usize, migrations: &[&str]) -> Result<()> {
    if from < migrations.len() {
        let change = db.transaction()?;
        migrations[from..].iter().try_for_each(|step| change.execute_batch(step))?;
        change.pragma_update(None, "application_id", APPLICATION_ID)?;
        change.pragma_update(None, "user_version", migrations.len() as i64)?;
        change.commit()?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn first_release() -> Connection {
        let mut db = Connection::open_in_memory().unwrap();
        migrate(&mut db, 0, &MIGRATIONS[..1]).unwrap();
        db.execute_batch("INSERT INTO sessions (id) VALUES ('kept')").unwrap();
        db
    }

    #[test]
    fn a_migration_keeps_the_rows_and_raises_the_version() {
        let mut db = first_release();
        migrate(&mut db, 1, &[MIGRATIONS[0], "ALTER TABLE sessions ADD note DEFAULT '!'"]).unwrap();
        let row = db.query_row("SELECT id || note FROM sessions", [], |row| row.get(0));
        assert_eq!((row, version_of(&db, 2).unwrap()), (Ok("kept!".to_owned()), 2));
    }

    #[test]
    fn a_migration_that_fails_changes_nothing() {
        let mut db = first_release();
        migrate(&mut db, 1, &[MIGRATIONS[0], "DELETE FROM sessions", "not SQL"]).unwrap_err();
        let rows = db.query_row("SELECT count(*) FROM sessions", [], |row| row.get(0));
        assert_eq!((rows, version_of(&db, 3).unwrap()), (Ok(1), 1));
    }
}
