//! An old run, judged against a new policy.

use crate::logs::{check, violations};
use crate::support::{Fence, finish};
use crate::wander::Wander;
use fence_daemon::model::Event;
use serde_json::{Value, json};

fn event(fields: Value) -> String {
    let mut event = serde_json::to_value(Event::default()).unwrap();
    event.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    format!("{event}\n")
}

#[test]
fn a_recording_keeps_its_verdicts_under_its_own_policy() {
    let fence = Fence::start();
    let (job, log) = (Wander::prepare(&fence), fence.fresh("run", "jsonl"));
    let id = fence.session(&["--mode", "audit", "--policy", &job.policy]);
    let live = fence.exec(&id, &job.command);
    fence.write(&log, fence.fencectl(&["events", &id, "--json"]).stdout);
    let again = check(&fence, &[&log, "--policy", &job.policy]);
    assert_eq!(violations(&again.events), violations(&live.events));
    again.assert_status(1).assert_stderr_has("(0 new, 0 lifted");
}

#[test]
fn a_new_policy_shows_what_changes() {
    let fence = Fence::start();
    let (env, log, out) =
        (fence.write(".env", "decoy"), fence.fresh("run", "jsonl"), &fence.outside);
    let script = format!("cat .env; echo x > {out}/x; echo x > mine");
    fence
        .fencectl(&["run", "--mode", "audit", "--events", &log, "--", "sh", "-c", &script])
        .assert_status(0);
    let wider = format!("allow.write = \"{out}\"\n");
    let policy = fence.policy(&format!("{wider}[[deny]]\nid = \"env\"\nread = \"$WORKDIR/.env\""));

    // From another folder and home: the recording knows its own.
    let text =
        finish(fence.ctl(&["check", &log, "--policy", &policy]).current_dir("/").env("HOME", "/"));
    text.assert_status(1).assert_stderr_has("(1 new, 1 lifted");
    text.assert_stdout_has(&format!("new violation: read {env} [env]"));
    text.assert_stdout_has(&format!("lifted: write {out}/x [default-write]"));
    let lifted = check(&fence, &[&log, "--policy", &fence.policy(&wider)]);
    let was = json!({"verdict": "violation", "rule": "default-write"});
    assert_eq!(lifted.assert_status(0).json()["was"], was);
}

#[test]
fn each_session_of_a_recording_has_its_own_folders() {
    let fence = Fence::without_daemon();
    let start = |id: &str| {
        event(
            json!({"session": id, "kind": "session", "op": "start", "cwd": format!("/{id}"), "home": "/h"}),
        )
    };
    let write =
        |id: &str| event(json!({"session": id, "kind": "write", "op": "openat", "target": "/a/x"}));
    let end = |id: &str| event(json!({"session": id, "kind": "session", "op": "end"}));
    let lines = [start("a"), start("b"), write("a"), write("b"), end("a"), end("b")];
    fence.write("log", lines.concat());
    check(&fence, &["log"]).assert_violations(&[json!({"session": "b", "line": 4})]);
}

#[test]
fn a_recording_with_holes_is_inconclusive_and_a_newer_one_is_refused() {
    let fence = Fence::without_daemon();
    let read = event(json!({"target": "/etc/hosts"}));
    let holes = [
        event(json!({"kind": "lost", "count": 7})),
        event(json!({"target": "/x", "unresolved": true})),
        event(json!({"kind": "exec", "target": "/usr/bin/rm", "argv": ["rm"], "truncated": true})),
        event(json!({"kind": "connect", "target": "no address"})),
        event(json!({"kind": "newer"})),
        read[..20].to_owned(),
    ];
    for hole in holes {
        fence.write("log", read.clone() + &hole);
        let run = check(&fence, &["log"]);
        let is_the_hole = |gap: &Event| gap.op != "no-end" && gap.details().line == Some(2);
        assert!(run.assert_status(3).events.iter().any(is_the_hole), "{run:?}");
    }
    fence.write("log", read + "{\"v\": 2}\n");
    check(&fence, &["log"]).assert_status(2).assert_stderr_has("log:2: the event has version 2");
}
