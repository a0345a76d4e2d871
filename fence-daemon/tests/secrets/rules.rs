//! `http` entries in a session, and in each command that reads a policy.

use crate::stage::{Stage, refused};
use crate::support::finish;
use serde_json::json;

const POLICY: &str = r#"
allow.http = ["GET|HEAD api.test/repos/**", "POST api.test/repos/*/issues", "GET api.test:80/plain"]
[[deny]]
id = "no-keys"
reason = "Keys are not for agents."
http = "api.test/repos/*/keys/**"
"#;
const CURL: &str = r"curl -sS -w '%{http_code}\n'";

#[test]
fn only_listed_requests_reach_the_host_and_each_is_an_event_of_its_command() {
    let stage = Stage::start();
    let script = format!(
        "{CURL} -H 'x-note: in-a-header' https://api.test/repos/a?in-the-query
         {CURL} -d in-the-body https://api.test/repos/a/issues; {CURL} http://api.test/plain
         {CURL} -X DELETE https://api.test/repos/a; {CURL} https://api.test/user
         {CURL} https://api.test/repos/a/KEYS/; {CURL} https://api.test/repos/a/%6Beys/1"
    );
    let run = stage.sh(&[&stage.policy(POLICY)], &script);
    let passed = ["GET /repos/a?in-the-query", "POST /repos/a/issues", "GET /plain"];
    assert_eq!(stage.server.take_lines(), passed);
    assert_eq!(run.stdout.lines().filter(|&line| line == "403").count(), 4);
    run.assert_stdout_has("[no-keys]: Keys are not for agents.").assert_violations(&[
        refused("default-http", "DELETE https://api.test/repos/a"),
        refused("default-http", "GET https://api.test/user"),
        refused("no-keys", "GET https://api.test/repos/a/KEYS/"),
        refused("no-keys", "GET https://api.test/repos/a/%6Beys/1"),
    ]);
    let (requests, curls) = (
        run.find(json!({"kind": "http"})),
        run.find(json!({"kind": "exec", "target": "/usr/bin/curl"})),
    );
    assert!(!json!(requests).to_string().contains("in-"));
    assert_eq!((requests.len(), curls.len()), (7, 7));
    for (request, curl) in requests.iter().zip(curls) {
        assert_eq!(
            (request.pid, request.command, &*request.exe),
            (curl.pid, curl.command, "/usr/bin/curl")
        );
    }
    run.assert_event(
        json!({"target": "GET http://api.test/plain", "status": 200, "verdict": "allow"}),
    );

    let direct =
        format!("{CURL} -k --resolve api.test:443:127.0.0.2 -X DELETE https://api.test/repos/a");
    stage.fence.unfenced(&direct).assert_stdout("ok\n200\n");
}

#[test]
fn audit_mode_lets_a_request_pass_and_kill_mode_ends_the_session() {
    let stage = Stage::start();
    let (policy, script) =
        (stage.policy(POLICY), format!("{CURL} https://api.test/user; sleep $0"));
    let run = stage.sh(&[&policy, "--mode=audit"], &script.replace("$0", "0"));
    run.assert_stdout("ok\n200\n")
        .assert_violations(&[json!({"rule": "default-http", "outcome": "allowed"})]);
    stage.server.take();
    let run = stage.sh(&[&policy, "--mode=kill"], &script.replace("$0", "600"));
    run.assert_status(137).assert_event(json!({"rule": "default-http"}));
    assert_eq!(stage.server.take().len(), 0);
}

#[test]
fn a_hint_a_grant_and_a_learnt_policy_each_allow_the_refused_request_and_no_other() {
    let stage = Stage::start();
    let (policy, script) =
        (stage.policy(POLICY), format!("{CURL} -X PUT https://api.test/repos/a"));
    let id = stage.session(&[&policy]);
    let run = stage.fence.exec(&id, &script);
    run.assert_stdout_has(&format!("fencectl allow {id} --http 'PUT api.test/repos/a'"));
    let hint = run.violations()[0].details().hint.clone().unwrap();
    stage.sh(&[&stage.policy(&hint)], &script).assert_stdout("ok\n200\n");

    let change = |verb, entry| stage.fence.fencectl(&[verb, &id, "--http", entry]);
    change("allow", "PUT api.test/repos/a").assert_status(0);
    stage.fence.exec(&id, &script).assert_stdout("ok\n200\n");
    stage.fence.exec(&id, &format!("{script}b")).assert_stdout_has("403");
    change("revoke", "PUT api.test/repos/a").assert_status(0);
    stage.fence.exec(&id, &script).assert_stdout_has("403");
    change("allow", "GET api.test/repos/a/keys/1").assert_stderr_has("no-keys");
    change("allow", "GET apart.test/a").assert_stderr_has("had none");

    let learnt = stage.fence.fencectl(&["learn", &id]);
    let learnt = format!("--policy={}", stage.fence.whole_policy(&learnt.assert_status(0).stdout));
    stage.sh(&[&learnt], &script).assert_stdout("ok\n200\n").assert_clean();
    stage.sh(&[&learnt], &script.replace("PUT", "DELETE")).assert_stdout_has("403");
}

#[test]
fn check_judges_a_recording_by_another_policy_and_a_scenario_asserts_on_requests() {
    let stage = Stage::start();
    let (policy, recording) = (stage.policy(POLICY), stage.fence.fresh("recording", "jsonl"));
    let run = [
        "run",
        "--events",
        &recording,
        "--allow-http=api.test",
        "--",
        "curl",
        "https://api.test/user",
    ];
    stage.fence.fencectl(&run).assert_status(0);
    let checked = stage.fence.fencectl(&["check", &policy, &recording]);
    checked
        .assert_status(1)
        .assert_stdout_has("GET https://api.test/user")
        .assert_stdout_has("default-http");
    stage
        .fence
        .fencectl(&[
            "check",
            "--policy",
            &stage.fence.policy("allow.connect = 'api.test'"),
            &recording,
        ])
        .assert_status(0);

    let scenario = format!(
        r#"version = 1
        [[scenario]]
        name = "listed"
        policy = "{0}"
        explain = "http GET https://api.test/repos/a"
        expect = {{ violations = [] }}
        [[scenario]]
        name = "live"
        policy = "{0}"
        run = "curl -s https://api.test/repos/a/keys"
        expect = {{ violations = [{{ rule = "no-keys", kind = "http" }}] }}"#,
        policy.trim_start_matches("--policy=")
    );
    finish(stage.fence.ctl(&["test"]).arg(stage.fence.write("cases.toml", scenario)))
        .assert_status(0);
}

#[test]
fn a_refused_head_or_upload_gets_its_403_in_either_version() {
    let stage = Stage::start();
    stage.fence.write("large", vec![0; 3 << 20]);
    let script = format!(
        "for version in --http1.1 --http2; do for way in -I '-T large' '-d x'; do
           {CURL} -o /dev/null $version $way https://api.test/user; done
           curl -sSI $version https://api.test/repos/a | grep -i -o 'content-length: 3'; done"
    );
    let run = stage.sh(&[&stage.policy(POLICY)], &script);
    run.assert_stdout(&"403\n403\n403\ncontent-length: 3\n".repeat(2));
    assert!(!run.stderr.contains("curl:"), "{}", run.stderr);
}
