//! Many sessions and many processes.

use crate::common::{SMALL_POLICY, sized};
use crate::support::Fence;
use serde_json::json;
use std::collections::BTreeSet;

/// Calls `work` with each number below `count`, on a few threads.
fn in_parallel(count: usize, work: impl Fn(usize) + Sync) {
    const THREADS: usize = 4;
    let work = &work;
    std::thread::scope(|scope| {
        for first in 0..THREADS {
            scope.spawn(move || (first..count).step_by(THREADS).for_each(work));
        }
    });
}

#[test]
fn two_hundred_sessions_at_once_each_see_only_their_own_events() {
    const SESSIONS: usize = 200;
    let fence = Fence::start();
    in_parallel(SESSIONS, |n| {
        fence.create(json!({"name": format!("s{n}"), "policy_text": SMALL_POLICY}));
    });
    assert_eq!(fence.metric("fence_sessions_active"), SESSIONS as f64);
    in_parallel(SESSIONS, |n| {
        let reply = fence.call(&format!("s{n}"), &format!("echo > mark-{n}; cat ~/.ssh/mark-{n}"));
        assert_eq!(reply["violations"].as_array().unwrap().len(), 1, "{reply}");
    });
    let mut processes = BTreeSet::new();
    for n in 0..SESSIONS {
        let events = fence.record(&format!("session=s{n}"));
        let marks = events.iter().filter(|e| e.op == "openat" && e.target.contains("/mark-"));
        let expected = [format!("mark-{n}"), format!("~/.ssh/mark-{n}")].map(|p| fence.path(&p));
        assert!(marks.clone().map(|event| &event.target).eq(&expected), "s{n}: {events:#?}");
        assert!(marks.take(1).all(|event| processes.insert((event.pid, event.time))));
    }
    in_parallel(SESSIONS, |n| drop(fence.http("DELETE", &format!("/v1/sessions/s{n}"), "").ok()));
    assert_eq!(fence.metric("fence_sessions_active"), 0.0);
    assert_eq!(fence.metric("fence_violations_total"), SESSIONS as f64);
    assert_eq!(fence.metric("fence_events_lost_total"), 0.0);
}

#[test]
fn soak_as_many_sessions_as_are_allowed_start_in_distinct_folders() {
    let sessions = sized(12, 4000);
    let fence = Fence::start();
    fence.write("~/.ssh/key", "decoy");
    in_parallel(sessions, |n| {
        fence.create(json!({"name": format!("s{n}"), "workdir": fence.mkdir(&format!("w{n}"))}));
    });
    println!("with {sessions} sessions the daemon has {} KiB", fence.memory());
    assert_eq!(
        (fence.metric("fence_sessions_active"), fence.is_ready()),
        (sessions as f64, sessions < 3600)
    );
    let first = fence.describe("s0");
    for n in [0, sessions / 2, sessions - 1] {
        let reply = fence.call(&format!("s{n}"), "touch own && cat ~/.ssh/key; true > ../w1/other");
        assert_eq!(reply["violations"].as_array().unwrap().len(), 2, "{reply}");
        assert!(fence.exists(&format!("w{n}/own")) && !fence.exists("w1/other"));
        let session = fence.describe(&format!("s{n}"));
        assert_eq!(
            (&session["coverage"], &session["caveats"]),
            (&first["coverage"], &first["caveats"])
        );
    }
    in_parallel(sessions, |n| drop(fence.http("DELETE", &format!("/v1/sessions/s{n}"), "").ok()));
    assert_eq!(fence.metric("fence_events_lost_total"), 0.0);
}

/// Does `work` four times. After the first two, nothing may go on growing.
fn levels_off(fence: &Fence, mut work: impl FnMut(usize)) {
    const SLACK_KIB: u64 = 8 << 10;
    let open_files = || std::fs::read_dir(format!("/proc/{}/fd", fence.daemon_pid().unwrap()));
    let measure = |round| {
        work(round);
        fence.post("/v1/sync", json!({})).ok();
        (fence.get("/metrics").body.lines().count(), fence.memory(), open_files().unwrap().count())
    };
    let rounds: Vec<_> = (0..4).map(measure).collect();
    println!("metric lines, KiB and open files after each round: {rounds:?}");
    let (settled, last) = (rounds[1], rounds[3]);
    assert!(last.0 == settled.0 && last.1 < settled.1 + SLACK_KIB && last.2 < settled.2 + 16);
    assert_eq!(fence.metric("fence_events_lost_total"), 0.0);
}

#[test]
fn soak_series_and_memory_level_off_over_many_sessions() {
    let each_round = sized(80, 10_000) / 4;
    let fence = Fence::start();
    levels_off(&fence, |round| {
        in_parallel(each_round, |n| {
            let name = format!("s{round}-{n}");
            fence.create(
                json!({"name": name, "labels": {&name: name}, "policy_text": SMALL_POLICY}),
            );
            fence.call(&name, &format!("true < ~/.ssh/{name}"));
            fence.http("DELETE", &format!("/v1/sessions/{name}"), "").ok();
        });
    });
    assert_eq!(fence.metric("fence_violations_total"), each_round as f64 * 4.0);
}

#[test]
fn soak_series_and_memory_level_off_over_many_processes() {
    const EACH_CALL: usize = 500;
    let processes = sized(2000, 1_000_000);
    let fence = Fence::start();
    let id = fence.create(json!({}));
    let script =
        format!("i=0; while [ $i -lt {EACH_CALL} ]; do (true < ~/.ssh/$$-$i); i=$((i+1)); done");
    levels_off(&fence, |_| {
        in_parallel(processes / 4 / EACH_CALL, |_| drop(fence.call(&id, &script)));
    });
    assert_eq!(fence.describe(&id)["violations"], processes);
}
