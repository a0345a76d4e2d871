//! Chooses which of a session's commands to list, when there are too many to list all.

use super::budget::{Budget, clip};
use fence_model::commands::{Command, Commands, inner_command};
use fence_model::{Event, Kind};
use serde::Serialize;
use std::collections::{BTreeMap, VecDeque};

/// This many are kept of each: the first, the latest, those with a violation, those still running.
const MAX_OF_EACH: usize = 500;
const MAX_LINES: u32 = 40;
const MAX_BYTES: usize = 1_200_000;

#[derive(Default)]
pub struct Selection {
    kept: BTreeMap<u32, Kept>,
    /// The numbers of those that are kept only for being the latest, oldest first.
    latest: VecDeque<u32>,
    spared_blamed: usize,
    spared_running: usize,
    /// The highest number that was dropped.
    dropped: Option<u32>,
    total: u64,
}

/// Each has a fold of its own, so that it can be dropped alone.
#[derive(Default)]
struct Kept {
    fold: Commands,
    /// It is taken before the text is clipped.
    inner: Option<String>,
    lines: u32,
    violations: u64,
    ended: bool,
}

#[derive(Serialize)]
pub struct View {
    listed: Vec<Command>,
    total: u64,
}

impl Selection {
    pub fn add(&mut self, event: &Event) {
        let Some(number) = event.command else { return };
        if !self.kept.contains_key(&number) {
            let starts = event.kind == Kind::Command && event.op == "start";
            if !starts && Some(number) <= self.dropped {
                return;
            }
            self.admit(number);
        }
        self.kept.entry(number).or_default().add(event);
    }

    fn admit(&mut self, number: u32) {
        self.total += 1;
        if self.total > MAX_OF_EACH as u64 {
            self.latest.push_back(number);
        }
        if self.latest.len() <= MAX_OF_EACH {
            return;
        }
        let Some(oldest) = self.latest.pop_front() else { return };
        let Kept { violations, ended, .. } = self.kept[&oldest];
        if violations > 0 && self.spared_blamed < MAX_OF_EACH {
            self.spared_blamed += 1;
        } else if !ended && self.spared_running < MAX_OF_EACH {
            self.spared_running += 1;
        } else {
            self.kept.remove(&oldest);
            self.dropped = self.dropped.max(Some(oldest));
        }
    }

    pub fn view(&self) -> View {
        let mut listed: Vec<_> = self.kept.values().filter_map(Kept::command).collect();
        listed.sort_by_key(|command| command.violation_count == 0);
        let mut budget = Budget::new(MAX_BYTES);
        listed.retain(|command| budget.admits(command));
        listed.sort_by_key(|command| command.number);
        View { listed, total: self.total }
    }
}

impl Kept {
    fn command(&self) -> Option<Command> {
        let command = self.fold.clone().finish().commands.pop()?;
        let (text, inner) = (clip(&command.text), self.inner.clone());
        Some(Command { text, inner, violation_count: self.violations, ..command })
    }

    fn add(&mut self, event: &Event) {
        if event.is_violation() {
            super::tally(&mut self.violations, event);
        }
        if event.kind != Kind::Command {
            // Without its verdict, or the fold would keep a copy of each violation.
            let Event { time, kind, command, call, count, .. } = *event;
            self.fold.feed(&Event { time, kind, command, call, count, ..Event::default() });
            return;
        }
        self.ended |= event.op == "end";
        self.lines = self.lines.saturating_add(1);
        match &*event.op {
            "more" if self.lines > MAX_LINES => {}
            "more" if self.lines == MAX_LINES => {
                self.fold.feed(&Event { target: "…".into(), ..event.clone() });
            }
            "start" if let Some(inner) = inner_command(&event.target) => {
                self.inner = Some(clip(&inner));
                self.fold.feed(&super::budget::clip_event(event));
            }
            _ => self.fold.feed(&super::budget::clip_event(event)),
        }
    }
}

impl View {
    pub fn text_of(&self, number: u32) -> Option<String> {
        let index = self.listed.binary_search_by_key(&number, |command| command.number).ok()?;
        let Command { text, inner, .. } = &self.listed[index];
        Some(inner.as_ref().unwrap_or(text).clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use fence_model::Verdict;

    #[test]
    fn of_very_many_commands_the_first_last_blamed_and_running_are_listed() {
        let mut selection = Selection::default();
        for number in 1..=5000 {
            let event = Event { command: Some(number), ..Event::default() };
            let step =
                |op: &'static str| Event { kind: Kind::Command, op: op.into(), ..event.clone() };
            selection.add(&step("start"));
            if number == 2000 {
                selection.add(&Event { verdict: Verdict::Violation, ..event.clone() });
            }
            if number != 3000 {
                selection.add(&step("end"));
            }
        }
        selection.add(&Event { command: Some(2500), ..Event::default() });
        let view = selection.view();
        let listed: Vec<_> = view.listed.iter().map(|command| command.number).collect();
        assert_eq!(listed, Vec::from_iter((1..=500).chain([2000, 3000]).chain(4501..=5000)));
        assert_eq!(view.total, 5000);
    }
}
