//! What the user is told: each violation as it happens, and a summary.

use super::console::Console;
use crate::client::Client;
use anyhow::Result;
use fence_model::text::{command_line, counted};
use fence_model::{Coverage, End, Event, Mode, Session};
use parking_lot::Mutex;
use std::collections::{BTreeSet, HashSet};
use std::ops::ControlFlow;
use std::sync::Arc;

/// An agent in a loop must not bury its own output.
const MAX_LINES: usize = 200;
const MAX_HINTS: usize = 10;

pub struct Violations {
    filter: String,
    console: Option<Arc<Console>>,
    seen: Mutex<Seen>,
}

#[derive(Default)]
struct Seen {
    last_seq: u64,
    any: bool,
    /// Each line, with the command that it was shown for.
    shown: HashSet<(Option<u32>, String)>,
    unshown: u64,
    hints: Vec<String>,
}

impl Violations {
    pub fn follow(client: &Client, filter: &str, console: Option<Arc<Console>>) -> Arc<Self> {
        let filter = format!("{filter}&verdict=violation");
        let violations = Arc::new(Self { filter, console, seen: Mutex::default() });
        if violations.console.is_some() {
            let (client, shared) = (client.clone(), violations.clone());
            // Never joined, and its failure is no matter: `catch_up` gets whatever it missed.
            let _ = std::thread::Builder::new().spawn(move || {
                client.follow(&shared.filter, 0, |event| {
                    shared.show(&event);
                    ControlFlow::Continue(())
                })
            });
        }
        violations
    }

    pub fn catch_up(&self, client: &Client) -> Result<()> {
        let filter = format!("{}&after={}", self.filter, self.seen.lock().last_seq);
        client.each_event(&filter, |event| {
            self.show(&event);
            Ok(())
        })
    }

    fn show(&self, event: &Event) {
        let mut seen = self.seen.lock();
        if seen.any && event.seq <= seen.last_seq {
            return;
        }
        (seen.last_seq, seen.any) = (event.seq, true);
        let Some(console) = &self.console else { return };
        let line = event.refusal();
        if seen.shown.len() < MAX_LINES && seen.shown.insert((event.command, line.clone())) {
            console.say(&line);
        } else {
            seen.unshown += event.count;
        }
        if let Some(hint) = &event.details().hint
            && seen.hints.len() < MAX_HINTS
            && !seen.hints.contains(hint)
        {
            seen.hints.push(hint.clone());
        }
    }

    pub fn any(&self) -> bool {
        self.seen.lock().any
    }

    /// Says what was left out, and how to allow what was refused.
    pub fn conclude(&self) {
        let (seen, Some(console)) = (self.seen.lock(), &self.console) else { return };
        if seen.unshown > 0 {
            let more = counted(seen.unshown, "further violation");
            console.say(&format!("{more} not shown; see `fencectl events --violations`"));
        }
        for hint in &seen.hints {
            let option = option_for(hint).map(|option| format!(" (or start with {option})"));
            console.say(&format!(
                "to allow it, put in a policy: {hint}{}",
                option.unwrap_or_default()
            ));
        }
    }
}

/// The option of `run` that does what a hint's policy line does.
fn option_for(hint: &str) -> Option<String> {
    let table: toml::Table = hint.strip_prefix("[allow] ")?.parse().ok()?;
    let (key, entries) = table
        .iter()
        .find(|(key, _)| ["read", "write", "connect", "listen"].contains(&key.as_str()))?;
    Some(command_line(&[&format!("--allow-{key}"), entries.get(0)?.as_str()?]))
}

/// Why the session ended, if it was not by itself.
pub fn ending(session: &Session) -> Option<String> {
    let why = match session.end? {
        End::Exited => return None,
        End::Stopped => "the session was stopped",
        End::Killed => "the session was killed",
        End::Violation => "a violation ended the session",
        End::Timeout => "the session ran out of time",
        End::Broken => "the session was ended because its confinement could not be kept up",
    };
    Some(why.to_owned())
}

pub fn doubt(session: &Session) -> Option<String> {
    session.doubts().map(|doubts| format!("inconclusive: {doubts}"))
}

pub fn summary(session: &Session) -> Vec<String> {
    let id = &session.id;
    let mut lines = Vec::from_iter(ending(session));
    if !session.withheld_env.is_empty() {
        let names = session.withheld_env.join(", ");
        lines.push(format!("withheld from the environment: {names} (pass one with --env NAME)"));
    }
    if !session.redacted_files.is_empty() {
        lines.push(format!("shown without secrets: {}", session.redacted_files.join(", ")));
    }
    let rules = |held| {
        let rules = session.coverage.iter().filter(|&(_, coverage)| *coverage == held);
        Some(rules.map(|(id, _)| &**id).collect::<Vec<_>>().join(", ")).filter(|r| !r.is_empty())
    };
    if session.mode == Mode::Audit {
        lines.push("audit mode: only the rules marked `always` stopped anything".into());
    } else {
        lines.extend(rules(Coverage::Detected).map(|rules| format!("only recorded: {rules}")));
        let count = |held| session.coverage.values().filter(|&&it| it == held).count() as u64;
        let (prevented, killed) = (count(Coverage::Prevented), count(Coverage::Killed));
        if killed > 0 {
            let prevented = counted(prevented, "rule");
            lines.push(format!("coverage: {prevented} prevented, {killed} held by killing"));
        }
    }
    // Every session has a caveat on some prevented rule, and one on scratch trees. Those are left to `show`.
    let caveats = session.caveats.iter().filter(|it| !it.text.contains(fence_policy::IN_SCRATCH));
    let is_weak = |rule: &&str| session.coverage.get(*rule) != Some(&Coverage::Prevented);
    let qualified: BTreeSet<_> = caveats.map(|it| &*it.rule).filter(is_weak).collect();
    if !qualified.is_empty() {
        lines.push(format!("rules with a caveat: {}", Vec::from_iter(qualified).join(", ")));
    }
    if session.ephemeral {
        lines.push(format!(
            "its changes are kept apart; see `fencectl diff {id}`, then `apply` or `discard`"
        ));
    }
    lines.extend(doubt(session));
    let violations = counted(session.violations, "violation");
    lines.push(format!(
        "{violations} in {}; see `fencectl show {id}`",
        counted(session.events, "event")
    ));
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hint_becomes_an_option_that_a_shell_takes_as_written() {
        let option = |hint| option_for(hint).unwrap_or_default();
        assert_eq!(option(r#"[allow] connect = ["a.test:443"]"#), "--allow-connect a.test:443");
        assert_eq!(option(r#"[allow] write = ["$WORKDIR/a b"]"#), "--allow-write '$WORKDIR/a b'");
        assert_eq!(option(r#"[allow] listen = ["0.0.0.0"]"#), "--allow-listen 0.0.0.0");
        assert_eq!(option(r#"drop = ["credentials"]"#), "");
    }

    #[test]
    fn a_run_that_lost_events_is_not_summed_up_as_clean() {
        let lines = summary(&Session { lost: 3, ..Session::default() });
        assert!(
            lines.iter().any(|line| line.starts_with("inconclusive: 3 events lost")),
            "{lines:?}"
        );
    }
}
