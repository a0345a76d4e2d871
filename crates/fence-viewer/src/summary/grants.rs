//! The changes to the session's policy: those in force, and the latest of the rest.

use super::budget::Budget;
use fence_model::{Event, Grant, GrantList};
use serde::Serialize;

const MAX_IN_FORCE: usize = 200;
const MAX_ENDED: usize = 20;
const MAX_BYTES: usize = 300_000;

#[derive(Default)]
pub struct Grants {
    kept: GrantList,
    total: u32,
}

#[derive(Serialize)]
pub struct View<'a> {
    listed: Vec<&'a Grant>,
    left_out: u32,
}

impl Grants {
    pub fn add(&mut self, event: &Event) {
        let Some(grant) = &event.details().grant else { return };
        self.total = self.total.max(grant.grant);
        self.kept.add(event);
        for (has_ended, most) in [(true, MAX_ENDED), (false, MAX_IN_FORCE)] {
            let is_such = |it: &&mut Grant| it.end.is_some() == has_ended;
            let excess = self.kept.grants.iter_mut().filter(is_such).count().saturating_sub(most);
            self.kept.grants.extract_if(.., |it| is_such(&it)).take(excess).for_each(drop);
        }
    }

    pub fn view(&self) -> View<'_> {
        let mut budget = Budget::new(MAX_BYTES);
        let mut listed =
            Vec::from_iter(self.kept.grants.iter().rev().filter(|it| budget.admits(it)));
        listed.reverse();
        View { left_out: self.total.saturating_sub(listed.len() as u32), listed }
    }
}
