//! Long-lived sessions, as an orchestrator drives them.

use crate::common::{OBEY, Talker};
use crate::support::{Fence, cgroup_root, finish, repository, wait_until};
use serde_json::json;

fn is_empty(fence: &Fence, id: &str) -> bool {
    let events = std::fs::read_to_string(fence.cgroup(id).join("agent/cgroup.events"));
    !events.is_ok_and(|events| events.contains("populated 1"))
}

#[test]
fn calls_share_one_session_until_it_is_stopped() {
    let fence = Fence::start();
    let history = fence.write("~/.bash_history", "decoy");
    let id = fence.session(&["--name", "web"]);
    fence.exec("web", "echo kept > /tmp/note; sleep 1000 >/dev/null 2>&1 &").assert_status(0);
    fence.exec(&id, "cat /tmp/note; exit 7").assert_status(7).assert_stdout("kept\n");
    let run = fence.exec("web", "cat ~/.bash_history");
    run.assert_status(1).assert_stdout("").assert_violations(&[json!({"target": history})]);
    assert!(!is_empty(&fence, &id), "the background job runs on");

    fence.fencectl(&["stop", "web"]).assert_status(0);
    assert!(is_empty(&fence, &id));
    let session = fence.describe("web");
    assert_eq!((&session["state"], &session["end"]), (&json!("ended"), &json!("stopped")));
    assert_eq!(session["violations"], 1);
    assert_eq!(session["events"], fence.events(&id).len());
    fence.fencectl(&["stop", "web"]).assert_status(0);
    fence.fencectl(&["exec", "web", "--", "true"]).assert_status(125).assert_stderr_has("ended");
}

#[test]
fn a_call_returns_its_output_status_and_only_its_own_violations() {
    let fence = Fence::start();
    let history = fence.write("~/.bash_history", "decoy");
    let session = fence.try_create(json!({"labels": {"task": "7"}})).ok();
    assert_eq!((&session["state"], &session["violations"]), (&json!("running"), &json!(0)));
    assert_eq!(session["coverage"]["default-write"], "prevented");
    let id = session["id"].as_str().unwrap();

    let reply = fence.call(id, "echo out; echo err >&2; cat ~/.bash_history; exit 3");
    assert_eq!((&reply["exit_code"], &reply["stdout"]), (&json!(3), &json!("out\n")));
    assert!(reply["stderr"].as_str().unwrap().starts_with("err\n"), "{reply}");
    let [violation] = &reply["violations"].as_array().unwrap()[..] else { panic!("{reply}") };
    assert_eq!((&violation["target"], &violation["outcome"]), (&json!(history), &json!("blocked")));
    assert_eq!(violation["labels"], json!({"task": "7"}));
    assert_eq!(fence.call(id, "true")["violations"], json!([]));

    let exec = |request| fence.post(&format!("/v1/sessions/{id}/exec"), request);
    let folder = fence.mkdir("sub");
    let argv = ["sh", "-c", "cat; echo $K; pwd"];
    let reply = exec(json!({"argv": argv, "stdin": "in ", "env": {"K": "v"}, "cwd": folder})).ok();
    assert_eq!(reply["stdout"], format!("in v\n{folder}\n"));
    assert_eq!(exec(json!({"argv": ["no-such-program"]})).ok()["exit_code"], 127);
    assert_eq!(exec(json!({"argv": ["sleep", "1000"], "timeout": "50ms"})).ok()["exit_code"], 124);
    assert_eq!(exec(json!({"argv": ["head", "-c40M", "/dev/zero"]})).ok()["truncated"], true);
    assert_eq!(exec(json!({"argv": ["printf", "a\\377"]})).ok()["stdout"], "a\u{fffd}");
    exec(json!({"argv": []})).assert_problem(400, "argv");
    exec(json!({"argv": ["a\0b"]})).assert_problem(400, "");
    exec(json!({"argv": ["true"], "timeout": "soon"})).assert_problem(400, "soon");
    assert_eq!(fence.describe(id)["state"], "running");
}

#[test]
fn calls_at_the_same_time_keep_their_violations_apart() {
    let fence = Fence::start();
    let id = fence.create(json!({}));
    std::thread::scope(|scope| {
        for number in 0..4 {
            let (fence, id) = (&fence, &id);
            scope.spawn(move || {
                let key = fence.path(&format!("~/.ssh/key{number}"));
                let all_began = "until [ $(ls | wc -l) = 4 ]; do sleep 0.05; done";
                let reply = fence.call(id, &format!("touch {number}; {all_began}; cat {key}"));
                let violations = reply["violations"].as_array().unwrap();
                assert_eq!(violations.iter().map(|v| &v["target"]).collect::<Vec<_>>(), [&key]);
            });
        }
    });
}

#[test]
fn names_are_unique_among_live_sessions_and_labels_can_change() {
    let fence = Fence::start();
    let first = fence.create(json!({"name": "web", "labels": {"team": "red", "old": "1"}}));
    fence.try_create(json!({"name": "web"})).assert_problem(409, "web");
    let other = fence.create(json!({"labels": {"team": "blue"}}));
    let change = json!({"labels": {"old": null, "step": "a=b"}}).to_string();
    let labels = json!({"team": "red", "step": "a=b"});
    assert_eq!(fence.http("PATCH", "/v1/sessions/web", &change).ok()["labels"], labels);
    assert_eq!(fence.call("web", "cat ~/.ssh/key")["violations"][0]["labels"], labels);

    let listed = |query: &str| -> Vec<String> {
        let page = fence.get(&format!("/v1/sessions?{query}")).ok();
        let sessions = page["sessions"].as_array().unwrap();
        sessions.iter().map(|session| session["id"].as_str().unwrap().into()).collect()
    };
    assert_eq!(listed("label=team=red&label=step=a=b"), [&*first]);
    assert_eq!(listed("label=old=1"), [""; 0]);
    assert_eq!(listed(""), [&*other, &first]);
    let next = fence.get("/v1/sessions?limit=1").ok()["next"].take();
    assert_eq!(listed(&format!("before={}", next.as_str().unwrap())), [&*first]);

    assert_eq!(fence.http("DELETE", "/v1/sessions/web", "").ok()["state"], "ended");
    let second = fence.create(json!({"name": "web"}));
    assert_eq!(fence.describe("web")["id"], second);
    assert_eq!(listed("state=ended"), [&*first]);
}

#[test]
fn a_frozen_session_stands_still_and_can_be_thawed_or_killed() {
    let fence = Fence::start();
    let id = fence.session(&[]);
    let mut shell = Talker::spawn(&mut fence.ctl(&["exec", &id, "--", "sh", "-c", OBEY]));
    assert_eq!(shell.obey("true"), 0);

    fence.fencectl(&["freeze", &id]).assert_status(0);
    let events = fence.cgroup(&id).join("agent/cgroup.events");
    assert!(std::fs::read_to_string(events).unwrap().contains("frozen 1"));
    shell.say("touch moved");
    let call = fence.post(&format!("/v1/sessions/{id}/exec"), json!({"argv": ["true"]}));
    call.assert_problem(409, "frozen");
    assert_eq!(fence.describe(&id)["state"], "frozen");
    assert!(!fence.exists("moved"));

    fence.fencectl(&["thaw", &id]).assert_status(0);
    assert_eq!(shell.hear(), "0");
    assert!(fence.exists("moved"));

    fence.fencectl(&["freeze", &id]).assert_status(0);
    fence.fencectl(&["kill", &id]).assert_status(0);
    assert!(is_empty(&fence, &id));
    assert_eq!(shell.status(), 137);
    assert_eq!(fence.describe(&id)["end"], "killed");
    fence.post(&format!("/v1/sessions/{id}/thaw"), json!({})).assert_problem(409, "ended");
}

#[test]
fn a_session_ends_when_its_time_runs_out_or_by_kill_mode() {
    let fence = Fence::start();
    let id = fence.session(&["--timeout", "200ms"]);
    assert_eq!(fence.wait_for_end(&id), "timeout");

    let id = fence.create(json!({"mode": "kill"}));
    let reply = fence.call(&id, "cat ~/.ssh/key; sleep 1000");
    assert_eq!(reply["exit_code"], 137, "{reply}");
    assert_eq!(reply["violations"][0]["rule"], "credentials");
    assert_eq!(fence.wait_for_end(&id), "violation");
    wait_until("its processes to be gone", || is_empty(&fence, &id));
}

#[test]
fn a_limit_is_set_or_refused_with_the_reason() {
    let fence = Fence::start();
    let offered = std::fs::read_to_string(cgroup_root().join("cgroup.controllers")).unwrap();
    for (controller, limit, file, value) in [
        ("pids", "pids = 64", "pids.max", "64\n"),
        ("memory", "memory = \"64MiB\"", "memory.max", "67108864\n"),
        ("cpu", "cpus = 2", "cpu.max", "200000 100000\n"),
    ] {
        let policy = fence.policy(&format!("[limits]\n{limit}"));
        if offered.split_whitespace().any(|name| name == controller) {
            let file =
                fence.cgroup(&fence.session(&["--policy", &policy])).join("agent").join(file);
            assert_eq!(std::fs::read_to_string(file).unwrap(), value);
        } else {
            let run = fence.sh_with(&["--policy", &policy], "touch started");
            run.assert_status(125).assert_stderr_has(controller).assert_stderr_has("controller");
            assert!(!fence.exists("started"));
        }
    }
}

#[test]
fn a_session_that_cannot_start_says_why_and_leaves_nothing() {
    let fence = Fence::start();
    for (fields, cause) in [
        (json!({"policy": "no-such-policy"}), "no-such-policy"),
        (json!({"policy_text": "version = 1\nalow = {}"}), "allow"),
        (json!({"workdir": "/no/such/folder"}), "/no/such/folder"),
        (json!({"workdir": "relative"}), "relative"),
        (json!({"user": "no-such-user"}), "no-such-user"),
        (json!({"timeout": "soon"}), "soon"),
        (json!({"name": "a/b\n"}), "name"),
        (json!({"name": "01ARZ3NDEKTSV4RRFFQ69G5FAV"}), "form of an id"),
        (json!({"name": "n".repeat(5000)}), "name"),
        (json!({"labels": {"k": "v".repeat(1 << 20)}}), "label"),
        (json!({"env": {"A=B": "v"}}), "A=B"),
        (json!({"allow_connect": ["[::1"]}), "[::1"),
    ] {
        fence.try_create(fields).assert_problem(400, cause);
    }
    assert_eq!(fence.get("/v1/sessions").ok()["sessions"], json!([]));
    assert_eq!(fence.metric("fence_sessions_active"), 0.0);
}

#[test]
fn the_manuals_orchestrator_does_what_the_manual_shows() {
    let manual = std::fs::read_to_string(repository().join("docs/api.md")).unwrap();
    let section = manual.split_once("## An orchestrator").unwrap().1;
    let block = |opening| section.split_once(opening).unwrap().1.split_once("```").unwrap().0;
    let fence = Fence::start();
    let mut shell = fence.command("sh");
    let run = finish(shell.env("FENCE_SOCKET", &fence.socket).args(["-c", block("```sh\n")]));
    run.assert_status(0).assert_stdout(block("```text\n"));
}

#[test]
fn a_link_that_a_session_left_gives_the_next_nothing() {
    let fence = Fence::start();
    fence.sh(&format!("ln -s {} sub", fence.outside)).assert_clean();
    let link = fence.path("sub");
    for fields in [
        json!({"workdir": link}),
        json!({"home": link}),
        json!({"allow_read": [format!("{link}/*.txt")]}),
        json!({"allow_write": ["$WORKDIR/sub/new/"]}),
    ] {
        fence.try_create(fields).assert_problem(400, "that a session could have made");
    }
    fence.create(json!({"allow_write": [fence.outside]}));
}

#[test]
fn a_link_on_a_read_only_mount_is_followed_whatever_its_folders_mode() {
    use rustix::mount::{MountFlags, UnmountFlags, mount, mount_remount, unmount};
    crate::common::isolate_mounts();
    let fence = Fence::without_daemon();
    let folder = fence.mkdir(&format!("{}/config", fence.root));
    mount("tmpfs", &folder, "tmpfs", MountFlags::empty(), c"mode=0777").unwrap();
    std::fs::write(format!("{folder}/real.toml"), "extends = 'default'").unwrap();
    let link = format!("{folder}/p.toml");
    std::os::unix::fs::symlink("real.toml", &link).unwrap();
    let writable = fence.fencectl(&["policy", "check", &link]);
    mount_remount(&folder, MountFlags::BIND | MountFlags::RDONLY, "").unwrap();
    let read_only = fence.fencectl(&["policy", "check", &link]);
    unmount(&folder, UnmountFlags::DETACH).unwrap();
    writable.assert_stderr_has("another user can change its folder");
    read_only.assert_status(0);
}
