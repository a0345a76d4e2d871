//! Changes outlive the daemon, and end on time without it.

use crate::stage::{Line, Stage, accepted_line, get, shell_in};
use crate::support::{Mock, patience, wait_until};
use fence_daemon::model::Kind;
use serde_json::json;
use std::net::TcpListener;

#[test]
fn grants_and_revokes_hold_while_the_daemon_is_gone_and_after_it_is_back() {
    let mut stage = Stage::start(&["--allow-connect=127.0.0.3"]);
    let (granted, revoked) = (Mock::http("127.0.0.2:0"), Mock::http("127.0.0.3:0"));
    let host = format!("a.test:{}", granted.port);
    stage.change("allow", &["--connect", &host, "--write", &stage.fence.outside]);
    stage.change("revoke", &["--connect", "127.0.0.3"]);
    let before = stage.change("grants", &[]);
    stage.fence.kill_daemon();
    assert!(stage.can(&get(&host)) && !stage.can(&get(&revoked.target)));
    stage.fence.restart();
    assert!(stage.can(&get(&host)) && !stage.can(&get(&revoked.target)));
    assert!(stage.new_call_can(&format!("touch {}/a", stage.fence.outside)));
    assert_eq!(stage.change("grants", &[]), before);

    stage.change("revoke", &["--grant=2"]);
    assert!(stage.can(&get(&revoked.target)));
    let refusal = json!({"target": revoked.target, "revoked": 2});
    let record = stage.record();
    record.assert_violations(&[refusal.clone(), refusal]);
    let changes = record.events.iter().filter(|event| event.details().grant.is_some());
    assert_eq!(Vec::from_iter(changes.map(|event| &*event.op)), ["grant", "revoke", "withdraw"]);
}

#[test]
fn a_grant_ends_without_the_daemon_which_records_it_later() {
    let mut stage = Stage::start(&[]);
    let (server, listener) = (Mock::http("127.0.0.2:0"), TcpListener::bind("127.0.0.2:0").unwrap());
    let span = format!("{}s", patience().as_secs() / 24);
    stage.change("allow", &["--connect=a.test", "--write", &stage.fence.outside, "--for", &span]);
    let mut line = Line::open(&mut stage.shell, 5, "a.test", &listener);
    let (mut later, touch) =
        (shell_in(&stage.fence, &stage.id), format!("touch {}/a", stage.fence.outside));
    stage.fence.kill_daemon();
    assert!(stage.can(&get(&server.target)) && later.obey(&touch) == 0);
    wait_until("the grant to end", || !stage.can(&get(&server.target)));
    assert_eq!(later.obey(&touch), 1);
    assert!(!stage.can(&get(&format!("a.test:{}", server.port))));
    stage.can("echo leak >&5");

    stage.fence.restart();
    let read = std::io::Read::read(&mut line.0, &mut [0; 5]);
    assert!(read.is_err(), "{read:?}");
    let record = stage.record();
    record.assert_event(json!({"op": "expire"}));
    record.assert_no_event(json!({"verdict": "violation", "outcome": "allowed"}));
    let mut kinds = Vec::from_iter(record.violations().iter().map(|it| it.kind));
    kinds.dedup();
    assert_eq!(kinds, [Kind::Connect, Kind::Write, Kind::Dns]);
}

/// Kills the daemon once `has_come` holds, while a change waits for the supervisor.
fn interrupt(stage: &Stage, change: &[&str], has_come: impl Fn(&str) -> bool) {
    let cgroup = stage.fence.describe(&stage.id)["cgroup"].as_str().unwrap().to_owned();
    let pids = stage.fence.read(&format!("{cgroup}/../supervisor/cgroup.procs"));
    let is_it = |pid: &&str| stage.fence.read(&format!("/proc/{pid}/comm")) == "fence-session\n";
    let supervisor = pids.lines().find(is_it).unwrap();
    let signal = |name| stage.fence.unfenced(&format!("kill -{name} {supervisor}"));
    signal("STOP").assert_status(0);
    let mut asker = stage.fence.ctl(&[change[0], &stage.id]).args(&change[1..]).spawn().unwrap();
    wait_until("the change to be under way", || has_come(&cgroup));
    stage.fence.kill_daemon();
    signal("CONT").assert_status(0);
    assert!(!asker.wait().unwrap().success());
    stage.fence.restart();
}

#[test]
fn a_change_that_is_cut_short_leaves_the_session_running_under_its_old_policy() {
    let mut stage = Stage::start(&[]);
    let is_frozen = |cgroup: &str| stage.fence.read(&format!("{cgroup}/cgroup.freeze")) == "1\n";
    interrupt(&stage, &["allow", "--write", &stage.fence.outside], is_frozen);
    assert!(stage.can("true") && !stage.new_call_can(&format!("touch {}/a", stage.fence.outside)));
    wait_until("its state", || stage.fence.describe(&stage.id)["state"] == "running");
}

#[test]
fn the_next_daemon_cuts_the_connections_of_a_revoke_that_was_saved() {
    let mut stage = Stage::start(&[]);
    let (mut line, entry) = accepted_line(&mut stage);
    let log = format!("{}/sessions/{}/grants.jsonl", stage.fence.state, stage.id);
    interrupt(&stage, &["revoke", "--listen", &entry], |_| {
        stage.fence.read(&log).lines().count() == 2
    });
    let read = std::io::Read::read(&mut line.0, &mut [0]).map_err(|error| error.kind());
    assert_eq!(read, Err(std::io::ErrorKind::ConnectionReset));
}

#[test]
fn changes_that_the_log_has_lost_count_as_lost_and_later_ones_are_recorded() {
    for kept in [0, 1] {
        let stage = Stage::start(&[]);
        let (fence, id) = (&stage.fence, &stage.id);
        stage.change("allow", &["--connect=a.test"]);
        stage.change("revoke", &["--connect=a.test"]);
        fence.stop_daemon();
        let log = format!("{}/sessions/{id}/grants.jsonl", fence.state);
        fence.write(&log, String::from_iter(fence.read(&log).split_inclusive('\n').take(kept)));
        fence.restart();
        wait_until("the loss", || fence.describe(id)["lost"] == 2 - kept);
        stage.change("allow", &["--connect=b.test"]);
        wait_until("its record", || fence.describe(id)["policy_changes"] == kept + 1);
        let record = stage.record();
        record.assert_event(json!({"kind": "lost", "op": "store"}));
        assert!(record.events.iter().any(|it| it.op == "grant" && it.target.contains("b.test")));
    }
}
