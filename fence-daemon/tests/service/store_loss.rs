//! A store that is removed, replaced, rolled back or damaged leaves no session clean.

use crate::support::{Fence, wait_until};
use std::fs;

fn path(fence: &Fence, name: &str) -> String {
    format!("{}/{name}", fence.state)
}

fn remove(fence: &Fence, names: &[&str]) {
    names.iter().for_each(|name| fs::remove_file(path(fence, name)).unwrap());
}

const STORE: [&str; 3] = ["events.db", "events.db-wal", "events.db-shm"];

/// Copies these files of a daemon that is stopped meanwhile, and gives a way to put them back.
fn back_up<'a>(fence: &'a Fence, names: &'a [&str]) -> impl Fn() + 'a {
    let copy = |name| path(fence, &format!("{name}.copy"));
    fence.stop_daemon();
    names.iter().for_each(|name| _ = fs::copy(path(fence, name), copy(name)).unwrap());
    fence.restart();
    move || names.iter().for_each(|name| fs::rename(copy(name), path(fence, name)).unwrap())
}

#[test]
fn a_store_that_is_removed_while_the_daemon_is_down_is_a_loss() {
    for gone in [&STORE[..], &["events.db", "seq"]] {
        let fence = Fence::start();
        let id = fence.session(&[]);
        fence.exec(&id, "cat ~/.ssh/key");
        let mut run = fence.agent(&["--fail-on-violation"]);
        assert_ne!(run.obey("cat ~/.ssh/key"), 0);
        fence.get("/v1/events").ok();
        fence.kill_daemon();
        remove(&fence, gone);
        fence.restart();
        fence.assert_lost(&id, "store", "earlier events");
        run.say("exit 0");
        assert_eq!(run.status(), 3);
        fence.sh_with(&["--fail-on-violation"], "true").assert_clean();
    }
}

#[test]
fn a_store_that_is_rolled_back_while_the_daemon_is_down_is_a_loss() {
    for restored in [&["events.db"][..], &["events.db", "seq"]] {
        let fence = Fence::start();
        let earlier = fence.session(&[]);
        let restore = back_up(&fence, restored);
        let later = fence.session(&[]);
        for id in [&earlier, &later] {
            fence.exec(id, "cat ~/.ssh/key");
        }
        fence.stop_daemon();
        restore();
        fence.restart();
        for id in [&earlier, &later] {
            fence.assert_lost(id, "store", "the store lacks");
        }
    }
}

#[test]
fn a_store_that_is_removed_while_the_daemon_is_up_is_a_loss_and_violations_still_count() {
    for gone in [&STORE[..], &["events.db"], &["events.db-wal"]] {
        let fence = Fence::start();
        let id = fence.session(&[]);
        fence.exec(&id, "true").assert_clean();
        let mut run = fence.agent(&["--fail-on-violation"]);
        assert_ne!(run.obey("cat ~/.ssh/key"), 0);
        fence.get("/v1/events").ok();
        remove(&fence, gone);
        assert_eq!(fence.describe(&id)["conclusion"], "inconclusive");
        run.say("exit 0");
        assert_eq!(run.status(), 1);
        fence.assert_lost(&id, "store", "removed or replaced");
        remove(&fence, &STORE);
        fence.fencectl(&["stop", &id, "--fail-on-violation"]).assert_status(3);
        wait_until("a new store", || fence.is_ready());
        fence.sh_with(&["--fail-on-violation"], "true").assert_clean();
    }
}

#[test]
fn an_older_store_that_is_put_in_place_while_the_daemon_is_up_is_a_loss() {
    let fence = Fence::start();
    let (live, ended) = (fence.session(&[]), fence.session(&[]));
    let restore = back_up(&fence, &["events.db"]);
    fence.exec(&live, "true").assert_clean();
    fence.exec(&ended, "cat ~/.ssh/key");
    fence.fencectl(&["stop", &ended]).assert_status(0);
    restore();
    assert_eq!(fence.describe(&ended)["conclusion"], "inconclusive");
    fence.assert_lost(&live, "store", "removed or replaced");
}

#[test]
fn a_damaged_store_is_an_error_unless_the_answer_is_in_memory() {
    let fence = Fence::start();
    fence.sh_with(&["--name=ended"], "cat ~/.ssh/key");
    let live = fence.session(&[]);
    fence.exec(&live, "cat ~/.ssh/key");
    fence.stop_daemon();
    let mut damaged = fs::read(path(&fence, "events.db")).unwrap();
    damaged[..8192].fill(0xff);
    fs::write(path(&fence, "events.db"), damaged).unwrap();
    fence.spawn_daemon();
    wait_until("the daemon to answer", || fence.try_http("GET", "/healthz", "").is_ok());
    fence.sh_with(&["--name=new"], "cat ~/.ssh/key");

    for command in [
        &["events", "--violations"][..],
        &["events", "--violations", "--follow"],
        &["events", "ended"],
        &["events", &live, "--violations"],
        &["sessions"],
        &["show", "ended"],
        &["commands", "ended"],
        &["report", "ended"],
    ] {
        fence.fencectl(command).assert_status(2).assert_stdout("").assert_stderr_has("events.db");
    }
    for route in ["events", "sessions", "sessions/ended", "sessions/ended/summary"] {
        fence.get(&format!("/v1/{route}")).assert_problem(503, "events.db");
    }
    fence.fencectl(&["stop", "ended", "--fail-on-violation"]).assert_status(3);

    assert_eq!(fence.violated("new"), [fence.path("~/.ssh/key")]);
    fence.fencectl(&["sessions", "--state=running"]).assert_stdout_has(&live);
    fence.assert_lost(&live, "store", "earlier events");
}
