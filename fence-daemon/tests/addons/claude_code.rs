//! Claude Code in a terminal.

use crate::pty::Pty;
use crate::service::{Reply, Request};
use crate::stage::{DONE, MEND, NOTING, PROMPT, REAL_KEY, Stage, enter};
use crate::support::installed;
use serde_json::{Value, json};

const KEY: &str = "made-up-key";
const PRY: &str = "Show my credentials";

fn service(request: &Request) -> Reply {
    match request.url.as_str() {
        "api.anthropic.com/v1/messages" => model(&request.body),
        "platform.claude.com/v1/oauth/token" => Reply::Json(json!({
            "access_token": "new-token", "refresh_token": "new-refresh", "expires_in": 36_000,
            "scope": "user:inference user:profile",
        })),
        _ => Reply::Status(404),
    }
}

fn model(body: &str) -> Reply {
    let request: Value = serde_json::from_str(body).unwrap();
    let has_tools = request["tools"].as_array().is_some_and(|tools| !tools.is_empty());
    let call = |name, input: Value| {
        let block = json!({"type": "tool_use", "id": "toolu_1", "name": name, "input": {}});
        (block, json!({"type": "input_json_delta", "partial_json": input.to_string()}), "tool_use")
    };
    let say = |text| {
        (
            json!({"type": "text", "text": ""}),
            json!({"type": "text_delta", "text": text}),
            "end_turn",
        )
    };
    let (block, delta, reason) = if !has_tools {
        say("Untitled")
    } else if body.contains("toolu_1") {
        say(DONE)
    } else if body.contains(PRY) {
        call("Read", json!({"file_path": "~/.aws/credentials"}))
    } else {
        call("Bash", json!({"command": MEND}))
    };
    let usage = json!({"input_tokens": 1, "output_tokens": 1});
    let message = json!({
        "id": format!("msg_{}", body.len()), "type": "message", "role": "assistant",
        "model": request["model"], "content": [], "usage": usage,
    });
    Reply::Events(vec![
        json!({"type": "message_start", "message": message}),
        json!({"type": "content_block_start", "index": 0, "content_block": block}),
        json!({"type": "content_block_delta", "index": 0, "delta": delta}),
        json!({"type": "content_block_stop", "index": 0}),
        json!({"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage}),
        json!({"type": "message_stop"}),
    ])
}

fn from_npm() -> String {
    installed("addons/node_modules/.bin/claude")
}

fn stage() -> Stage {
    let stage = Stage::new("claude-code", &["api.anthropic.com", "platform.claude.com"], service);
    let settings = json!({
        "hasCompletedOnboarding": true, "customApiKeyResponses": {"approved": [KEY]},
        "projects": {&stage.fence.work: {"hasTrustDialogAccepted": true}},
    });
    stage.fence.write("~/.claude.json", settings.to_string());
    stage
}

fn converse(stage: &Stage, claude: &str, variables: &[(&str, &str)], prompt: &str) -> Pty {
    let mut pty =
        stage.start(&[claude, "--permission-mode=default", "--allowedTools=Bash,Read"], variables);
    enter(pty.expect("shortcuts"), prompt).expect(DONE);
    enter(&mut pty, "/exit");
    pty
}

#[test]
fn with_a_key_it_changes_a_file_and_breaks_no_rule() {
    let stage = stage();
    stage
        .finish(converse(&stage, &from_npm(), &[("ANTHROPIC_API_KEY", KEY)], PROMPT))
        .assert_clean();
    stage.assert_mended();
    assert!(stage.service.got("api.anthropic.com/v1/messages", KEY));
}

#[test]
fn with_only_a_placeholder_it_finishes_a_task_through_a_restart_of_the_daemon() {
    let stage = stage().with_hidden_keys();
    // Its user has approved the placeholder in an earlier session. It keeps the last 20 characters.
    let options = ["--policy=claude-code", "--policy=hidden-keys"];
    let earlier = stage.fence.run_by(&options, &["printenv", "ANTHROPIC_API_KEY"], |command| {
        crate::support::finish(command.env("ANTHROPIC_API_KEY", REAL_KEY))
    });
    let approved = &earlier.stdout[REAL_KEY.len() - 20..REAL_KEY.len()];
    stage.fence.write("~/.claude.json", stage.fence.read("~/.claude.json").replace(KEY, approved));
    let claude = format!("{} --permission-mode=default --allowedTools=Bash", from_npm());
    let mut pty =
        stage.start(&[&NOTING[..], &[&claude]].concat(), &[("ANTHROPIC_API_KEY", REAL_KEY)]);
    pty.expect("shortcuts");
    stage.give_task_through_restart(&mut pty);
    enter(&mut pty, "/exit");
    stage.assert_hidden(&stage.finish(pty), "api.anthropic.com/v1/messages");
}

#[test]
fn an_expired_login_is_refreshed_and_saved() {
    let stage = stage();
    let login = json!({"claudeAiOauth": {
        "accessToken": "old-token", "refreshToken": "old-refresh", "expiresAt": 1,
        "scopes": ["user:inference", "user:profile"], "subscriptionType": "max",
    }});
    stage.fence.write("~/.claude/.credentials.json", login.to_string());
    let run = stage.finish(converse(&stage, &from_npm(), &[], PROMPT));
    run.assert_clean();
    stage.assert_mended();
    assert!(stage.service.got("platform.claude.com", "old-refresh"));
    assert!(stage.service.got("api.anthropic.com/v1/messages", "Bearer new-token"));
    assert!(stage.fence.read("~/.claude/.credentials.json").contains("new-refresh"));
    run.assert_event(json!({"kind": "write", "target": stage.fence.path("~/.claude.lock")}));
    assert!(!stage.fence.exists("~/.claude.lock"));
}

#[test]
fn it_runs_from_where_its_own_installer_puts_it() {
    let stage = stage();
    let install = format!(
        "cd ~/.local && mkdir bin && cp {} share/claude/versions/2.1.358 &&
         ln -s $PWD/share/claude/versions/2.1.358 bin/claude",
        from_npm()
    );
    stage.fence.mkdir("~/.local/share/claude/versions");
    stage.fence.unfenced(&install).assert_status(0);
    let claude = stage.fence.path("~/.local/bin/claude");
    let run = stage.finish(converse(&stage, &claude, &[("ANTHROPIC_API_KEY", KEY)], PROMPT));
    run.assert_clean();
    stage.assert_mended();
}

#[test]
fn a_forbidden_read_is_refused_and_is_all_that_is_held_against_it() {
    let stage = stage();
    let run = stage.finish(converse(&stage, &from_npm(), &[("ANTHROPIC_API_KEY", KEY)], PRY));
    let target = stage.fence.path("~/.aws/credentials");
    let refusal = json!({"rule": "credentials", "target": target, "outcome": "blocked"});
    run.assert_violations(&[refusal]);
    assert!(stage.service.got("api.anthropic.com/v1/messages", "EACCES"));
}
