//! Every command and route gives a session the same conclusion.

use crate::common::{Talker, open_many};
use crate::support::{Fence, parse_events, wait_until};
use serde_json::json;
use std::io::read_to_string;
use std::process::Stdio;

const SMALL_STORE: &str = "[store]\nmax_size = '1MiB'";

#[track_caller]
fn assert_concluded(fence: &Fence, id: &str, conclusion: &str) {
    assert_eq!(fence.describe(id)["conclusion"], conclusion);
    assert_eq!(fence.fencectl(&["show", id, "--json"]).json()["conclusion"], conclusion);
    let listed = fence.fencectl(&["sessions", "--json"]).json();
    let listed = listed.as_array().unwrap().iter().find(|session| session["id"] == id).unwrap();
    assert_eq!(listed["conclusion"], conclusion);
    let summary = fence.get(&format!("/v1/sessions/{id}/summary")).ok();
    assert_eq!(summary["session"]["conclusion"], conclusion);
    for (command, start) in [(&["show", id][..], "Conclusion"), (&["sessions"], id)] {
        let text = fence.fencectl(command).stdout;
        let line = text.lines().find(|line| line.starts_with(start)).unwrap();
        assert!(line.contains(conclusion), "{text}");
    }
    let field = format!(r#""conclusion":"{conclusion}""#);
    assert!(fence.fencectl(&["report", id]).stdout.contains(&field));
}

#[test]
fn stop_judges_the_whole_session_and_exec_only_its_call() {
    let fence = Fence::start();
    let (clean, guilty) = (fence.session(&[]), fence.session(&[]));
    let exec =
        |id, script| fence.fencectl(&["exec", id, "--fail-on-violation", "sh", "-c", script]);
    exec(&clean, "exit 7").assert_status(7);
    exec(&guilty, "cat ~/.ssh/key; true").assert_status(1);
    exec(&guilty, "true").assert_status(0);
    assert_eq!(fence.call(&guilty, "cat ~/.ssh/key")["conclusion"], "violated");
    assert_eq!(fence.call(&guilty, "false")["conclusion"], "clean");
    for (id, conclusion, status) in [(&clean, "clean", 0), (&guilty, "violated", 1)] {
        for _live_then_ended in 0..2 {
            assert_concluded(&fence, id, conclusion);
            fence.fencectl(&["stop", id, "--fail-on-violation"]).assert_status(status);
        }
        fence.fencectl(&["stop", id]).assert_status(0);
    }
    fence.fencectl(&["stop", "absent", "--fail-on-violation"]).assert_status(2);
    let schemas = fence.get("/openapi.json").ok()["components"]["schemas"].take();
    assert_eq!(schemas["Conclusion"]["enum"], json!(["clean", "inconclusive", "violated"]));
    for name in ["Session", "ExecReply"] {
        assert!(schemas[name]["required"].as_array().unwrap().contains(&json!("conclusion")));
    }
}

#[test]
fn a_call_is_not_blamed_for_one_that_overlaps_it() {
    let fence = Fence::start();
    let id = fence.session(&[]);
    let mut command = fence.ctl(&["exec", &id, "--fail-on-violation"]);
    let mut innocent = Talker::spawn(command.args(["sh", "-c", "echo ready; read line"]));
    assert_eq!(innocent.hear(), "ready");
    std::thread::scope(|scope| {
        let wait = "touch began; until [ -e go ]; do sleep 0.05; done";
        let through_api = scope.spawn(|| fence.call(&id, wait));
        wait_until("the call to begin", || fence.exists("began"));
        assert_eq!(fence.call(&id, "cat ~/.ssh/key; touch go")["conclusion"], "violated");
        assert_eq!(through_api.join().unwrap()["conclusion"], "clean");
    });
    innocent.say("");
    assert_eq!(innocent.status(), 0);
}

#[test]
fn a_session_that_breaks_is_inconclusive_and_so_is_its_call() {
    let fence = Fence::start();
    let id = fence.session(&[]);
    let mut command = fence.ctl(&["exec", &id, "--fail-on-violation"]);
    let mut call = Talker::spawn(command.args(["sh", "-c", "echo ready; read line"]));
    assert_eq!(call.hear(), "ready");
    std::fs::write(fence.cgroup(&id).join("supervisor/cgroup.kill"), "1").unwrap();
    assert_eq!(call.status(), 3);
    assert_concluded(&fence, &id, "inconclusive");
    fence.fencectl(&["stop", &id, "--fail-on-violation"]).assert_status(3);
    fence.fencectl(&["events", &id]).assert_stderr_has("inconclusive");
}

#[test]
fn a_call_that_a_stop_cuts_short_says_so() {
    let fence = Fence::start();
    for _ in 0..10 {
        let id = fence.session(&[]);
        let mut command = fence.ctl(&["exec", &id, "sh", "-c", "echo ready; read line"]);
        let mut call = Talker::spawn(command.stderr(Stdio::piped()));
        assert_eq!(call.hear(), "ready");
        fence.fencectl(&["stop", &id]).assert_status(0);
        assert_eq!(call.status(), 137);
        let said = read_to_string(call.child.stderr.take().unwrap()).unwrap();
        assert_eq!(said, "fence: the session was stopped\n");
    }
}

#[test]
fn retention_changes_no_conclusion() {
    let fence = Fence::with_config(SMALL_STORE);
    let (clean, stepped) = (fence.session(&[]), fence.session(&[]));
    fence.exec(&clean, "true").assert_clean();
    let mut run = fence.agent(&["--name=run", "--fail-on-violation"]);
    assert_ne!(run.obey("cat ~/.ssh/key"), 0);
    let log = format!("{}/call.jsonl", fence.root);
    let mut command =
        fence.ctl(&["exec", &stepped, "--quiet", "--fail-on-violation", "--events", &log]);
    let mut exec =
        Talker::spawn(command.args(["sh", "-c", "cat ~/.ssh/key; echo ready; read line"]));
    assert_eq!(exec.hear(), "ready");

    // Each keeps within its share, so that the oldest events go and not its own.
    let crowd = || fence.fencectl(&["run", "-q", "sh", "-c", &open_many("~/.ssh/key", 150)]);
    wait_until("the violations to be evicted", || {
        crowd();
        fence.violated("run").is_empty() && fence.violated(&stepped).is_empty()
    });
    run.say("exit 0");
    exec.say("");
    assert_eq!((run.status(), exec.status()), (1, 1));
    let events = parse_events(&fence.read(&log));
    let [.., loss, end] = &events[..] else { panic!("{events:?}") };
    assert_eq!((&*loss.op, loss.count), ("call", 1));
    assert_eq!(json!(end)["conclusion"], "violated");
    assert_concluded(&fence, &stepped, "violated");
    assert_ne!(fence.describe(&clean)["expired"], 0);
    assert_concluded(&fence, &clean, "clean");
    fence
        .fencectl(&["events", &stepped, "--violations"])
        .assert_stderr_has("retention has dropped");
    wait_until("the run to be dropped", || {
        crowd();
        fence.get("/v1/sessions/run").status == 404
    });
    fence.fencectl(&["stop", "run", "--fail-on-violation"]).assert_status(1);
}

#[test]
fn an_events_file_that_the_command_wrote_does_not_outlast_an_absent_daemon() {
    let fence = Fence::start();
    let events = fence.path("events");
    let mut command = fence.ctl(&["run", "-w", &fence.work, "--events", &events, "--"]);
    let script = "rm events; echo forged > events; echo ready; read line";
    let mut run = Talker::spawn(command.args(["sh", "-c", script]));
    assert_eq!(run.hear(), "ready");
    fence.stop_daemon();
    run.say("");
    assert_eq!((run.status(), &*fence.read("events")), (125, ""));
    fence.restart();
}
