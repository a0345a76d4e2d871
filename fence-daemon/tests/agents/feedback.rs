//! The agent is told why it was refused, and the user how to allow it.

use crate::support::Fence;
use serde_json::json;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

#[test]
fn an_agent_finds_the_rule_and_reason_on_the_failing_commands_stderr() {
    let fence = Fence::start();
    fence.write("~/.bash_history", "decoy");
    let agent = "import subprocess as s, json\n\
                 lines = ['true', 'cat ~/.bash_history', 'sudo -n true'] * 10\n\
                 print(json.dumps([s.run(c, shell=True, capture_output=True, text=True).stderr for c in lines]))";
    let seen: Vec<String> =
        serde_json::from_value(fence.run(&[], &["python3", "-c", agent]).json()).unwrap();
    for round in seen.chunks(3) {
        assert_eq!(round[0], "");
        assert_eq!(round[1].matches("[shell-history]: History files hold").count(), 1, "{seen:#?}");
        assert_eq!(round[2].matches("sudo cannot work").count(), 1, "{seen:#?}");
    }
}

#[test]
fn the_line_also_reaches_a_stderr_that_is_a_socket_pair_a_file_or_a_terminal() {
    let fence = Fence::start();
    let node =
        "require('child_process').exec('cat ~/.bash_history', (_, out, err) => console.log(err))";
    fence.run(&["-q"], &["node", "-e", node]).assert_stdout_has("[shell-history]");

    let terminal = "import pty; pty.spawn(['sh', '-c', 'cat ~/.bash_history'])";
    fence.run(&["-q"], &["python3", "-c", terminal]).assert_stdout_has("[shell-history]");

    fence.sh_with(&["-q"], "sh -c 'cat ~/.bash_history' 2>log; true");
    assert!(fence.read("log").contains("[shell-history]"));
}

#[test]
fn exec_gives_one_line_for_its_own_refusal_and_none_for_anothers() {
    let fence = Fence::start();
    let session = fence.session(&[]);
    let run = fence.exec(&session, "cat ~/.aws/credentials");
    assert_eq!(run.stderr.matches("[credentials]: Keys and tokens").count(), 1, "{run:?}");
    assert_eq!(fence.exec(&session, "echo fine >&2").stderr, "fine\n");
}

#[test]
fn run_prints_a_violation_while_the_command_still_runs() {
    let fence = Fence::start();
    let mut command = fence.ctl(&["run", "--", "sh", "-c", "cat ~/.bash_history 2>&-; read go"]);
    let mut child = command.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
    let first = lines.next().unwrap();
    assert!(first.contains(".bash_history [shell-history]: History files"), "{first}");
    drop(child.stdin.take());
    assert!(lines.last().unwrap().starts_with("fence: 1 violation in "));
    child.wait().unwrap();
}

#[test]
fn a_refusal_is_shown_once_when_a_tool_call_shares_our_stderr() {
    let fence = Fence::start();
    let run = fence.run(&[], &["python3", "-c", "import os; os.system('cat ~/.bash_history')"]);
    assert_eq!(run.stderr.matches("[shell-history]").count(), 1, "{run:?}");
}

#[test]
fn the_suggested_option_and_policy_line_do_allow_the_act() {
    let fence = Fence::start();
    let script = format!("echo more >>{}", fence.write("~/notes", ""));
    let refused = fence.sh(&script);
    refused.assert_stderr_has(r#"allow.write = ["~/notes"]"#);
    refused.assert_stderr_has("or start with --allow-write '~/notes'");
    fence.sh_with(&["--allow-write", "~/notes"], &script).assert_clean();
    fence.sh_with(&["--allow-write", "../home/notes"], &script).assert_clean();
    let policy = fence.policy(r#"allow.write = ["~/notes"]"#);
    fence.sh_with(&["--policy", &policy], &script).assert_clean();
    assert_eq!(fence.read("~/notes"), "more\n".repeat(3));
}

#[test]
fn a_flood_of_violations_is_cut_short_and_names_stay_text() {
    let fence = Fence::start();
    let run = fence
        .sh("for n in $(seq 300); do true <~/.ssh/\"$(printf '\\033[2J')$n\"; done 2>/dev/null");
    assert_eq!(run.violations().len(), 300);
    run.assert_stderr_has("100 further violations not shown").assert_stderr_has(r"\u{1b}[2J1 ");
    assert!(!run.stderr.contains('\x1b'));
}

#[test]
fn kill_mode_says_that_it_ended_the_session() {
    let fence = Fence::start();
    let run = fence.sh_with(&["--mode=kill"], "cat ~/.bash_history; sleep 600");
    run.assert_status(137).assert_stderr_has("a violation ended the session");
    run.assert_violations(&[json!({"rule": "shell-history"})]);
}

#[test]
fn no_hint_is_given_for_a_walk_past_secrets_or_for_sudo_and_a_clean_run_sounds_clean() {
    let fence = Fence::start();
    fence.write("~/.ssh/id_ed25519", "decoy");
    fence.write("~/.aws/credentials", "decoy");
    let run = fence.sh("du ~; sudo id");
    assert!(run.violations().len() >= 2, "{run:?}");
    assert!(run.violations().iter().all(|event| event.details().hint.is_none()), "{run:?}");
    assert!(!fence.sh("true").assert_clean().stderr.contains("kill"));
}

#[test]
fn our_line_does_not_land_inside_a_tools_line() {
    let fence = Fence::start();
    let tool = "import os, time\nos.write(2, b'tool: ')\ntry: open(os.path.expanduser('~/.bash_history'))\n\
                except OSError: time.sleep(0.002); os.write(2, b'denied\\n')";
    let whole = (0..10).filter(|_| {
        fence.run(&[], &["python3", "-c", tool]).stderr.starts_with("tool: denied\nfence: ")
    });
    // A machine that stalls can still part them.
    assert!(whole.count() >= 8);
}
