//! Violations, grouped by rule.

use super::budget::{Budget, clip, clip_event};
use super::processes::{Chain, Process};
use fence_model::{Event, Outcome};
use serde::Serialize;
use std::collections::BTreeMap;
use std::sync::Arc;

const MAX_RULES: usize = 200;
const MAX_FINDINGS_PER_RULE: usize = 50;
/// Room for refusals that come late, and each need a grant that no earlier one does.
const MAX_WITH_OFFERS: usize = 200;
const MAX_BYTES: usize = 1_500_000;

#[derive(Default)]
pub struct Findings {
    /// In the order of their first violation.
    groups: Vec<Group>,
    /// Violations of rules past [`MAX_RULES`].
    ungrouped: u64,
}

struct Group {
    rule: String,
    outcomes: BTreeMap<Outcome, u64>,
    findings: Vec<Finding>,
}

/// One act of one command, with its repeats.
struct Finding {
    first: Event,
    count: u64,
    process: Option<Arc<Process>>,
}

#[derive(Serialize)]
pub struct View {
    rules: Vec<GroupView>,
    ungrouped: u64,
}

#[derive(Serialize)]
struct GroupView {
    rule: String,
    outcomes: BTreeMap<Outcome, u64>,
    findings: Vec<FindingView>,
    /// Violations that `findings` does not stand for.
    left_out: u64,
}

#[derive(Serialize)]
struct FindingView {
    event: Event,
    count: u64,
    chain: Option<Chain>,
    command: Option<String>,
}

impl Findings {
    pub fn add(&mut self, violation: &Event, process: Option<Arc<Process>>) {
        let rule = clip(violation.rule.as_deref().unwrap_or_default());
        let known = self.groups.iter().position(|group| group.rule == rule);
        if known.is_none() && self.groups.len() == MAX_RULES {
            self.ungrouped = self.ungrouped.saturating_add(violation.count);
            return;
        }
        let index = known.unwrap_or_else(|| {
            self.groups.push(Group { rule, outcomes: BTreeMap::new(), findings: Vec::new() });
            self.groups.len() - 1
        });
        self.groups[index].add(clip_event(violation), process);
    }

    /// `command_text` gives a command's text by its number.
    pub fn view(&self, command_text: impl Fn(u32) -> Option<String>) -> View {
        let mut rules: Vec<_> = self.groups.iter().map(Group::empty_view).collect();
        let mut budget = Budget::new(MAX_BYTES);
        // In rounds, so that a noisy rule cannot crowd out another's first finding.
        for round in 0..MAX_WITH_OFFERS {
            for (group, view) in self.groups.iter().zip(&mut rules) {
                let Some(Finding { first, count, process }) = group.findings.get(round) else {
                    continue;
                };
                let finding = FindingView {
                    event: first.clone(),
                    count: *count,
                    chain: process.as_deref().map(Process::chain),
                    command: first.command.and_then(&command_text),
                };
                if budget.admits(&finding) {
                    view.left_out = view.left_out.saturating_sub(*count);
                    view.findings.push(finding);
                }
            }
        }
        View { rules, ungrouped: self.ungrouped }
    }
}

impl Group {
    fn add(&mut self, event: Event, process: Option<Arc<Process>>) {
        super::tally(self.outcomes.entry(event.outcome).or_default(), &event);
        if let Some(finding) = self.findings.iter_mut().find(|old| repeats(&old.first, &event)) {
            super::tally(&mut finding.count, &event);
        } else if self.findings.len() < MAX_FINDINGS_PER_RULE || self.is_new_offer(&event) {
            self.findings.push(Finding { count: event.count, first: event, process });
        }
    }

    fn is_new_offer(&self, event: &Event) -> bool {
        let offer = &event.details().grantable;
        offer.is_some()
            && self.findings.len() < MAX_WITH_OFFERS
            && self.findings.iter().all(|old| old.first.details().grantable != *offer)
    }

    fn empty_view(&self) -> GroupView {
        GroupView {
            rule: self.rule.clone(),
            outcomes: self.outcomes.clone(),
            findings: Vec::new(),
            left_out: self.outcomes.values().fold(0, |sum, count| sum.saturating_add(*count)),
        }
    }
}

fn repeats(first: &Event, next: &Event) -> bool {
    (first.command, first.kind, first.outcome) == (next.command, next.kind, next.outcome)
        && (&first.target, &first.exe) == (&next.target, &next.exe)
        && first.details().argv == next.details().argv
        && first.details().from == next.details().from
}
