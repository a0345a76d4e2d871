//! JUnit and SARIF, as junitparser and sarif-tools read them.

use crate::support::{Fence, finish_with_input, venv_tool};
use serde_json::{Value, json};

const READ_JUNIT: &str = "
import json, sys, junitparser
report = junitparser.JUnitXml.fromstring(sys.stdin.buffer.read())
cases = [case for suite in report for case in suite]
problems = {c.name: [type(r).__name__, r.text] for c in cases for r in c.result}
print(json.dumps({'totals': [report.tests, report.failures, report.errors], 'cases': len(cases), 'problems': problems}))";

const READ_SARIF: &str = "
import json
from sarif import loader
records = loader.load_sarif_file('/dev/stdin').get_records()
print(json.dumps([[r['Tool'], r['Code'], r['Severity'], r['Location'], r['Line']] for r in records]))";

const LOG: &str = r#"1 creat("/etc/<a&b>]]>\33\357\277\277\377", 0644) = 3
1 io_uring_setup(8, {flags=0}) = 3
"#;

const SCENARIOS: &str = r#"[[scenario]]
name = "good"
explain = "read /etc/hosts"

[[scenario]]
name = "bad <&\">"
explain = "read ~/.ssh/id"
"#;

fn read(fence: &Fence, arguments: &[&str], format: &str) -> Value {
    let output = fence.fencectl(&[arguments, &["--format", format]].concat()).stdout;
    let reader = if format == "junit" { READ_JUNIT } else { READ_SARIF };
    let mut python = fence.command(venv_tool("python"));
    finish_with_input(python.args(["-c", reader]), output).assert_status(0).json()
}

#[test]
fn check_gives_a_case_for_each_rule_and_a_result_for_each_finding() {
    let fence = Fence::without_daemon();
    fence.write("my log", LOG);
    let junit = read(&fence, &["check", "my log"], "junit");
    assert_eq!(junit["totals"], json!([junit["cases"], 1, 1]));
    assert_eq!(junit["problems"]["the whole log was judged"][0], "Error");
    let text = junit["problems"]["default-write"][1].as_str().unwrap();
    assert!(text.starts_with("my log:1: violation: write /etc/<a&b>]]>\\u{1b}"), "{text}");
    let expected = json!([
        ["fence", "default-write", "error", "my%20log", 1],
        ["fence", "inconclusive/io_uring", "warning", "my%20log", 2],
    ]);
    assert_eq!(read(&fence, &["check", "my log"], "sarif"), expected);

    fence.write("clean", "1 getpid() = 1\n");
    assert_eq!(read(&fence, &["check", "clean"], "junit")["problems"], json!({}));
    assert_eq!(read(&fence, &["check", "clean"], "sarif"), json!([]));
}

#[test]
fn test_gives_a_case_for_each_scenario_and_a_result_for_each_that_failed() {
    let fence = Fence::without_daemon();
    fence.write("suite.toml", SCENARIOS);
    let junit = read(&fence, &["test", "suite.toml"], "junit");
    assert_eq!(junit["totals"], json!([2, 1, 0]));
    assert_eq!(junit["problems"]["bad <&\">"][0], "Failure");
    let expected = json!([["fence", "scenario/failed", "error", "suite.toml", 5]]);
    assert_eq!(read(&fence, &["test", "suite.toml"], "sarif"), expected);
}

#[test]
fn every_format_gives_the_conclusion() {
    let fence = Fence::without_daemon();
    let unknown = "1 getpid() = 1\n1 newer_call(1) = 0\n";
    let clean = SCENARIOS.split("\n\n").next().unwrap();
    for (command, text, conclusion) in [
        ("check", "1 getpid() = 1\n", "clean"),
        ("check", unknown, "inconclusive"),
        ("check", LOG, "violated"),
        ("test", clean, "clean"),
        ("test", SCENARIOS, "violated"),
    ] {
        fence.write("input", text);
        let run = |format| fence.fencectl(&[command, "input", "--format", format]);
        run("junit").assert_stdout_has(&format!(r#"name="conclusion" value="{conclusion}""#));
        assert_eq!(run("sarif").json()["runs"][0]["properties"]["conclusion"], conclusion);
        for line in run("json").stdout.lines() {
            assert_eq!(serde_json::from_str::<Value>(line).unwrap()["conclusion"], conclusion);
        }
        if command == "check" {
            run("text").assert_stderr_has(&format!("conclusion {conclusion},"));
        }
    }
}
