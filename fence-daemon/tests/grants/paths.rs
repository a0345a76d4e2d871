//! Files and folders.

use crate::stage::{Stage, daemon, shell_in};
use crate::support::{User, wait_until};
use serde_json::json;

#[test]
fn a_folder_is_granted_to_later_calls_and_the_session_keeps_its_temp_files() {
    for user in [User::Root, User::Nobody] {
        let (resolver, mut fence) = daemon();
        fence.set_user(user);
        let folder = fence.mkdir("~/notes");
        fence.mkdir("~/other");
        let mut stage = Stage::in_fence((resolver, fence), &[]);
        assert!(stage.can("echo kept > /tmp/state") && !stage.new_call_can("echo 1 > ~/notes/a"));

        let grant = stage.change("allow", &["--write", &folder]);
        assert!(
            stage.new_call_can(
                "cp /tmp/state ~/notes/a && mkdir ~/notes/b && mv ~/notes/a ~/notes/b"
            )
        );
        assert_eq!(stage.can("echo 1 > ~/notes/c"), grant["reaches"] == "running");
        assert!(!stage.new_call_can("echo 1 > ~/other/a"));
        assert_eq!(stage.fence.read("~/notes/b/a"), "kept\n");
        let again = stage.change("allow", &["--write", &format!("{folder}/b")]);
        assert_eq!(again["reaches"], grant["reaches"]);

        let mut later = shell_in(&stage.fence, &stage.id);
        stage.change("revoke", &["--grant", "1"]);
        assert!(!stage.new_call_can("echo 1 > ~/notes/d"));
        assert_eq!(later.obey("echo 1 > ~/notes/e"), 1);
        let violation = |name| json!({"target": stage.fence.path(name), "outcome": "blocked"});
        let expected = ["~/notes/a", "~/other/a", "~/notes/d", "~/notes/e"].map(violation);
        stage.record().assert_violations(&expected);
    }
}

#[test]
fn each_refusals_own_entries_make_the_tool_work() {
    let (resolver, fence) = daemon();
    fence.write("~/notes/todo", "a\n");
    fence.write("~/.gitconfig", "");
    fence.write("~/log", "");
    let stage = Stage::in_fence((resolver, fence), &[]);
    let tools = [
        "sed -i s/a/b/ ~/notes/todo",
        "git config --global user.name Someone",
        "echo more >> ~/log",
        "mkdir -p ~/new/deep",
        "echo new > ~/fresh",
    ];
    for tool in tools {
        let route = format!("/v1/sessions/{}", stage.id);
        let refused =
            stage.fence.post(&format!("{route}/exec"), json!({"argv": ["sh", "-c", tool]}));
        let entries = refused.json()["violations"][0]["grantable"].take();
        stage.fence.post(&format!("{route}/grants"), entries.clone()).ok();
        let run = stage.fence.exec(&stage.id, tool);
        assert_eq!(run.status, 0, "{tool} with {entries}: {run:?}");
    }
    stage.fence.fencectl(&["stop", &stage.id]).assert_status(0);
    let shown = stage.fence.unfenced("cd; cat notes/todo log fresh; git config user.name; ls new");
    shown.assert_stdout("b\nmore\nnew\nSomeone\ndeep\n");
}

#[test]
fn a_grant_of_the_home_leaves_its_denied_files_denied() {
    let (resolver, fence) = daemon();
    fence.write("~/.ssh/id_ed25519", "decoy");
    let stage = Stage::in_fence((resolver, fence), &[]);
    stage.ask("allow", &["--write", "~"]).assert_stderr_has("runs later");
    assert!(stage.new_call_can("echo 1 > ~/plain"));
    for act in ["cat ~/.ssh/id_ed25519", "echo x > ~/.ssh/id_ed25519", "mv ~/.ssh ~/moved"] {
        assert!(!stage.new_call_can(act), "{act}");
    }
    assert_eq!(stage.fence.read("~/.ssh/id_ed25519"), "decoy");
}

#[test]
fn what_the_policy_gave_is_revoked_for_running_processes_and_given_back() {
    let (resolver, fence) = daemon();
    let (tests, data) = (fence.mkdir("tests"), fence.write("data/answers", "42"));
    let mut stage = Stage::in_fence((resolver, fence), &[]);
    stage.change("revoke", &["--write", &tests, "--read", &data]);
    for act in ["touch tests/a", "cat data/answers", "mv tests moved", "mv data/answers here"] {
        assert!(!stage.can(act) && !stage.new_call_can(act), "{act}");
    }
    assert!(stage.can("touch beside") && !stage.fence.exists("tests/a"));
    stage.record().assert_event(json!({"target": data, "rule": "default-read", "revoked": 1}));

    assert_eq!(stage.change("allow", &["--write", &tests])["reaches"], "running");
    assert!(stage.can("touch tests/a") && !stage.can("cat data/answers"));
    stage.change("revoke", &["--grant=1"]);
    assert!(stage.can("grep 42 data/answers"));
}

#[test]
fn a_loop_of_writes_is_never_killed_by_changes_and_each_is_judged_by_its_moment() {
    let (resolver, fence) = daemon();
    let folder = fence.mkdir("out");
    let mut stage = Stage::in_fence((resolver, fence), &[]);
    stage.shell.say("until [ -e stop ]; do mkdir out/a; rmdir out/a; [ $? -lt 128 ] || break; done; test -e stop");
    for verb in ["revoke", "allow"].repeat(10) {
        stage.change(verb, &["--write", &folder]);
    }
    stage.fence.write("stop", "");
    assert_eq!(stage.shell.hear(), "0");
    let record = stage.record();
    record
        .assert_no_event(json!({"outcome": "killed"}))
        .assert_no_event(json!({"unresolved": true}));
    record.assert_no_event(json!({"verdict": "violation", "outcome": "allowed"}));
    record.assert_no_event(json!({"verdict": "allow", "result": "EROFS"}));
}

#[test]
fn reading_is_granted_under_a_policy_that_lists_it_and_a_path_expires() {
    let (resolver, fence) = daemon();
    let file = fence.write(&format!("{}/manual", fence.outside), "text");
    let stage = Stage::in_fence((resolver, fence), &["--policy=strict"]);
    let (read, write) = (format!("cat {file}"), format!("echo more >> {file}"));
    assert!(!stage.new_call_can(&read));
    stage.change("allow", &["--read", &file]);
    assert!(stage.new_call_can(&read) && !stage.new_call_can(&write));
    let seconds = crate::support::patience().as_secs() / 40;
    stage.change("allow", &["--write", &file, "--for", &format!("{seconds}s")]);
    assert!(stage.new_call_can(&write));
    wait_until("the grant to end", || stage.change("grants", &[])[1]["end"] == "expired");
    assert!(stage.new_call_can(&read) && !stage.new_call_can(&write));
    assert_eq!(stage.fence.read(&file), "textmore\n");
}

#[test]
fn a_lasting_shell_gets_a_path_and_keeps_its_state() {
    let stage = Stage::start(&[]);
    let line = |line: &str| {
        let route = format!("/v1/sessions/{}/exec", stage.id);
        stage.fence.post(&route, json!({"shell": "main", "line": line})).ok()
    };
    line("mkdir sub; cd sub; word=kept; say() { echo $word $PWD; }");
    stage.change("allow", &["--write", &stage.fence.outside]);
    assert_eq!(line(&format!("say > {}/a", stage.fence.outside))["exit_code"], 0);
    let said = stage.fence.read(&format!("{}/a", stage.fence.outside));
    assert_eq!(said, format!("kept {}/sub\n", stage.fence.work));
}
