//! How far each export has got. Its lag is worked out when asked for, since a hung one could not say.

use fence_model::{Event, ExportState, Search};
use std::collections::BTreeMap;
use tokio::sync::watch;

pub struct Progress {
    /// What it sends.
    query: Search,
    /// The `seq` of the newest event that may be for it.
    newest: u64,
    sent: u64,
    error: Option<String>,
    dropped: Option<String>,
}

/// By the export's name.
#[derive(Default)]
pub struct Exports(watch::Sender<BTreeMap<&'static str, Progress>>);

impl Exports {
    pub fn add(
        &self,
        name: &'static str,
        query: Search,
        last_seq: impl FnOnce() -> u64,
        sent: u64,
    ) {
        self.0.send_modify(|all| {
            drop(all.insert(
                name,
                Progress { query, newest: last_seq(), sent, error: None, dropped: None },
            ))
        });
    }

    pub fn note_events(&self, events: &[Event]) {
        self.0.send_if_modified(|all| {
            for export in all.values_mut() {
                let last = events.iter().rfind(|event| export.query.matches(event));
                export.newest = last.map_or(export.newest, |last| last.seq);
            }
            false
        });
    }

    pub fn note_sent(&self, name: &str, seq: u64) {
        self.0.send_modify(|all| all.get_mut(name).into_iter().for_each(|it| it.sent = seq));
    }

    pub fn note_error(&self, name: &str, error: Option<String>) {
        self.0.send_modify(|all| {
            all.get_mut(name).into_iter().for_each(|it| it.error.clone_from(&error))
        });
    }

    pub fn note_dropped(&self, name: &str, why: String) {
        self.0.send_modify(|all| {
            all.get_mut(name).into_iter().for_each(|it| it.dropped = Some(why.clone()))
        });
    }

    /// The events up to `seq` can be read no more.
    pub fn note_unreadable(&self, seq: u64) {
        self.0.send_modify(|all| {
            for export in all.values_mut().filter(|it| it.sent < seq.min(it.newest)) {
                export.dropped = Some("the store was lost before they were sent".into());
            }
        });
    }

    pub fn states(&self) -> Vec<ExportState> {
        let state = |(&name, it): (&&str, &Progress)| ExportState {
            name: name.into(),
            sent: it.sent,
            lag: it.newest.saturating_sub(it.sent),
            error: it.error.clone(),
            dropped: it.dropped.clone(),
        };
        self.0.borrow().iter().map(state).collect()
    }

    /// Returns once each has sent what it has to send now.
    pub async fn catch_up(&self) {
        let goals: Vec<_> = self.0.borrow().values().map(|it| it.newest).collect();
        let mut changes = self.0.subscribe();
        let _ = changes
            .wait_for(|all| all.values().zip(&goals).all(|(it, goal)| it.sent >= *goal))
            .await;
    }
}
