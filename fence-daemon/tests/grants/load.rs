//! Changes while the daemon has more to record than it can.

use crate::stage::{Line, Stage};
use crate::support::{Mock, Stopped, wait_until};
use fence_daemon::model::{Kind, Outcome, Verdict};
use serde_json::json;
use std::net::TcpListener;

/// It prints how many tries it has made, and how many got through to each peer.
const LOOP: &str = r#"
import os, socket, sys
peers = [(host, int(port)) for host, port in (it.split(":") for it in sys.argv[1:])]
rounds, through = 0, [0] * len(peers)
while not os.path.exists("stop"):
    rounds += 1
    for place, peer in enumerate(peers):
        with socket.socket() as one:
            one.settimeout(0.05)
            through[place] += one.connect_ex(peer) != 1
print(rounds, *through)
"#;

#[test]
fn a_thousand_changes_let_through_no_stranger_and_lose_no_event() {
    let changes: usize = std::env::var("FENCE_CHANGES").map_or(1000, |it| it.parse().unwrap());
    let mut stage = Stage::start(&["--allow-connect=127.0.0.4"]);
    let peers = [2, 3, 4].map(|host| Mock::tcp(&format!("127.0.0.{host}:0")));
    let [toggled, stranger, always] = &peers;
    stage.fence.write("loop.py", LOOP);
    let targets = peers.each_ref().map(|peer| &*peer.target).join(" ");
    stage.shell.say(&format!("python3 loop.py {targets} > counts"));
    wait_until("the loop", || always.hits() > 0);
    let route = format!("/v1/sessions/{}/grants", stage.id);
    for change in 0..changes {
        stage
            .fence
            .post(&route, json!({"connect": toggled.target, "revoke": change % 2 == 1}))
            .ok();
    }
    stage.fence.write("stop", "");
    assert_eq!(stage.shell.hear(), "0");

    let counts = stage.fence.read("counts");
    let counts = Vec::from_iter(counts.split_whitespace().map(|it| it.parse::<u64>().unwrap()));
    let [rounds, to_toggled, to_stranger, to_always] = counts[..] else { panic!("{counts:?}") };
    assert_eq!((to_stranger, stranger.hits(), to_always), (0, 0, rounds));
    assert!(0 < to_toggled && to_toggled < rounds, "{counts:?}");
    let record = stage.record();
    record.assert_no_event(json!({"kind": "lost"}));
    assert_eq!(record.events.iter().filter(|it| it.details().grant.is_some()).count(), changes);
    let connects = record.events.iter().filter(|it| it.kind == Kind::Connect);
    for (peer, through) in peers.iter().zip([to_toggled, 0, rounds]) {
        let allowed =
            connects.clone().filter(|it| it.verdict == Verdict::Allow && it.target == peer.target);
        assert_eq!(allowed.map(|it| it.count).sum::<u64>(), through, "{}", peer.target);
    }
    // A flood of refusals is folded whatever their targets, so only their sum is exact.
    let refused = connects.filter(|it| it.is_violation() && it.outcome == Outcome::Blocked);
    assert_eq!(refused.map(|it| it.count).sum::<u64>(), 2 * rounds - to_toggled);
}

#[test]
fn no_change_waits_for_the_record_or_for_a_freeze_that_does() {
    let mut stage = Stage::start(&["--allow-connect=127.0.0.2"]);
    let listener = TcpListener::bind("127.0.0.2:0").unwrap();
    let mut line = Line::open(&mut stage.shell, 5, "127.0.0.2", &listener);
    let outside = stage.fence.outside.clone();
    let frozen = stage.fence.cgroup(&stage.id).join("agent/cgroup.freeze");

    let stopped = Stopped::thread(&stage.fence, "pipeline");
    stage.ask("revoke", &["--network"]).assert_stderr_has("1 open connection was cut");
    line.assert_cut(&mut stage.shell, 5);
    let _freeze = stage.fence.begin_post(&format!("/v1/sessions/{}/freeze", stage.id));
    wait_until("the freeze", || std::fs::read(&frozen).unwrap() == b"1\n");
    stage.change("allow", &["--write", &outside]);
    drop(stopped);

    let session = stage.fence.describe(&stage.id);
    assert_eq!((&session["state"], &session["policy_changes"]), (&json!("frozen"), &json!(2)));
    let events = stage.record().events;
    let own = events.iter().filter(|it| it.kind == Kind::Session).map(|it| &*it.op);
    assert_eq!(Vec::from_iter(own), ["start", "revoke", "freeze", "grant"]);
}

#[test]
fn a_change_that_was_answered_but_not_yet_recorded_is_recorded_by_the_next_daemon() {
    let stage = Stage::start(&[]);
    let (fence, ending) = (&stage.fence, stage.fence.session(&[]));
    let kill = fence.cgroup(&ending).join("cgroup.kill");
    let stopped = Stopped::thread(fence, "pipeline");
    for id in [&stage.id, &ending] {
        fence.fencectl(&["allow", id, "--connect", "127.0.0.2"]).assert_status(0);
    }
    stopped.kill_daemon(fence);
    std::fs::write(kill, "1").unwrap();
    fence.restart();
    fence.wait_for_end(&ending);
    assert_eq!(fence.fencectl(&["grants", &ending, "--json"]).json()[0]["grant"], 1);
    wait_until("its record", || fence.describe(&stage.id)["policy_changes"] == 1);
    assert_eq!(stage.record().find(json!({"op": "grant"})).len(), 1);
}
