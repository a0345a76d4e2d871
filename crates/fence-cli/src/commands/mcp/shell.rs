//! The `shell` tool.

use super::answer::{self, ShellAnswer};
use super::{Server, Site};
use crate::commands::call::{Baseline, suspects};
use anyhow::{Context, Result, ensure};
use fence_model::text::{printable, shortened};
use fence_model::{CallTally, Conclusion, Event, ExecReply};
use fence_sandbox::capture::{Capture, Captured};
use fence_sandbox::protocol::{Call, Work};
use parking_lot::Mutex;
use rmcp::handler::server::tool::schema_for_type;
use rmcp::handler::server::wrapper::Parameters;
use rmcp::model::{CallToolResult, ProgressNotificationParam};
use rmcp::service::RequestContext;
use rmcp::{RoleServer, schemars, tool, tool_router};
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

const DEFAULT_TIMEOUT_SECONDS: u64 = 600;
const MAX_VIOLATIONS: usize = 50;
/// Clients give up on a call that is silent for long.
const PROGRESS_PAUSE: Duration = Duration::from_secs(1);
const PROGRESS_CHARS: usize = 200;

#[derive(serde::Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
struct ShellCall {
    /// The command line, as for `bash -c`.
    command: String,
    /// Run it in the lasting shell, whose folder, variables, functions and jobs carry over.
    lasting: Option<bool>,
    /// The folder to start in; by default the work folder, or where the lasting shell is.
    cwd: Option<String>,
    /// Text for the command's standard input.
    stdin: Option<String>,
    /// After this long it is killed, with exit code 124. By default 600.
    timeout_seconds: Option<u64>,
}

/// The last line that a command has printed.
type LastLine = Arc<Mutex<String>>;

#[tool_router(router = shell_tools, vis = "pub(super)")]
impl Server {
    #[tool(
        description = "Run a shell command in a sandbox. Files and background jobs last from call \
        to call; with `lasting`, so do the folder and variables. The result has the exit code, \
        stdout, stderr, and any violations of the sandbox's policy, each with its rule and reason. \
        Long output loses its middle. Do not try to get round a refusal: tell the user what you need.",
        output_schema = schema_for_type::<ShellAnswer>()
    )]
    async fn shell(
        &self,
        Parameters(call): Parameters<ShellCall>,
        context: RequestContext<RoleServer>,
    ) -> CallToolResult {
        let last_line = LastLine::default();
        // Dropping the call kills its command.
        tokio::select! {
            done = execute(self.0.clone(), call, last_line.clone()) => done.unwrap_or_else(answer::failure),
            () = context.ct.cancelled() => answer::failure(anyhow::anyhow!("the call was cancelled")),
            never = report_progress(&context, &last_line) => never,
        }
    }
}

async fn report_progress(context: &RequestContext<RoleServer>, line: &LastLine) -> CallToolResult {
    let Some(token) = context.meta.get_progress_token() else {
        return std::future::pending().await;
    };
    let began = Instant::now();
    loop {
        tokio::time::sleep(PROGRESS_PAUSE).await;
        let mut notice =
            ProgressNotificationParam::new(token.clone(), began.elapsed().as_secs() as f64);
        notice.message = Some(line.lock().clone()).filter(|line| !line.is_empty());
        let _ = context.peer.notify_progress(notice).await;
    }
}

async fn execute(site: Arc<Site>, call: ShellCall, last_line: LastLine) -> Result<CallToolResult> {
    let seconds = call.timeout_seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS);
    ensure!(seconds > 0, "timeout_seconds must be at least 1");
    let mut request = Call {
        cwd: call.cwd.map(Into::into),
        timeout: Some(Duration::from_secs(seconds)),
        tool_call: true,
        inheritance: Some(site.inheritance.clone()),
        ..Call::default()
    };
    let (own, mut _turn) = (site.clone(), None);
    if call.lasting.unwrap_or(site.is_lasting) {
        _turn = Some(site.shell_turn.lock().await);
        request.work = Work::Line { shell: "mcp".into(), line: call.command };
    } else {
        let shell = ["/bin/bash", "/bin/sh"].into_iter().find(|shell| Path::new(shell).exists());
        request.argv = vec![shell.unwrap_or("sh").into(), "-c".into(), call.command.into()];
    }
    // Dropping this future closes the pipe, which cancels the call.
    let (cancelled, _wanted) = std::io::pipe()?;
    tokio::task::spawn_blocking(move || {
        let watch = |bytes: &[u8]| {
            let line = bytes.trim_ascii().rsplit(|byte| b"\r\n".contains(byte)).next();
            if let Some(line) = line.filter(|line| !line.is_empty()).map(String::from_utf8_lossy) {
                *last_line.lock() = printable(&shortened(&line, PROGRESS_CHARS)).into_owned();
            }
        };
        let (input, limit) = (call.stdin.unwrap_or_default(), own.max_answer);
        let capture = Capture {
            input: input.as_bytes(),
            limit,
            cancelled: Some(cancelled.as_fd()),
            watch: &watch,
        };
        let baseline = Baseline::take(&own.client, &own.session.id);
        let Captured { call, outcome, outputs } = capture.run(&own.control, request)?;
        let mut reply = outcome.reply(call);
        if add_record(&mut reply, &own, baseline.ok()).is_err() {
            reply.inconclusive = true;
            reply.conclusion = Conclusion::of(reply.violations.len() as u64, true);
        }
        Ok(answer::of_command(reply, &outputs, limit))
    })
    .await?
}

/// There is no `baseline` if the daemon was away when the call began.
fn add_record(reply: &mut ExecReply, site: &Site, baseline: Option<Baseline>) -> Result<()> {
    let (client, call) = (&site.client, reply.call);
    let filter = format!("session={}&call={call}", site.session.id);
    let page = client.page(&format!("{filter}&verdict=violation"), MAX_VIOLATIONS)?;
    reply.notices.extend(page.events.iter().map(Event::refusal));
    (reply.truncated, reply.violations) = (page.next.is_some(), page.events);
    if reply.exit_code != 0 {
        reply.notices.extend_from_slice(suspects(client, &filter).lines());
    }
    let baseline = baseline.context("the session's earlier counts are unknown")?;
    let after = baseline.session_after(client, reply.exit_code)?;
    let counted = CallTally::new(call, &baseline.session, &after);
    let has_more = counted.has_more_than(&reply.violations);
    reply.conclude(&if has_more { baseline.tally(client, call, &after) } else { counted });
    Ok(())
}
