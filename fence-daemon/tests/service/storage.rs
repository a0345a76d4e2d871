//! A full disk or a damaged store stops the record, never the enforcement.

use crate::common::{isolate_mounts, open_many};
use crate::support::{Fence, wait_until};
use rustix::mount::{MountFlags, UnmountFlags};
use serde_json::json;
use std::fs;

#[test]
fn on_a_full_disk_rules_hold_and_violations_are_stored_once_there_is_room() {
    isolate_mounts();
    let fence = Fence::without_daemon();
    let options = c"size=16m,mode=755";
    rustix::mount::mount("tmpfs", &*fence.state, "tmpfs", MountFlags::empty(), options).unwrap();
    fence.start_daemon(&[]);
    let history = fence.write("~/.bash_history", "decoy");
    let mut agent = fence.agent(&["--name=agent"]);
    let innocent = fence.session(&[]);
    let filler = format!("{}/filler", fence.state);
    fs::write(&filler, vec![0; 17 << 20]).unwrap_err();
    wait_until("the store to fill", || {
        agent.obey(&open_many("absent-$(date +%N)-", 500));
        !fence.is_ready()
    });
    fence.get("/readyz").assert_problem(503, "disk is full");
    assert_eq!((fence.get("/healthz").status, fence.metric("fence_store_healthy")), (200, 0.0));

    assert_ne!(agent.obey("cat ~/.bash_history"), 0);
    assert_eq!(fence.violated("agent"), [&*history]);
    assert_eq!(fence.metric("fence_violations_total"), 1.0);
    assert!(fence.metric(r#"fence_events_lost_total{stage="store"}"#) > 0.0);
    let run = fence.sh("cat ~/.bash_history");
    assert!(matches!(run.assert_stdout("").status, 1 | 125), "{run:?}");

    assert_eq!(fence.call(&innocent, "true")["conclusion"], "inconclusive");
    fence.assert_lost(&innocent, "store", "could not be written");

    fs::remove_file(filler).unwrap();
    wait_until("the store to recover", || fence.is_ready());
    fence.restart();
    assert_eq!(fence.violated("agent"), [history]);
    assert_ne!(fence.describe("agent")["lost"], 0);
    assert_eq!(fence.describe(&innocent)["conclusion"], "inconclusive");
    agent.say("exit 0");
    assert_eq!(agent.status(), 0);
    fence.stop_daemon();
    assert_eq!(fence.leftovers().len(), 1, "only the test's own mount is left");
    rustix::mount::unmount(&*fence.state, UnmountFlags::DETACH).unwrap();
}

#[test]
fn with_a_damaged_store_sessions_are_taken_back_and_the_file_is_left_alone() {
    let fence = Fence::start();
    let history = fence.write("~/.bash_history", "decoy");
    let mut agent = fence.agent(&["--name=agent"]);
    fence.stop_daemon();
    let store = format!("{}/events.db", fence.state);
    let mut damaged = fs::read(&store).unwrap();
    damaged[..8192].fill(0xff);
    fs::write(&store, &damaged).unwrap();

    fence.spawn_daemon();
    wait_until("the daemon to answer", || fence.try_http("GET", "/healthz", "").is_ok());
    fence.get("/readyz").assert_problem(503, "events.db");
    assert_eq!(fence.metric("fence_store_healthy"), 0.0);
    assert_ne!(agent.obey("cat ~/.bash_history"), 0);
    assert_eq!(fence.violated("agent"), [&*history]);
    let run = fence.sh("cat ~/.bash_history");
    run.assert_status(1).assert_event(json!({"rule": "shell-history", "outcome": "blocked"}));
    fence.sh_with(&["--fail-on-violation"], "true").assert_status(3);
    assert!(fs::read(&store).unwrap() == damaged);

    fs::rename(&store, format!("{store}.damaged")).unwrap();
    wait_until("a new store", || fence.is_ready());
    fence.restart();
    assert_eq!(fence.violated("agent"), [history]);
    agent.say("exit 5");
    assert_eq!(agent.status(), 5);
}
