//! A model that speaks OpenAI's Responses API, and only has Codex run commands.

use serde_json::{Value, json};

/// `next` gives the command that follows this many, for a request. After the last, the model
/// answers with what they printed, as JSON.
pub fn answer(
    body: &[u8],
    next: impl Fn(&Value, usize) -> Option<String>,
) -> (u16, &'static str, Vec<u8>) {
    let Ok(request) = serde_json::from_slice::<Value>(body) else {
        return (404, "text/plain", Vec::new());
    };
    let items = request["input"].as_array().into_iter().flatten();
    let outputs = items.filter(|item| item["type"] == "function_call_output");
    let outputs = Vec::from_iter(outputs.map(|item| &item["output"]));
    let done = outputs.len();
    let item = match next(&request, done) {
        Some(step) => json!({
            "type": "function_call", "call_id": format!("call-{done}"), "name": "exec_command",
            "arguments": json!({"cmd": step, "yield_time_ms": 30_000}).to_string(),
        }),
        None => json!({
            "type": "message", "role": "assistant",
            "content": [{"type": "output_text", "text": json!(outputs).to_string()}],
        }),
    };
    let events = [
        json!({"type": "response.output_item.done", "item": item}),
        json!({"type": "response.completed", "response": {"id": format!("response-{done}")}}),
    ];
    (200, "text/event-stream", events.map(|event| format!("data: {event}\n\n")).concat().into())
}

/// Codex's settings for such a model at `address`.
pub fn codex_settings(address: &str) -> String {
    format!(
        "model = 'scripted'\nmodel_provider = 'mock'\n[model_providers.mock]\nname = 'mock'\n\
         base_url = 'http://{address}/v1'\nenv_key = 'OPENAI_API_KEY'\nwire_api = 'responses'\n"
    )
}
