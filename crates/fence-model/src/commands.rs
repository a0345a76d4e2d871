//! Folds a session's events into its commands, with what each did. It does no I/O.

use crate::{Event, Kind, Time};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use utoipa::ToSchema;

pub use crate::wrappers::inner_command;

const MAX_LISTED_VIOLATIONS: usize = 100;

/// One `exec` call, `sh -c` string, or line typed or piped to a shell.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Command {
    /// What its events have as their `command`.
    pub number: u32,
    /// The command within which it started.
    pub parent: Option<u32>,
    /// The `run` or `exec` call that it descends from.
    pub call: Option<u32>,
    pub text: String,
    /// What an agent's model asked for, if `text` is that agent's wrapper around it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub inner: Option<String>,
    /// The folder in which it started.
    pub cwd: Option<String>,
    pub started: Time,
    /// Null until it ends.
    pub duration_ms: Option<f64>,
    /// Null if it has not ended, or the status could not be seen.
    pub status: Option<i32>,
    pub reads: u64,
    pub writes: u64,
    pub execs: u64,
    pub connects: u64,
    pub violation_count: u64,
    /// The first hundred.
    pub violations: Vec<Event>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct CommandList {
    pub commands: Vec<Command>,
    /// Events missing from the record, so that the commands or their counts may be incomplete.
    pub missing_events: u64,
}

#[derive(Clone, Default)]
pub struct Commands {
    by_number: BTreeMap<u32, Command>,
    missing_events: u64,
}

impl Commands {
    /// Takes one session's events, in order.
    pub fn feed(&mut self, event: &Event) {
        // A recording may claim any count.
        let tally = |counter: &mut u64| *counter = counter.saturating_add(event.count);
        if event.kind == Kind::Lost {
            tally(&mut self.missing_events);
        }
        let Some(number) = event.command else { return };
        let new =
            || Command { number, call: event.call, started: event.time, ..Command::default() };
        let command = self.by_number.entry(number).or_insert_with(new);
        match (event.kind, &*event.op) {
            (Kind::Command, "start") => {
                command.text.clone_from(&event.target);
                command.cwd.clone_from(&event.details().cwd);
                command.parent = event.details().parent;
                command.started = event.time;
            }
            (Kind::Command, "more") => command.text.extend(["\n", &event.target]),
            (Kind::Command, "end") => {
                let nanoseconds = event.time.0.saturating_sub(command.started.0).max(0);
                command.duration_ms = Some((nanoseconds / 1000) as f64 / 1000.0);
                command.status = event.details().status;
            }
            (Kind::Read, _) => tally(&mut command.reads),
            (Kind::Write, _) => tally(&mut command.writes),
            (Kind::Exec, _) => tally(&mut command.execs),
            (Kind::Connect, _) => tally(&mut command.connects),
            _ => {}
        }
        if event.is_violation() {
            tally(&mut command.violation_count);
            if command.violations.len() < MAX_LISTED_VIOLATIONS {
                command.violations.push(event.clone());
            }
        }
    }

    pub fn finish(self) -> CommandList {
        let unwrap = |it: Command| Command { inner: inner_command(&it.text), ..it };
        let commands = self.by_number.into_values().map(unwrap).collect();
        CommandList { commands, missing_events: self.missing_events }
    }
}
