//! A store that cannot be written: nothing is overwritten, and nothing is silently lost.

use crate::fixture::{Record, bulky_path, eventually, read, session, violation};
use fence_daemon::journal::Query;
use fence_daemon::model::{Event, Kind, Session, Time, Verdict};
use rusqlite::Connection;
use rustix::mount::{MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::thread::UnshareFlags;
use std::fs;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use tempfile::TempDir;

fn closed_store() -> (TempDir, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let record = Record::open(folder.path());
    record.describe(session("old"));
    record.add((0..500).map(|n| violation("old", bulky_path(n))));
    drop(record);
    let file = folder.path().join("events.db");
    (folder, file)
}

/// Opens the store, uses it and closes it. Returns what the journal said was wrong.
fn is_left_alone(file: &Path) -> String {
    let before = fs::read(file).unwrap();
    let record = Record::open(file.parent().unwrap());
    record.describe(session("new"));
    record.add([read("new", "/plain"), violation("new", "/secret")]);
    let kept = record.all(Query { verdict: Some(Verdict::Violation), ..Query::of_session("new") });
    assert_eq!((kept.len(), &*kept[0].target), (1, "/secret"), "it is served from memory");
    record.journal.events(&Query::default()).unwrap_err();
    record.journal.events(&Query::of_session("old")).unwrap_err();
    assert!(kept[0].seq > 500);
    assert_eq!(record.journal.session("new").unwrap().lost, 1);
    assert_eq!(record.metric("fence_store_healthy"), 0.0);
    let trouble = record.journal.trouble().unwrap();
    drop(record);
    assert!(fs::read(file).unwrap() == before, "the file changed");
    assert_eq!(file.with_extension("db-wal").metadata().map_or(0, |log| log.len()), 0);
    trouble
}

#[test]
fn a_new_store_has_a_schema_version_and_is_private() {
    let (_folder, file) = closed_store();
    let db = Connection::open(&file).unwrap();
    assert_eq!(db.query_row("PRAGMA user_version", [], |row| row.get(0)), Ok(2));
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn a_newer_releases_store_is_left_alone() {
    let (_folder, file) = closed_store();
    Connection::open(&file).unwrap().execute_batch("PRAGMA user_version = 99").unwrap();
    assert!(is_left_alone(&file).contains("a newer release wrote it (schema 99"));
}

#[test]
fn another_programs_database_is_left_alone() {
    let (_folder, file) = closed_store();
    Connection::open(&file).unwrap().execute_batch("PRAGMA application_id = 7").unwrap();
    assert!(is_left_alone(&file).contains("not a store of fence's"));
}

#[test]
fn a_damaged_store_is_left_alone() {
    let harms: [fn(&fs::File); 4] = [
        |file| file.write_all_at(b"not a database at all", 0).unwrap(),
        |file| file.write_all_at(&[0xff; 8192], 100 << 10).unwrap(),
        |file| file.set_len(50_000).unwrap(),
        |file| file.set_len(1).unwrap(),
    ];
    for harm in harms {
        let (_folder, file) = closed_store();
        harm(&fs::File::options().write(true).open(&file).unwrap());
        assert!(is_left_alone(&file).contains("it is left as it is"));
    }
}

#[test]
fn damage_that_a_reader_meets_is_an_error_and_stops_the_writing() {
    let folder = tempfile::tempdir().unwrap();
    Record::open(folder.path()).add([read("a", "/1")]);
    let db = Connection::open(folder.path().join("events.db")).unwrap();
    db.execute_batch("UPDATE batches SET packed = substr(packed, 1, 12)").unwrap();
    drop(db);
    let record = Record::open(folder.path());
    let error = record.journal.events(&Query::default()).unwrap_err();
    assert!(format!("{error:#}").contains("a batch of events is damaged"), "{error:#}");
    assert!(record.journal.trouble().is_some());
}

#[test]
fn moving_a_damaged_store_away_starts_a_new_one_with_what_waited() {
    let (folder, file) = closed_store();
    fs::write(&file, "damaged".repeat(1000)).unwrap();
    let record = Record::open(folder.path());
    record.describe(session("new"));
    record.add([violation("new", "/secret")]);
    fs::rename(&file, folder.path().join("kept.db")).unwrap();
    eventually("the store is healthy", || record.journal.trouble().is_none());
    drop(record);
    let record = Record::open(folder.path());
    assert_eq!(record.violations().len(), 1);
    assert!(record.journal.session("new").is_some());
}

#[test]
fn a_store_that_is_removed_while_in_use_is_made_anew_with_the_live_sessions() {
    let folder = tempfile::tempdir().unwrap();
    let record = Record::open(folder.path());
    record.describe(Session { owner: 7, ..session("live") });
    for name in ["events.db", "events.db-wal", "events.db-shm"] {
        fs::remove_file(folder.path().join(name)).unwrap();
    }
    record.add([violation("live", "/secret")]);
    eventually("the store is healthy", || record.journal.trouble().is_none());
    drop(record);
    let record = Record::open(folder.path());
    assert_eq!(record.violations().len(), 1);
    assert_eq!(record.journal.session("live").unwrap().owner, 7);
}

/// A small file system that only this thread, and those it starts, can see.
struct SmallDisk(TempDir);

impl SmallDisk {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        // SAFETY: the descriptor table stays shared; only the mounts and working folder part.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }.expect("tests run as root");
        let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
        rustix::mount::mount_change("/", private).unwrap();
        rustix::mount::mount("tmpfs", folder.path(), "tmpfs", MountFlags::empty(), c"size=8m")
            .unwrap();
        Self(folder)
    }

    fn fill(&self) {
        let error = fs::write(self.0.path().join("filler"), vec![0; 9 << 20]).unwrap_err();
        assert_eq!(error.kind(), std::io::ErrorKind::StorageFull);
    }

    fn free(&self) {
        fs::remove_file(self.0.path().join("filler")).unwrap();
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        let _ = rustix::mount::unmount(self.0.path(), UnmountFlags::DETACH);
    }
}

#[test]
fn on_a_full_disk_violations_wait_and_the_rest_is_counted() {
    let disk = SmallDisk::new();
    let record = Record::open(disk.0.path());
    record.describe(session("a"));
    record.add([violation("a", "/before")]);
    disk.fill();
    record.add((0..5000).map(|n| read("a", bulky_path(n))).chain([violation("a", "/during")]));
    assert!(record.journal.trouble().unwrap().contains("disk is full"));
    assert_eq!(record.metric("fence_store_healthy"), 0.0);
    assert_eq!(record.metric(r#"fence_events_lost_total{stage="store"}"#), 5000.0);

    let is_whole = |record: &Record| {
        let events = record.all(Query::default());
        let seen: Vec<_> = events.iter().map(|e| (e.kind, &*e.target, e.count)).collect();
        let expected =
            [(Kind::Read, "/before", 1), (Kind::Lost, "", 5000), (Kind::Read, "/during", 1)];
        assert_eq!(seen, expected);
        assert_eq!(record.journal.session("a").unwrap().lost, 5000);
    };
    is_whole(&record);
    disk.free();
    eventually("the store is healthy", || record.metric("fence_store_healthy") == 1.0);
    is_whole(&record);
    drop(record);
    is_whole(&Record::open(disk.0.path()));
}

#[test]
fn what_a_daemon_could_never_store_makes_its_sessions_inconclusive() {
    let disk = SmallDisk::new();
    let record = Record::open(disk.0.path());
    record.describe(session("a"));
    disk.fill();
    record.add((0..2000).map(|n| violation("a", bulky_path(n))));
    drop(record);
    disk.free();
    let record = Record::open(disk.0.path());
    assert_eq!(record.journal.session("a").unwrap().lost, 2000);
    assert!(record.journal.last_seq() >= 2000);
}

#[test]
fn trouble_that_no_commit_met_clears_without_one() {
    let disk = SmallDisk::new();
    let record = Record::open(disk.0.path());
    disk.fill();
    eventually("a write fails", || {
        record.journal.set_bookmark(&bulky_path(Time::now().0 as u64 >> 4).repeat(100), 1);
        record.journal.trouble().is_some()
    });
    disk.free();
    eventually("the store is healthy", || record.journal.trouble().is_none());
}

#[test]
fn a_first_start_on_a_full_disk_recovers_once_there_is_room() {
    let disk = SmallDisk::new();
    disk.fill();
    let record = Record::open(disk.0.path());
    record.add([violation("a", "/secret")]);
    assert!(record.journal.trouble().is_some());
    disk.free();
    eventually("the store is healthy", || record.journal.trouble().is_none());
    drop(record);
    assert_eq!(Record::open(disk.0.path()).violations().len(), 1);
}

#[test]
fn what_waits_is_not_passed_off_as_all_of_a_session() {
    let (folder, file) = closed_store();
    fs::write(&file, "damaged".repeat(1000)).unwrap();
    let record = Record::open(folder.path());
    record.add([read("old", "/plain"), violation("old", "/secret")]);
    record.journal.events(&Query::of_session("old")).unwrap_err();
    record.add([Event { kind: Kind::Lost, op: "store".into(), ..read("old", "") }]);
    assert!(record.all(Query::of_session("old")).iter().any(Event::is_violation));
}
