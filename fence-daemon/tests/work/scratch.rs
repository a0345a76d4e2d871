//! Scratch trees: tools see what is there and write freely, and nothing reaches the host.

use crate::as_each_user;
use crate::support::{Fence, finish, wait_until};
use rustix::process::Signal;
use serde_json::json;

#[test]
fn a_cache_shows_the_hosts_files_takes_any_change_and_keeps_none() {
    as_each_user(|fence| {
        fence.write("~/.cache/tool/old", "old\n");
        fence.write("~/.m2/repository/a/jar", "jar\n");
        let script = "set -e; cd ~/.cache/tool; cat old; echo new >old; cat old; mv ../tool ../moved
            rm -r ~/.m2/repository; mkdir -p ~/.gradle/a ~/.local/state/b; echo kept >~/.cache/pip/wheel";
        let run = fence.sh(script);
        run.assert_clean().assert_stdout("old\nnew\n");
        run.assert_event(
            json!({"kind": "write", "target": fence.path("~/.cache/tool/old"), "verdict": "allow"}),
        );
        let left = fence.unfenced("cd; find . ! -type d -exec grep -H . {} + | sort; ls -A");
        left.assert_stdout("./.cache/pip/wheel:kept\n./.cache/tool/old:old\n./.m2/repository/a/jar:jar\n.cache\n.m2\n");
    });
}

#[test]
fn moved_xdg_folders_are_scratch_and_their_logins_are_still_denied() {
    let fence = Fence::start();
    let (cache, config) = (format!("{}/cache", fence.outside), format!("{}/config", fence.outside));
    let login = fence.write(&format!("{config}/gh/hosts.yml"), "decoy");
    let options =
        [format!("--env=XDG_CACHE_HOME={cache}"), format!("--env=XDG_CONFIG_HOME={config}")];
    let script = format!("mkdir -p {cache}/tool && echo made; cat {login}; echo >{config}/profile");
    let run = fence.sh_with(&[&options[0], &options[1]], &script);
    run.assert_stdout("made\n").assert_violations(&[
        json!({"rule": "credentials", "target": login}),
        json!({"rule": "default-write", "target": format!("{config}/profile")}),
    ]);
    assert!(!fence.exists(&cache));
    let lines = Vec::from_iter(run.events.iter().map(|it| json!(it).to_string() + "\n"));
    let checked = fence.fencectl(&["check", &fence.write("run.jsonl", lines.concat())]);
    assert!((checked.stdout + &checked.stderr).contains("2 violations"));
}

#[test]
fn a_folder_on_path_stays_a_violation_within_a_scratch_tree() {
    let fence = Fence::start();
    let program = fence.write("~/.local/share/tool/bin/tool", "real");
    let path = format!("--env=PATH={}:/usr/bin", fence.path("~/.local/share/tool/bin"));
    let script = format!(
        "echo x >{program}; echo x >~/.local/share/tool/state; echo x >~/.bashrc; cat {program}"
    );
    fence.sh_with(&[&path], &script).assert_stdout("real").assert_violations(&[
        json!({"rule": "programs-on-path", "target": program, "outcome": "blocked"}),
        json!({"rule": "default-write", "target": fence.path("~/.bashrc")}),
    ]);
}

#[test]
fn the_deeper_entry_wins_and_defaults_own_trees_give_way() {
    let fence = Fence::start();
    for name in ["~/a/b/c/file", "~/.cache/file", "~/one.json"] {
        fence.write(name, "old");
    }
    let policy = fence.policy("[allow]\nscratch = ['~/a', '~/a/b/c', '~/one.json', '~/new/tree']\nwrite = ['~/a/b', '~/.cache']");
    let names = "a/x a/b/x a/b/c/file .cache/file one.json new/tree/x";
    let script =
        format!("cd; for name in {names}; do echo new >$name; done; cat {names} | uniq -c");
    fence.sh_with(&["--policy", &policy], &script).assert_clean().assert_stdout_has("6 new");
    fence.unfenced("cd; grep -rl new | sort").assert_stdout(".cache/file\na/b/x\n");
    fence.sh_with(&["--allow-write=~"], "echo kept >~/.cache/file").assert_clean();
    assert_eq!(fence.read("~/.cache/file"), "kept\n");

    let explain = |path| fence.fencectl(&["explain", "--policy", &policy, "write", path]).stdout;
    assert!(
        explain("~/a/x").contains("thrown away") && !explain("~/a/b/x").contains("thrown away")
    );
    let reach = fence.fencectl(&["reach", "--json", "--policy", &policy]).json();
    assert_eq!(reach["scratch"][0]["path"], fence.path("~/a"));
}

#[test]
fn a_login_that_the_host_saves_later_never_shows_in_a_scratch_tree() {
    let fence = Fence::without_lsm();
    fence.write("~/.cache/other", "");
    let id = fence.session(&[]);
    fence.write("~/.cache/huggingface/token", "decoy");
    let script = "ln -s ~/.cache link; mv link/huggingface link/moved; cat link/moved/token";
    fence.exec(&id, script).assert_stdout("").assert_stderr_has("No such file");
}

#[test]
fn a_tree_that_cannot_be_made_stops_the_start_with_the_cause() {
    let fence = Fence::start_as(crate::support::User::Nobody);
    for (tree, cause) in [("/proc/sys", "the kernel's"), ("/usr/absent", "nobody cannot make it")] {
        let policy = fence.policy(&format!("allow.scratch = '{tree}'"));
        fence
            .sh_with(&["--policy", &policy], "touch ran")
            .assert_status(125)
            .assert_stderr_has(cause);
    }
    assert!(!fence.exists("ran"));
}

#[test]
fn a_session_that_fills_its_scratch_trees_is_ended_and_told() {
    let fence = Fence::start();
    let policy = fence.policy("limits.scratch = '8MiB'");
    fence
        .sh_with(&["--policy", &policy], "head -c 4M /dev/zero >~/.cache/a; sleep 0.5")
        .assert_status(0);
    let script = "head -c 16M /dev/zero >~/.cache/a; sleep 600";
    let run = finish(&mut fence.ctl(&["run", "--policy", &policy, "--", "sh", "-c", script]));
    run.assert_status(137).assert_stderr_has("over 8 MiB");
}

#[test]
fn several_policies_add_up() {
    let fence = Fence::start();
    let own = fence.whole_policy(&format!("allow.write = '{}'", fence.outside));
    let options = ["--policy=default", "--policy", &own, "--policy=github"];
    fence.sh_with(&options, "touch ../outside/made").assert_clean();
    assert!(fence.exists("../outside/made"));
    fence
        .fencectl(&[&["explain"], &options[..], &["connect", "github.com:443"]].concat())
        .assert_status(0);
    let id = fence.session(&["--policy=strict", "--policy=github"]);
    assert_eq!(fence.get(&format!("/v1/sessions/{id}")).json()["policy"], "strict+github");
}

#[test]
fn a_first_run_that_ends_before_the_daemon_has_read_it_is_clean() {
    let fence = Fence::start();
    let script = "touch started; until [ -e go ]; do sleep 0.05; done
        mkdir ~/.cache/tool; echo x >~/.cache/tool/state; dd if=/dev/null conv=nocreat of=/absent || :";
    std::thread::scope(|scope| {
        let session = scope.spawn(|| fence.sh_with(&["--fail-on-violation"], script));
        wait_until("the job to start", || fence.exists("started"));
        fence.signal_daemon(Signal::STOP);
        fence.write("go", "");
        wait_until("the session to remove the folder that it made", || !fence.exists("~/.cache"));
        fence.signal_daemon(Signal::CONT);
        session.join().unwrap().assert_clean();
    });
}

#[test]
fn a_tree_that_no_overlay_can_cover_is_read_only_if_it_is_defaults_and_else_stops_the_start() {
    crate::machine::with_own_etc(|| {
        let fence = Fence::start();
        fence.write("../outside/0/settings.xml", "<password>decoy</password>kept");
        // The kernel stacks no third.
        let stack =
            "cd ../outside; mkdir 1 2 3 none ~/.m2; mount -t overlay -o lowerdir=0:none none 1
            mount -t overlay -o lowerdir=1,upperdir=2,workdir=3 none ~/.m2";
        fence.unfenced(stack).assert_status(0);
        let own = fence.policy("allow.scratch = '~/.m2'");
        let runs = [&[][..], &["--policy=machine"], &["--policy", &own]]
            .map(|it| fence.sh_with(it, "cat ~/.m2/*"));
        fence.unfenced("umount ~/.m2 ../outside/1").assert_status(0);
        for run in &runs[..2] {
            run.assert_stdout("kept").assert_stderr_has(".m2 is read-only");
        }
        runs[2].assert_status(125).assert_stderr_has("cannot be a scratch tree");
    });
}
