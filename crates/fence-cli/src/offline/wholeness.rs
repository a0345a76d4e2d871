//! Whether a recording holds all of a session: its start, its end, and what the end has counted.

use super::Gap;
use fence_model::{Counts, End, Event, Kind};

/// What has been read of one session.
#[derive(Default)]
pub struct Wholeness {
    counts: Counts,
    has_start: bool,
    /// The release that wrote the start also writes counts at the end.
    expects_counts: bool,
    last_seq: Option<u64>,
    is_disordered: bool,
}

pub fn is_start(event: &Event) -> bool {
    event.kind == Kind::Session && matches!(&*event.op, "start" | "call-start")
}

pub fn is_end(event: &Event) -> bool {
    event.kind == Kind::Session && matches!(&*event.op, "end" | "call-end")
}

impl Wholeness {
    /// Takes the event as it was recorded, before it is judged again.
    pub fn add(&mut self, event: &Event) {
        if is_start(event) {
            self.has_start = true;
            self.expects_counts = event.details().fence_version.is_some();
        }
        // A repeated line could otherwise make up for a removed one.
        if event.kind != Kind::Lost && event.op != "call-end" {
            self.is_disordered |= self.last_seq.replace(event.seq) >= Some(event.seq);
        }
        self.counts.add(event);
    }

    /// What is wrong with a session whose last event was `end`.
    pub fn gaps(&self, end: &Event) -> impl Iterator<Item = Gap> + use<> {
        let is_miscounted = match end.details().counts {
            Some(counts) => counts != self.counts || self.is_disordered,
            None => self.expects_counts,
        };
        let thinned = match self.has_start {
            true => is_miscounted.then_some(Gap::Miscounted),
            false => Some(Gap::NoStart),
        };
        thinned.into_iter().chain((end.target == End::Broken.as_str()).then_some(Gap::Broken))
    }
}
