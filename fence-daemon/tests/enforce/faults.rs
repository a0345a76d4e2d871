//! When a session's helpers die or fail, its record says so, whether or not the daemon was there.

use crate::coverage::has_caveat;
use crate::helpers::helper;
use crate::probe::{Outcomes, shown};
use crate::support::{Fence, Run, Stopped, User, finish, wait_for, wait_until};
use fence_daemon::model::{Coverage, End, State};
use rustix::process::{Pid, Resource, Rlimit, Signal, kill_process, prlimit};
use serde_json::json;
use std::fs;
use std::process::Stdio;

/// It is answered by the session's resolver, and breaks no rule.
const LOOKUP: &str = "getent hosts a.localhost";

fn pid_of(fence: &Fence, session: &str, name: &str) -> Pid {
    let (pid, _) = wait_for(name, || helper(fence, session, name));
    Pid::from_raw(pid.parse().unwrap()).unwrap()
}

fn is_gone(pid: Pid) -> bool {
    let status = fs::read_to_string(format!("/proc/{}/status", pid.as_raw_pid()));
    status.is_err() || status.is_ok_and(|status| status.contains("zombie"))
}

fn record(fence: &Fence, session: &str) -> Run {
    Run { events: fence.events(session), ..Run::default() }
}

/// Kills these helpers in turn, each after the last one is gone.
fn kill_helpers(fence: &Fence, session: &str, names: &[&str], is_daemon_up: bool) {
    let pids: Vec<_> = names.iter().map(|name| (pid_of(fence, session, name), *name)).collect();
    if !is_daemon_up {
        fence.kill_daemon();
    }
    for (pid, name) in pids {
        kill_process(pid, Signal::KILL).unwrap();
        wait_until("the helper to die", || is_gone(pid));
        if name == "fence-resolver" && !is_daemon_up {
            let status = format!("{}/sessions/{session}/status.json", fence.state);
            wait_until("the supervisor to notice", || fence.read(&status).contains("Resolver"));
        }
    }
    if !is_daemon_up {
        fence.restart();
    }
}

#[test]
fn a_session_whose_supervisor_died_is_broken() {
    let fence = Fence::start();
    for is_daemon_up in [true, false] {
        let id = fence.session(&[]);
        fence.exec(&id, "true").assert_clean();
        kill_helpers(&fence, &id, &["fence-session"], is_daemon_up);
        wait_until("the session to end", || shown(&fence, &id).state == State::Ended);
        let session = shown(&fence, &id);
        assert_eq!((session.end, session.is_inconclusive()), (Some(End::Broken), true));
        record(&fence, &id).assert_event(json!({"kind": "lost", "op": "supervisor"}));
    }
}

#[test]
fn a_run_whose_supervisor_dies_as_it_is_stopped_is_inconclusive() {
    let fence = Fence::start();
    let script = "touch started; exec sleep 100";
    let mut run =
        fence.ctl(&["run", "--name=job", "--fail-on-violation", "--", "sh", "-c", script]);
    let mut run = run.stdin(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    wait_until("the command to start", || fence.exists("started"));
    kill_helpers(&fence, "job", &["fence-session"], true);
    assert_eq!(run.wait().unwrap().code(), Some(3));
    assert_eq!(shown(&fence, "job").end, Some(End::Broken));
}

#[test]
fn a_resolver_that_died_is_one_loss_and_is_replaced() {
    let fence = Fence::start();
    for is_daemon_up in [true, false] {
        let id = fence.session(&[]);
        fence.exec(&id, LOOKUP).assert_clean();
        kill_helpers(&fence, &id, &["fence-resolver"], is_daemon_up);
        fence.exec(&id, LOOKUP).assert_status(0);
        let status = format!("{}/sessions/{id}/status.json", fence.state);
        wait_until("the loss to be acknowledged", || !fence.read(&status).contains("Resolver"));
        fence.restart();
        fence.fencectl(&["stop", &id]);
        let session = shown(&fence, &id);
        assert_eq!((session.end, session.lost), (Some(End::Stopped), 1));
        record(&fence, &id).assert_event(json!({"kind": "lost", "op": "resolver"}));
    }
}

#[test]
fn a_kill_does_not_wait_for_a_fault_to_be_recorded() {
    let fence = Fence::start();
    let id = fence.session(&[]);
    fence.exec(&id, LOOKUP).assert_clean();
    let resolver = pid_of(&fence, &id, "fence-resolver");
    let agent = fence.cgroup(&id).join("agent/cgroup.events");
    fence.exec(&id, "sleep 600 >/dev/null 2>&1 &").assert_clean();
    let is_populated = || fs::read_to_string(&agent).is_ok_and(|it| it.contains("populated 1"));

    let stopped = Stopped::thread(&fence, "pipeline");
    kill_process(resolver, Signal::KILL).unwrap();
    let status = format!("{}/sessions/{id}/status.json", fence.state);
    wait_until("the fault", || fs::read_to_string(&status).is_ok_and(|it| it.contains("Resolver")));
    assert!(is_populated());
    let _kill = fence.begin_post(&format!("/v1/sessions/{id}/kill"));
    wait_until("the agent to die", || !is_populated());
    drop(stopped);
    // It would be broken if the daemon had given up, and killed the supervisor.
    let session = shown(&fence, &id);
    assert_eq!((session.end, session.lost), (Some(End::Killed), 1));
}

#[test]
fn a_fault_outlives_both_the_daemon_and_the_supervisor() {
    let fence = Fence::start();
    let id = fence.session(&[]);
    fence.exec(&id, LOOKUP).assert_clean();
    kill_helpers(&fence, &id, &["fence-resolver", "fence-session"], false);
    wait_until("the session to end", || shown(&fence, &id).state == State::Ended);
    record(&fence, &id).assert_event(json!({"kind": "lost", "op": "resolver"}));
}

#[test]
fn a_lookup_that_the_resolver_never_read_is_a_loss() {
    let fence = Fence::start();
    let id = fence.session(&[]);
    fence.exec(&id, LOOKUP).assert_clean();
    let resolver = pid_of(&fence, &id, "fence-resolver");
    kill_process(resolver, Signal::STOP).unwrap();
    let is_stopped = |(_, status): (_, crate::helpers::Status)| status["State"].starts_with('T');
    wait_until("it to stop", || helper(&fence, &id, "fence-resolver").is_some_and(is_stopped));
    fence.exec(&id, &format!("RES_OPTIONS='timeout:1 attempts:1' {LOOKUP}"));
    fence.fencectl(&["stop", &id]);
    record(&fence, &id).assert_event(json!({"kind": "lost", "op": "resolver"}));
}

#[test]
fn a_mask_that_cannot_be_renewed_lowers_its_rule() {
    let fence = Fence::without_lsm();
    // Supervisors inherit this, and need a descriptor for each exception that shows through a mask.
    let server = Pid::from_raw(fence.fork_server() as i32);
    prlimit(server, Resource::Nofile, Rlimit { current: Some(256), maximum: Some(256) }).unwrap();
    let folder = fence.mkdir("keys");
    let rule = "[[deny]]\nid = 'key'\nread = '$WORKDIR/keys'\nexcept = '$WORKDIR/keys/*.pub'";
    let id = fence.session(&["--policy", &fence.policy(rule)]);
    assert_eq!(shown(&fence, &id).coverage["key"], Coverage::Prevented);

    (0..300).for_each(|number| drop(fence.write(&format!("new/{number}.pub"), "")));
    fs::rename(fence.path("new"), folder).unwrap();
    wait_until("the caveat", || has_caveat(&shown(&fence, &id), "key", "could not be masked"));
    assert_eq!(shown(&fence, &id).coverage["key"], Coverage::Detected);
    record(&fence, &id).assert_event(json!({"kind": "session", "op": "coverage", "target": "key"}));
}

#[test]
fn each_change_that_cannot_be_saved_is_told_and_recorded() {
    let fence = Fence::start_as(User::Nobody);
    let folder = fence.mkdir("~/settings");
    let id = fence.session(&["--allow-write", &format!("{folder}/tool*")]);
    fence.unfenced("chmod 555 ~/settings").assert_status(0);
    let run = fence.exec(&id, "cd ~/settings; echo x > tool-a; echo x > tool-b");
    let reply = fence.post(&format!("/v1/sessions/{id}/exec"), json!({"argv": ["true"]})).json();
    fence.fencectl(&["stop", &id]).assert_status(0);
    for name in ["tool-a", "tool-b"] {
        let line = format!("fence: cannot save the session's change to {folder}/{name}");
        run.assert_stderr_has(&line);
        assert!(reply["stderr"].as_str().unwrap().contains(&line), "{reply}");
        let event =
            json!({"kind": "session", "op": "unsaved", "target": format!("{folder}/{name}")});
        assert_eq!(record(&fence, &id).find(event).len(), 1);
    }
}

#[test]
fn a_staged_folder_that_cannot_be_searched_is_not_taken_for_empty() {
    let fence = Fence::start_as(User::Nobody);
    let id = fence.session(&["--allow-write", "~/.tool*"]);
    fence.exec(&id, "mkdir ~/.tool; echo kept > ~/.tool/file").assert_clean();
    fence.exec(&id, "chmod 400 ~/.tool").assert_stderr_has("cannot save");
    assert_eq!(fence.read("~/.tool/file"), "kept\n");
}

#[test]
fn a_copy_back_follows_no_link_on_the_host() {
    let fence = Fence::start();
    let victim = fence.write(&format!("{}/file", fence.outside), "kept");
    let id = fence.session(&["--allow-write", "~/.tool*"]);
    // Another session with the same entry leaves links where this one's changes will go.
    let plant = format!("ln -s {} ~/.tool.d; ln -s {victim} ~/.tool.json", fence.outside);
    fence.sh_with(&["--allow-write", "~/.tool*"], &plant).assert_clean();
    let run = fence.exec(&id, "cd; mkdir .tool.d; echo new > .tool.d/file; echo new > .tool.json");
    run.assert_stderr_has(&format!("change to {}", fence.path("~/.tool.d/file")));
    assert_eq!([fence.read(&victim), fence.read("~/.tool.json")], ["kept", "new\n"]);
}

#[test]
fn nothing_in_a_sessions_folder_can_be_written_by_others() {
    let fence = Fence::start();
    let id = fence.session(&["--ephemeral"]);
    let folder = format!("{}/sessions/{id}", fence.state);
    assert!(fence.exists(&format!("{folder}/changes/manifest.json")));
    // A layer has the mode of the tree that it covers.
    let open = [&folder, "-name", "upper", "-prune", "-o", "-perm", "/022", "-print"];
    // The daemon may still be saving notes there, by rename.
    fence.stop_daemon();
    finish(fence.command("find").args(open)).assert_status(0).assert_stdout("");
}

#[test]
fn a_supervisor_that_is_stuck_does_not_keep_the_daemon_from_starting() {
    let fence = Fence::start();
    let id = fence.session(&[]);
    let supervisor = pid_of(&fence, &id, "fence-session");
    kill_process(supervisor, Signal::STOP).unwrap();
    fence.restart();
    fence.sh("echo fine").assert_clean().assert_words("fine");
    kill_process(supervisor, Signal::CONT).unwrap();
    fence.exec(&id, "echo back").assert_clean().assert_words("back");
}

#[test]
fn a_lookup_that_nobody_waits_for_is_recorded() {
    let fence = Fence::start();
    let query = r"b'\0\1\1\0\0\1\0\0\0\0\0\0\6hidden\4test\0\0\1\0\1'";
    let code = format!(
        "import socket; socket.socket(2, 2).sendto({query}, ('127.70.69.78', 53)); os._exit(0)"
    );
    for _ in 0..5 {
        let run = fence.sh(&format!("exec {}", crate::probe::python(&code)));
        run.assert_event(json!({"target": "hidden.test"}));
        assert!(run.find(json!({"kind": "lost"})).is_empty(), "{run:?}");
    }
}

#[test]
fn a_session_that_ends_with_unsaved_changes_is_inconclusive() {
    let fence = Fence::start_as(User::Nobody);
    let folder = fence.mkdir("~/settings");
    let id = fence.session(&["--allow-write", &format!("{folder}/tool*")]);
    fence.unfenced("chmod 555 ~/settings").assert_status(0);
    fence.exec(&id, "echo x > ~/settings/tool").assert_status(0);
    fence.fencectl(&["stop", &id, "--fail-on-violation"]).assert_status(3);
    record(&fence, &id).assert_event(json!({"kind": "lost", "op": "supervisor"}));
}

#[test]
fn a_removal_that_cannot_be_saved_is_tried_until_the_end() {
    let fence = Fence::start_as(User::Nobody);
    let rewrites = "chmod 755 ~/settings; echo newer > ~/settings/tool";
    for (meanwhile, status) in [("chmod 755 ~/settings", 0), (rewrites, 0), ("true", 3)] {
        let file = fence.write("~/settings/tool", "old");
        let id = fence.session(&["--allow-write", "~/settings/tool*"]);
        fence.unfenced("chmod 555 ~/settings").assert_status(0);
        fence.exec(&id, "rm ~/settings/tool").assert_stderr_has("cannot save");
        fence.exec(&id, "true").assert_stderr_has("cannot save");
        fence.unfenced(meanwhile).assert_status(0);
        fence.fencectl(&["stop", &id, "--fail-on-violation"]).assert_status(status);
        assert_eq!(fence.exists(&file), status != 0 || meanwhile == rewrites);
        assert_eq!(record(&fence, &id).find(json!({"op": "unsaved"})).len(), 1);
    }
}

#[test]
fn a_rename_that_cannot_be_saved_keeps_the_old_name_and_can_be_undone() {
    let fence = Fence::start_as(User::Nobody);
    fence.write("~/settings/tool-a", "kept");
    let id = fence.session(&["--allow-write", "~/settings/tool*"]);
    fence.mkdir("~/settings/tool-b");
    fence.exec(&id, "cd ~/settings; mv tool-a tool-b").assert_stderr_has("tool-a: it stays");
    assert_eq!(fence.read("~/settings/tool-a"), "kept");
    fence.unfenced("chmod 555 ~/settings").assert_status(0);
    assert_eq!(fence.exec(&id, "cd ~/settings; mv tool-b tool-a").stderr, "");
    fence.fencectl(&["stop", &id, "--fail-on-violation"]).assert_status(0);
}

#[test]
fn a_staged_file_and_folder_can_trade_places() {
    let fence = Fence::start();
    let id = fence.session(&["--allow-write", "~/.tool*"]);
    fence.exec(&id, "cd; mkdir .tool-a; echo a > .tool-a/file; echo b > .tool-b").assert_clean();
    let trade = "cd; mv .tool-a .tool-c; mv .tool-b .tool-a; mv .tool-c .tool-b";
    assert_eq!(fence.exec(&id, trade).stderr, "");
    assert_eq!([fence.read("~/.tool-a"), fence.read("~/.tool-b/file")], ["b\n", "a\n"]);
}

#[test]
fn a_daemon_on_demand_says_why_it_cannot_store_events() {
    let fence = Fence::without_daemon();
    fs::write(format!("{}/events.db", fence.state), [7; 9000]).unwrap();
    fence.fencectl(&["run", "--", "true"]).assert_status(0).assert_stderr_has("events.db");
    assert!(fence.read(&format!("{}/daemon.log", fence.state)).contains("events.db"));
}

#[test]
fn a_resolver_that_cannot_be_asked_at_the_end_leaves_the_session_inconclusive() {
    let fence = Fence::start();
    let id = fence.session(&[]);
    fence.exec(&id, LOOKUP).assert_clean();
    fence.unfenced("ip link set lo down").assert_status(0);
    fence.fencectl(&["stop", &id, "--fail-on-violation"]).assert_status(3);
    record(&fence, &id).assert_event(json!({"kind": "lost", "op": "resolver"}));
}

#[test]
fn no_session_starts_unless_root_will_know_where_it_wrote() {
    let fence = Fence::start();
    fs::write(format!("{}/footprint", fence.state), "").unwrap();
    let run = fence.fencectl(&["run", "--", "touch", "ran"]);
    run.assert_status(125).assert_stderr_has("where the session may write");
    assert!(!fence.exists("ran"));
}
