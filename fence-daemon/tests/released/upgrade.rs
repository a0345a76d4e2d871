//! A release's own build starts an agent, and the current build takes over while it works.

use crate::service::Talker;
use crate::shared::release::Release;
use crate::support::{Fence, Mock, finish, wait_until};
use aya::programs::{ProgramInfo, loaded_programs};
use serde_json::json;
use std::collections::{BTreeMap, BTreeSet};
use std::fs;

const POLICY: &str = r#"
version = 1
allow = { read = "/", write = "$WORKDIR", exec = "*" }
deny = [{ id = "keys", read = "~/.ssh" }, { id = "marks", exec = "touch forbidden-*" }]
"#;
const KEYS: usize = 64;
/// The agent makes this many rounds before the upgrade, with no daemon, and after it.
const ROUNDS_EACH_STAGE: usize = 20;

#[test]
fn a_busy_agent_goes_on_when_the_released_daemon_is_stopped() {
    for release in Release::all() {
        upgrade(&release, |fence| assert!(fence.stop_daemon().unwrap().success()));
    }
}

#[test]
fn a_busy_agent_goes_on_when_the_released_daemon_is_killed() {
    for release in Release::all() {
        upgrade(&release, Fence::kill_daemon);
    }
}

/// Dropping `fence` at the end shows that neither build has left anything behind.
fn upgrade(release: &Release, end_daemon: impl Fn(&Fence)) {
    let fence = Fence::without_daemon();
    // The namespace has only loopback, where this hears every address.
    let mock = Mock::tcp("0.0.0.0:0");
    (0..KEYS).for_each(|key| drop(fence.write(&format!("~/.ssh/key-{key}"), "made up")));
    let script = fence.write("~/agent.py", include_str!("busy_agent.py"));
    let argv = ["python3", &script, &mock.port.to_string(), &KEYS.to_string()];

    fence.use_build(Some(release.build()));
    fence.start_daemon(&[]);
    let id = fence.session(&["--policy", &fence.whole_policy(POLICY), "--label=team=red"]);
    let mut agent = Talker::spawn(fence.ctl(&["exec", "--quiet", &id, "--"]).args(argv));
    let earlier = pinned_programs(&fence);
    let_work(&fence, &mut agent);
    end_daemon(&fence);
    let_work(&fence, &mut agent);
    fence.use_build(None);
    fence.restart();

    assert!(pinned_programs(&fence).is_disjoint(&earlier), "the release's programs are pinned");
    // No pin, link or supervisor holds them, so all that follows is the new programs' work.
    wait_until("the kernel to unload the release's programs", || {
        !loaded_programs().flatten().any(|program| earlier.contains(&program.id()))
    });
    let_work(&fence, &mut agent);
    agent.say("stop");
    let report = agent.hear();
    assert_eq!(agent.status(), 0);
    let (rounds, through) = report.split_once(' ').unwrap();
    assert_eq!((through, mock.hits(), count_files(&fence, "forbidden-")), ("0", 0, 0));
    assert_stored_once(&fence, &id, rounds.parse().unwrap(), mock.port);

    let run = fence.exec(&id, "echo fine; cat ~/.ssh/key-0");
    run.assert_status(1).assert_stdout("fine\n");
    run.assert_event(json!({"call": 2, "rule": "keys", "outcome": "blocked"}));
    let exec = |request| fence.post(&format!("/v1/sessions/{id}/exec"), request);
    assert_eq!(exec(json!({"argv": ["sleep", "600"], "timeout": "50ms"})).ok()["timed_out"], true);
    exec(json!({"argv": ["id"], "user": "nobody"})).assert_problem(409, "an earlier release");
    fence.fencectl(&["stop", &id]).assert_status(0);
    let session = fence.describe(&id);
    assert_eq!((&session["end"], &session["labels"]), (&json!("stopped"), &json!({"team": "red"})));

    assert!(session["caveats"].to_string().contains("earlier release"), "{session}");

    // With no input the agent makes one round. Without fence, all three acts go through.
    finish(fence.command(argv[0]).args(&argv[1..])).assert_stdout("1 3\n");
    assert_eq!((mock.hits(), count_files(&fence, "forbidden-")), (1, 1));
}

fn count_files(fence: &Fence, prefix: &str) -> usize {
    let names = fs::read_dir(&fence.work).unwrap().map(|entry| entry.unwrap().file_name());
    names.filter(|name| name.to_string_lossy().starts_with(prefix)).count()
}

#[track_caller]
fn let_work(fence: &Fence, agent: &mut Talker) {
    let goal = format!("allowed-{}", count_files(fence, "allowed-") + ROUNDS_EACH_STAGE);
    wait_until("the agent to work on", || {
        assert_eq!(agent.child.try_wait().unwrap(), None, "the agent has ended");
        fence.exists(&goal)
    });
}

/// Their ids in the kernel. These differ for each load, even of the same bytes.
fn pinned_programs(fence: &Fence) -> BTreeSet<u32> {
    let is_program = |pin: &walkdir::DirEntry| {
        let name = pin.file_name().to_string_lossy();
        name.starts_with("fence_") && !name.ends_with("-link")
    };
    let pins = walkdir::WalkDir::new(fence.pins()).into_iter().flatten().filter(is_program);
    let ids: BTreeSet<_> =
        pins.map(|pin| ProgramInfo::from_pin(pin.path()).unwrap().id()).collect();
    assert!(!ids.is_empty(), "no program is pinned in {}", fence.pins().display());
    ids
}

fn assert_stored_once(fence: &Fence, id: &str, rounds: usize, port: u16) {
    let mut surplus = BTreeMap::<String, i64>::new();
    for round in 0..rounds {
        for act in [
            format!("violation blocked read {}/.ssh/key-{}", fence.home, round % KEYS),
            format!("violation killed exec /usr/bin/touch forbidden-{round}"),
            format!("violation blocked connect 127.1.{}.{}:{port}", round / 256, round % 256),
            format!("allow allowed write {}/allowed-{round}", fence.work),
        ] {
            *surplus.entry(act).or_default() -= 1;
        }
    }
    let (events, allowed) = (fence.record(&format!("session={id}")), fence.path("allowed-"));
    assert!(events.is_sorted_by(|a, b| a.seq < b.seq));
    for event in events.iter().filter(|it| it.is_violation() || it.target.starts_with(&allowed)) {
        let act = format!("{} {} {}", event.verdict, event.outcome, event.act());
        *surplus.entry(act).or_default() += event.count as i64;
    }
    surplus.retain(|_, count| *count != 0);
    assert!(surplus.is_empty(), "stored more or less often than tried: {surplus:#?}");
    let session = fence.describe(id);
    let counts = ["violations", "lost", "unresolved"].map(|count| session[count].clone());
    assert_eq!(counts, [rounds * 3, 0, 0]);
}

#[test]
fn the_released_fencectl_runs_a_session_on_the_current_daemon() {
    for release in Release::all() {
        let fence = Fence::start();
        let history = fence.write("~/.bash_history", "decoy");
        fence.use_build(Some(release.build()));
        let run = fence.sh("echo fine > note; cat note ~/.bash_history");
        run.assert_status(1).assert_stdout("fine\n");
        run.assert_violations(&[json!({"rule": "shell-history", "target": history})]);

        let id = fence.session(&["--policy", &fence.whole_policy(POLICY)]);
        let run = fence.exec(&id, "touch forbidden-0");
        run.assert_violations(&[json!({"rule": "marks", "outcome": "killed"})]);
        assert_eq!(fence.fencectl(&["stop", &id, "--json"]).json()["end"], "stopped");
        assert_eq!(fence.fencectl(&["sessions", "--json"]).json().as_array().unwrap().len(), 2);
    }
}
