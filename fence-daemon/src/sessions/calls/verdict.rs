//! What the record says of a call that has ended.

use super::Calls;
use crate::journal::Query;
use crate::service::Refusal;
use crate::sessions::live::{Live, Phase};
use crate::sessions::{ENDING_PATIENCE, unavailable};
use anyhow::Result;
use fence_model::exit_status::KILLED;
use fence_model::{CallTally, Counts, Event, ExecReply, Kind, Session, Suspects, Verdict};
use fence_sandbox::protocol::Outcome;
use serde::{Deserialize, Serialize};
use std::sync::Arc;

const MAX_VIOLATIONS: usize = 1000;
const MAX_FEEDBACK_LINES: usize = 20;

/// A session before a call.
#[derive(Serialize, Deserialize)]
pub struct Baseline {
    /// Whatever `counts` lacks comes after this `seq`.
    after: u64,
    counts: Counts,
}

impl Calls {
    pub(super) fn baseline(&self) -> Baseline {
        let after = self.registry.journal.last_seq();
        let Session { events, violations, lost, unresolved, .. } = self.now();
        Baseline { after, counts: Counts { events, violations, lost, unresolved } }
    }

    fn now(&self) -> Session {
        let live = self.live.as_ref();
        let current = live.map(|live| self.registry.journal.with_store_loss(live.snapshot()));
        current.unwrap_or_else(|| Session::clone(&self.session))
    }

    /// An answer that lacks only the output.
    pub(super) fn judge(
        &self,
        number: u32,
        baseline: &Baseline,
        outcome: &Outcome,
    ) -> Result<ExecReply, Refusal> {
        self.read_record(number, baseline, outcome).map_err(unavailable)
    }

    fn read_record(
        &self,
        number: u32,
        baseline: &Baseline,
        outcome: &Outcome,
    ) -> Result<ExecReply> {
        let mut reply = outcome.reply(number);
        let Counts { events, violations, lost, unresolved } = baseline.counts;
        let before = Session { events, violations, lost, unresolved, ..Session::default() };
        // Most calls have nothing to look up, and need not wait for the store.
        let is_counted = |live: &Arc<Live>| self.registry.pipeline.count_session(live.key);
        if outcome.status == 0 && self.live.as_ref().is_some_and(is_counted) {
            let tally = CallTally::new(number, &before, &self.now());
            if !tally.has_more_than(&[]) {
                reply.conclude(&tally);
                return Ok(reply);
            }
        }
        let is_synced = self.settle(outcome.status);
        let own = Query {
            verdict: Some(Verdict::Violation),
            call: Some(number),
            limit: MAX_VIOLATIONS,
            after: baseline.after,
            ..Query::of_session(&self.session.id)
        };
        let page = self.registry.journal.events(&own)?;
        reply.notices.extend(page.events.iter().take(MAX_FEEDBACK_LINES).map(Event::feedback));
        (reply.truncated, reply.violations) = (page.next.is_some(), page.events);
        if reply.exit_code != 0 {
            let mut suspects = Suspects::default();
            self.each(Query { verdict: Some(Verdict::Quiet), ..own.clone() }, |it| {
                suspects.add(it)
            })?;
            reply.notices.extend_from_slice(suspects.lines());
        }

        let mut now = self.now();
        now.lost += u64::from(!is_synced);
        let (mut tally, mut later) = (CallTally::new(number, &before, &now), 0);
        if tally.has_more_than(&reply.violations) {
            self.sync();
            let all = Query { call: None, ..own };
            let losses = Query { verdict: None, kinds: vec![Kind::Lost], ..all.clone() };
            self.each(all, |event| {
                tally.attribute(event);
                let is_others = event.call.is_some_and(|call| call != number);
                later += if is_others && event.time > outcome.ended { event.count } else { 0 };
            })?;
            self.each(losses, |event| tally.attribute(event))?;
        }
        reply.conclude(&tally);
        // A background call may be read long after its end.
        reply.other_violations -= later;
        Ok(reply)
    }

    /// Waits until the record has all that a call with this status did. False if it may not.
    fn settle(&self, status: i32) -> bool {
        // A supervisor that dies takes its calls with it, before the session is known to be broken.
        let is_settled = self.live.as_ref().is_none_or(|live| {
            let is_orphaned =
                status == KILLED && live.control().and_then(|mut it| it.drain(&[])).is_err();
            !is_orphaned || live.wait_for(Phase::Recorded, ENDING_PATIENCE)
        });
        self.sync() && is_settled
    }

    fn sync(&self) -> bool {
        self.live.as_ref().is_none_or(|live| self.registry.pipeline.sync_session(live.key))
    }

    /// Passes on the events that `query` selects.
    fn each(&self, mut query: Query, mut take: impl FnMut(&Event)) -> Result<()> {
        let end = self.registry.journal.last_seq();
        while query.after < end {
            let page = self.registry.journal.events(&query)?;
            page.events.iter().for_each(&mut take);
            query.after = page.next.unwrap_or(end);
        }
        Ok(())
    }
}
