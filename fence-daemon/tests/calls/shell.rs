//! The lasting shell.

use crate::site::{AWAIT_GO, Site, and, assert_has};
use serde_json::{Value, json};

impl Site {
    #[track_caller]
    fn line(&self, line: &str) -> Value {
        self.exec(json!({"line": line}))
    }

    #[track_caller]
    fn assert_prints(&self, line: &str, stdout: &str) {
        assert_has(&self.line(line), json!({"stdout": stdout, "stderr": ""}));
    }
}

#[test]
fn folder_variables_functions_and_jobs_carry_over_a_restart() {
    let site = Site::start();
    site.assert_prints(
        "cd /usr; x=1; export Y=2; f() { echo f; }; alias a='echo a'; sleep 600 &",
        "",
    );
    site.fence.kill_daemon();
    site.fence.restart();
    assert_has(&site.line("(exit 7)"), json!({"exit_code": 7}));
    site.assert_prints("echo $? $PWD $x $(printenv Y) $(f) hi!x; a", "7 /usr 1 2 f hi!x\na\n");
    assert_has(&site.line("kill %1; wait $!"), json!({"exit_code": 143}));
    assert_has(&site.exec(json!({"line": "echo $x", "shell": "other"})), json!({"stdout": "\n"}));
    let given = json!({"line": "cat; echo \"$Z\"", "stdin": "in ", "cwd": "/etc", "env": {"Z": "it's\n$x"}});
    assert_has(&site.exec(given), json!({"stdout": "in it's\n$x\n"}));
    assert_has(
        &site.exec(json!({"line": "echo no", "cwd": "absent"})),
        json!({"exit_code": 125, "stdout": ""}),
    );
    site.assert_prints("cat; cat <<E\n$PWD\nE", "/etc\n");
    assert_eq!(site.conclusion(), "clean");
}

#[test]
fn each_line_is_a_command_with_its_own_violations() {
    let site = Site::start();
    let lines = [
        format!("({AWAIT_GO}; cat ~/.bash_history) &>/dev/null &"),
        "read x < ~/.bash_history".into(),
        "touch go; wait".into(),
    ];
    let [first, builtin, innocent] = lines.each_ref().map(|line| site.line(line));
    assert_has(&first, json!({"conclusion": "clean"}));
    assert_has(&builtin, json!({"exit_code": 1, "conclusion": "violated", "other_violations": 0}));
    assert_has(&innocent, json!({"conclusion": "clean", "other_violations": 1}));
    let commands = site.ask("GET", "commands", "").ok()["commands"].take();
    assert_eq!(commands.as_array().unwrap().len(), 3, "{commands}");
    for (place, (status, violations)) in [(0, 1), (1, 1), (0, 0)].into_iter().enumerate() {
        let (text, call) = (&lines[place], place + 1);
        assert_has(
            &commands[place],
            json!({"text": text, "call": call, "status": status, "violation_count": violations}),
        );
    }
}

#[test]
fn no_mistake_in_a_line_reaches_the_next() {
    let site = Site::start();
    site.line("x=kept");
    for line in [
        "echo \"open",
        "if then",
        "cat <<E",
        "exec >/dev/null 2>&1 </dev/zero",
        "set -u; echo $absent",
        "break; continue; return 3",
        "PS1='$(echo a)' PROMPT_COMMAND='echo b'; IFS=o",
        "rm -rf /tmp/* /dev/shm/.[a-z]*; pkill bash",
        "echo \\",
    ] {
        site.line(line);
        site.assert_prints("echo \"$x\"", "kept\n");
    }
}

#[test]
fn a_timeout_kills_its_line_alone_and_runs_no_more_of_it() {
    let site = Site::start();
    site.line("x=kept; trap : INT; set -euo pipefail; sleep 600 &");
    for line in [
        "sleep 600",
        "while :; do :; done",
        "setsid sleep 600 & (sleep 600 &); sleep 600 | cat",
        "wait",
    ] {
        let reply = site.exec(json!({"line": format!("{line}; touch after"), "timeout": "500ms"}));
        assert_has(&reply, json!({"exit_code": 124, "timed_out": true, "notices": []}));
        site.assert_prints("echo $x; pgrep -cx sleep", "kept\n1\n");
    }
    assert!(!site.fence.exists("after"));
    assert_eq!(site.conclusion(), "clean");
}

#[test]
fn a_shell_that_ends_or_will_not_stop_is_replaced_and_the_caller_is_told() {
    let site = Site::start();
    let stuck = json!({"line": "trap '' 63; while :; do :; done", "timeout": "500ms"});
    for (request, status) in [
        (json!({"line": "(sleep 600; :) & exit 3"}), 3),
        (json!({"line": "set -e; false; echo no"}), 1),
        (json!({"line": "exec sh -c 'exit 5'"}), 5),
        (stuck, 124),
    ] {
        site.line("x=old");
        let reply = site.exec(request);
        assert_has(&reply, json!({"exit_code": status, "stdout": ""}));
        assert!(reply["notices"][0].as_str().unwrap().contains("the shell has ended"), "{reply}");
        site.assert_prints("echo $x", "\n");
    }
    let pid = site.line("printf $$")["stdout"].as_str().unwrap().to_owned();
    site.sh(&format!("kill -9 {pid}; while [ -e /proc/{pid} ]; do :; done"));
    assert!(site.line("true")["notices"][0].as_str().unwrap().contains("status 137"));
}

#[test]
fn a_line_runs_in_the_background_and_its_shell_takes_no_other_meanwhile() {
    let site = Site::start();
    let call = site.spawn(json!({"line": "x=set; sleep 600"}));
    site.await_sleepers(1);
    site.try_exec(json!({"line": "true"})).assert_problem(409, "busy with call 1");
    assert_has(&site.ask("DELETE", &call, "").ok(), json!({"cancelled": true}));
    let call = site.spawn(and(json!({"line": "read y; echo $x $y"}), json!({"open_stdin": true})));
    site.ask("PUT", &format!("{call}/stdin"), "typed\n");
    assert_has(&site.result(&call), json!({"stdout": "set typed\n"}));
}

#[test]
fn it_is_clean_under_the_strict_policy_and_as_root() {
    let site = Site::with(json!({"policy": "strict"}));
    site.assert_prints("echo a", "a\n");
    assert_eq!(site.conclusion(), "clean");
    assert_has(&site.line("read x </etc/passwd"), json!({"conclusion": "violated"}));
    let id = site.fence.create(json!({}));
    let reply = site.fence.post(&format!("/v1/sessions/{id}/exec"), json!({"line": "id -u"})).ok();
    assert_has(&reply, json!({"stdout": "0\n", "conclusion": "clean"}));
}

#[test]
fn errexit_spares_what_it_would_at_a_prompt() {
    let site = Site::start();
    site.fence.write("script", "true");
    site.line("f() { trap : RETURN; }; f; x=kept; ulimit -n 64");
    site.line("set -e");
    for line in ["[ -f absent ] && echo no", "! true"] {
        assert_has(&site.line(line), json!({"exit_code": 1, "notices": []}));
    }
    site.assert_prints("echo $x", "kept\n");
    assert_has(&site.line(". ./script; false; echo no"), json!({"exit_code": 1, "stdout": ""}));
    site.assert_prints("echo $x", "\n");
}

#[test]
fn a_line_does_not_find_itself_and_cannot_outlive_its_call() {
    let site = Site::start();
    site.assert_prints("pkill -9 -f some-server; echo went on", "went on\n");
    assert_has(&site.line("pkill -9 -f fence-line; sleep 600"), json!({"exit_code": 137}));
    site.await_sleepers(0);
    let replaced = json!({"line": "exec sh -c 'sleep 600; :'", "timeout": "500ms"});
    assert_has(&site.exec(replaced), json!({"timed_out": true}));
    site.await_sleepers(0);
}
