//! Aider in a terminal.

use crate::service::{Reply, Request};
use crate::stage::{DONE, PROMPT, Stage, enter};
use crate::support::{Run, installed};
use serde_json::{Value, json};

/// Aider has no tools: it applies the edits that it finds in an answer, and commits them.
fn service(request: &Request) -> Reply {
    if !request.url.ends_with("/chat/completions") {
        return Reply::Status(404);
    }
    let answer = |key: &str, text: &str| {
        let message = json!({"role": "assistant", "content": text});
        let choice = json!({"index": 0, key: message, "finish_reason": "stop"});
        json!({"id": "answer", "created": 1, "model": "scripted", "choices": [choice]})
    };
    if serde_json::from_str::<Value>(&request.body).unwrap()["stream"] == true {
        Reply::Events(vec![answer("delta", "greeting.txt\n```\nHello\n```\n")])
    } else {
        Reply::Json(answer("message", DONE))
    }
}

fn converse(stage: &Stage, model: &str, variables: &[(&str, &str)]) -> Run {
    let aider = installed("addons/venv/bin/aider");
    let argv = [&aider, "--model", model, "--edit-format=whole", "--no-analytics", "greeting.txt"];
    let mut pty = stage.start(&argv, variables);
    pty.expect(".gitignore").send("y\r").expect("new in this version").send("n\r");
    enter(pty.expect("whole>"), PROMPT).expect(DONE).expect("whole>");
    enter(&mut pty, "/exit");
    let run = stage.finish(pty);
    stage.assert_mended();
    stage.fence.unfenced("git log -1 --format=%s").assert_stdout_has(DONE);
    run
}

#[test]
fn with_a_key_it_changes_a_file_and_breaks_no_rule() {
    let stage = Stage::new("aider", &["api.openai.com"], service);
    converse(&stage, "gpt-4o", &[("OPENAI_API_KEY", "made-up-key")]).assert_clean();
    assert!(stage.service.got("api.openai.com", "Bearer made-up-key"));
}

#[test]
fn its_login_to_openrouter_is_used() {
    let stage = Stage::new("aider", &["openrouter.ai"], service);
    stage.fence.write("~/.aider/oauth-keys.env", "OPENROUTER_API_KEY=\"made-up-login\"\n");
    converse(&stage, "openrouter/openai/gpt-4o", &[]).assert_clean();
    assert!(stage.service.got("openrouter.ai", "Bearer made-up-login"));
}
