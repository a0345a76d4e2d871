//! What the record lacks.

use super::budget::clip;
use fence_model::{Event, Kind};
use serde::Serialize;

/// The `op` of the loss that retention leaves.
const EXPIRED: &str = "retention";
const MAX_CAUSES: usize = 20;

#[derive(Default, Serialize)]
pub struct Gaps {
    pub lost: u64,
    /// Of `lost`, those that were counted and judged before retention dropped them.
    #[serde(skip)]
    pub expired: u64,
    pub unresolved: u64,
    /// Events with a value that was cut short.
    truncated: u64,
    /// The first causes of loss.
    causes: Vec<Cause>,
}

#[derive(Serialize)]
struct Cause {
    stage: String,
    reason: Option<String>,
    count: u64,
}

impl Gaps {
    pub fn add(&mut self, event: &Event) {
        if event.unresolved {
            super::tally(&mut self.unresolved, event);
        }
        if event.truncated {
            super::tally(&mut self.truncated, event);
        }
        if event.kind == Kind::Lost {
            super::tally(&mut self.lost, event);
            if event.op == EXPIRED {
                super::tally(&mut self.expired, event);
            }
            self.add_cause(event);
        }
    }

    fn add_cause(&mut self, loss: &Event) {
        let (stage, reason) = (clip(&loss.op), loss.details().reason.as_deref().map(clip));
        let is_same = |cause: &&mut Cause| cause.stage == stage && cause.reason == reason;
        if let Some(cause) = self.causes.iter_mut().find(is_same) {
            super::tally(&mut cause.count, loss);
        } else if self.causes.len() < MAX_CAUSES {
            self.causes.push(Cause { stage, reason, count: loss.count });
        }
    }
}
