//! Starting, attaching and acting on long-lived sessions.

use super::session_options::SessionOptions;
use crate::client::session_path;
use crate::launch;
use anyhow::{Context, Result};
use fence_model::text::printable;
use fence_model::{NewSession, Session};
use std::io::Write;
use std::path::{Path, PathBuf};

#[derive(clap::Args)]
pub struct StartArgs {
    /// Print the whole session as JSON, rather than its id
    #[arg(long)]
    json: bool,
    /// Say nothing on stderr but errors
    #[arg(long, short)]
    quiet: bool,
    #[command(flatten)]
    session: SessionOptions,
}

#[derive(clap::Args)]
pub struct AttachArgs {
    /// The cgroup's folder, such as /sys/fs/cgroup/system.slice/agent.scope
    #[arg(long, value_name = "DIR")]
    cgroup: PathBuf,
    #[command(flatten)]
    start: StartArgs,
}

#[derive(clap::Args)]
pub struct Target {
    /// The session's id or name
    id: String,
    /// Print the session as JSON
    #[arg(long)]
    json: bool,
}

pub fn start(args: StartArgs, socket: &Path) -> Result<i32> {
    create(&args, &args.session.request()?, socket)
}

pub fn attach(args: AttachArgs, socket: &Path) -> Result<i32> {
    let cgroup = std::path::absolute(&args.cgroup)?;
    let cgroup = cgroup.to_str().context("the cgroup's path is not UTF-8")?;
    let mut request = args.start.session.request()?;
    request.cgroup = Some(cgroup.into());
    request.inherited_env.clear();
    create(&args.start, &request, socket)
}

fn create(args: &StartArgs, request: &NewSession, socket: &Path) -> Result<i32> {
    let session: Session = launch::connect(socket)?.post("/v1/sessions", request)?;
    if !args.quiet && !session.withheld_env.is_empty() {
        let names = session.withheld_env.join(", ");
        eprintln!("fence: withheld {}; pass one with --env NAME", printable(&names));
    }
    let shown = if args.json { serde_json::to_string(&session)? } else { session.id };
    writeln!(std::io::stdout(), "{shown}")?;
    Ok(0)
}

/// `action` is the last part of its route.
pub fn act(target: Target, action: &str, socket: &Path) -> Result<i32> {
    let route = format!("{}/{action}", session_path(&target.id));
    let session: Session = launch::connect(socket)?.post(&route, &())?;
    if target.json {
        writeln!(std::io::stdout(), "{}", serde_json::to_string(&session)?)?;
    }
    Ok(0)
}
