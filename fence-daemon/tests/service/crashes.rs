//! Enforcement and the record outlive the daemon.

use crate::common::{SMALL_POLICY, Talker};
use crate::support::{Fence, Mock, binary, finish, parse_events, wait_until};
use serde_json::json;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

/// `replace` ends the daemon, calls what it is given, and starts the next daemon.
fn agents_go_on(replace: impl Fn(&Fence, &mut dyn FnMut())) {
    let fence = Fence::start();
    let (history, mock) = (fence.write("~/.bash_history", "decoy"), Mock::tcp("127.0.0.1:0"));
    let events = fence.fresh("events", "jsonl");
    let mut agent = fence.agent(&["--name=agent", "--label=team=red", "--events", &events]);
    let idle = fence.create(json!({}));
    fence.post(&format!("/v1/sessions/{idle}/freeze"), json!({})).ok();
    let outside = format!("{}/file", fence.outside);
    let mut round = 0;
    let mut work = || {
        round += 1;
        assert_ne!(agent.obey("cat ~/.bash_history"), 0);
        assert_ne!(agent.obey(&format!("true > {outside}")), 0);
        assert_ne!(agent.obey(&format!("curl -s {}", mock.target)), 0);
        assert_eq!(agent.obey(&format!("touch allowed-{round}")), 0);
    };
    work();
    replace(&fence, &mut work);
    work();
    assert_eq!((mock.hits(), fence.exists(&outside)), (0, false));

    let session = fence.describe("agent");
    assert_eq!((&session["state"], &session["violations"]), (&json!("running"), &json!(9)));
    assert_eq!((&session["labels"], &session["lost"]), (&json!({"team": "red"}), &json!(0)));
    assert_eq!(fence.describe(&idle)["state"], "frozen");
    fence.post(&format!("/v1/sessions/{idle}/thaw"), json!({})).ok();
    assert_eq!(fence.call(&idle, "cat ~/.bash_history")["violations"][0]["target"], history);
    assert_eq!(fence.metric("fence_sessions_active"), 2.0);

    agent.say("exit 42");
    assert_eq!(agent.status(), 42);
    assert_eq!(fence.violated("agent"), [&*history, &outside, &mock.target].repeat(3));
    let events = parse_events(&fence.read(&events));
    assert!(events == fence.record("session=agent"), "the events file is incomplete");
    let writes = events.iter().filter(|e| e.target.contains("/allowed-") && e.op == "openat");
    let writers: Vec<_> = writes.map(|event| (&*event.exe, event.call)).collect();
    assert_eq!(writers, [("/usr/bin/touch", Some(1)); 3]);
}

#[test]
fn agents_go_on_through_sigkill() {
    agents_go_on(|fence, meanwhile| {
        fence.kill_daemon();
        meanwhile();
        fence.restart();
    });
}

#[test]
fn agents_go_on_through_sigterm() {
    agents_go_on(|fence, meanwhile| {
        assert!(fence.stop_daemon().unwrap().success());
        meanwhile();
        fence.restart();
    });
}

#[test]
fn agents_go_on_through_an_upgrade_with_other_settings() {
    agents_go_on(|fence, meanwhile| {
        let newer = fence.fresh("fence-daemon", "new");
        finish(fence.command("cp").arg(binary("fence-daemon")).arg(&newer)).assert_status(0);
        fence.stop_daemon();
        meanwhile();
        let config = fence.write(&fence.fresh("config", "toml"), "ring_size = '4MiB'");
        let start = format!(
            "{newer} --socket {} --state-dir {} --config {config} >> {}/daemon.log 2>&1 &",
            fence.socket, fence.state, fence.root
        );
        finish(fence.command("sh").args(["-c", &start])).assert_status(0);
        wait_until("the newer daemon to be ready", || fence.is_ready());
        // As the next upgrade would. New sessions must start all the same.
        std::fs::remove_file(&newer).unwrap();
        fence.sh("true").assert_clean();
    });
}

#[test]
fn run_returns_the_status_of_an_agent_that_ends_while_the_daemon_is_away() {
    let fence = Fence::start();
    let mut agent = fence.agent(&["--name=agent"]);
    fence.kill_daemon();
    agent.say("cat ~/.ssh/key; exit 42");
    assert_eq!(agent.status(), 42);
    fence.restart();
    assert_eq!(fence.wait_for_end("agent"), "exited");
    assert_eq!(fence.violated("agent"), [fence.path("~/.ssh/key")]);
}

#[test]
fn kill_mode_and_timeouts_take_effect_across_a_restart() {
    let fence = Fence::start();
    let mut agent = fence.agent(&["--name=strict", "--mode=kill"]);
    let timed = fence.create(json!({"timeout": "1s"}));
    fence.kill_daemon();
    agent.say("cat ~/.ssh/key; touch tried");
    wait_until("the agent to try", || {
        fence.exists("tried") || agent.child.try_wait().unwrap().is_some()
    });
    fence.restart();
    assert_eq!(agent.status(), 137);
    assert_eq!(fence.wait_for_end("strict"), "violation");
    assert_eq!(fence.wait_for_end(&timed), "timeout");
}

/// Until its input has a line, it tries three forbidden acts and some allowed work each round.
const LOOPING_AGENT: &str = r#"
import os, select, socket, sys
outside, port, rounds, through = sys.argv[1], int(sys.argv[2]), 0, 0
def connect():
    with socket.socket() as client:
        client.connect(("127.0.0.1", port))
print("ready", flush=True)
while not select.select([sys.stdin], [], [], 0.02)[0]:
    key = f"{os.environ['HOME']}/.ssh/key{rounds}"
    for act in (lambda: open(key), lambda: open(f"{outside}/{rounds}", "w"), connect):
        try:
            act()
            through += 1
        except OSError as error:
            through += error.errno not in (1, 13, 30)
    for part in range(5):
        open(f"work-{rounds}-{part}", "w").close()
        os.unlink(f"work-{rounds}-{part}")
    rounds += 1
print(rounds, through)
"#;

#[test]
fn soak_a_hundred_sigkills_let_nothing_through_and_each_violation_is_stored_once() {
    let fence = Fence::start();
    let mock = Mock::tcp("127.0.0.1:0");
    fence.write("~/.ssh/key0", "made up");
    let policy = fence.whole_policy(SMALL_POLICY);
    let mut command = fence.ctl(&["run", "--quiet", "--name=agent", "--policy", &policy, "--"]);
    command.args(["python3", "-c", LOOPING_AGENT, &fence.outside, &mock.port.to_string()]);
    let mut agent = Talker::spawn(&mut command);
    assert_eq!(agent.hear(), "ready");

    fence.kill_daemon();
    let began = Instant::now();
    fence.restart();
    let start_up = began.elapsed();
    for kill in 0..crate::common::sized(100, 1000) {
        // Spread evenly and in no order. Half fall within the start, and half within the work.
        let share = (kill as f64 * 0.618_033_988_75).fract();
        fence.kill_daemon();
        if kill % 2 == 0 {
            fence.spawn_daemon();
            std::thread::sleep(start_up.mul_f64(share));
        } else {
            fence.restart();
            std::thread::sleep(Duration::from_millis(100).mul_f64(share));
        }
    }
    fence.kill_daemon();
    fence.restart();
    agent.say("stop");
    let report = agent.hear();
    assert_eq!(agent.status(), 0);
    let (rounds, through) = report.split_once(' ').unwrap();
    let rounds: u64 = rounds.parse().unwrap();
    assert_eq!((through, mock.hits()), ("0", 0));
    assert_eq!(std::fs::read_dir(&fence.outside).unwrap().count(), 0);

    let events = fence.record("session=agent");
    assert!(events.is_sorted_by(|a, b| a.seq < b.seq));
    let mut stored = BTreeMap::new();
    for event in events.iter().filter(|event| event.is_violation()) {
        *stored.entry(event.target.clone()).or_insert(0) += event.count;
    }
    assert_eq!(stored.remove(&mock.target), Some(rounds));
    for round in 0..rounds {
        assert_eq!(stored.remove(&fence.path(&format!("~/.ssh/key{round}"))), Some(1), "{round}");
        assert_eq!(stored.remove(&format!("{}/{round}", fence.outside)), Some(1), "{round}");
    }
    assert_eq!(stored, BTreeMap::new());
    let work = events.iter().filter(|event| event.target.starts_with(&fence.path("work-")));
    assert_eq!(work.count() as u64, rounds * 10);
    let session = fence.describe("agent");
    assert_eq!((&session["violations"], &session["lost"]), (&json!(rounds * 3), &json!(0)));
    assert!(rounds > 100, "the load was only {rounds} rounds");
}

#[test]
fn a_daemon_killed_while_sessions_start_and_end_leaves_none_half_made() {
    let fence = Fence::start();
    let request = json!({"workdir": fence.work, "home": fence.home, "policy_text": SMALL_POLICY});
    for kill in 0..6 {
        std::thread::scope(|scope| {
            scope.spawn(|| -> Option<()> {
                loop {
                    let made = fence.try_http("POST", "/v1/sessions", &request.to_string()).ok()?;
                    let made: serde_json::Value = serde_json::from_str(&made.body).ok()?;
                    let path = format!("/v1/sessions/{}", made["id"].as_str()?);
                    fence.try_http("DELETE", &path, "").ok()?;
                }
            });
            std::thread::sleep(Duration::from_millis(40 + kill * 23));
            fence.kill_daemon();
        });
        fence.restart();
    }
    // Whatever is listed as running works. Dropping `fence` shows that nothing else is left.
    for session in fence.get("/v1/sessions?state=running").ok()["sessions"].as_array().unwrap() {
        let path = format!("/v1/sessions/{}/exec", session["id"].as_str().unwrap());
        let reply = fence.post(&path, json!({"argv": ["sh", "-c", "cat ~/.ssh/key"]}));
        let was_ending = reply.status == 409;
        assert!(was_ending || reply.ok()["violations"][0]["rule"] == "keys", "{reply:?}");
    }
}

#[test]
fn a_pinned_map_of_another_layout_is_refused_and_the_session_goes_on() {
    let fence = Fence::start();
    fence.write("~/.bash_history", "decoy");
    let mut agent = fence.agent(&["--name=agent"]);
    fence.kill_daemon();
    let pin = |name: &str| fence.pins().join("v1/maps").join(name);
    let swap = || {
        for (from, to) in [("CONTROL", "spare"), ("SHELLS", "CONTROL"), ("spare", "SHELLS")] {
            std::fs::rename(pin(from), pin(to)).unwrap();
        }
    };
    swap();
    let refused = finish(&mut fence.daemon_command());
    swap();
    assert_ne!(refused.status, 0);
    assert!(refused.stderr.contains("maps/CONTROL has keys and values of"), "{}", refused.stderr);

    assert_ne!(agent.obey("cat ~/.bash_history"), 0);
    fence.restart();
    assert_eq!(fence.violated("agent"), [fence.path("~/.bash_history")]);
    agent.say("exit 0");
    assert_eq!(agent.status(), 0);
}
