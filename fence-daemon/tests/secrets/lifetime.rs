//! The gateway outlives the daemon, and nothing outlives the gateway.

use crate::common::{OBEY, Talker};
use crate::stage::{KEY, SECRET, Stage, refused};
use crate::support::{Run, wait_until};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

const GET: &str = "curl -sSf -o /dev/null -u me:$API_KEY https://api.test";

fn shell(stage: &Stage) -> (String, Talker) {
    let id = stage
        .session(&[SECRET, &stage.policy("[[deny]]\nid = 'closed'\nhttp = 'api.test/closed'")]);
    let mut shell = Talker::spawn(&mut stage.fence.ctl(&["exec", &id, "--", "bash", "-c", OBEY]));
    assert_eq!(shell.obey(&format!("{GET}/first")), 0);
    (id, shell)
}

#[test]
fn rules_and_keys_hold_while_the_daemon_is_away_and_its_record_is_whole() {
    let stage = Stage::start();
    let (id, mut shell) = shell(&stage);
    stage.fence.kill_daemon();
    assert_eq!([shell.obey(&format!("{GET}/away")), shell.obey(&format!("{GET}/closed"))], [0, 22]);
    stage.fence.restart();
    assert_eq!(shell.obey(&format!("{GET}/back")), 0);
    let seen = stage.server.take();
    assert!(seen.len() == 3 && seen.iter().all(|it| it.text().contains(KEY)), "{seen:?}");
    let record = Run { events: stage.fence.events(&id), ..Run::default() };
    record.assert_violations(&[refused("closed", "GET https://api.test/closed")]);
    assert_eq!(record.find(json!({"kind": "http", "exe": "/usr/bin/curl"})).len(), 4);
}

#[test]
fn the_hosts_of_a_dead_gateway_are_closed_and_the_session_says_so() {
    let stage = Stage::start();
    let (id, mut shell) = shell(&stage);
    kill_process(Pid::from_raw(stage.gateway_of(&id) as i32).unwrap(), Signal::KILL).unwrap();
    wait_until("the warning", || {
        stage.fence.fencectl(&["show", &id]).stdout.contains("gateway has died")
    });
    assert_eq!(shell.obey(&format!("{GET}/after -k")), 7);
    assert_eq!(stage.server.take_lines(), ["GET /first"]);
    let record = Run { events: stage.fence.events(&id), ..Run::default() };
    record.assert_event(json!({"kind": "lost", "op": "gateway"}));
}

#[test]
fn the_gateway_ends_with_its_session() {
    let stage = Stage::start();
    let id = stage.session(&[SECRET]);
    let status = format!("/proc/{}/status", stage.gateway_of(&id));
    stage.fence.fencectl(&["stop", &id]).assert_status(0);
    wait_until("its end", || {
        std::fs::read_to_string(&status).map_or(true, |it| it.contains("zombie"))
    });
}

#[test]
fn the_gateway_ends_with_its_session_while_the_daemon_is_away() {
    let stage = Stage::start();
    let mut run = stage.fence.ctl(&["run", "--name=job", SECRET, "--", "bash", "-c", OBEY]);
    let mut shell = Talker::spawn(run.env("API_KEY", KEY));
    assert_eq!(shell.obey(&format!("{GET}/first")), 0);
    let id = stage.fence.describe("job")["id"].as_str().unwrap().to_owned();
    let members = format!("{}/gateway/cgroup.procs", stage.cgroup_of(&id));
    stage.fence.kill_daemon();
    shell.say("exit");
    wait_until("its end", || stage.fence.read(&members).is_empty());
    stage.fence.restart();
    stage.fence.wait_for_end(&id);
    assert_eq!(stage.fence.describe(&id)["conclusion"], "clean");
}

#[test]
fn a_request_with_no_answer_yet_is_recorded_as_its_session_ends() {
    let stage = Stage::start();
    let id = stage.session(&[SECRET]);
    // With a byte after the request, the gateway does not read on, and so misses that its client has left.
    let send = r"printf 'GET /slow HTTP/1.1\r\nHost: api.test\r\n\r\nG' | openssl s_client -quiet api.test:443";
    stage.fence.exec(&id, &format!("{send} >/dev/null 2>&1 &"));
    wait_until("the request", || !stage.server.take().is_empty());
    stage.fence.fencectl(&["stop", &id]).assert_status(0);
    let record = Run { events: stage.fence.events(&id), ..Run::default() };
    record.assert_event(json!({"target": "GET https://api.test/slow"})).assert_clean();
}
