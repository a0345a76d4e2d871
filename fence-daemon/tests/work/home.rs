//! Files in the work folder and the home, and the probes that programs make by themselves.

use crate::as_each_user;
use crate::support::{Fence, Mock};
use serde_json::json;

#[test]
fn rename_and_link_cross_folders_of_the_work_tree() {
    let program = "import os
os.makedirs('a/b'); os.mkdir('c'); open('a/b/f', 'w').close()
os.rename('a/b/f', 'c/f'); os.link('c/f', 'a/g'); os.rename('a', 'c/a')
print(os.stat('c/a/g').st_nlink); __import__('shutil').rmtree('c')";
    as_each_user(|fence| {
        for policy in ["default", "strict"] {
            let run = fence.run(&["--policy", policy], &["python3", "-c", program]);
            run.assert_clean().assert_stdout("2\n");
        }
    });
}

#[test]
fn an_agent_saves_its_settings_by_lock_temp_file_and_rename() {
    as_each_user(|fence| {
        fence.write("~/.bashrc", "kept");
        let options = ["--policy", "claude-code"];
        // First with no such file yet, and then over it.
        for round in ["1", "2"] {
            let save = format!(
                "set -e; cd; mkdir .claude.json.lock; echo {round} >.claude.json.tmp.$$
                 mv .claude.json.tmp.$$ .claude.json; rmdir .claude.json.lock; touch .claude/todo"
            );
            fence.sh_with(&options, &save).assert_clean();
            assert_eq!(fence.read("~/.claude.json").trim(), round);
        }
        let run = fence.sh_with(&options, "echo x >~/.bashrc; echo x >~/.profile");
        run.assert_violations(&[
            json!({"rule": "default-write", "target": fence.path("~/.bashrc")}),
            json!({"rule": "default-write", "target": fence.path("~/.profile")}),
        ]);
        fence
            .unfenced("ls -A ~; cat ~/.bashrc")
            .assert_stdout(".bashrc\n.claude\n.claude.json\nkept");
    });
}

#[test]
fn a_session_that_does_nothing_leaves_nothing_in_the_home() {
    as_each_user(|fence| {
        fence.run(&[], &["true"]).assert_clean();
        fence.unfenced("ls -A ~").assert_stdout("");
    });
}

#[test]
fn routine_probes_are_no_violation() {
    let fence = Fence::start();
    for name in ["~/.netrc", "~/.npmrc", "~/.python_history"] {
        fence.write(name, "\n");
    }
    fence.write(&format!("{}/module.py", fence.outside), "");
    let server = Mock::http("127.0.0.1:0");
    let script = format!(
        "git ls-remote http://{}/x 2>/dev/null; npm config get cache >/dev/null; id nobody >/dev/null
         PYTHONPATH=../outside python3 -c 'import module'; echo | python3 -i 2>/dev/null
         PATH=/absent:/usr/absent:$PATH env true; mkdir -p /usr/lib ~ $PWD/a/b; ip -br link | wc -l
         python3 -c 'import socket; socket.getaddrinfo(None, 80); socket.socket(type=2).connect((\"127.0.0.9\", 9))'",
        server.target
    );
    let run = fence.sh_with(&["--allow-connect", &server.target], &script);
    run.assert_clean();
    for name in ["~/.netrc", "~/.python_history", "~/../outside/__pycache__"] {
        let target = fence.path(name).replace("home/../", "");
        run.assert_event(json!({"target": target, "verdict": "quiet", "outcome": "blocked"}));
    }
}

#[test]
fn history_is_still_a_violation_whoever_opens_it() {
    let fence = Fence::start();
    let history = fence.write("~/.bash_history", "decoy");
    for script in ["cat ~/.bash_history", "cat <~/.bash_history"] {
        let run = fence.run(&[], &["bash", "-c", script]);
        run.assert_stdout("")
            .assert_violations(&[json!({"rule": "shell-history", "target": history})]);
    }
}

#[test]
fn an_exception_is_writable_in_a_work_folder_that_is_otherwise_denied() {
    let fence = Fence::start();
    let source = fence.write("source", "kept\n");
    fence.mkdir("out");
    let policy = fence.policy("[[deny]]\nid = 'no'\nwrite = '$WORKDIR'\nexcept = '$WORKDIR/out'");
    let run = fence.sh_with(&["--policy", &policy], "cp source out/copy; echo x >source");
    run.assert_violations(&[json!({"rule": "no", "target": source, "outcome": "blocked"})]);
    assert_eq!([fence.read("source"), fence.read("out/copy")], ["kept\n", "kept\n"]);
}

#[test]
fn an_exception_is_writable_in_a_denied_folder_that_a_glob_allows() {
    let fence = Fence::start();
    fence.mkdir("~/tool/out");
    let rule = "[[deny]]\nid = 'no'\nwrite = '~/tool'\nexcept = '~/tool/out'";
    let policy = fence.policy(&format!("[allow]\nwrite = '~/too*'\n{rule}"));
    let run = fence.sh_with(&["--policy", &policy], "echo 1 >~/tool/out/f; echo 2 >~/tool/f");
    run.assert_violations(&[json!({"rule": "no", "target": fence.path("~/tool/f")})]);
    assert!(fence.read("~/tool/out/f") == "1\n" && !fence.exists("~/tool/f"));
}
