//! All the changes that a session has had, and so its policy at any moment.
//!
//! A *generation* names one such policy: the number of steps so far, and below that which
//! [stage](fence_common::amended) has come since by the clock alone. Generation 0 has no change.

use super::Amendment;
use fence_common::amended::MAX_STAGES;
use fence_model::{Grant, GrantEnd, Time};
use serde::{Deserialize, Serialize};
use std::sync::Arc;

/// The making or the end of one change.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Step {
    /// In nanoseconds since boot.
    pub at: u64,
    pub time: Time,
    /// Empty for an expiry.
    pub by: String,
    /// As it is after this step.
    pub grant: Grant,
    /// `None` for an end.
    pub made: Option<Arc<Amendment>>,
}

#[derive(Default)]
pub struct History {
    steps: Vec<Step>,
    /// By number, from 1: the steps that made and ended each change.
    changes: Vec<(usize, Option<usize>)>,
    /// As [`Self::expiries`], after the last step.
    next_expiries: Vec<u64>,
}

impl History {
    pub fn steps(&self) -> &[Step] {
        &self.steps
    }

    pub fn next_number(&self) -> u32 {
        self.changes.len() as u32 + 1
    }

    pub fn push(&mut self, step: Step) {
        self.extend([step]);
    }

    pub fn extend(&mut self, steps: impl IntoIterator<Item = Step>) {
        for step in steps {
            let place = self.steps.len();
            let ended =
                if step.made.is_some() { &step.grant.replaces[..] } else { &[step.grant.grant] };
            for number in ended {
                let change = self.changes.get_mut((*number as usize).wrapping_sub(1));
                change.into_iter().for_each(|(_, end)| *end = end.or(Some(place)));
            }
            self.changes.extend(step.made.is_some().then_some((place, None)));
            self.steps.push(step);
        }
        self.next_expiries = self.expiries(self.steps.len());
    }

    /// Takes back the last step, which has not come into force.
    pub fn pop(&mut self) {
        let mut steps = std::mem::take(self).steps;
        steps.pop();
        self.extend(steps);
    }

    /// Oldest first, each with its end if it has had one.
    pub fn grants(&self) -> impl DoubleEndedIterator<Item = Grant> {
        (1..self.next_number()).filter_map(|number| self.grant(number))
    }

    pub fn grant(&self, number: u32) -> Option<Grant> {
        let &(made, ended) = self.changes.get((number as usize).wrapping_sub(1))?;
        let end = ended.map(|step| self.steps[step].grant.end.unwrap_or(GrantEnd::Replaced));
        Some(Grant { end, ..self.steps[made].grant.clone() })
    }

    /// The changes that the first `steps` steps have made and not ended, oldest first.
    fn open(&self, steps: usize) -> impl Iterator<Item = &Arc<Amendment>> {
        let is_open = move |&&(made, ended): &&(usize, Option<usize>)| {
            made < steps && ended.is_none_or(|ended| ended >= steps)
        };
        self.changes.iter().filter(is_open).filter_map(|&(made, _)| self.steps[made].made.as_ref())
    }

    /// Those that no step has ended, though their time may have run out.
    pub fn unended(&self) -> impl Iterator<Item = &Arc<Amendment>> {
        self.open(self.steps.len())
    }

    /// Those that were unended after the first `steps` steps.
    pub fn after(&self, steps: usize) -> Vec<Arc<Amendment>> {
        self.open(steps).cloned().collect()
    }

    /// Those that were unended before the last step.
    pub fn before_last(&self) -> Vec<Arc<Amendment>> {
        self.after(self.steps.len().saturating_sub(1))
    }

    /// When each stage but the last ends.
    fn expiries(&self, steps: usize) -> Vec<u64> {
        let mut all: Vec<_> = self.open(steps).filter_map(|change| change.until).collect();
        all.sort_unstable();
        all.dedup();
        all.truncate(MAX_STAGES as usize - 1);
        all
    }

    /// The generation and the end of each stage from the last step on.
    pub fn stages(&self) -> impl Iterator<Item = (u32, u64)> {
        let first = self.steps.len() as u32 * MAX_STAGES;
        (first..).zip(self.next_expiries.iter().copied().chain([u64::MAX]))
    }

    /// `moment` is in nanoseconds since boot.
    pub fn generation_at(&self, moment: u64) -> u32 {
        let steps = self.steps.partition_point(|step| step.at <= moment);
        let passed = |expiries: &[u64]| expiries.partition_point(|&until| until <= moment);
        let stage = match steps == self.steps.len() {
            true => passed(&self.next_expiries),
            false => passed(&self.expiries(steps)),
        };
        steps as u32 * MAX_STAGES + stage as u32
    }

    pub fn in_force(&self, generation: u32) -> Vec<Arc<Amendment>> {
        let (steps, stage) = ((generation / MAX_STAGES) as usize, generation % MAX_STAGES);
        let passed =
            stage.checked_sub(1).and_then(|at| self.expiries(steps).get(at as usize).copied());
        // The last stage cannot end, so it has no grant that must.
        let is_last = stage == MAX_STAGES - 1;
        let holds = |change: &&Arc<Amendment>| {
            change.until.is_none_or(|until| Some(until) > passed && (change.revokes || !is_last))
        };
        self.open(steps).filter(holds).cloned().collect()
    }
}
