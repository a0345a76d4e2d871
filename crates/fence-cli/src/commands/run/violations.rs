//! What the user is told: each violation as it happens, and a summary.

use super::console::Console;
use super::hints::Hints;
use crate::client::Client;
use anyhow::Result;
use fence_model::text::counted;
use fence_model::{Coverage, End, Event, Mode, Session, Time};
use parking_lot::Mutex;
use std::collections::{BTreeSet, HashSet};
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

/// An agent in a loop must not bury its own output.
const MAX_LINES: usize = 200;
const MAX_OFFERS: usize = 20;
/// In nanoseconds. The refused program is given this long to finish its own message.
const DELAY: i64 = 100_000_000;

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
    /// The commands that would grant what was refused.
    offered: HashSet<String>,
    hints: Hints,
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
                    let wait = (event.time.0 + DELAY - Time::now().0).clamp(0, DELAY);
                    std::thread::sleep(Duration::from_nanos(wait as u64));
                    shared.show(&event, true);
                    ControlFlow::Continue(())
                })
            });
        }
        violations
    }

    pub fn catch_up(&self, client: &Client, is_live: bool) -> Result<()> {
        let filter = format!("{}&after={}", self.filter, self.seen.lock().last_seq);
        client.each_event(&filter, |event| {
            self.show(&event, is_live);
            Ok(())
        })
    }

    fn show(&self, event: &Event, is_live: bool) {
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
        seen.hints.add(event);
        let details = event.details();
        let offer = details.grantable.as_ref().map(|entries| entries.command(&event.session));
        if let Some(offer) = offer.filter(|_| is_live && seen.offered.len() < MAX_OFFERS)
            && seen.offered.insert(offer.clone())
        {
            let warning = details.warning.as_ref().map(|it| format!(" # warning: {it}"));
            let warning = warning.unwrap_or_default();
            console.say(&format!("its user can grant it, from outside: {offer}{warning}"));
        }
    }

    pub fn any(&self) -> bool {
        self.seen.lock().any
    }

    /// Says what was left out, and how a policy could allow what was refused.
    pub fn conclude(&self) {
        let (seen, Some(console)) = (self.seen.lock(), &self.console) else { return };
        if seen.unshown > 0 {
            let more = counted(seen.unshown, "further violation");
            console.say(&format!("{more} not shown; see `fencectl events --violations`"));
        }
        seen.hints.lines().iter().for_each(|line| console.say(line));
    }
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
    if !session.hidden_env.is_empty() {
        lines.push(format!("passed as placeholders: {}", session.hidden_env.join(", ")));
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
        let unenforced = rules(Coverage::Detected);
        lines.extend(unenforced.map(|rules| format!("only recorded, and not enforced: {rules}")));
        let killing = session.coverage.values().filter(|&&it| it == Coverage::Killed).count();
        if killing > 0 && session.violations > 0 {
            let all = session.coverage.len();
            lines.push(format!(
                "{killing} of {all} rules may have to kill a process that breaks them"
            ));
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
    fn a_run_that_lost_events_is_not_summed_up_as_clean() {
        let lines = summary(&Session { lost: 3, ..Session::default() });
        assert!(
            lines.iter().any(|line| line.starts_with("inconclusive: 3 events lost")),
            "{lines:?}"
        );
    }
}
