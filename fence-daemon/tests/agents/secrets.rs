//! Secrets reach neither the agent nor the record. All those here are made up.

use crate::support::{Fence, finish};

#[test]
fn secret_looking_variables_are_withheld_and_listed_unless_named() {
    let fence = Fence::start();
    let policy = fence.policy("[allow]\nenv = [\"MODEL_API_KEY\"]");
    let secrets = ["GITHUB_TOKEN", "AWS_SECRET_ACCESS_KEY", "DB_PASSWORD"];
    let passed = ["MODEL_API_KEY", "ASKED_TOKEN", "EDITOR"];
    let run = fence.run_by(&["--policy", &policy, "--env=ASKED_TOKEN"], &["env"], |command| {
        finish(command.envs(secrets.iter().chain(&passed).map(|name| (name, "made-up-value"))))
    });
    for name in secrets {
        assert!(!run.stdout.contains(name) && run.stderr.contains(name), "{name}\n{run:?}");
    }
    for name in passed {
        assert!(!run.assert_stdout_has(&format!("{name}=made-up-value")).stderr.contains(name));
    }
    assert!(!run.stderr.contains("made-up-value"));
    assert!(!serde_json::to_string(&run.events).unwrap().contains("made-up-value"));
}

#[test]
fn tokens_and_passwords_in_commands_are_masked_before_they_are_stored() {
    let fence = Fence::start();
    let token = format!("ghp_{}", "madeUp".repeat(6));
    let words = format!(
        "{token} --password=madeUp1 --token madeUp2 https://ada:madeUp3@git.test/kept \
         -H 'Authorization: Bearer madeUp4' 'https://a.test/?api_key=madeUp5&page=2'"
    );
    let run = fence
        .sh_with(&["--name=leaky"], &format!("API_SECRET=madeUp6 /bin/echo {words}; sudo {words}"));
    run.assert_stdout_has(&token).assert_stdout_has("madeUp5");
    let record = serde_json::to_string(&run.events).unwrap();
    assert!(record.contains("git.test/kept") && record.contains("page=2"));
    let shown = fence.fencectl(&["commands", "leaky"]).stdout;
    for text in [&record, &run.stderr, &shown] {
        let leak = text.find("madeUp").map(|at| &text[at.saturating_sub(60)..]);
        assert!(leak.is_none(), "{:.130}", leak.unwrap());
    }
}

#[test]
fn a_command_with_no_secret_in_it_is_stored_as_typed() {
    let fence = Fence::start();
    let script = "echo key=$API_KEY; token=$(id); sort --key=2";
    let run = fence.sh(script);
    run.assert_clean().assert_event(serde_json::json!({"argv": ["sh", "-c", script]}));
    let record = serde_json::to_string(&run.events).unwrap();
    assert!(!record.contains("***"), "{record}");
}
