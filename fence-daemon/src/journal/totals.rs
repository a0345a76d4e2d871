//! Keeping the metrics' lasting totals in the store. They are saved now and then, and the next daemon
//! adds the events that came after that.

use super::Shared;
use crate::store::{EXPIRED, UNSTORED};
use anyhow::Result;
use fence_model::{Kind, Session};
use rustc_hash::FxHashMap;
use std::time::{Duration, Instant};

const NAME: &str = "totals";
const PERIOD: Duration = Duration::from_secs(30);

pub struct Totals {
    saved: Option<Instant>,
    pub is_changed: bool,
}

impl Totals {
    pub fn restore(shared: &Shared, unfinished: &[Session], last_seq: u64) -> Self {
        let saved = shared.disk.look(|store| store.get::<Vec<u8>>(NAME)).flatten();
        let seq = saved.and_then(|saved| shared.metrics.restore_totals(&saved));
        if let Some(Err(error)) = seq.map(|seq| add_events_after(shared, seq)) {
            log::warn!("the metrics' totals lack the last events before the restart: {error:#}");
        }
        shared.metrics.count_findings(&Vec::from_iter(unfinished), &[], last_seq, false, |_| "");
        Self { saved: None, is_changed: false }
    }

    pub fn is_due(&self) -> bool {
        self.saved.is_none_or(|saved| saved.elapsed() >= PERIOD)
    }

    pub fn save(&mut self, shared: &Shared) {
        if std::mem::take(&mut self.is_changed) {
            shared.disk.write(|store| store.set(NAME, shared.metrics.save_totals()?));
            self.saved = Some(Instant::now());
        }
    }
}

fn add_events_after(shared: &Shared, mut seq: u64) -> Result<()> {
    loop {
        let mut events = shared.disk.read(|reader| reader.notable_after(seq))?;
        let Some(last) = events.last() else { return Ok(()) };
        seq = last.seq;
        // These stand for events that were counted when they happened.
        events.retain(|it| it.kind != Kind::Lost || ![UNSTORED, EXPIRED].contains(&&*it.op));
        let mut sessions = FxHashMap::default();
        for event in &events {
            if !sessions.contains_key(&event.session) {
                sessions.insert(
                    event.session.clone(),
                    shared.disk.read(|reader| reader.session(&event.session))?,
                );
            }
        }
        let policy_of = |id: &str| sessions[id].as_ref().map_or("other", |it| &*it.policy);
        shared.metrics.count_findings(
            &Vec::from_iter(sessions.values().flatten()),
            &events,
            seq,
            false,
            policy_of,
        );
    }
}
