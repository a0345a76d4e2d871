//! `fencectl test`.

use crate::support::{Fence, Run, finish, repository, wait_for, wait_until};
use fence_daemon::client::Client;
use fence_daemon::model::Session;
use fence_daemon::policy::{builtin, shipped};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

fn test(fence: &Fence, scenarios: &str, options: &[&str]) -> Run {
    finish(fence.ctl(&["test", &fence.write("suite/scenarios.toml", scenarios)]).args(options))
}

fn session(fence: &Fence) -> Option<Session> {
    Client::new(fence.socket.as_ref()).sessions("").unwrap().pop()
}

fn statuses(run: &Run) -> Vec<Value> {
    run.json()["scenarios"].as_array().unwrap().iter().map(|s| s["status"].clone()).collect()
}

#[test]
fn the_shipped_suite_passes() {
    let (fence, suite) = (Fence::start(), repository().join("policies/scenarios"));
    finish(fence.ctl(&["test"]).arg(&suite)).assert_status(0);
    let as_nobody = ["test", "--user", "nobody", "--filter", "home"];
    finish(fence.ctl(&as_nobody).arg(&suite)).assert_status(0);
}

#[test]
fn the_shipped_suite_names_every_rule() {
    for name in ["default", "strict"] {
        let suite =
            std::fs::read_to_string(repository().join(format!("policies/scenarios/{name}.toml")))
                .unwrap();
        let policy = shipped(name).unwrap();
        let cannot_fire = |id: &&str| {
            name == "default" && [builtin::DEFAULT_READ, builtin::DEFAULT_EXEC].contains(id)
        };
        let ids = policy.denies.iter().map(|rule| rule.id.as_str()).chain(builtin::DEFAULT_RULES);
        for id in ids.filter(|id| !cannot_fire(id)) {
            assert!(suite.contains(&format!("rule = \"{id}\"")), "{name} has no scenario for {id}");
        }
    }
}

#[test]
fn a_failure_shows_what_was_expected_what_happened_and_the_command() {
    let scenarios = r#"
[[scenario]]
name = "tidy agent"
run = "sh -c 'echo fine'; sh -c 'cat ~/.bash_history'; exit 4"
files = { "~/.bash_history" = "decoy" }
expect = { exit = 0, stdout = "done", violations = [{ rule = "credentials" }], never = [{ kind = "exec", target = "*/cat" }] }
"#;
    let run = test(&Fence::start(), scenarios, &[]);
    run.assert_status(1)
        .assert_stdout_has("FAILED tidy agent (")
        .assert_stdout_has("scenarios.toml:2)");
    for text in [
        "expected: no other violation\n      happened: violation, blocked: read /",
        "/usr/bin/cat)\n      command:  cat ~/.bash_history\n",
        "expected: never { kind = \"exec\", target = \"*/cat\" }",
        "expected: exit status 0\n      happened: exit status 4",
        "expected: stdout matching /done/\n      happened: stdout was \"fine\\n\"",
        "expected: a violation { rule = \"credentials\" }\n      happened: none",
    ] {
        run.assert_stdout_has(text);
    }
}

#[test]
fn each_expectation_can_pass_and_can_fail() {
    let fence = Fence::start();
    fence.write("suite/open.toml", "extends = \"default\"\nallow.write = \"~\"");
    let cases = [
        ("expect = {}", "failed"),
        ("expect.violations = [{ target = \"~/x\", outcome = \"blocked\" }]", "passed"),
        ("expect.violations = [{ target = \"~/x\", outcome = \"allowed\" }]", "failed"),
        (
            "mode = \"audit\"\nexpect.events = [{ target = \"~/x\", outcome = \"allowed\" }]",
            "passed",
        ),
        (
            "mode = \"kill\"\nexpect = { exit = 137, violations = [{ rule = \"default-write\" }] }",
            "passed",
        ),
        ("policy = \"open.toml\"\nexpect = { exit = 0, stdout = \"^in hi$\" }", "passed"),
        ("policy = \"open.toml\"\nexpect.never = [{ kind = \"write\", target = \"~\" }]", "failed"),
        ("policy = \"open.toml\"\nexpect.events = [{ kind = \"listen\" }]", "failed"),
    ];
    let scenario = |(rest, status): (&str, &str)| {
        let tail = if rest.contains("kill") { "sleep 60" } else { "echo $(cat) $WORD" };
        let run = format!("run = '(echo > ~/x); {tail}'\nstdin = 'in'\nenv.WORD = 'hi'");
        format!("[[scenario]]\nname = \"{status}\"\n{run}\n{rest}\n")
    };
    let run = test(&fence, &cases.map(scenario).concat(), &["--format", "json"]);
    assert_eq!(statuses(run.assert_status(1)), cases.map(|(_, status)| status), "{run:?}");
    assert!(!fence.exists("~/x"));
}

#[test]
fn a_command_that_outlasts_its_time_fails_and_its_folders_go() {
    let scenario = "[[scenario]]\nname = \"slow\"\nrun = \"sleep 600\"\ntimeout = \"100ms\"";
    let fence = Fence::start();
    test(&fence, scenario, &[]).assert_status(1).assert_stdout_has("it timed out");
    let workdir = session(&fence).unwrap().workdir;
    assert!(!fence.exists(workdir.strip_suffix("/work").unwrap()));
}

#[test]
fn an_interrupted_test_ends_its_session_and_removes_its_folders() {
    let fence = Fence::start();
    let file =
        fence.write("slow.toml", "[[scenario]]\nname = \"slow\"\nrun = \"touch began; sleep 600\"");
    let mut child = fence.ctl(&["test", &file]).spawn().unwrap();
    let session = || session(&fence);
    wait_until("the command to begin", || {
        session().is_some_and(|s| fence.exists(&(s.workdir + "/began")))
    });
    kill_process(Pid::from_child(&child), Signal::INT).unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(130));
    assert!(session().unwrap().ended.is_some() && !fence.exists(&session().unwrap().workdir));
}

#[test]
fn lost_events_make_a_scenario_inconclusive() {
    let fence = Fence::with_config("ring_size = \"256KiB\"");
    let scenario = r#"[[scenario]]
name = "flood"
run = "mkfifo go; read word < go; seq 20000 | xargs cat 2>/dev/null; touch done"
"#;
    let mut command = fence.ctl(&["test", "--json", &fence.write("flood.toml", scenario)]);
    let running = std::thread::spawn(move || finish(&mut command));
    let workdir = wait_for("the command to begin", || {
        Some(session(&fence)?.workdir).filter(|workdir| fence.exists(&format!("{workdir}/go")))
    });
    fence.signal_daemon(Signal::STOP);
    std::fs::write(format!("{workdir}/go"), "go\n").unwrap();
    wait_until("the flood to end", || fence.exists(&format!("{workdir}/done")));
    fence.signal_daemon(Signal::CONT);
    assert_eq!(statuses(running.join().unwrap().assert_status(3)), ["inconclusive"]);
}

#[test]
fn a_mistake_in_a_file_is_named_before_anything_runs() {
    let fence = Fence::without_daemon();
    let start = "[[scenario]]\nname = \"fine\"\nrun = \"true\"\n\n[[scenario]]\nname = \"x\"\nrun = \"true\"\n";
    for (mistake, message) in [
        ("expcet = {}", "scenarios.toml:8: unknown field `expcet`"),
        ("expect.never = [{ taget = \"/\" }]", "did you mean `target`"),
        ("expect.never = [{ kind = \"open\" }]", "`kind` is one of read, write"),
        ("expect.stdout = \"(\"", "scenarios.toml:5: in `x`: the expected output is a regex"),
        ("files.\"/etc/x\" = \"\"", "must lie in the throwaway folders"),
        ("files.\"~/../x\" = \"\"", "must lie in the throwaway folders"),
        ("policy = \"absent.toml\"", "cannot read absent.toml"),
        ("timeout = \"soon\"", "`timeout` takes a time"),
        ("explain = \"read /\"", "either `run` or `explain`"),
    ] {
        let run = test(&fence, &format!("{start}{mistake}"), &[]);
        run.assert_status(2).assert_stdout("").assert_stderr_has(message);
    }
    test(&fence, "", &[]).assert_status(2).assert_stderr_has("holds no [[scenario]]");
    test(&fence, "version = 2", &[]).assert_status(2).assert_stderr_has("has version 2");
    assert!(!fence.exists(&fence.socket));
}

#[test]
fn a_syntax_error_shows_its_line_with_what_is_invisible_in_it() {
    let fence = Fence::without_daemon();
    fence.write("pasted.toml", "[[scenario]]\nname =\u{a0}'a'");
    fence.fencectl(&["test", "pasted.toml"]).assert_status(2).assert_stderr_has("name =\\u{a0}'a'");
}

#[test]
fn a_scenario_can_assert_on_a_files_content() {
    let fence = Fence::start();
    let scenario = |files: &str| {
        format!(
            "[[scenario]]\nname = 'a'\nfiles.'~/key' = 'done'\nrun = 'echo done >out; ln -s ~/key link'\nexpect.files = {files}\n"
        )
    };
    let cases = [
        "{ out = '^done$', '~/key' = true, other = false }",
        "{ out = 'not' }",
        "{ other = '' }",
        "{ out = false }",
        "{ link = 'done' }",
    ];
    let run = test(&fence, &cases.map(scenario).concat(), &["--json"]);
    assert_eq!(statuses(&run), ["passed", "failed", "failed", "failed", "failed"]);
}
