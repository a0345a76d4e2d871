//! `fencectl run` and `fencectl exec`: a command in a session, with the caller's own streams.
//!
//! The daemon makes the session and keeps its record. The command itself is driven through the
//! supervisor, so that it goes on, and its status comes back, while the daemon is away.

mod console;
mod drive;
mod hints;
mod record;
mod relay;
mod remote;
mod terminal;
mod violations;

use super::call::Baseline;
use super::session_options::{self, SessionOptions};
use crate::client::{Address, Client, is_unreachable, session_path};
use crate::launch;
use anyhow::{Context, Result, ensure};
use console::Console;
use drive::Driver;
use fence_model::exit_status::NOT_STARTED;
use fence_model::{Conclusion, NewSession, Session, State};
use fence_sandbox::client::SupervisorClient;
use fence_sandbox::protocol::{Call, Inheritance};
use record::{EventsFile, Scope};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};
use violations::Violations;

/// How long to wait for a daemon that is away at the end: briefly for the summary, and longer if
/// the caller depends on the record.
const SUMMARY_PATIENCE: Duration = Duration::from_secs(2);
const RECORD_PATIENCE: Duration = Duration::from_secs(15);
/// A daemon that is there but silent may only be busy.
const LEAST_SILENCE: Duration = Duration::from_secs(10);
const RETRY_PAUSE: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
pub struct RunArgs {
    #[command(flatten)]
    report: ReportOptions,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
    #[command(flatten)]
    session: SessionOptions,
}

#[derive(clap::Args)]
pub struct ExecArgs {
    /// The session's id or name
    id: String,
    /// Where the command starts, from the work folder [default: the work folder]
    #[arg(long, visible_alias = "workdir", value_name = "DIR")]
    cwd: Option<PathBuf>,
    /// Set a variable for this command, or pass one of yours on
    #[arg(long, short, value_name = "KEY[=VALUE]")]
    env: Vec<String>,
    /// Kill the command after this long, such as 30s; the session goes on
    #[arg(long, value_name = "DURATION")]
    timeout: Option<String>,
    /// Run it as this user, if the session's policy has `sudo`
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    #[command(flatten)]
    report: ReportOptions,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

#[derive(clap::Args)]
struct ReportOptions {
    /// Write the events to this file, as JSON Lines
    #[arg(long, value_name = "FILE")]
    events: Option<PathBuf>,
    /// Exit with 1 after a violation, and with 3 if one may have been missed
    #[arg(long)]
    fail_on_violation: bool,
    /// Print neither violations nor a summary
    #[arg(long, short)]
    quiet: bool,
}

pub fn run(args: RunArgs, socket: &Path) -> Result<i32> {
    let request = NewSession { single_command: true, ..args.session.request()? };
    let client = launch::connect(socket)?;
    let events = args.report.events.as_deref().map(EventsFile::create).transpose()?;
    let session: Session = client.post("/v1/sessions", &request)?;
    // From here on an interrupt is the command's. Until here, the daemon ends an unwanted session.
    let driver = Driver::new()?;
    let call = Call { argv: args.command, env: binary_env(&request, &session), ..inheriting() };
    let end = || client.delete::<Session>(&session_path(&session.id));
    let command = start(driver, &session, call).inspect_err(|_| drop(end()))?;

    let mut report =
        Report::new(&args.report, &client, &command, &format!("session={}", session.id));
    session.warnings.iter().for_each(|warning| report.console.say(warning));
    let status = command.finish()?;
    let ended = report.catch_up(|client| client.delete(&session_path(&session.id)), &session);
    ended.iter().for_each(|_| report.explain(status));
    report.write_events(events, ended.as_ref().map(|_| Scope::Session(&session.id)));
    if let Some(session) = ended.as_ref().filter(|_| !args.report.quiet) {
        violations::summary(session).iter().for_each(|line| report.console.say(line));
        if session.lost > 0
            && let Err(trouble) = client.get_text("/readyz")
        {
            report.console.say(&format!("{trouble:#}"));
        }
    }
    Ok(report.status(status, ended.as_ref().map(Session::conclusion)))
}

pub fn exec(args: ExecArgs, daemon: &Address) -> Result<i32> {
    let Address::Socket(socket) = daemon else {
        return remote::exec(args, &launch::reach(daemon)?);
    };
    let env = session_options::variables(&args.env)?;
    let call = Call {
        argv: args.command,
        cwd: args.cwd,
        env: env.into_iter().map(|(name, value)| (name.into(), value.into())).collect(),
        timeout: args.timeout.as_deref().map(session_options::duration).transpose()?,
        tool_call: true,
        user: args.user,
        ..inheriting()
    };
    let client = launch::connect(socket)?;
    let baseline = Baseline::take(&client, &args.id)?;
    let before = &baseline.session;
    ensure!(before.state != State::Ended, "session `{}` has ended", args.id);
    ensure!(before.state != State::Frozen, "session `{}` is frozen; thaw it first", args.id);
    let events = args.report.events.as_deref().map(EventsFile::create).transpose()?;
    let command = start(Driver::new()?, before, call)?;

    let number = command.number();
    let filter = format!("session={}&call={number}", before.id);
    let mut report = Report::new(&args.report, &client, &command, &filter);
    let status = command.finish()?;
    let after = report.catch_up(|client| baseline.session_after(client, status), before);
    after.iter().for_each(|_| report.explain(status));
    let is_open = events.is_some() || args.report.fail_on_violation && !report.violations.any();
    let tally = after.as_ref().filter(|_| is_open).map(|it| baseline.tally(&client, number, it));
    report.write_events(events, tally.as_ref().map(|tally| Scope::Call(&before.id, tally)));
    if let Some(after) = after.as_ref().filter(|_| !args.report.quiet) {
        let doubt = violations::doubt(&after.since(before));
        violations::ending(after).iter().chain(&doubt).for_each(|line| report.console.say(line));
    }
    Ok(report.status(status, tally.map(|tally| tally.conclusion())))
}

fn inheriting() -> Call {
    Call { inheritance: Some(Inheritance::current()), ..Call::default() }
}

/// The API carries only text, so inherited values that are not UTF-8 are set again, exactly.
fn binary_env(request: &NewSession, session: &Session) -> Vec<(OsString, OsString)> {
    let was_passed = |name: String| {
        request.inherited_env.contains_key(&name)
            && !request.env.contains_key(&name)
            && !session.withheld_env.contains(&name)
    };
    std::env::vars_os()
        .filter(|(name, value)| {
            value.to_str().is_none() && was_passed(name.to_string_lossy().into())
        })
        .collect()
}

fn start(driver: Driver, session: &Session, call: Call) -> Result<drive::DrivenCommand> {
    let socket = session.control.as_ref().context("an attached session cannot run commands")?;
    let socket = Path::new(socket);
    driver.start(SupervisorClient::connect(socket)?, socket, call)
}

/// fence's own account of one command.
struct Report<'a> {
    options: &'a ReportOptions,
    client: &'a Client,
    console: Arc<Console>,
    violations: Arc<Violations>,
    filter: String,
    events_unwritten: bool,
}

impl<'a> Report<'a> {
    fn new(
        options: &'a ReportOptions,
        client: &'a Client,
        command: &drive::DrivenCommand,
        filter: &str,
    ) -> Self {
        let console = command.console();
        let shown_on = (!options.quiet).then(|| console.clone());
        let violations = Violations::follow(client, filter, shown_on);
        Self {
            options,
            client,
            console,
            violations,
            filter: filter.into(),
            events_unwritten: false,
        }
    }

    /// Shows the violations that were still on their way. `settle` returns once they are all stored.
    /// None if the record could not be read.
    fn catch_up(
        &self,
        settle: impl Fn(&Client) -> Result<Session>,
        before: &Session,
    ) -> Option<Session> {
        let is_needed = self.options.events.is_some() || self.options.fail_on_violation;
        let patience = if is_needed { RECORD_PATIENCE } else { SUMMARY_PATIENCE };
        let deadline = Instant::now() + patience;
        let client = self.client.with_patience(patience.max(LEAST_SILENCE));
        let read = || {
            let session = settle(&client)?;
            if session.violations > before.violations
                && let Err(error) = self.violations.catch_up(&client, session.state != State::Ended)
            {
                if is_unreachable(&error) && Instant::now() < deadline {
                    return Err(error);
                }
                // The counts still stand.
                self.console.say(&format!("cannot list the violations: {error:#}"));
            }
            anyhow::Ok(session)
        };
        let session = loop {
            match read() {
                Ok(session) => break session,
                Err(error) if is_unreachable(&error) && Instant::now() < deadline => {
                    std::thread::sleep(RETRY_PAUSE);
                }
                Err(error) => {
                    let id = &before.id;
                    self.console.say(&format!("inconclusive: {error:#}"));
                    self.console.say(&format!("when the daemon is back, see `fencectl show {id}`"));
                    return None;
                }
            }
        };
        self.violations.conclude();
        Some(session)
    }

    fn explain(&self, status: i32) {
        if status != 0 && !self.options.quiet {
            super::call::suspects(self.client, &self.filter)
                .lines()
                .iter()
                .for_each(|line| self.console.say(line));
        }
    }

    /// `scope` is None if the record could not be read, which leaves the file empty.
    fn write_events(&mut self, file: Option<EventsFile>, scope: Option<Scope>) {
        if let Some(Err(error)) = file.map(|file| file.write(self.client, scope)) {
            self.console.say(&format!("{error:#}"));
            self.events_unwritten = true;
        }
    }

    /// `counted` is what the session's counts say, if they could be read.
    fn status(&self, own: i32, counted: Option<Conclusion>) -> i32 {
        let seen = Conclusion::of(self.violations.any().into(), counted.is_none());
        let conclusion = counted.map_or(seen, |counted| counted.max(seen));
        if self.options.fail_on_violation && conclusion != Conclusion::Clean {
            conclusion.exit_status()
        } else if own == 0 && self.events_unwritten {
            NOT_STARTED
        } else {
            own
        }
    }
}
