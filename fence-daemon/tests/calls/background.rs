//! The routes under `…/calls`.

use crate::site::{AWAIT_GO, Site, and, assert_has, sh};
use crate::support::wait_until;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use std::io::{self, BufRead, Read};
use std::os::unix::fs::MetadataExt;

#[test]
fn output_comes_while_it_runs_and_the_result_after() {
    let site = Site::start();
    let call = site
        .spawn(sh(&format!("echo one; {AWAIT_GO}; echo two >&2; cat ~/.bash_history 2>/dev/null")));
    let mut lines = site.open(&format!("{call}/output")).lines().map(Result::unwrap);
    assert_eq!(lines.next().unwrap(), "one");
    assert_eq!(
        site.ask("GET", &call, "").ok(),
        json!({"state": "running", "call": 1, "exit_code": null})
    );
    assert_eq!(site.ask("GET", "calls", "").ok(), json!({"running": [1], "ended": []}));
    site.fence.write("go", "");
    assert_eq!(Vec::from_iter(lines), ["two"]);

    // What others do between its end and its first reading was not done meanwhile.
    site.sh("cat ~/.bash_history");
    let result = site.result(&call);
    assert_has(
        &result,
        json!({"state": "ended", "exit_code": 1, "stdout": "one\n", "other_violations": 0}),
    );
    assert_eq!(
        (result["violations"].as_array().unwrap().len(), &result["conclusion"]),
        (1, &json!("violated"))
    );
    assert_eq!(site.ask("DELETE", &call, "").ok(), result);
    let resumed =
        site.ask("GET", &format!("{call}/output?format=json&stream=stderr&stderr_from=1"), "");
    let resumed: Vec<Value> = resumed.body.lines().map(|line| line.parse().unwrap()).collect();
    assert_eq!(
        resumed,
        [json!({"stream": "stderr", "offset": 1, "data": "d28K"}), json!({"ended": true})]
    );
    site.ask("GET", "calls/2", "").assert_problem(404, "no background call 2");
}

#[test]
fn it_goes_on_reading_and_writing_while_the_daemon_is_dead() {
    let site = Site::start();
    let script = format!("{AWAIT_GO}; wc -c; seq 200000; cat ~/.bash_history; touch done; exit 7");
    let call = site.spawn(and(sh(&script), json!({"stdin": "x".repeat(3 << 20)})));
    let sleeper = site.spawn(sh("sleep 600"));
    site.fence.kill_daemon();
    site.fence.write("go", "");
    wait_until("it to finish", || site.fence.exists("done"));
    site.fence.restart();
    let result = site.result(&call);
    let text = result["stdout"].as_str().unwrap();
    assert!(text.starts_with("3145728\n1\n") && text.ends_with("\n200000\n"));
    assert_has(&result, json!({"exit_code": 7, "truncated": false, "conclusion": "violated"}));
    assert_has(
        &site.ask("DELETE", &sleeper, "").ok(),
        json!({"exit_code": 137, "cancelled": true}),
    );
    site.await_sleepers(0);
}

#[test]
fn a_stalled_reader_holds_up_only_its_own_call_and_misses_nothing() {
    const BYTES: u64 = 100 << 20;
    let site = Site::start();
    let call = site.spawn(sh(&format!("{AWAIT_GO}; head -c{BYTES} /dev/zero")));
    let mut reader = site.open(&format!("{call}/output"));
    site.fence.write("go", "");
    let spool = |call: &str| {
        let number = call.strip_prefix("calls/").unwrap();
        std::fs::metadata(format!("{}/calls/{}/{number}/stdout", site.fence.state, site.id))
            .unwrap()
    };
    wait_until("it to be held", || spool(&call).len() > 28 << 20);
    // A reader that takes nothing for 30 s is dropped, and an emulated guest needs that long.
    let mut take = |bytes| io::copy(&mut (&mut reader).take(bytes), &mut io::sink()).unwrap();
    let mut taken = take(1 << 20);

    let unread = site.spawn(sh(&format!("echo first; head -c{BYTES} /dev/zero; echo last")));
    let omitted = BYTES + 11 - (8 << 20);
    assert_has(&site.result(&unread), json!({"exit_code": 0, "stdout_omitted": omitted}));
    assert!(spool(&unread).blocks() * 512 < 34 << 20);
    taken += take(1 << 20);
    let late = io::read_to_string(site.open(&format!("{unread}/output"))).unwrap();
    assert!(
        late.starts_with("first\n") && late.ends_with("last\n") && late.contains("bytes left out]")
    );

    assert_eq!(site.ask("GET", &call, "").ok()["state"], "running");
    assert_eq!(taken + take(u64::MAX), BYTES);
}

#[test]
fn input_is_sent_in_parts_and_a_part_that_breaks_off_does_not_end_it() {
    let site = Site::start();
    let call = site.spawn(json!({"argv": ["cat"], "open_stdin": true}));
    let (stdin, mut output) = (format!("{call}/stdin"), site.open(&format!("{call}/output")));
    assert_eq!(site.ask("PUT", &format!("{stdin}?close=false"), "a").status, 204);
    let broken = site.begin("PUT", &stdin, 100, "b");
    output.read_exact(&mut [0; 2]).unwrap();
    drop(broken);
    assert_eq!(site.ask("PUT", &stdin, "c").status, 204);
    assert_has(&site.result(&call), json!({"exit_code": 0, "stdout": "abc"}));
    site.ask("PUT", &stdin, "d").assert_problem(409, "has ended");
    let deaf = site.spawn(sh("sleep 600"));
    site.ask("PUT", &format!("{deaf}/stdin"), "d").assert_problem(409, "open_stdin");
}

#[test]
fn its_jobs_outlive_it_and_its_timeout_is_a_field() {
    let site = Site::start();
    let starter = site.spawn(sh(&format!("({AWAIT_GO}; seq 100000 && touch done) &")));
    assert_has(&site.result(&starter), json!({"exit_code": 0}));
    site.fence.write("go", "");
    wait_until("the job to finish", || site.fence.exists("done"));
    let slow = site.spawn(and(sh("sleep 600"), json!({"timeout": "50ms"})));
    assert_has(
        &site.result(&slow),
        json!({"exit_code": 124, "timed_out": true, "cancelled": false}),
    );
    assert_has(
        &site.result(&site.spawn(json!({"argv": ["absent"]}))),
        json!({"start_error": "absent: command not found"}),
    );
}

#[test]
fn its_result_outlasts_a_session_that_is_ended_or_breaks() {
    let site = Site::with(json!({"mode": "kill"}));
    let call = site.spawn(sh("echo so far; cat ~/.bash_history; sleep 600"));
    assert_eq!(site.fence.wait_for_end(&site.id), "violation");
    assert_has(&site.result(&call), json!({"stdout": "so far\n", "conclusion": "violated"}));
    site.ask("POST", "calls", &sh("true").to_string()).assert_problem(409, "has ended");

    let site = Site::start();
    let call = site.spawn(sh("sleep 600"));
    let helpers =
        std::fs::read_to_string(site.fence.cgroup(&site.id).join("supervisor/cgroup.procs"));
    for pid in helpers.unwrap().lines() {
        let _ = kill_process(Pid::from_raw(pid.parse().unwrap()).unwrap(), Signal::KILL);
    }
    assert_has(&site.result(&call), json!({"exit_code": 137, "conclusion": "inconclusive"}));
}

#[test]
fn input_that_only_a_leftover_job_holds_is_refused_when_the_call_ends() {
    let site = Site::start();
    let script = "exec 3<&0; sleep 600 <&3 & head -c1";
    let call = site.spawn(and(sh(script), json!({"open_stdin": true})));
    site.ask("PUT", &format!("{call}/stdin"), &"x".repeat(1 << 20))
        .assert_problem(409, "no longer");
}
