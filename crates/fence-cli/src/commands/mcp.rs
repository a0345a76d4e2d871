//! `fencectl mcp`: one session, offered on stdio as an MCP tool that runs shell commands.

use super::call::Baseline;
use super::session_options::SessionOptions;
use crate::client::{Client, session_path};
use crate::launch;
use anyhow::{Context, Result, ensure};
use fence_model::text::counted;
use fence_model::{CallTally, Conclusion, ExecReply, Session};
use fence_sandbox::capture::{self, OutputLimits};
use fence_sandbox::client::SupervisorClient;
use fence_sandbox::protocol::{Call, Inheritance, TIMED_OUT};
use rmcp::handler::server::wrapper::Parameters;
use rmcp::model::{CallToolResult, ContentBlock, Implementation, ServerCapabilities, ServerConfig};
use rmcp::service::{RequestContext, ServerInitializeError};
use rmcp::{RoleServer, ServerHandler, ServiceExt, schemars, tool, tool_handler, tool_router};

use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

const DEFAULT_TIMEOUT_SECONDS: u64 = 600;
/// Little of each stream, since a model must read it.
const OUTPUT_LIMITS: OutputLimits = OutputLimits { head: 32 << 10, tail: 32 << 10 };
const MAX_VIOLATIONS: usize = 50;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    session: SessionOptions,
}

pub fn run(args: Args, socket: &Path) -> Result<i32> {
    let (request, inheritance) = (args.session.request()?, Inheritance::current());
    let client = launch::connect(socket)?;
    let session: Session = client.post("/v1/sessions", &request)?;
    let path = session_path(&session.id);
    let served = serve(client.clone(), session, inheritance);
    // Closing the tied connection has ended the session. This waits until its record is stored.
    let _ = client.delete::<Session>(&path);
    served.map(|()| 0)
}

fn serve(client: Client, session: Session, inheritance: Inheritance) -> Result<()> {
    let control = PathBuf::from(session.control.as_ref().context("the session has no supervisor")?);
    // Clients often end a server with a signal.
    let mut tie = SupervisorClient::connect(&control)?;
    tie.tie()?;
    eprintln!("fence: serving session {} under the policy {}", session.id, session.policy);
    let shell = Shell { client, session, control, inheritance };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let served = runtime.block_on(async {
        match shell.serve(rmcp::transport::stdio()).await {
            Ok(service) => drop(service.waiting().await?),
            Err(ServerInitializeError::ConnectionClosed(_)) => {}
            Err(error) => return Err(error).context("cannot talk to the MCP client"),
        }
        Ok(())
    });
    // A thread may still be blocked on stdin.
    runtime.shutdown_background();
    served
}

#[derive(serde::Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
struct ShellCall {
    /// The command line, as for `bash -c`.
    command: String,
    /// The folder to start in; by default the work folder.
    cwd: Option<String>,
    /// Text for the command's standard input.
    stdin: Option<String>,
    /// After this long it is killed, with exit code 124. By default 600.
    timeout_seconds: Option<u64>,
}

struct Shell {
    client: Client,
    session: Session,
    control: PathBuf,
    inheritance: Inheritance,
}

#[tool_router]
impl Shell {
    #[tool(description = "Run a shell command in a sandbox. Each call starts a new shell; files \
        and background jobs last from call to call. The result has the exit code, stdout, stderr, \
        and any violations of the sandbox's policy, each with its rule and reason. Do not try to \
        get round a refusal: tell the user what you need.")]
    async fn shell(
        &self,
        Parameters(call): Parameters<ShellCall>,
        context: RequestContext<RoleServer>,
    ) -> CallToolResult {
        // Dropping the call kills its command.
        match context.ct.run_until_cancelled(self.execute(call)).await {
            Some(Ok(reply)) => present(&reply),
            Some(Err(error)) => {
                CallToolResult::error(vec![ContentBlock::text(format!("fence: {error:#}"))])
            }
            None => {
                CallToolResult::error(vec![ContentBlock::text("fence: the call was cancelled")])
            }
        }
    }
}

#[tool_handler]
impl ServerHandler for Shell {
    fn get_info(&self) -> ServerConfig {
        let Session { workdir, policy, .. } = &self.session;
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("fence", env!("CARGO_PKG_VERSION")))
            .with_instructions(format!(
                "Commands run in {workdir}, under the fence policy `{policy}`."
            ))
    }
}

impl Shell {
    async fn execute(&self, call: ShellCall) -> Result<ExecReply> {
        let seconds = call.timeout_seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS);
        ensure!(seconds > 0, "timeout_seconds must be at least 1");
        let shell = ["/bin/bash", "/bin/sh"].into_iter().find(|shell| Path::new(shell).exists());
        let request = Call {
            argv: vec![shell.unwrap_or("sh").into(), "-c".into(), call.command.into()],
            cwd: call.cwd.map(Into::into),
            timeout: Some(Duration::from_secs(seconds)),
            tool_call: true,
            inheritance: Some(self.inheritance.clone()),
            ..Call::default()
        };
        let (client, id, control) =
            (self.client.clone(), self.session.id.clone(), self.control.clone());
        // Dropping this future closes the pipe, which cancels the call.
        let (cancelled, _wanted) = std::io::pipe()?;
        tokio::task::spawn_blocking(move || {
            let input = call.stdin.unwrap_or_default();
            let baseline = Baseline::take(&client, &id);
            let (number, mut reply) = capture::run(
                &control,
                request,
                input.as_bytes(),
                OUTPUT_LIMITS,
                Some(cancelled.as_fd()),
            )?;
            if add_record(&mut reply, &client, &id, baseline.ok(), number).is_err() {
                reply.inconclusive = true;
                reply.conclusion = Conclusion::of(reply.violations.len() as u64, true);
            }
            Ok(reply)
        })
        .await?
    }
}

/// There is no `baseline` if the daemon was away when the call began.
fn add_record(
    reply: &mut ExecReply,
    client: &Client,
    id: &str,
    baseline: Option<Baseline>,
    call: u32,
) -> Result<()> {
    let page =
        client.page(&format!("session={id}&call={call}&verdict=violation"), MAX_VIOLATIONS)?;
    reply.truncated |= page.next.is_some();
    reply.violations = page.events;
    if reply.exit_code != 0 {
        super::call::suspects(client, &format!("session={id}&call={call}"))
            .append_to(&mut reply.stderr);
    }
    let baseline = baseline.context("the session's earlier counts are unknown")?;
    let after = baseline.session_after(client, reply.exit_code)?;
    reply.conclude(&match reply.violations.is_empty() {
        true => baseline.tally(client, call, &after),
        false => CallTally::new(call, &baseline.session, &after),
    });
    Ok(())
}

/// Text for the model, and the same as data, in the form of the API's `exec` reply.
fn present(reply: &ExecReply) -> CallToolResult {
    let mut text = format!("exit code {}", reply.exit_code);
    text += if reply.exit_code == TIMED_OUT { " (timed out)\n" } else { "\n" };
    let refusals: String =
        reply.violations.iter().map(|event| format!("fence: {}\n", event.refusal())).collect();
    let heading = counted(reply.violations.len() as u64, "violation");
    for (name, part) in
        [("stdout", &reply.stdout), ("stderr", &reply.stderr), (&heading, &refusals)]
    {
        if !part.is_empty() {
            text += &format!("--- {name}\n{}\n", part.strip_suffix('\n').unwrap_or(part));
        }
    }
    if reply.conclusion == Conclusion::Violated && reply.violations.is_empty() {
        text += "fence: a rule was broken, but its event is no longer stored\n";
    }
    if reply.inconclusive {
        text += "fence: the session's record has gaps, so a violation may be missing here\n";
    }
    let mut result = CallToolResult::success(vec![ContentBlock::text(text)]);
    result.structured_content = Some(serde_json::json!(reply));
    result.is_error = Some(reply.exit_code != 0);
    result
}
