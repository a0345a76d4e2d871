//! `fencectl mcp`: one session, offered on stdio as MCP tools for its shell and its files.

mod answer;
mod files;
mod shell;

use super::session_options::SessionOptions;
use crate::client::{Client, session_path};
use crate::launch;
use anyhow::{Context, Result};
use fence_model::Session;
use fence_sandbox::client::SupervisorClient;
use fence_sandbox::protocol::Inheritance;
use rmcp::model::{Implementation, ServerCapabilities, ServerConfig};
use rmcp::service::ServerInitializeError;
use rmcp::{ServerHandler, ServiceExt, tool_handler};
use std::path::{Path, PathBuf};
use std::sync::Arc;

#[derive(clap::Args)]
pub struct Args {
    /// Run each command in one lasting shell, unless its call says otherwise
    #[arg(long)]
    lasting: bool,
    /// The most bytes of JSON that an answer's data may take
    #[arg(long, value_name = "BYTES", default_value_t = 24_000,
        value_parser = clap::value_parser!(u32).range(2000..=4_000_000))]
    max_answer: u32,
    #[command(flatten)]
    session: SessionOptions,
}

/// What every tool needs.
struct Site {
    client: Client,
    session: Session,
    control: PathBuf,
    inheritance: Inheritance,
    is_lasting: bool,
    max_answer: usize,
    /// Clients make several calls at once. A shell takes one line at a time, and an edit must not
    /// undo another.
    shell_turn: tokio::sync::Mutex<()>,
    file_turn: parking_lot::Mutex<()>,
}

struct Server(Arc<Site>);

pub fn run(args: Args, socket: &Path) -> Result<i32> {
    let (request, inheritance) = (args.session.request()?, Inheritance::current());
    let client = launch::connect(socket)?;
    let session: Session = client.post("/v1/sessions", &request)?;
    let path = session_path(&session.id);
    let control = session.control.clone().context("the session has no supervisor");
    let served = control.and_then(|control| {
        serve(Site {
            client: client.clone(),
            control: control.into(),
            is_lasting: args.lasting,
            max_answer: args.max_answer as usize,
            shell_turn: ().into(),
            file_turn: ().into(),
            session,
            inheritance,
        })
    });
    // Closing the tied connection has ended the session. This waits until its record is stored.
    let _ = client.delete::<Session>(&path);
    served.map(|()| 0)
}

fn serve(site: Site) -> Result<()> {
    // Clients often end a server with a signal.
    let mut tie = SupervisorClient::connect(&site.control)?;
    tie.tie()?;
    let Session { id, policy, .. } = &site.session;
    eprintln!("fence: serving session {id} under the policy {policy}");
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let served = runtime.block_on(async {
        match Server(site.into()).serve(rmcp::transport::stdio()).await {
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

#[tool_handler(router = (Self::shell_tools() + Self::file_tools()))]
impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        let Session { workdir, policy, .. } = &self.0.session;
        let shell =
            if self.0.is_lasting { " They share one lasting shell by default." } else { "" };
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("fence", env!("CARGO_PKG_VERSION")))
            .with_instructions(format!(
                "Commands run in {workdir}, under the fence policy `{policy}`.{shell}"
            ))
    }
}
