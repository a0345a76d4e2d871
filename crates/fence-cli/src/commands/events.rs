//! `fencectl events`: the record of one daemon, or of a fleet.

use crate::client::{Address, session_path};
use crate::launch;
use anyhow::Result;
use fence_model::text::shortened;
use fence_model::text::{command_line, counted, printable, printable_json};
use fence_model::{Event, Kind, Outcome, Session, SessionDetail, Time, Verdict};
use fence_model::{Query, Search};
use fence_nats::NatsConfig;
use serde::Serialize;
use std::io::{self, IsTerminal, Write};
use std::ops::ControlFlow;
use std::path::PathBuf;

const MAX_TARGET_CHARS: usize = 1000;

#[derive(clap::Args)]
pub struct Args {
    /// A session's id or name [default: every session]
    id: Option<String>,
    /// Go on printing events as they happen, until the session ends
    #[arg(short, long)]
    follow: bool,
    /// With --follow, leave out what has happened so far
    #[arg(long, requires = "follow", conflicts_with_all = ["after", "nats"])]
    new: bool,
    /// Only violations
    #[arg(long, conflicts_with = "verdict")]
    violations: bool,
    /// Only events with this verdict
    #[arg(long)]
    verdict: Option<Verdict>,
    /// Only events of these kinds
    #[arg(long, value_delimiter = ',')]
    kind: Vec<Kind>,
    /// Only events judged by this rule
    #[arg(long, value_name = "ID")]
    rule: Option<String>,
    /// Only events whose session had this label; repeat it to ask for several
    #[arg(long, value_name = "KEY=VALUE")]
    label: Vec<String>,
    /// Only events from this time on, as in 15m or 2026-01-31T12:00:00Z
    #[arg(long, value_name = "TIME", value_parser = Time::parse_past, conflicts_with = "new")]
    since: Option<Time>,
    /// Only events of this command, as `fencectl commands` numbers them
    #[arg(long, value_name = "NUMBER", requires = "id")]
    command: Option<u32>,
    /// Only events with a greater `seq`
    #[arg(long, value_name = "SEQ")]
    after: Option<u64>,
    /// Print JSON Lines
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    fleet: Fleet,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Reading a fleet")]
struct Fleet {
    /// Read what daemons have published to this NATS server. ID must then be an id
    #[arg(long, value_name = "URL")]
    nats: Option<String>,
    /// The JetStream stream [default: FENCE]
    #[arg(long, value_name = "NAME", requires = "nats")]
    nats_stream: Option<String>,
    /// The first token of the subjects [default: fence]
    #[arg(long, value_name = "TOKEN", requires = "nats")]
    nats_subject: Option<String>,
    /// A NATS credentials file
    #[arg(long, value_name = "FILE", requires = "nats")]
    nats_credentials: Option<PathBuf>,
    /// A file that holds the server's token
    #[arg(long, value_name = "FILE", requires = "nats")]
    nats_token_file: Option<PathBuf>,
    /// Use TLS, and trust this certificate authority
    #[arg(long, value_name = "FILE", requires = "nats")]
    nats_ca: Option<PathBuf>,
    /// A client certificate for TLS
    #[arg(long, value_name = "FILE", requires_all = ["nats", "nats_key"])]
    nats_cert: Option<PathBuf>,
    /// The client certificate's key
    #[arg(long, value_name = "FILE", requires = "nats_cert")]
    nats_key: Option<PathBuf>,
}

impl Fleet {
    fn into_config(self) -> Option<NatsConfig> {
        let default = NatsConfig::new(self.nats?);
        Some(NatsConfig {
            stream: self.nats_stream.unwrap_or_else(|| default.stream.clone()),
            subject: self.nats_subject.unwrap_or_else(|| default.subject.clone()),
            credentials_file: self.nats_credentials,
            token_file: self.nats_token_file,
            ca_file: self.nats_ca,
            cert_file: self.nats_cert,
            key_file: self.nats_key,
            ..default
        })
    }
}

pub fn run(args: Args, daemon: &Address) -> Result<i32> {
    let stdout = io::stdout();
    let mut printer = Printer {
        colour: stdout.is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|v| v.is_empty()),
        out: io::BufWriter::with_capacity(64 << 10, stdout.lock()),
        json: args.json,
        live: args.follow,
        names_sessions: args.id.is_none(),
        rule: args.rule,
    };
    let query = Query {
        session: args.id,
        kinds: args.kind,
        verdict: args.violations.then_some(Verdict::Violation).or(args.verdict),
        command: args.command,
        after: args.after.unwrap_or(0),
        ..Query::default()
    };
    let labels =
        args.label.iter().map(|text| super::session_options::label(text)).collect::<Result<_>>()?;
    let query = Search { labels, since: args.since, ..query.into() };
    let result = match args.fleet.into_config() {
        Some(config) => print_fleet(&config, &query, &mut printer),
        None => print_local(daemon, query, args.new, &mut printer),
    };
    printer.out.flush()?;
    result.map(|()| 0)
}

fn print_local(
    daemon: &Address,
    mut query: Search,
    only_new: bool,
    to: &mut Printer,
) -> Result<()> {
    let client = launch::reach(daemon)?;
    // A name may pass to another session between two pages.
    let detail = query.session.take().map(|key| client.get::<SessionDetail>(&session_path(&key)));
    let detail = detail.transpose()?;
    if let Some(expired) = detail.as_ref().map(|it| it.expired).filter(|&expired| expired > 0) {
        eprintln!("fence: retention has dropped {} of this record", counted(expired, "event"));
    }
    let session = detail.map(|detail| detail.session);
    if let Some(doubts) = session.as_ref().and_then(Session::doubts) {
        eprintln!("fence: this record is inconclusive: {doubts}");
    }
    query.session = session.map(|session| session.id);
    if !to.live {
        return client.each_event(&query, |event| to.print(None, &event));
    }
    let after = if only_new { client.sync_for(&(&query).into())? } else { query.after };
    let mut printed = Ok(());
    client.follow(&query, after, |event| {
        printed = to.print(None, &event);
        if printed.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    })?;
    printed
}

fn print_fleet(config: &NatsConfig, query: &Search, to: &mut Printer) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let follow = to.live;
    let each = |daemon: &str, event: Event| {
        if query.matches(&event) { to.print(Some(daemon), &event) } else { Ok(()) }
    };
    let strangers = runtime.block_on(fence_nats::read_fleet(config, query, follow, each))?;
    if strangers > 0 {
        eprintln!("fence: skipped {} that held no event", counted(strangers, "message"));
    }
    Ok(())
}

struct Printer {
    out: io::BufWriter<io::StdoutLock<'static>>,
    json: bool,
    colour: bool,
    live: bool,
    names_sessions: bool,
    rule: Option<String>,
}

#[derive(Serialize)]
struct FleetEvent<'a> {
    #[serde(flatten)]
    event: &'a Event,
    daemon: &'a str,
}

impl Printer {
    fn print(&mut self, daemon: Option<&str>, event: &Event) -> Result<()> {
        // A loss may hide a match.
        let is_other_rule = self.rule.is_some() && self.rule.as_deref() != event.rule.as_deref();
        if is_other_rule && event.kind != Kind::Lost {
            return Ok(());
        }
        let text = match (self.json, daemon) {
            (true, None) => printable_json(serde_json::to_string(event)?),
            (true, Some(daemon)) => {
                printable_json(serde_json::to_string(&FleetEvent { event, daemon })?)
            }
            (false, _) => self.line(daemon, event),
        };
        writeln!(self.out, "{text}")?;
        if self.live {
            self.out.flush()?;
        }
        Ok(())
    }

    fn line(&self, daemon: Option<&str>, event: &Event) -> String {
        let mut line = event.time.to_string()[..23].replace('T', " ");
        for origin in daemon.into_iter().chain(self.names_sessions.then_some(&*event.session)) {
            line.extend([" ", origin]);
        }
        let program = shortened(event.exe.rsplit('/').next().unwrap_or_default(), 12);
        let process = if event.pid == 0 { "-".into() } else { format!("{program}[{}]", event.pid) };
        let line = format!("{line} {process:18} {:9} {}", verdict_word(event), describe(event));
        let line = printable(&line);
        match (self.colour, event.verdict, event.kind) {
            (true, Verdict::Violation, _) => format!("\x1b[31m{line}\x1b[0m"),
            (true, _, Kind::Lost) => format!("\x1b[33m{line}\x1b[0m"),
            _ => line.into_owned(),
        }
    }
}

fn verdict_word(event: &Event) -> &'static str {
    match (event.verdict, event.kind) {
        (Verdict::Violation, _) => "VIOLATION",
        (Verdict::Quiet, _) => "quiet",
        (_, Kind::Session | Kind::Command | Kind::Exit | Kind::Lost) => "-",
        (Verdict::Allow, _) => "allow",
    }
}

fn describe(event: &Event) -> String {
    let details = event.details();
    let what = match (event.kind, &details.argv) {
        (Kind::Lost, _) => format!("{} ({})", counted(event.count, "event"), event.op),
        (Kind::Session, _) => format!("{} {}", event.op, event.target),
        (Kind::Command, _) => {
            format!("#{} {} {}", event.command.unwrap_or(0), event.op, event.target)
        }
        (Kind::Exec, Some(argv)) => command_line(argv),
        (Kind::Exit, _) => event.target.clone(),
        _ => event.act().split_once(' ').map_or_else(String::new, |(_, what)| what.to_owned()),
    };
    let mut notes = Vec::new();
    notes.extend(details.status.map(|status| format!("status {status}")));
    if event.kind == Kind::Write && !event.op.starts_with("open") {
        notes.push(event.op.to_string());
    }
    if event.verdict != Verdict::Allow || event.outcome == Outcome::Killed {
        notes.push(event.outcome.to_string());
    }
    notes.extend((event.result != "ok").then(|| event.result.to_string()));
    notes
        .extend((event.count > 1 && event.kind != Kind::Lost).then(|| format!("{}x", event.count)));
    notes.extend(event.truncated.then(|| "cut short".into()));
    notes.extend(event.unresolved.then(|| "unresolved".into()));

    let mut text = format!("{:7} {}", event.kind, shortened(what.trim_end(), MAX_TARGET_CHARS));
    if !notes.is_empty() {
        text += &format!(" ({})", notes.join(", "));
    }
    if let Some(rule) = event.rule.as_ref().filter(|_| event.verdict != Verdict::Allow) {
        text += &format!(" [{rule}]");
    }
    if let Some(reason) = &details.reason {
        text += &format!(": {reason}");
    }
    text
}
