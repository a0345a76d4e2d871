//! What the record, `check` and `learn` make of changes.

use crate::stage::{Stage, get};
use crate::support::Mock;
use serde_json::json;

#[test]
fn check_judges_each_act_by_its_moment_and_learn_includes_the_grants() {
    let mut stage = Stage::start(&["--allow-connect=127.0.0.3"]);
    let (server, own) = (Mock::http("127.0.0.2:0"), Mock::http("127.0.0.3:0"));
    let host = format!("a.test:{}", server.port);
    assert!(!stage.can(&get(&server.target)));
    stage.change("allow", &["--connect", &host, "--connect=unused.test:443", "--for=1h"]);
    assert!(stage.can(&get(&host)));
    stage.change("revoke", &["--network"]);
    assert!(!stage.can(&get(&own.target)));
    let live = stage.change("grants", &[]);
    stage.ask("stop", &[]).assert_status(0);
    assert_eq!(stage.change("grants", &[]), live);
    assert_eq!((&live[0]["by"], &live[0]["end"]), (&json!("root"), &json!("replaced")));
    stage.record().assert_event(json!({"kind": "session", "op": "grant", "user": "root"}));

    let fence = &stage.fence;
    let recording = fence.write("run.jsonl", stage.ask("events", &["--json"]).stdout);
    let policy = fence.policy("allow.connect = ['127.0.0.3']");
    let checked = fence.fencectl(&["check", &recording, "--policy", &policy]);
    checked.assert_status(1).assert_stdout_has(&server.target).assert_stdout_has(&own.target);
    assert!(!checked.stdout.contains("a.test"), "{checked:?}");

    let learnt = stage.ask("learn", &[]);
    learnt.assert_stdout_has(&format!("\"{host}\"")).assert_stdout_has("unused.test:443");
    assert!(!learnt.stdout.contains("127.0.0.3"), "{learnt:?}");
    fence.sh_with(&["--policy", &fence.whole_policy(&learnt.stdout)], &get(&host)).assert_clean();
}

#[test]
fn learn_takes_a_port_from_a_grant_and_writes_a_granted_path_from_the_home() {
    let stage = Stage::start(&[]);
    stage.fence.exec(&stage.id, "getent hosts a.test; getent hosts b.test");
    let notes = stage.fence.mkdir("~/notes");
    stage.change("allow", &["--connect=a.test:8081", "--write", &notes]);
    stage.ask("stop", &[]);
    let learnt = stage.ask("learn", &[]);
    learnt
        .assert_stdout_has(r#""a.test:8081", # granted"#)
        .assert_stdout_has(r#""~/notes", # granted"#);
    learnt.assert_stdout_has(r#""b.test", # only looked up"#);
    assert!(!learnt.stdout.contains(r#""a.test""#), "{learnt:?}");
}

#[test]
fn the_agent_and_the_user_are_given_a_command_that_works() {
    let stage = Stage::start(&[]);
    let server = Mock::http("127.0.0.2:0");
    let fetch = get(&format!("a.test:{}", server.port));
    let command = format!("fencectl allow {} --connect a.test:{}", stage.id, server.port);
    let route = format!("/v1/sessions/{}/exec", stage.id);
    let reply = stage.fence.post(&route, json!({"argv": ["sh", "-c", fetch]})).ok();
    assert!(
        reply["stderr"].as_str().unwrap().contains(&format!("Your user can grant it: {command}"))
    );
    stage.fence.exec(&stage.id, &fetch).assert_stderr_has(&command);
    stage.ask("show", &[]).assert_stdout_has(&command);
    stage.fence.fencectl(&Vec::from_iter(command.split(' ').skip(1))).assert_status(0);
    assert!(stage.new_call_can(&fetch));
}

#[test]
fn the_hint_for_a_revoked_address_is_that_address_under_any_name() {
    let mut stage = Stage::start(&["--allow-connect=a.test"]);
    let server = Mock::http("127.0.0.2:0");
    let by_name = get(&format!("a.test:{}", server.port));
    stage.change("revoke", &["--connect=127.0.0.2"]);
    stage.change("allow", &["--connect=a.test"]);
    assert!(!stage.can(&by_name));
    stage.record().assert_event(json!({"revoked": 1, "grantable": {"connect": [server.target]}}));
    stage.change("allow", &["--connect", &server.target]);
    assert!(stage.can(&by_name));
}

#[test]
fn a_grant_says_what_it_does_besides_allowing() {
    let stage = Stage::start(&[]);
    let (file, cache) = (stage.fence.write("notes", ""), stage.fence.mkdir("~/.cache/tool"));
    stage.change("revoke", &["--read", &file]);
    stage.ask("allow", &["--write", &stage.fence.work]).assert_stderr_has("overrides revoke #1");
    stage.ask("allow", &["--write", &cache]).assert_stderr_has("reaches the host");
    stage.change("allow", &["--connect=a.test"]);
    stage.ask("allow", &["--connect=a.test", "--for=1m"]).assert_stderr_has("allowed this already");
    stage.ask("allow", &["--listen=3000"]).assert_status(2).assert_stderr_has("`*:3000`");
}
