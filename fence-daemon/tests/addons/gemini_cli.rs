//! Gemini CLI in a terminal.

use crate::service::{Reply, Request};
use crate::stage::{DONE, MEND, PROMPT, Stage};
use crate::support::{Run, installed};
use serde_json::{Value, json};

const HOSTS: [&str; 4] = [
    "generativelanguage.googleapis.com",
    "aiplatform.googleapis.com",
    "cloudcode-pa.googleapis.com",
    "oauth2.googleapis.com",
];

fn service(request: &Request) -> Reply {
    match request.url.rsplit(['/', ':']).next().unwrap() {
        "streamGenerateContent" if request.url.starts_with("cloudcode") => {
            Reply::Events(vec![json!({"response": model(&request.body)})])
        }
        "streamGenerateContent" => Reply::Events(vec![model(&request.body)]),
        "token" => Reply::Json(json!({"access_token": "new-token", "expires_in": 3600})),
        "tokeninfo" => Reply::Json(json!({"expires_in": 3600, "scope": "made-up"})),
        "loadCodeAssist" => Reply::Json(
            json!({"currentTier": {"id": "standard-tier"}, "cloudaicompanionProject": "project"}),
        ),
        _ => Reply::Status(404),
    }
}

fn model(body: &str) -> Value {
    let part = if body.contains("\"functionResponse\"") {
        json!({"text": DONE})
    } else {
        json!({"functionCall": {"name": "run_shell_command", "args": {"command": MEND}}})
    };
    json!({"candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}]})
}

fn stage(way_in: &str) -> Stage {
    let stage = Stage::new("gemini-cli", &HOSTS, service);
    let settings = json!({
        "security": {"auth": {"selectedType": way_in}},
    });
    stage.fence.write("~/.gemini/settings.json", settings.to_string());
    let trusted = json!({&stage.fence.work: "TRUST_FOLDER"});
    stage.fence.write("~/.gemini/trustedFolders.json", trusted.to_string());
    stage
}

fn converse(stage: &Stage, variables: &[(&str, &str)]) -> Run {
    let gemini = installed("addons/node_modules/.bin/gemini");
    let mut pty = stage.start(&[&gemini, "--yolo", "--model=gemini-2.5-pro"], variables);
    // It takes Enter for a new line if that follows a letter closely, so Ctrl-E goes between.
    pty.expect("Type your message").send(PROMPT).expect("greeting").send("\x05\r").expect(DONE);
    pty.send("\x04").expect("again").send("\x04");
    stage.finish(pty)
}

#[test]
fn with_a_key_it_changes_a_file_and_breaks_no_rule() {
    let stage = stage("gemini-api-key");
    converse(&stage, &[("GEMINI_API_KEY", "made-up-key")]).assert_clean();
    stage.assert_mended();
    assert!(stage.service.got("generativelanguage.googleapis.com", "made-up-key"));
}

#[test]
fn a_key_for_vertex_reaches_its_host() {
    let stage = stage("vertex-ai");
    converse(&stage, &[("GOOGLE_API_KEY", "made-up-key")]).assert_clean();
    stage.assert_mended();
    assert!(stage.service.got("aiplatform.googleapis.com", "made-up-key"));
}

#[test]
fn an_expired_login_is_refreshed_and_saved() {
    let stage = stage("oauth-personal");
    let login =
        json!({"access_token": "old-token", "refresh_token": "old-refresh", "expiry_date": 1});
    stage.fence.write("~/.gemini/oauth_creds.json", login.to_string());
    converse(&stage, &[]).assert_clean();
    stage.assert_mended();
    assert!(stage.service.got("oauth2.googleapis.com/token", "old-refresh"));
    assert!(stage.service.got("cloudcode-pa.googleapis.com", "Bearer new-token"));
    assert!(stage.fence.read("~/.gemini/oauth_creds.json").contains("new-token"));
}
