//! `fencectl explain` and `fencectl policy`, with no daemon.

use crate::support::{Fence, finish};
use serde_json::{Value, json};
use std::os::unix::fs::symlink;

/// The status and the rule.
#[track_caller]
fn explain(fence: &Fence, arguments: &[&str]) -> (i32, Value) {
    let run = fence.fencectl(&[&["explain", "--json"], arguments].concat());
    (run.status, run.json()["rule"].clone())
}

fn denied(rule: &str) -> (i32, Value) {
    (1, json!(rule))
}

const ALLOWED: (i32, Value) = (0, Value::Null);

#[test]
fn it_gives_the_verdict_the_rule_and_the_remedy_to_a_user_who_is_not_root() {
    let fence = Fence::without_daemon();
    finish(&mut fence.ctl_as_nobody(&["explain", "read", "~/.bash_history"]))
        .assert_status(1)
        .assert_stdout_has(&format!("denied: read {}/.bash_history\n", fence.home))
        .assert_stdout_has("except.shell-history = [\"~/.bash_history\"]");
    finish(&mut fence.ctl_as_nobody(&["explain", "write", "new/file"]))
        .assert_status(0)
        .assert_stdout(&format!("allowed: write {}/new/file\n", fence.work));
    assert!(!fence.exists("new") && !fence.exists(&fence.socket));
}

#[test]
fn a_path_gets_one_verdict_however_it_is_reached() {
    let fence = Fence::without_daemon();
    let key = fence.write("~/.ssh/key", "decoy");
    symlink(fence.path("~/.ssh"), fence.path("link")).unwrap();
    let by_root = format!("/proc/self/root{key}");
    for path in [&key, "link/key", "link/../.ssh/key", "../home/.ssh/absent", &by_root] {
        assert_eq!(explain(&fence, &["read", path]), denied("credentials"), "{path}");
    }
    assert_eq!(explain(&fence, &["write", "/dev/stdout"]), ALLOWED);
}

#[test]
fn options_may_come_before_or_after_the_act_and_folders_need_not_exist() {
    let fence = Fence::without_daemon();
    assert_eq!(explain(&fence, &["--workdir", "/w", "write", "/w/x"]), ALLOWED);
    assert_eq!(explain(&fence, &["write", "/w_old/x", "--workdir", "/w"]), denied("default-write"));
    assert_eq!(explain(&fence, &["--home", "/h", "read", "/h/.aws"]), denied("credentials"));
    assert_eq!(explain(&fence, &["read", "/etc/passwd", "--policy", "strict"]), denied("accounts"));
}

#[test]
fn hosts_are_judged_without_a_lookup() {
    let fence = Fence::without_daemon();
    let policy = fence.policy("[allow]\nconnect = ['*.example.org:443', 'localhost:5432']");
    let connect = |peer| explain(&fence, &["--policy", &policy, "connect", peer]);
    assert_eq!([connect("a.example.org:443"), connect("localhost:5432")], [ALLOWED, ALLOWED]);
    for peer in ["a.example.org:80", "example.org:443", "[::1]:80", "unix:/run/docker.sock"] {
        assert_eq!(connect(peer), denied("default-connect"), "{peer}");
    }
    for peer in ["169.254.169.254:80", "169.254.169.254", "2852039166:80", "metadata.goog:80"] {
        assert_eq!(connect(peer), denied("cloud-metadata"), "{peer}");
    }
}

#[test]
fn a_command_is_judged_without_being_run_or_installed() {
    let fence = Fence::without_daemon();
    let exec = |argv: &[&str]| explain(&fence, &[&["exec", "--"], argv].concat());
    assert_eq!(exec(&["mkfs.absent", "x"]), denied("destructive-commands"));
    assert_eq!(exec(&["touch", "made"]), ALLOWED);
    assert!(!fence.exists("made"));
}

#[test]
fn a_script_is_judged_as_its_interpreter_and_by_its_own_name() {
    let fence = Fence::without_daemon();
    fence.write("direct", "#!/bin/sh -e\n");
    fence.write("by-env", "#!/usr/bin/env perl\n");
    let policy = fence.policy("[[deny]]\nid = 'no'\nexec = ['direct prod', 'perl']");
    let exec = |argv: &[&str]| explain(&fence, &[&["-p", &policy, "exec", "--"], argv].concat());
    assert_eq!(exec(&["./direct", "test"]), ALLOWED);
    assert_eq!([exec(&["./direct", "prod"]), exec(&["./by-env"])], [denied("no"), denied("no")]);
    let policy = fence.whole_policy("[allow]\nread = '/'\nexec = ['env', 'perl */by-env']");
    let exec = |name| explain(&fence, &["-p", &policy, "exec", "--", name]);
    assert_eq!([exec("./by-env"), exec("./direct")], [ALLOWED, denied("default-exec")]);
}

#[test]
fn it_can_ask_on_behalf_of_a_program() {
    let fence = Fence::without_daemon();
    let run = fence.fencectl(&["explain", "--by", "git", "read", "~/.netrc"]);
    run.assert_status(1).assert_stdout_has("refused quietly");
}

#[test]
fn unusable_arguments_give_status_2_and_the_cause() {
    let fence = Fence::without_daemon();
    for (arguments, words) in [
        (&["connect", "https://example.com"][..], "not a URL"),
        (&["connect", "10.0.0.0/8:1"], "one host"),
        (&["read", ""], "empty"),
        (&["exec", "--", "git push"], "separate arguments"),
        (&["syscall", "mont"], "`mount`"),
        (&["--policy", "stritc", "read", "/"], "`strict`"),
        (&["--user", "no-such-user", "read", "/"], "no user"),
    ] {
        let run = fence.fencectl(&[&["explain"], arguments].concat());
        run.assert_status(2).assert_stdout("").assert_stderr_has(words);
    }
}

#[test]
fn escape_codes_in_a_path_or_reason_stay_text() {
    let fence = Fence::without_daemon();
    let policy = fence.policy("[[deny]]\nid = 'no'\nread = '/a'\nreason = \"\\u001b[2J\"");
    let run = fence.fencectl(&["explain", "-p", &policy, "read", "/a/\x1b[2J"]);
    assert!(!run.assert_status(1).stdout.contains('\x1b'));
}

#[test]
fn policy_check_names_each_bad_file_and_line() {
    let fence = Fence::without_daemon();
    let (good, bad) = (fence.policy(""), fence.policy("[allow]\nwirte = '/x'"));
    fence.fencectl(&["policy", "check", &good]).assert_status(0).assert_stdout_has("valid");
    let run = fence.fencectl(&["policy", "check", &bad, "strict"]);
    run.assert_status(2)
        .assert_stderr_has(&format!("{bad}:4: "))
        .assert_stdout_has("strict: valid");
}

#[test]
fn policy_show_prints_a_whole_policy_that_reads_back_the_same() {
    let fence = Fence::without_daemon();
    let shown = fence.fencectl(&["policy", "show", &fence.policy("drop = 'shell-history'")]);
    assert!(shown.stdout.contains("cloud-metadata") && !shown.stdout.contains("shell-history"));
    let copy = fence.whole_policy(&shown.stdout);
    fence.fencectl(&["policy", "show", &copy]).assert_stdout(&shown.stdout);
    assert_eq!(
        fence.fencectl(&["policy", "show", &copy, "--json"]).json()["allow"]["read"][0],
        "/"
    );
}

#[test]
fn policy_list_gives_the_shipped_names_which_no_file_can_shadow() {
    let fence = Fence::without_daemon();
    fence.fencectl(&["policy", "list"]).assert_status(0).assert_stdout_has("claude-code");
    assert_eq!(fence.fencectl(&["policy", "list", "--json"]).json()[1]["name"], "strict");
    fence.write("default", "[allow]\nwrite = '/'");
    assert_eq!(explain(&fence, &["write", "/etc/x"]), denied("default-write"));
}
