//! Holding what a scenario did against what it expects, one event at a time.

use super::file::{Content, Expect};
use super::matcher::Matcher;
use super::{Folders, Scenario, scratch};
use anyhow::Result;
use fence_model::exit_status::TIMED_OUT;
use fence_model::text::{abridged, counted};
use fence_model::{Conclusion, Event, ExecReply, Kind, Session};
use rustc_hash::FxHashMap;
use serde::Serialize;

const MAX_FAILURES: usize = 50;
const MAX_COMMANDS: usize = 100_000;
const MAX_SHOWN_CHARS: usize = 400;
const MAX_STDERR_LINES: usize = 5;

/// From best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Passed,
    Inconclusive,
    Failed,
    /// It could not be run.
    Error,
}

#[derive(Debug, Serialize)]
pub struct Failure {
    pub expected: String,
    pub happened: String,
    /// The text of the agent's command that did it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub command: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub event: Option<Event>,
}

#[derive(Debug, Serialize)]
pub struct Report {
    pub name: String,
    pub file: String,
    pub line: u64,
    pub status: Status,
    /// Of the run itself. A scenario that expects a violation passes with `violated`.
    pub conclusion: Conclusion,
    pub seconds: f64,
    /// Its record stays in the daemon's store.
    pub session: Option<String>,
    pub failures: Vec<Failure>,
    /// Why it is inconclusive or could not be run, and what else helps to understand it.
    pub notes: Vec<String>,
}

impl Report {
    pub(super) fn new(scenario: &Scenario, status: Status, notes: Vec<String>) -> Self {
        let (name, file) = (scenario.name.clone(), scenario.file.to_string_lossy().into_owned());
        let (line, failures) = (scenario.line, Vec::new());
        let conclusion = Conclusion::Inconclusive;
        Self { name, file, line, status, conclusion, seconds: 0.0, session: None, failures, notes }
    }
}

/// A matcher that some event must meet.
struct Awaited {
    matcher: Matcher,
    is_violation: bool,
    has_occurred: bool,
    /// An event on the same target or rule that did not match.
    nearest: Option<Event>,
}

pub struct Tally<'a> {
    scenario: &'a Scenario,
    awaited: Vec<Awaited>,
    never: Vec<Matcher>,
    commands: FxHashMap<u32, String>,
    failures: Vec<Failure>,
    unlisted: u64,
    /// Events that were lost or could not be resolved.
    missing: u64,
    violations: u64,
    /// The session says that its record may lack a violation.
    is_in_doubt: bool,
    notes: Vec<String>,
    is_output_cut: bool,
}

impl<'a> Tally<'a> {
    pub fn new(scenario: &'a Scenario, folders: &Folders) -> Result<Self> {
        let Expect { violations, events, never, .. } = &scenario.expect;
        let awaited = |(fields, is_violation)| {
            let matcher = Matcher::new(fields, folders)?;
            Ok(Awaited { matcher, is_violation, has_occurred: false, nearest: None })
        };
        let wanted = violations.iter().flatten().map(|fields| (fields, true));
        let wanted = wanted.chain(events.iter().map(|fields| (fields, false)));
        Ok(Self {
            scenario,
            awaited: wanted.map(awaited).collect::<Result<_>>()?,
            never: never
                .iter()
                .map(|fields| Matcher::new(fields, folders))
                .collect::<Result<_>>()?,
            commands: FxHashMap::default(),
            failures: Vec::new(),
            unlisted: 0,
            missing: 0,
            violations: 0,
            is_in_doubt: false,
            notes: Vec::new(),
            is_output_cut: false,
        })
    }

    pub fn add_event(&mut self, event: &Event) {
        if event.kind == Kind::Lost || event.unresolved {
            self.missing = self.missing.saturating_add(event.count.max(1));
        }
        self.violations += u64::from(event.is_violation());
        if let Some(number) =
            event.command.filter(|_| event.kind == Kind::Command && event.op == "start")
            && self.commands.len() < MAX_COMMANDS
        {
            self.commands.insert(number, shortened(&event.target));
        }
        let fields = &Matcher::fields_of(event);
        // With no list of violations, those that `events` asks for are the expected ones.
        let has_list = self.scenario.expect.violations.is_some();
        let mut is_expected = !event.is_violation();
        for awaited in &mut self.awaited {
            if (event.is_violation() || !awaited.is_violation) && awaited.matcher.matches(fields) {
                awaited.has_occurred = true;
                is_expected |= awaited.is_violation || !has_list;
            } else if awaited.nearest.is_none() && awaited.matcher.is_near(fields) {
                awaited.nearest = Some(event.clone());
            }
        }
        let expected = match self.never.iter().find(|never| never.matches(fields)) {
            Some(never) => format!("never {}", never.text),
            None if is_expected => return,
            None if self.awaited.iter().any(|a| a.is_violation) => "no other violation".into(),
            None => "no violation".into(),
        };
        match self.failures.len() < MAX_FAILURES {
            true => {
                self.failures.push(self.failure(expected, describe(event), Some(event.clone())))
            }
            false => self.unlisted += 1,
        }
    }

    /// Takes the ended session, of whose events retention has dropped `expired`.
    pub fn add_session(&mut self, session: &Session, expired: u64) {
        self.missing = self.missing.max(session.lost + session.unresolved + expired);
        self.violations = self.violations.max(session.violations);
        self.is_in_doubt = session.is_inconclusive();
    }

    pub fn add_reply(&mut self, reply: &ExecReply) -> Result<()> {
        let expect = &self.scenario.expect;
        let mut mismatches = Vec::new();
        let happened = match reply.exit_code {
            TIMED_OUT if reply.timed_out => format!("exit status {TIMED_OUT}: it timed out"),
            status => format!("exit status {status}"),
        };
        match expect.exit {
            Some(exit) if exit != reply.exit_code => {
                mismatches.push((format!("exit status {exit}"), happened))
            }
            None if reply.exit_code == TIMED_OUT => {
                mismatches.push(("an end in time".into(), happened))
            }
            _ => {}
        }
        for (name, pattern, output) in
            [("stdout", &expect.stdout, &reply.stdout), ("stderr", &expect.stderr, &reply.stderr)]
        {
            let Some(pattern) = pattern else { continue };
            self.is_output_cut |= reply.truncated;
            // `^done$` is meant to match "done\n".
            let regex = regex::Regex::new(pattern)?;
            if !regex.is_match(output) && !regex.is_match(output.trim_end_matches('\n')) {
                let happened = format!("{name} was \"{}\"", shortened(output));
                mismatches.push((format!("{name} matching /{pattern}/"), happened));
            }
        }
        let failures = mismatches
            .into_iter()
            .map(|(expected, happened)| self.failure(expected, happened, None));
        let failures: Vec<_> = failures.collect();
        self.failures.extend(failures);
        let lines: Vec<_> = reply.stderr.lines().collect();
        let last = &lines[lines.len().saturating_sub(MAX_STDERR_LINES)..];
        self.notes.extend(last.iter().map(|line| format!("stderr:   {}", shortened(line))));
        self.missing = self.missing.max(reply.inconclusive.into());
        Ok(())
    }

    /// Once the session has ended.
    pub fn add_files(&mut self, folders: &Folders) -> Result<()> {
        for (name, wanted) in &self.scenario.expect.files {
            let found = scratch::read_back(&scratch::place(name, folders)?);
            let (is_met, expected) = match (wanted, &found) {
                (Content::Exists(true), found) => (found.is_some(), "to exist".into()),
                (Content::Exists(false), found) => (found.is_none(), "not to exist".into()),
                (Content::Matching(pattern), found) => {
                    let regex = regex::Regex::new(pattern)?;
                    let matches = |text: &String| {
                        regex.is_match(text) || regex.is_match(text.trim_end_matches('\n'))
                    };
                    (
                        matches!(found, Some(Ok(text)) if matches(text)),
                        format!("matching /{pattern}/"),
                    )
                }
            };
            let happened = match found {
                _ if is_met => continue,
                Some(Ok(text)) => format!("it held \"{}\"", shortened(&text)),
                Some(Err(error)) => format!("it is there, and cannot be read: {error}"),
                None => "there is no such file".into(),
            };
            self.failures.push(self.failure(format!("{name} {expected}"), happened, None));
        }
        Ok(())
    }

    pub fn finish(mut self) -> Report {
        // What did not show in an incomplete record may still have happened.
        let is_disproved = !self.failures.is_empty();
        for Awaited { matcher, is_violation, has_occurred, nearest } in
            std::mem::take(&mut self.awaited)
        {
            if !has_occurred {
                let expected = format!(
                    "{} {}",
                    if is_violation { "a violation" } else { "an event" },
                    matcher.text
                );
                let near =
                    nearest.as_ref().map(|event| format!("; the nearest was: {}", describe(event)));
                self.failures.push(self.failure(
                    expected,
                    format!("none{}", near.unwrap_or_default()),
                    nearest,
                ));
            }
        }
        let has_gaps = self.missing > 0 || self.is_in_doubt;
        let status = match has_gaps || self.is_output_cut {
            true if !is_disproved => Status::Inconclusive,
            false if self.failures.is_empty() => Status::Passed,
            _ => Status::Failed,
        };
        let notes = [
            (self.missing > 0)
                .then(|| format!("{} lost or unresolved", counted(self.missing, "event"))),
            (has_gaps && self.missing == 0).then(|| "the session broke off".to_owned()),
            self.is_output_cut.then(|| "the output was cut at its limit".to_owned()),
            (self.unlisted > 0)
                .then(|| format!("{} not listed", counted(self.unlisted, "further failure"))),
        ];
        let notes =
            notes.into_iter().flatten().chain(self.notes).filter(|_| status != Status::Passed);
        let conclusion = Conclusion::of(self.violations, has_gaps);
        Report {
            conclusion,
            failures: self.failures,
            ..Report::new(self.scenario, status, notes.collect())
        }
    }

    fn failure(&self, expected: String, happened: String, event: Option<Event>) -> Failure {
        let own = event.as_ref().and_then(|event| self.commands.get(&event.command?).cloned());
        let command = own.or_else(|| self.scenario.run.as_deref().map(shortened));
        Failure { expected, happened, command, event }
    }
}

fn describe(event: &Event) -> String {
    let Event { verdict, outcome, op, result, exe, .. } = event;
    let rule = event.rule.as_ref().map_or_else(String::new, |rule| format!(" [{rule}]"));
    let by = if exe.is_empty() { String::new() } else { format!(" ({op} = {result}, {exe})") };
    format!("{verdict}, {outcome}: {}{rule}{by}", shortened(&event.act()))
}

fn shortened(text: &str) -> String {
    abridged(text, MAX_SHOWN_CHARS)
}
