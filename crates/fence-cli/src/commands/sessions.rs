//! `fencectl sessions` and `fencectl show`.

use super::table::{Table, date_and_time, span, write_json};
use crate::client::{Address, Client, escape, session_path};
use crate::launch;
use anyhow::Result;
use fence_model::SessionDetail;
use fence_model::text::{counted, printable};
use fence_model::{Caveat, Conclusion, Coverage, Event, Session, State, Time, Verdict};
use fence_model::{Page, Query};
use std::io::{self, Write};

/// `show` sums up this many violations, in this many lines. `events` has them all.
const MAX_READ_VIOLATIONS: usize = 5000;
const MAX_VIOLATION_LINES: usize = 20;

#[derive(clap::Args)]
pub struct ListArgs {
    /// Only sessions with this label; repeat it to ask for several
    #[arg(long, value_name = "KEY=VALUE")]
    label: Vec<String>,
    /// Only sessions in this state
    #[arg(long)]
    state: Option<State>,
    /// Only sessions with this conclusion, so far
    #[arg(long)]
    conclusion: Option<Conclusion>,
    /// Only sessions with this name
    #[arg(long)]
    name: Option<String>,
    /// Only sessions with each of these words in their id, name or labels
    #[arg(long, value_name = "WORDS")]
    search: Option<String>,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct ShowArgs {
    /// The session's id or name
    id: String,
    /// Print the session as JSON
    #[arg(long)]
    json: bool,
}

pub fn list(args: ListArgs, daemon: &Address) -> Result<i32> {
    let mut query: Vec<_> = args.label.iter().map(|l| format!("label={}", escape(l))).collect();
    query.extend(args.state.map(|state| format!("state={state}")));
    query.extend(args.conclusion.map(|conclusion| format!("conclusion={conclusion}")));
    query.extend(args.name.map(|name| format!("name={}", escape(&name))));
    query.extend(args.search.map(|words| format!("search={}", escape(&words))));
    let sessions = launch::reach(daemon)?.sessions(&query.join("&"))?;
    if args.json {
        return write_json(&sessions).map(|()| 0);
    }
    let mut table = Table::default();
    let head = "ID,NAME,STATE,POLICY,MODE,STARTED (UTC),LASTED,EVENTS,VIOLATIONS,CONCLUSION,LABELS";
    table.row(head.split(','));
    for session in &sessions {
        table.row([
            session.id.clone(),
            session.name.clone().unwrap_or_else(|| "-".into()),
            session.state.to_string(),
            session.policy.rsplit('/').next().unwrap_or_default().to_owned(),
            session.mode.to_string(),
            date_and_time(session.started),
            lasted(session),
            session.events.to_string(),
            session.violations.to_string(),
            session.conclusion().to_string(),
            labels(session),
        ]);
    }
    let mut out = io::BufWriter::new(io::stdout().lock());
    table.write(&mut out)?;
    out.flush()?;
    Ok(0)
}

pub fn show(args: ShowArgs, daemon: &Address) -> Result<i32> {
    let client = launch::reach(daemon)?;
    let detail: SessionDetail = client.get(&session_path(&args.id))?;
    if args.json {
        return write_json(&detail).map(|()| 0);
    }
    let mut out = io::stdout().lock();
    facts(&detail).write(&mut out)?;
    if detail.session.violations > 0 {
        write_violations(&client, &detail.session, &mut out)?;
    }
    Ok(0)
}

fn facts(SessionDetail { session, expired }: &SessionDetail) -> Table {
    let mut table = Table::default();
    let mut fact = |name: &str, value: &str| {
        if !value.is_empty() {
            table.row([name, value]);
        }
    };
    let why = session.end.map(|end| format!(" ({end})")).unwrap_or_default();
    fact("Session", &session.id);
    fact("Name", session.name.as_deref().unwrap_or_default());
    fact("State", &format!("{}{why}", session.state));
    fact("Policy", &format!("{}, in {} mode", session.policy, session.mode));
    if session.policy_changes > 0 {
        let changes = counted(session.policy_changes.into(), "change");
        fact("Grants", &format!("{changes} to its policy; see `fencectl grants {}`", session.id));
    }
    fact("Labels", &labels(session));
    fact("User", &session.user);
    fact("Work folder", &session.workdir);
    fact(if session.attached { "Attached to" } else { "Cgroup" }, &session.cgroup);
    fact("Writes", if session.ephemeral { "ephemeral" } else { "" });
    fact("Started", &format!("{} UTC", date_and_time(session.started)));
    fact("Lasted", &lasted(session));
    session.warnings.iter().for_each(|warning| fact("Warning", warning));
    fact("Withheld", &session.withheld_env.join(", "));
    fact("Placeholders", &session.hidden_env.join(", "));
    fact("Gateway for", &session.gateway_hosts.join(", "));
    fact("Redacted", &session.redacted_files.join(", "));
    for &level in Coverage::ALL {
        let rules = session.coverage.iter().filter(|(_, coverage)| **coverage == level);
        let rules: Vec<_> = rules.map(|(rule, _)| rule.as_str()).collect();
        let name = match level {
            Coverage::Prevented => "Rules that refuse",
            Coverage::Killed => "Rules that may kill",
            Coverage::Detected => "Rules that only record",
        };
        fact(name, &rules.join(", "));
    }
    for Caveat { rule, text } in &session.caveats {
        fact("Caveat", &format!("{rule}: {text}"));
    }
    let dropped = if *expired > 0 { format!(" ({expired} since expired)") } else { String::new() };
    fact("Events", &format!("{}{dropped}", session.events));
    fact("Violations", &session.violations.to_string());
    fact("Gaps", &session.doubts().unwrap_or_default());
    let so_far = if session.state == State::Ended { "" } else { " so far" };
    fact("Conclusion", &format!("{}{so_far}", session.conclusion()));
    table
}

/// Like violations share a line, in the order of their first.
fn write_violations(client: &Client, session: &Session, out: &mut impl Write) -> Result<()> {
    let query = Query { verdict: Some(Verdict::Violation), ..Query::of_session(&session.id) };
    let page: Page = client.page(&query, MAX_READ_VIOLATIONS)?;
    let mut lines: Vec<(String, u64)> = Vec::new();
    for event in &page.events {
        let refusal = if session.state == State::Ended { event.refusal() } else { offer(event) };
        match lines.iter().position(|(line, _)| *line == refusal) {
            Some(place) => lines[place].1 += event.count,
            None if lines.len() < MAX_VIOLATION_LINES => lines.push((refusal, event.count)),
            None => {}
        }
    }
    writeln!(out)?;
    for (line, count) in &lines {
        writeln!(out, "{count:>5}x {line}")?;
    }
    let rest = session.violations.saturating_sub(lines.iter().map(|(_, count)| count).sum());
    if rest > 0 {
        let id = printable(&session.id);
        writeln!(out, "  and {rest} more: fencectl events {id} --violations")?;
    }
    Ok(())
}

fn offer(event: &Event) -> String {
    let details = event.details();
    let Some(entries) = &details.grantable else { return event.refusal() };
    let warning = details.warning.as_ref().map(|it| format!(" # warning: {it}"));
    let command = entries.command(&event.session) + &warning.unwrap_or_default();
    format!("{}\n       to grant it: {}", event.refusal(), printable(&command))
}

fn lasted(session: &Session) -> String {
    let end = session.ended.unwrap_or_else(Time::now);
    span(end.0.saturating_sub(session.started.0) as f64 / 1e6)
}

fn labels(session: &Session) -> String {
    let pairs = session.labels.iter().map(|(key, value)| format!("{key}={value}"));
    pairs.collect::<Vec<_>>().join(",")
}
