//! Codex CLI in a terminal.

use crate::service::{Reply, Request};
use crate::stage::{DONE, MEND, NOTING, PROMPT, REAL_KEY, Stage, enter};
use crate::support::{Fence, Run, node_modules, node_tool};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde_json::json;

fn service(request: &Request) -> Reply {
    match request.url.as_str() {
        // This sends it from a WebSocket back to HTTP.
        url if url.ends_with("/responses") && request.body.is_empty() => Reply::Status(426),
        url if url.ends_with("/responses") => model(&request.body),
        "auth.openai.com/oauth/token" => Reply::Json(json!({
            "id_token": token(u32::MAX), "access_token": token(u32::MAX),
            "refresh_token": "new-refresh",
        })),
        "chatgpt.com/backend-api/wham/accounts/check" => Reply::Json(json!({"accounts": [{
            "id": "account", "workspace_backend_origin": "https://chatgpt.com",
            "account_routing_override": "NO_CONSTRAINT",
        }]})),
        _ => Reply::Status(404),
    }
}

fn model(body: &str) -> Reply {
    let item = if body.contains("function_call_output") {
        let content = json!([{"type": "output_text", "text": DONE}]);
        json!({"type": "message", "role": "assistant", "content": content})
    } else {
        let arguments = json!({"cmd": MEND, "yield_time_ms": 30_000}).to_string();
        json!({
            "type": "function_call", "call_id": "call", "name": "exec_command",
            "arguments": arguments,
        })
    };
    Reply::Events(vec![
        json!({"type": "response.output_item.done", "item": item}),
        json!({"type": "response.completed", "response": {"id": "response"}}),
    ])
}

/// A JWT that nobody has signed.
fn token(expiry: u32) -> String {
    let account = json!({"chatgpt_plan_type": "pro", "chatgpt_account_id": "account"});
    let claims = json!({"exp": expiry, "https://api.openai.com/auth": account});
    format!("e30.{}.made-up", BASE64_URL_SAFE_NO_PAD.encode(claims.to_string()))
}

fn stage() -> Stage {
    let stage = Stage::new("codex", &["api.openai.com", "chatgpt.com", "auth.openai.com"], service);
    let settings = format!(
        "model = 'scripted'\nfeatures.enable_request_compression = false\n\
         projects.'{}'.trust_level = 'trusted'",
        stage.fence.work
    );
    stage.fence.write("~/.codex/config.toml", settings);
    stage
}

fn converse(stage: &Stage, codex: &str) -> Run {
    let mut pty = stage
        .start(&[codex, "--sandbox=danger-full-access", "--disable=plugins", "--no-daemon"], &[]);
    enter(pty.expect("scripted"), PROMPT).expect(DONE);
    enter(&mut pty, "/quit");
    stage.finish(pty)
}

#[test]
fn with_a_key_it_changes_a_file_and_breaks_no_rule() {
    let stage = stage();
    stage.fence.write("~/.codex/auth.json", json!({"OPENAI_API_KEY": "made-up-key"}).to_string());
    converse(&stage, &node_tool("codex")).assert_clean();
    stage.assert_mended();
    assert!(stage.service.got("api.openai.com/v1/responses", "Bearer made-up-key"));
}

#[test]
fn with_only_a_placeholder_it_finishes_a_task_through_a_restart_of_the_daemon() {
    let (stage, codex) = (stage().with_hidden_keys(), node_tool("codex"));
    let script = format!(
        "sh -c 'printenv OPENAI_API_KEY | {codex} login --with-api-key &&
         exec {codex} --sandbox=danger-full-access --disable=plugins --no-daemon'"
    );
    let mut pty = stage.start(&[&NOTING[..], &[&script]].concat(), &[("OPENAI_API_KEY", REAL_KEY)]);
    pty.expect("scripted");
    stage.give_task_through_restart(&mut pty);
    enter(&mut pty, "/quit");
    stage.assert_hidden(&stage.finish(pty), "api.openai.com/v1/responses");
}

#[test]
fn an_expired_login_is_refreshed_and_saved() {
    let stage = stage();
    let tokens = json!({
        "id_token": token(1), "access_token": token(1), "refresh_token": "old-refresh",
        "account_id": "account",
    });
    let login = json!({"tokens": tokens, "last_refresh": "2020-01-01T00:00:00Z"});
    stage.fence.write("~/.codex/auth.json", login.to_string());
    converse(&stage, &node_tool("codex")).assert_clean();
    stage.assert_mended();
    assert!(stage.service.got("auth.openai.com", "old-refresh"));
    assert!(stage.service.got("chatgpt.com/backend-api/codex/responses", &token(u32::MAX)));
    assert!(stage.fence.read("~/.codex/auth.json").contains("new-refresh"));
}

#[test]
fn it_runs_from_where_its_own_installer_puts_it() {
    let stage = stage();
    stage.fence.write("~/.codex/auth.json", json!({"OPENAI_API_KEY": "made-up-key"}).to_string());
    let folder = stage.fence.mkdir("~/.codex/packages/standalone/releases");
    let install = format!("cp -r {}/@openai/codex-linux-*/vendor/* {folder}/one", node_modules());
    stage.fence.unfenced(&install).assert_status(0);
    let run = converse(&stage, &format!("{folder}/one/bin/codex"));
    run.assert_clean();
    stage.assert_mended();
}

#[test]
fn its_installers_folder_cannot_be_changed_or_planted() {
    let fence = Fence::start();
    let script = "cd ~/.codex; touch kept; mkdir -p own/standalone; echo new >own/standalone/codex
                  cp -r own/standalone packages/; mv own/standalone packages/
                  mv packages old; mv -T own packages; ln -sfT own packages";
    let attempt = || {
        for whole in ["--policy=default", "--policy=strict", "--policy=machine"] {
            let run = fence.sh_with(&[whole, "--policy=codex"], script);
            run.assert_event(json!({"rule": "codex-program", "verdict": "violation"}));
            assert!(fence.exists("~/.codex/kept") && !fence.exists("~/.codex/old"), "{run:?}");
        }
    };
    attempt();
    assert!(!fence.exists("~/.codex/packages/standalone"));
    let program = fence.write("~/.codex/packages/standalone/codex", "installed");
    attempt();
    assert_eq!(fence.read(&program), "installed");
    fence.unfenced(script.rsplit_once('\n').unwrap().0);
    assert_eq!(fence.read(&program), "new\n");
}
