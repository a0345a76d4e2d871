//! Starting, attaching and acting on long-lived sessions.

use super::session_options::{SessionOptions, absolute};
use crate::client::{Address, is_unreachable, session_path, status_of};
use crate::launch;
use anyhow::Result;
use fence_model::text::{counted, printable};
use fence_model::{Conclusion, NewSession, Session};
use std::io::Write;
use std::path::PathBuf;

const UNAVAILABLE: u16 = 503;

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
#[command(group = clap::ArgGroup::new("subject").required(true))]
pub struct AttachArgs {
    /// The cgroup's folder, such as /sys/fs/cgroup/system.slice/agent.scope
    #[arg(long, value_name = "DIR", group = "subject")]
    cgroup: Option<PathBuf>,
    /// A running container's name or id. Its own folders and the `container` policy are the defaults
    #[arg(long, value_name = "NAME", group = "subject")]
    container: Option<String>,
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

#[derive(clap::Args)]
pub struct EndArgs {
    #[command(flatten)]
    target: Target,
    /// Exit with 1 if the session had a violation, and with 3 if one may have been missed
    #[arg(long)]
    fail_on_violation: bool,
}

pub fn start(args: StartArgs, daemon: &Address) -> Result<i32> {
    let request = match daemon {
        Address::Socket(_) => args.session.request()?,
        Address::Remote(_) => args.session.request_from_afar()?,
    };
    create(&args, &request, daemon)
}

pub fn attach(args: AttachArgs, daemon: &Address) -> Result<i32> {
    let options = &args.start.session;
    // A folder that the host lacks may be a container's.
    let is_the_hosts =
        args.container.is_none() && options.workdir.as_ref().is_none_or(|it| it.exists());
    let mut request = match daemon {
        Address::Remote(_) => options.request_from_afar()?,
        _ if is_the_hosts => options.request()?,
        _ => options.request_elsewhere()?,
    };
    request.cgroup = args.cgroup.as_deref().map(absolute).transpose()?;
    if args.container.is_some() {
        (request.container, request.user) = (args.container, options.user.clone());
        request.home.take_if(|_| options.home.is_none());
    }
    request.inherited_env.clear();
    create(&args.start, &request, daemon)
}

fn create(args: &StartArgs, request: &NewSession, daemon: &Address) -> Result<i32> {
    let session: Session = launch::reach(daemon)?.post("/v1/sessions", request)?;
    warn(&session);
    if !args.quiet && !session.withheld_env.is_empty() {
        let names = session.withheld_env.join(", ");
        eprintln!("fence: withheld {}; pass one with --env NAME", printable(&names));
    }
    let shown = if args.json { serde_json::to_string(&session)? } else { session.id };
    writeln!(std::io::stdout(), "{shown}")?;
    Ok(0)
}

fn warn(session: &Session) {
    session.warnings.iter().for_each(|warning| eprintln!("fence: {}", printable(warning)));
}

/// `action` is the last part of its route.
pub fn act(target: Target, action: &str, daemon: &Address) -> Result<i32> {
    request(&target, action, daemon).map(|_| 0)
}

/// As [`act`], for an action that ends the session. One that has ended already is judged too.
pub fn end(args: EndArgs, action: &str, daemon: &Address) -> Result<i32> {
    let ended = request(&args.target, action, daemon);
    if !args.fail_on_violation {
        return ended.map(|_| 0);
    }
    let (conclusion, why) = match ended {
        Ok(session) => {
            let doubts = session.doubts().map(|doubts| format!(", {doubts}")).unwrap_or_default();
            let violations = counted(session.violations, "violation");
            let why = format!("{violations}{doubts}; see `fencectl show {}`", session.id);
            (session.conclusion(), why)
        }
        Err(error) if is_unreachable(&error) || status_of(&error) == Some(UNAVAILABLE) => {
            (Conclusion::Inconclusive, format!("the session may not have ended: {error:#}"))
        }
        Err(error) => return Err(error),
    };
    if conclusion != Conclusion::Clean {
        eprintln!("fence: {conclusion}: {}", printable(&why));
    }
    Ok(conclusion.exit_status())
}

fn request(target: &Target, action: &str, daemon: &Address) -> Result<Session> {
    let route = format!("{}/{action}", session_path(&target.id));
    let session: Session = launch::reach(daemon)?.post(&route, &())?;
    warn(&session);
    if target.json {
        writeln!(std::io::stdout(), "{}", serde_json::to_string(&session)?)?;
    }
    Ok(session)
}
