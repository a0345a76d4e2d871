//! Running one tool call for the API, and gathering what it printed and what it was refused.

use super::live::{Live, Phase};
use super::{ENDING_PATIENCE, Registry, invalid, request, unavailable};
use crate::journal::Query;
use crate::service::Refusal;
use anyhow::Result;
use fence_model::exit_status::KILLED;
use fence_model::{CallTally, Conclusion, ExecReply, ExecRequest, Kind, State, Suspects, Verdict};
use fence_sandbox::capture::{self, OutputLimits};
use fence_sandbox::protocol::Call;

const OUTPUT_LIMITS: OutputLimits = OutputLimits { head: 4 << 20, tail: 0 };
const MAX_VIOLATIONS: usize = 1000;
const MAX_FEEDBACK_LINES: usize = 20;

impl Registry {
    pub(super) fn run(&self, live: &Live, request: ExecRequest) -> Result<ExecReply, Refusal> {
        let after = self.journal.last_seq();
        let before = self.journal.with_store_loss(live.snapshot());
        let conflict = |why: &str| Err(Refusal::Conflict(format!("session {} {why}", live.id)));
        if live.is_attached {
            return conflict("is attached, so fence cannot start commands in it");
        } else if before.state == State::Frozen {
            return conflict("is frozen; thaw it first");
        } else if request.argv.is_empty() || request.argv.iter().any(|word| word.contains('\0')) {
            return Err(Refusal::Invalid(
                "`argv` must name a program, and hold no zero byte".into(),
            ));
        }
        request::check_variables(&request.env).map_err(invalid)?;
        let call = Call {
            timeout: request::timeout(request.timeout.as_deref()).map_err(invalid)?,
            argv: request.argv.into_iter().map(Into::into).collect(),
            cwd: request.cwd.map(Into::into),
            env: request.env.into_iter().map(|(name, value)| (name.into(), value.into())).collect(),
            tool_call: !request.agent,
            ..Call::default()
        };
        let (number, mut reply) = capture::run(
            &live.control_socket(),
            call,
            request.stdin.unwrap_or_default().as_bytes(),
            OUTPUT_LIMITS,
            None,
        )
        .map_err(|error| {
            if live.is_ending() {
                Refusal::Conflict(format!("{error:#}"))
            } else {
                unavailable(error)
            }
        })?;

        // A supervisor that dies takes its calls with it, before the session is known to be broken.
        let is_orphaned =
            reply.exit_code == KILLED && live.control().and_then(|mut it| it.drain(&[])).is_err();
        let is_settled = !is_orphaned || live.wait_for(Phase::Recorded, ENDING_PATIENCE);
        let is_synced = self.pipeline.sync_session(live.key) && is_settled;
        let query = Query {
            verdict: Some(Verdict::Violation),
            call: Some(number),
            limit: MAX_VIOLATIONS,
            after,
            ..Query::of_session(&live.id)
        };
        let page = self.journal.events(&query).map_err(unavailable)?;
        for violation in page.events.iter().take(MAX_FEEDBACK_LINES) {
            let parting =
                if reply.stderr.is_empty() || reply.stderr.ends_with('\n') { "" } else { "\n" };
            reply.stderr += &format!("{parting}fence: {}\n", violation.refusal());
        }
        if reply.exit_code != 0 {
            let (mut suspects, mut next) = (Suspects::default(), Some(query.after));
            while let Some(after) = next {
                let quiet = Query { verdict: Some(Verdict::Quiet), after, ..query.clone() };
                let page = self.journal.events(&quiet).map_err(unavailable)?;
                page.events.iter().for_each(|event| suspects.add(event));
                next = page.next;
            }
            suspects.append_to(&mut reply.stderr);
        }
        reply.truncated |= page.next.is_some();
        reply.violations = page.events;

        let mut now = self.journal.with_store_loss(live.snapshot());
        now.lost += u64::from(!is_synced);
        let mut tally = CallTally::new(number, &before, &now);
        if reply.violations.is_empty() && tally.conclusion() == Conclusion::Violated {
            let violations = Query { call: None, ..query };
            let losses = Query { verdict: None, kinds: vec![Kind::Lost], ..violations.clone() };
            for query in [violations, losses] {
                self.attribute(live, &mut tally, query).map_err(unavailable)?;
            }
        }
        reply.conclude(&tally);
        Ok(reply)
    }

    /// Shows `tally` the events that `query` selects.
    fn attribute(&self, live: &Live, tally: &mut CallTally, mut query: Query) -> Result<()> {
        self.pipeline.sync_session(live.key);
        let end = self.journal.last_seq();
        while query.after < end {
            let page = self.journal.events(&query)?;
            page.events.iter().for_each(|event| tally.attribute(event));
            query.after = page.next.unwrap_or(end);
        }
        Ok(())
    }
}
