//! A finished command, and assertions on what it did.

use super::patience;
use fence_daemon::model::Event;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use std::fmt;
use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};
use std::sync::mpsc;

#[derive(Clone, Default)]
pub struct Run {
    /// The exit status, or 128 plus the signal.
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
    /// Empty unless it ran fenced.
    pub events: Vec<Event>,
}

/// Runs a command to its end, with no input.
#[track_caller]
pub fn finish(command: &mut Command) -> Run {
    collect(command.stdin(Stdio::null()), Vec::new())
}

#[track_caller]
pub fn finish_with_input(command: &mut Command, input: impl Into<Vec<u8>>) -> Run {
    collect(command.stdin(Stdio::piped()), input.into())
}

#[track_caller]
fn collect(command: &mut Command, input: Vec<u8>) -> Run {
    let mut child = match command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn() {
        Ok(child) => child,
        Err(error) => panic!("cannot start {:?}: {error}", command.get_program()),
    };
    let pid = Pid::from_child(&child);
    if let Some(mut stdin) = child.stdin.take() {
        std::thread::spawn(move || stdin.write_all(&input));
    }
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || sender.send(child.wait_with_output()));
    let Ok(output) = receiver.recv_timeout(patience()) else {
        let _ = kill_process(pid, Signal::KILL);
        let output = receiver.recv_timeout(patience() / 20);
        panic!("{command:?} did not end: {output:?}");
    };
    let output = output.unwrap();
    Run {
        status: output.status.code().unwrap_or_else(|| 128 + output.status.signal().unwrap()),
        stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
        stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
        events: Vec::new(),
    }
}

/// Events from JSON Lines.
pub fn parse_events(text: &str) -> Vec<Event> {
    let parse = |line| serde_json::from_str(line).unwrap_or_else(|error| panic!("{error}: {line}"));
    text.lines().map(parse).collect()
}

/// Whether the event has each field of the JSON object `fields`. `null` stands for an absent one.
pub fn matches(event: &Event, fields: &Value) -> bool {
    let event = serde_json::to_value(event).unwrap();
    fields.as_object().unwrap().iter().all(|(name, value)| event[name] == *value)
}

impl Run {
    pub fn violations(&self) -> Vec<&Event> {
        self.events.iter().filter(|event| event.is_violation()).collect()
    }

    /// The events that have each of these fields.
    pub fn find(&self, fields: Value) -> Vec<&Event> {
        self.events.iter().filter(|event| matches(event, &fields)).collect()
    }

    /// The first event that has each of these fields. There must be one.
    #[track_caller]
    pub fn event(&self, fields: Value) -> &Event {
        let found = self.events.iter().find(|event| matches(event, &fields));
        let Some(event) = found else {
            let is_near = |event: &&Event| fields["target"] == event.target;
            let near: Vec<_> = self.events.iter().filter(is_near).map(describe).collect();
            panic!("no event has {fields}\nwith that target: {near:#?}\n{self:?}");
        };
        event
    }

    /// Stdout, which must be one JSON value.
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}\n{self:?}"))
    }

    #[track_caller]
    pub fn assert_status(&self, status: i32) -> &Self {
        assert!(self.status == status, "expected status {status}\n{self:?}");
        self
    }

    /// Stdout is exactly this.
    #[track_caller]
    pub fn assert_stdout(&self, text: &str) -> &Self {
        assert!(self.stdout == text, "expected stdout {text:?}\n{self:?}");
        self
    }

    #[track_caller]
    pub fn assert_stdout_has(&self, text: &str) -> &Self {
        assert!(self.stdout.contains(text), "expected {text:?} in stdout\n{self:?}");
        self
    }

    #[track_caller]
    pub fn assert_stderr_has(&self, text: &str) -> &Self {
        assert!(self.stderr.contains(text), "expected {text:?} in stderr\n{self:?}");
        self
    }

    #[track_caller]
    pub fn assert_event(&self, fields: Value) -> &Self {
        self.event(fields);
        self
    }

    #[track_caller]
    pub fn assert_no_event(&self, fields: Value) -> &Self {
        let found: Vec<_> = self.find(fields.clone()).into_iter().map(describe).collect();
        assert!(found.is_empty(), "expected no event with {fields}: {found:#?}\n{self:?}");
        self
    }

    /// There are exactly these violations, in this order, and none can have been missed.
    #[track_caller]
    pub fn assert_violations(&self, expected: &[Value]) -> &Self {
        let violations = self.violations();
        let agree = violations.len() == expected.len()
            && violations.iter().zip(expected).all(|(event, fields)| matches(event, fields));
        assert!(agree, "expected the violations {}\n{self:?}", Value::from(expected));
        assert!(!self.events.is_empty(), "nothing was recorded\n{self:?}");
        assert!(!self.events.iter().any(is_doubtful), "the run is inconclusive\n{self:?}");
        self
    }

    /// Status 0, no violation, and nothing lost or unresolved.
    #[track_caller]
    pub fn assert_clean(&self) -> &Self {
        self.assert_status(0).assert_violations(&[])
    }
}

fn is_doubtful(event: &Event) -> bool {
    event.unresolved || event.kind == fence_daemon::model::Kind::Lost
}

fn describe(event: &Event) -> String {
    let Event { verdict, outcome, op, result, exe, count, .. } = event;
    let (act, rule) = (event.act(), event.rule.as_deref().unwrap_or("-"));
    let doubt = if event.unresolved { " unresolved" } else { "" };
    format!("{verdict} {outcome} {act:.300} [{rule}] {op}={result} x{count} by {exe}{doubt}")
}

impl fmt::Debug for Run {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { status, stdout, stderr, events } = self;
        writeln!(out, "status {status}\n--- stdout\n{stdout:.4000}\n--- stderr\n{stderr:.4000}")?;
        writeln!(out, "--- of {} events, those with a rule or a doubt", events.len())?;
        let mut notable =
            events.iter().filter(|event| event.rule.is_some() || is_doubtful(event)).take(60);
        notable.try_for_each(|event| writeln!(out, "{}", describe(event)))
    }
}
