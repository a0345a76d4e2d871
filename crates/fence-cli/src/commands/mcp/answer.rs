//! Answers for a model: as text and as data, and small enough for its client to pass on whole.

use fence_model::text::{counted, shortened};
use fence_model::{Conclusion, ExecReply};
use fence_sandbox::capture::add_text;
use fence_sandbox::excerpt::Excerpt;
use rmcp::model::{CallToolResult, ContentBlock};
use rmcp::schemars;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

const MAX_NOTICE_CHARS: usize = 400;

/// The same fields as in the API's answer to a call.
#[derive(Serialize, Deserialize, schemars::JsonSchema)]
pub struct ShellAnswer {
    /// The number of this call in the session's record.
    call: u32,
    exit_code: i32,
    stdout: String,
    stderr: String,
    /// The sandbox's own lines: each refusal, and anything else that made the command fail.
    notices: Vec<String>,
    timed_out: bool,
    /// Why the command never ran.
    start_error: Option<String>,
    /// The events of this call that broke the policy.
    violations: Vec<Map<String, Value>>,
    /// How many violations background jobs and other calls made meanwhile.
    other_violations: u64,
    /// The output or the violations were cut to fit.
    truncated: bool,
    /// Some output was not UTF-8.
    invalid_utf8: bool,
    inconclusive: bool,
    /// `clean`, `violated` or `inconclusive`.
    conclusion: String,
}

pub fn failure(error: anyhow::Error) -> CallToolResult {
    let lines =
        format!("{error:#}").lines().map(|line| format!("fence: {line}")).collect::<Vec<_>>();
    CallToolResult::error(vec![ContentBlock::text(lines.join("\n"))])
}

pub fn success(text: String, data: &impl Serialize) -> CallToolResult {
    let mut result = CallToolResult::success(vec![ContentBlock::text(text)]);
    result.structured_content = Some(json!(data));
    result
}

pub fn size(data: &impl Serialize) -> usize {
    json!(data).to_string().len()
}

/// Its data take at most `limit` bytes as JSON, and its text no more.
pub fn of_command(mut reply: ExecReply, outputs: &[Excerpt; 2], limit: usize) -> CallToolResult {
    let total = reply.violations.len();
    reply.notices.iter_mut().for_each(|notice| *notice = shortened(notice, MAX_NOTICE_CHARS));
    reply.start_error = reply.start_error.map(|why| shortened(&why, MAX_NOTICE_CHARS / 4));
    while size(&reply.violations) > limit / 4 {
        reply.truncated |= reply.violations.pop().is_some();
    }
    while size(&reply.notices) > limit / 4 {
        reply.truncated |= reply.notices.pop().is_some();
    }
    let mut kept = limit;
    loop {
        add_text(&mut reply, outputs.each_ref().map(|output| output.shortened(kept)));
        if size(&reply) <= limit || kept == 0 {
            break;
        }
        kept = kept * 9 / 10;
    }
    let data = serde_json::from_value::<ShellAnswer>(json!(reply));
    let mut result = success(text(&reply, total), &data.expect("a reply has each of these fields"));
    result.is_error = Some(reply.exit_code != 0);
    result
}

fn text(reply: &ExecReply, violations: usize) -> String {
    let mut text = format!("exit code {}", reply.exit_code);
    text += if reply.timed_out { " (timed out)\n" } else { "\n" };
    let heading =
        if violations == 0 { "fence".into() } else { counted(violations as u64, "violation") };
    let notices = reply.notices_after(None);
    for (name, part) in [("stdout", &reply.stdout), ("stderr", &reply.stderr), (&heading, &notices)]
    {
        if !part.is_empty() {
            text += &format!("--- {name}\n{}\n", part.strip_suffix('\n').unwrap_or(part));
        }
    }
    let remarks = [
        (reply.invalid_utf8, "some output was not UTF-8, and is shown as \u{fffd}"),
        (reply.other_violations > 0, "a background job or another call broke a rule meanwhile"),
        (
            reply.conclusion == Conclusion::Violated && violations == 0,
            "a rule was broken, but its event is no longer stored",
        ),
        (reply.inconclusive, "the session's record has gaps, so a violation may be missing here"),
    ];
    text.extend(remarks.iter().filter(|(holds, _)| *holds).map(|(_, it)| format!("fence: {it}\n")));
    text
}
