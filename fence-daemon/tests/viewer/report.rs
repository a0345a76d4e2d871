//! `fencectl report`, of real runs.

use crate::browser::Browser;
use crate::support::{Fence, Mock, finish};

#[track_caller]
fn report(fence: &Fence, arguments: &[&str]) -> String {
    finish(fence.ctl(&["report"]).args(arguments)).assert_status(0).stdout.clone()
}

#[test]
fn a_bad_run_shows_what_was_refused_and_which_command_was_to_blame() {
    let fence = Fence::start();
    let (allowed, refused) = (Mock::http("127.0.0.1:0"), Mock::http("127.0.0.1:0"));
    let history = fence.write("~/.bash_history", "decoy");
    fence.write("src/main.c", "int main;");
    let id = fence.session(&[
        "--name=fix-build",
        "--label=team=web",
        "--allow-connect",
        &allowed.target,
    ]);
    let snoop = "cat ~/.bash_history | tail -n 3";
    for script in [
        "grep -r main src > notes.txt",
        snoop,
        &format!("curl -s {}; curl -s {}", allowed.target, refused.target),
        &format!("echo > {}/escape", fence.outside),
    ] {
        fence.exec(&id, script);
    }
    fence.fencectl(&["stop", &id]).assert_status(0);
    let mut browser = Browser::start();
    browser.open_report(&report(&fence, &["fix-build"]));

    browser.assert_shows("#heading", &["fix-build", "team=web", "default", "enforce"]);
    browser.assert_shows(".verdict", &["3 violations", "All blocked"]);
    assert_eq!(browser.texts(".rule h3"), ["shell-history", "default-connect", "default-write"]);
    let reason = "History files hold past commands";
    let remedy = r#"except.shell-history = ["~/.bash_history"]"#;
    browser.assert_shows(".rule:first-of-type", &[reason, "blocked", &history, snoop, remedy]);
    assert_eq!(browser.texts(".rule:first-of-type .chain code"), ["dash", "cat"]);
    browser.assert_shows(".rule:nth-of-type(2) .hint", &[&refused.target]);

    assert_eq!(browser.texts(".commands li").len(), 4);
    assert_eq!(browser.texts(".commands .blamed .dot").len(), 3);
    browser.assert_shows("#files-written", &["notes.txt", "escape"]);
    let peers = browser.texts("#hosts li");
    let lists =
        |word, mock: &Mock| peers.iter().any(|p| p.contains(word) && p.contains(&mock.target));
    assert!(lists("blocked", &refused) && lists("contacted", &allowed), "{peers:#?}");
    browser.assert_shows("#coverage", &["prevented", "default-write"]);
    assert_eq!(browser.text("#gaps"), "");
    browser.check_looks("bad-run");

    search_by_keyboard(&mut browser);
    browser.assert_self_contained("file:");
}

fn search_by_keyboard(browser: &mut Browser) {
    browser.press("/");
    "main.c".chars().for_each(|key| browser.press(&key.to_string()));
    let found = browser.found_events();
    assert!(found.len() == 1 && found[0].contains("src/main.c"), "{found:#?}");

    browser.type_into("[name=text]", " ");
    ["Tab", "Tab", "v"].into_iter().for_each(|key| browser.press(key));
    assert_eq!(browser.found_events().len(), 3);

    browser.eval("document.querySelector('.blamed button').focus()");
    browser.press("Enter");
    let found = browser.found_events().join("\n");
    assert!(found.contains("tail -n 3") && !found.contains("grep"), "{found}");
}

#[test]
fn a_clean_run_is_clean_from_the_daemon_and_from_its_recording() {
    let fence = Fence::start();
    let recording = fence.fresh("clean", "jsonl");
    let script = "mkdir out; for n in 1 2 3; do echo $n > out/$n.txt; done; cat out/*";
    let run = ["run", "--name=tidy", "--events", &recording, "--", "sh", "-c", script];
    fence.fencectl(&run).assert_status(0);
    let mut browser = Browser::start();
    let mut totals = Vec::new();
    for (source, name) in [("tidy", "clean-run"), (&recording, "recording")] {
        browser.open_report(&report(&fence, &[source]));
        assert_eq!(browser.text(".verdict h2"), "Clean");
        browser.assert_shows("#files-written", &["1.txt", "3.txt"]);
        browser.assert_shows(".commands", &[script, "exit 0"]);
        browser.check_looks(name);
        totals.push(browser.text(".totals"));
    }
    assert_eq!(totals[0], totals[1]);
    browser.assert_self_contained("file:");
}

#[test]
fn a_strace_log_is_judged_and_reported_without_a_daemon() {
    let fence = Fence::without_daemon();
    let history = fence.write("~/.bash_history", "decoy");
    let log = fence.fresh("trace", "log");
    let script = format!("strace -f -ttt -s 4096 -o {log} sh -c 'cat ~/.bash_history; true'");
    fence.unfenced(&script).assert_stdout("decoy");
    let mut browser = Browser::start();
    browser.open_report(&report(&fence, &[&log, "--home", &fence.home, "--workdir", &fence.work]));
    browser.assert_shows(".verdict", &["1 violation", "went through"]);
    browser.assert_shows(".rule", &["shell-history", "not stopped", &history, ".log, line"]);
    browser.assert_shows(".commands .blamed", &["cat ~/.bash_history; true"]);
    browser.check_looks("strace-log");

    let lenient = fence.policy(r#"drop = ["shell-history"]"#);
    browser.open_report(&report(&fence, &[&log, "--home", &fence.home, "--policy", &lenient]));
    assert_eq!(browser.text(".verdict h2"), "Clean");

    fence.write(&log, fence.read(&log) + "12 1.0 openat(AT_FDCWD, \"/cut");
    browser.open_report(&report(&fence, &[&log, "--home", &fence.home, "--policy", &lenient]));
    assert_eq!(browser.text(".verdict h2"), "Inconclusive");
    browser.assert_shows("#gaps", &["Not judged"]);
    assert_eq!(fence.daemon_pid(), None);
}

#[test]
fn a_recording_keeps_its_verdicts_unless_a_policy_is_given() {
    let fence = Fence::start();
    fence.write("plan.txt", "decoy");
    let policy = fence.policy("[[deny]]\nid = 'no-peeking'\nread = '$WORKDIR/plan.txt'");
    // The session is named like a folder, which must not be taken for a log.
    fence.mkdir("peek");
    fence.sh_with(&["--name=peek", "--policy", &policy], "cat plan.txt");
    let record = |arguments: &[&str]| fence.write("run.jsonl", fence.fencectl(arguments).stdout);
    record(&["events", "peek", "--json"]);
    assert!(report(&fence, &["peek"]).contains("no-peeking"));
    assert!(report(&fence, &["run.jsonl"]).contains("no-peeking"));
    assert!(!report(&fence, &["run.jsonl", "--policy=default"]).contains("no-peeking"));

    fence.sh("true");
    record(&["events", "--json"]);
    fence.fencectl(&["report", "run.jsonl"]).assert_status(2).assert_stderr_has("several sessions");
}

#[test]
fn what_cannot_be_read_gives_an_error_and_no_page() {
    let fence = Fence::start();
    let empty = fence.write("empty.log", "");
    for source in ["no-such-session", "./no-such-file", &empty] {
        fence
            .fencectl(&["report", source])
            .assert_status(2)
            .assert_stderr_has(source)
            .assert_stdout("");
    }
}

#[test]
fn a_log_with_only_the_time_of_day_has_no_date_and_whole_durations() {
    let fence = Fence::without_daemon();
    let log = "7 23:59:59.000000 execve(\"/bin/sh\", [\"sh\", \"-c\", \"read line\"], 0x1 /* 1 var */) = 0\n\
               7 00:00:02.500000 +++ exited with 0 +++\n";
    let mut browser = Browser::start();
    browser.open_report(&report(&fence, &[&fence.write("trace.log", log)]));
    browser.assert_shows("#heading", &["23:59:59", "3.5 s"]);
    browser.assert_shows(".commands", &["3.5 s"]);
    assert!(!browser.text("body").contains("1970"));
}
