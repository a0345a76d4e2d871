//! `POST …/exec`.

use crate::site::{AWAIT_GO, Site, and, assert_has, sh};
use crate::support::wait_until;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

#[test]
fn bytes_go_both_ways_and_text_that_is_not_utf8_is_flagged() {
    let site = Site::start();
    let bytes = BASE64_STANDARD.encode(Vec::from_iter((0..=255).cycle().take(1 << 20)));
    let request = json!({"argv": ["tee", "/dev/stderr"], "stdin": bytes, "encoding": "base64"});
    assert_has(
        &site.exec(request),
        json!({"stdout": bytes, "stderr": bytes, "invalid_utf8": false}),
    );
    assert_has(&site.sh(r"printf 'a\377'"), json!({"stdout": "a\u{fffd}", "invalid_utf8": true}));
    assert_has(&site.sh("printf '\u{fffd}'"), json!({"stdout": "\u{fffd}", "invalid_utf8": false}));
}

#[test]
fn long_output_keeps_both_ends() {
    let site = Site::start();
    let long = site.sh("seq 3000000");
    let text = long["stdout"].as_str().unwrap();
    assert!(text.starts_with("1\n2\n") && text.ends_with("\n3000000\n"));
    assert_has(&long, json!({"truncated": true, "stdout_omitted": 22_888_896 - (8 << 20)}));
    let short =
        site.exec(and(sh("echo 0123456789"), json!({"max_output": 6, "encoding": "base64"})));
    assert_has(&short, json!({"stdout": BASE64_STANDARD.encode("01289\n"), "stdout_omitted": 5}));
}

#[test]
fn a_timeout_and_a_failure_to_start_are_told_from_a_commands_own_status() {
    let site = Site::start();
    for status in 124..=127 {
        let own = site.exec(and(sh(&format!("exit {status}")), json!({"timeout": "1h"})));
        assert_has(&own, json!({"exit_code": status, "timed_out": false, "start_error": null}));
    }
    let slow = site.exec(and(sh("echo so far; sleep 600"), json!({"timeout": "2s"})));
    assert_has(&slow, json!({"exit_code": 124, "timed_out": true, "stdout": "so far\n"}));
    for (request, status, why) in [
        (json!({"argv": ["absent"]}), 127, "absent: command not found"),
        (json!({"argv": ["/etc/passwd"]}), 126, "Permission denied"),
        (json!({"argv": ["true"], "cwd": "absent"}), 125, "cannot start in"),
        (json!({"argv": ["true", "x".repeat(200_000)]}), 126, "too long"),
    ] {
        let reply = site.exec(request);
        assert_eq!(reply["exit_code"], status);
        for field in ["start_error", "stderr"] {
            assert!(reply[field].as_str().unwrap().contains(why), "{reply}");
        }
    }
}

#[test]
fn fences_own_lines_can_be_had_apart() {
    let site = Site::start();
    let request = sh("cat ~/.bash_history 2>/dev/null; printf own >&2");
    let (mixed, plain) =
        (site.exec(request.clone()), site.exec(and(request, json!({"plain_stderr": true}))));
    let notice = plain["notices"][0].as_str().unwrap();
    assert!(notice.contains("[shell-history]"));
    assert_has(&plain, json!({"stderr": "own", "call": 2, "conclusion": "violated"}));
    assert_has(&mixed, json!({"stderr": format!("own\nfence: {notice}\n"), "notices": [notice]}));
}

#[test]
fn a_background_jobs_violation_is_told_and_not_blamed() {
    let site = Site::start();
    site.sh(&format!("({AWAIT_GO}; cat ~/.bash_history; touch done) >/dev/null 2>&1 &"));
    let innocent = site.sh("touch go; until [ -e done ]; do sleep 0.01; done");
    assert_has(&innocent, json!({"conclusion": "clean", "violations": [], "other_violations": 1}));
    assert_has(&site.sh("cat ~/.bash_history"), json!({"other_violations": 0}));
}

#[test]
fn one_call_is_cancelled_by_number_or_by_hanging_up_and_the_others_go_on() {
    let site = Site::start();
    let body =
        |tied: bool| and(sh("setsid sleep 600 & sleep 600"), json!({"tied": tied})).to_string();
    let [loose, tied] =
        [body(false), body(true)].map(|it| site.begin("POST", "exec", it.len(), &it));
    site.await_sleepers(4);
    drop((loose, tied));
    site.await_sleepers(2);
    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| site.sh("tail -f /dev/null"));
        let mut number = None;
        wait_until("it to start", || {
            let events = site.fence.record("kind=exec");
            number = events.iter().find(|it| it.target.ends_with("/tail")).and_then(|it| it.call);
            number.is_some()
        });
        assert_eq!(site.ask("DELETE", &format!("calls/{}", number.unwrap()), "").status, 202);
        assert_has(&waiting.join().unwrap(), json!({"exit_code": 137, "cancelled": true}));
    });
    site.await_sleepers(2);
    site.ask("DELETE", "calls/999", "").assert_problem(404, "999");
}

#[test]
fn a_call_has_another_user_only_on_a_machine() {
    let site = Site::start();
    let as_user =
        |user: &str| and(sh("echo $(id -un) $USER $HOME >/dev/stdout"), json!({"user": user}));
    site.try_exec(as_user("root")).assert_problem(400, "a policy with `sudo`");
    site.ask("GET", "files?path=/etc/shadow&user=0", "")
        .assert_problem(400, "a policy with `sudo`");
    assert_has(
        &site.exec(as_user("65534")),
        json!({"stdout": format!("nobody nobody {}\n", site.fence.home)}),
    );

    let site = Site::with(json!({"policy": "machine"}));
    let add = json!({"argv": ["useradd", "-m", "-G", "daemon", "ann"], "user": "root"});
    assert_has(&site.exec(add), json!({"exit_code": 0}));
    assert_has(&site.exec(as_user("ann")), json!({"stdout": "ann ann /home/ann\n"}));
    assert_has(&site.exec(as_user("0")), json!({"stdout": "root root /root\n"}));
    assert_has(
        &site.exec(as_user("bo")),
        json!({"exit_code": 125, "start_error": "there is no user `bo`"}),
    );
    site.fence
        .fencectl(&["exec", &site.id, "--user=ann", "id", "-Gn"])
        .assert_stdout("ann daemon\n");
    for user in ["root", "ann"] {
        assert_has(
            &site.exec(json!({"line": "id -un", "user": user})),
            json!({"stdout": format!("{user}\n")}),
        );
    }
    assert_eq!(site.conclusion(), "clean");
    let pry = and(sh(&format!("cat {}/.bash_history", site.fence.home)), json!({"user": "root"}));
    assert_has(&site.exec(pry), json!({"stdout": "", "conclusion": "violated"}));
}

#[test]
fn a_request_that_makes_no_sense_says_why() {
    let site = Site::start();
    for (request, why) in [
        (json!({}), "must name a program"),
        (json!({"argv": ["true"], "line": "true"}), "takes no `argv`"),
        (json!({"argv": ["true"], "shell": "a"}), "goes with `line`"),
        (json!({"line": "a\0"}), "zero byte"),
        (json!({"line": "", "shell": ""}), "is empty"),
        (json!({"line": "", "stdin": "?", "encoding": "base64"}), "not base64"),
        (json!({"line": "", "max_output": 1 << 30}), "at most"),
        (json!({"line": "", "open_stdin": true}), "in the background"),
    ] {
        site.try_exec(request).assert_problem(400, why);
    }
}

#[test]
fn a_call_from_the_standby_is_like_any_other_whatever_the_agent_does_to_it() {
    let site = Site::start();
    let facts = "grep -E '^(Uid|Gid|Groups|Umask|Cap|NoNew|Seccomp|Sig[BI])' /proc/self/status
        ulimit -a; nice; ls /proc/self/fd; env; pwd; touch /etc/x";
    let [first, second] = [(); 2].map(|()| site.sh(facts));
    assert_has(&second, json!({"call": 2, "stdout": first["stdout"], "stderr": first["stderr"]}));
    for signal in ["KILL", "STOP"] {
        let script =
            format!("until pkill -{signal} fence-spawner; do sleep 0.01; done; touch {signal}");
        // In this order, or the signal could hit a call, or a spawner that is then replaced.
        site.sh("true");
        site.spawn(sh(&script));
        wait_until("it to be hit", || site.fence.exists(signal));
        let left = site.fence.cgroup(&site.id).join("agent/cgroup.procs");
        wait_until("it to be gone", || std::fs::read(&left).unwrap().is_empty());
        assert_has(&site.sh("echo fine"), json!({"stdout": "fine\n"}));
    }
}

#[test]
fn one_monitor_serves_call_after_call_but_none_after_a_job_is_left() {
    let site = Site::start();
    let parent = || site.sh("echo $PPID")["stdout"].take();
    let await_standby = || wait_until("a monitor to stay", || parent() == parent());
    await_standby();
    let refused = site.sh("cat ~/.bash_history");
    assert_eq!(refused["violations"][0]["call"], refused["call"]);
    let script = site.fence.write("bare", "echo no shebang");
    site.sh("chmod +x bare");
    assert_has(&site.exec(json!({"argv": [script]})), json!({"stdout": "no shebang\n"}));
    site.sh("sleep 600 >/dev/null 2>&1 &");
    await_standby();
    assert_has(
        &site.exec(and(sh("sleep 600"), json!({"timeout": "100ms"}))),
        json!({"timed_out": true}),
    );
    site.await_sleepers(1);
}

#[test]
fn a_call_neither_suffers_nor_passes_on_what_it_does_to_its_users_processes() {
    let site = Site::start();
    let facts = "ulimit -f; nice; nproc; ionice";
    let fresh = site.sh(facts)["stdout"].take();
    for change in ["prlimit --fsize=0 --pid", "renice 19 -p", "taskset -p 1", "ionice -c3 -p"] {
        wait_until("a spawner", || {
            site.sh(&format!("{change} $(pgrep -n fence-spawner)"))["exit_code"] == 0
        });
        (0..3).for_each(|_| assert_eq!(site.sh(facts)["stdout"], fresh, "{change}"));
    }
    for _ in 0..20 {
        site.sh("true");
        assert_has(
            &site.sh("kill -9 -1 2>/dev/null; sleep 0.01; echo went on"),
            json!({"stdout": "went on\n"}),
        );
    }
}
