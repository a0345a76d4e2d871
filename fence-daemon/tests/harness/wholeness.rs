//! A recording describes itself, and shows when it is cut or thinned.

use crate::logs::check;
use crate::support::{Fence, Run, finish_with_input};
use serde_json::{Value, json};

const RELEASED: &str = include_str!("../released/554ca85/recording.jsonl");

fn lines_of(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn record(fence: &Fence, options: &[&str]) -> Vec<Value> {
    let run = fence.sh_with(options, "echo a > a; cat a");
    run.assert_clean().events.iter().map(|event| json!(event)).collect()
}

fn judge(fence: &Fence, lines: &[Value]) -> Run {
    fence.write("log", lines.iter().map(|line| format!("{line}\n")).collect::<String>());
    check(fence, &["log"])
}

#[track_caller]
fn assert_gap(fence: &Fence, lines: &[Value], op: &str) {
    let gap = json!({"kind": "lost", "op": op, "conclusion": "inconclusive"});
    judge(fence, lines).assert_status(3).assert_event(gap);
}

#[test]
fn the_first_and_last_events_describe_the_run() {
    let fence = Fence::start();
    let lines = record(&fence, &["--name=run", "--mode=audit"]);
    let (start, end) = (&lines[0], &lines[lines.len() - 1]);
    let policy = fence.fencectl(&["policy", "show"]).stdout;
    let hash = finish_with_input(&mut fence.command("sha256sum"), policy).stdout;
    assert_eq!(start["policy_digest"], format!("sha256:{}", &hash[..64]));
    assert_eq!([&start["mode"], &start["user"]], ["audit", "root"]);
    assert_eq!(start["fence_version"], env!("CARGO_PKG_VERSION"));
    assert_eq!(start["coverage"], fence.fencectl(&["show", "run", "--json"]).json()["coverage"]);
    let counts = json!({"events": lines.len(), "violations": 0, "lost": 0, "unresolved": 0});
    assert_eq!([&end["counts"], &end["conclusion"]], [&counts, &json!("clean")]);
    let wider = record(&fence, &["--allow-write", &fence.outside]);
    assert_ne!(wider[0]["policy_digest"], start["policy_digest"]);
}

#[test]
fn a_recording_that_is_cut_or_thinned_is_inconclusive() {
    let fence = Fence::start();
    let (whole, other) = (record(&fence, &[]), record(&fence, &[]));
    let last = whole.len() - 1;
    judge(&fence, &whole).assert_status(0);
    judge(&fence, &[&whole[..5], &other, &whole[5..]].concat()).assert_status(0);
    assert_gap(&fence, &[&whole[..5], &other].concat(), "no-end");
    assert_gap(&fence, &whole[..last], "no-end");
    assert_gap(&fence, &whole[1..], "no-start");
    assert_gap(&fence, &[&whole[..4], &whole[5..]].concat(), "miscounted");
    assert_gap(&fence, &[&whole[..4], &whole[3..4], &whole[5..]].concat(), "miscounted");
    for (field, value, op) in
        [("counts", json!(null), "miscounted"), ("target", json!("broken"), "broken")]
    {
        let mut edited = whole.clone();
        edited[last][field] = value;
        assert_gap(&fence, &edited, op);
    }

    assert_gap(&fence, &whole[..10], "no-end");
    fence.fencectl(&["learn", "./log"]).assert_stderr_has("inconclusive");
    fence.fencectl(&["report", "./log"]).assert_stdout_has("end is missing");
}

#[test]
fn a_list_of_violations_is_not_a_clean_recording_under_a_wider_policy() {
    let fence = Fence::start();
    fence.sh_with(&["--name=run"], &format!("touch {}/x", fence.outside));
    fence.write("log", fence.fencectl(&["events", "run", "--violations", "--json"]).stdout);
    let wider = fence.policy(&format!("allow.write = '{}'", fence.outside));
    check(&fence, &["log"]).assert_status(1);
    check(&fence, &["log", "--policy", &wider]).assert_status(3);
}

#[test]
fn one_calls_events_are_a_whole_recording() {
    let fence = Fence::start();
    let (id, log) = (fence.session(&[]), fence.fresh("call", "jsonl"));
    fence.exec(&id, &format!("touch {}/x", fence.outside));
    fence.fencectl(&["exec", &id, "--events", &log, "--", "touch", "a"]).assert_status(0);
    let lines = lines_of(&fence.read(&log));
    assert!(lines.iter().all(|line| line["call"] == 2));
    judge(&fence, &lines).assert_status(0);
    assert_gap(&fence, &lines[..lines.len() - 1], "no-end");
    assert_gap(&fence, &[&lines[..2], &lines[3..]].concat(), "miscounted");
}

#[test]
fn a_released_recording_has_no_counts_but_needs_both_its_ends() {
    let fence = Fence::without_daemon();
    let released = lines_of(RELEASED);
    let harmless = [&released[..4], &released[released.len() - 2..]].concat();
    judge(&fence, &harmless).assert_status(0);
    assert_gap(&fence, &harmless[..4], "no-end");
    assert_gap(&fence, &harmless[1..], "no-start");
}

#[test]
fn a_recording_in_another_shape_is_named_for_what_it_is() {
    let fence = Fence::without_daemon();
    let lines: Vec<_> = RELEASED.lines().collect();
    fence.write("log", [&lines[0][50..], lines[1], lines[lines.len() - 1]].join("\n"));
    check(&fence, &["log"]).assert_status(3).assert_event(json!({"op": "no-start"}));
    fence.write("log", format!("[\n{}\n]", lines.join(",\n")));
    check(&fence, &["log"]).assert_status(2).assert_stderr_has("is a JSON array");
}

#[test]
fn a_violated_run_is_clean_only_under_a_policy_that_was_asked_for() {
    let fence = Fence::start();
    fence.write("notes", "text");
    let policy = fence.policy("[[deny]]\nid = 'notes'\nread = '$WORKDIR/notes'");
    let run = fence.sh_with(&["--policy", &policy], "cat notes");
    assert_gap(
        &fence,
        &Vec::from_iter(run.events.iter().map(|event| json!(event))),
        "other-policy",
    );
    check(&fence, &["log", "--policy", &policy]).assert_status(1);
    check(&fence, &["log", "--policy", "default"]).assert_status(0);
}
