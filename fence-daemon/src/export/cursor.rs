//! An export's place in the record, and trying again after a failure.

use crate::journal::{Journal, Subscription};
use crate::metrics::Metrics;
use anyhow::Result;
use fence_model::{Event, Search};
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::sync::watch;

const BOOKMARK_PERIOD: Duration = Duration::from_secs(1);
/// Events that may await their acknowledgement.
const WINDOW: usize = 256;
const FLUSH_TIME: Duration = Duration::from_secs(5);
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

pub trait Sink {
    /// Of its bookmark too.
    const NAME: &'static str;

    /// What it sends.
    fn query(&self) -> Search;

    /// Sends the cursor's events until there are no more.
    fn send_all(&mut self, cursor: &mut Cursor) -> impl Future<Output = Result<()>> + Send;
}

pub struct Cursor {
    name: &'static str,
    query: Search,
    pub journal: Arc<Journal>,
    pub metrics: Arc<Metrics>,
    /// `None` until the next event is asked for, after a failure too.
    subscription: Option<Subscription>,
    stopping: watch::Receiver<bool>,
    /// Everything up to this `seq` is acknowledged, or is not for export.
    sent: u64,
    saved: (u64, Instant),
    is_failing: bool,
}

pub fn run<S: Sink, F: Future>(
    mut sink: S,
    journal: Arc<Journal>,
    metrics: Arc<Metrics>,
    shutdown: F,
) -> impl Future<Output = ()> + use<S, F> {
    let ((stop, stopping), name, query) = (watch::channel(false), S::NAME, sink.query());
    let sent = journal.bookmark(name).min(journal.last_seq());
    metrics.exports.add(name, query.clone(), || journal.last_seq(), sent);
    let saved = (sent, Instant::now());
    let mut cursor = Cursor {
        name,
        query,
        journal,
        metrics,
        subscription: None,
        stopping,
        sent,
        saved,
        is_failing: false,
    };
    async move {
        tokio::select! {
            () = cursor.keep_sending(&mut sink) => {}
            () = async {
                shutdown.await;
                stop.send_replace(true);
                tokio::time::sleep(FLUSH_TIME).await;
            } => log::warn!("the export to {name} is slow; the rest will be sent at the next start"),
        }
        cursor.save().await;
    }
}

impl Cursor {
    async fn keep_sending(&mut self, sink: &mut impl Sink) {
        let mut pause = FIRST_PAUSE;
        loop {
            let is_last_try = *self.stopping.borrow();
            let Err(error) = sink.send_all(self).await else { return };
            self.subscription = None;
            self.metrics.export_errors.inc();
            self.metrics.exports.note_error(self.name, Some(format!("{error:#}")));
            self.save().await;
            if !std::mem::replace(&mut self.is_failing, true) {
                log::warn!(
                    "the export waits: {}",
                    fence_model::text::printable(&format!("{error:#}"))
                );
                pause = FIRST_PAUSE;
            }
            if is_last_try {
                return;
            }
            let _ = tokio::time::timeout(pause, self.stopping.wait_for(|&stop| stop)).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    /// Waits for the next events, which must be marked as sent before it is called again. `None` once
    /// the daemon stops and nothing waits. Nothing is lost if the future is dropped.
    pub async fn next(&mut self) -> Result<Option<Vec<Event>>> {
        loop {
            let save_at = self.saved.1 + BOOKMARK_PERIOD;
            if save_at <= Instant::now() {
                self.save().await;
                continue;
            }
            let subscription = self.subscription.get_or_insert_with(|| {
                // A store that cannot be read must not hold up what waits in memory.
                let (readable, mut query) = (self.journal.readable_after(), self.query.clone());
                self.metrics.exports.note_unreadable(readable);
                (query.after, query.limit) = (self.sent.max(readable), WINDOW);
                self.journal.follow(query)
            });
            // Read first, so that nothing from before the stop is left behind.
            let is_stopping = *self.stopping.borrow();
            if let Some(events) = subscription.ready().await? {
                return Ok(Some(events));
            }
            self.sent = subscription.place();
            self.metrics.exports.note_sent(self.name, self.sent);
            if std::mem::take(&mut self.is_failing) {
                note_recovery(&self.metrics, self.name);
            }
            if is_stopping {
                return Ok(None);
            }
            tokio::select! {
                () = tokio::time::sleep_until(save_at.into()), if self.saved.0 != self.sent => {}
                () = async { drop(self.stopping.wait_for(|&stop| stop).await) } => {}
                next = subscription.next() => return next,
            }
        }
    }

    pub fn sent(&self) -> u64 {
        self.sent
    }

    /// The receiver has acknowledged `count` more events, and has all that it is to get up to `seq`.
    pub fn mark_sent(&mut self, seq: u64, count: usize) {
        self.sent = seq;
        self.metrics.exported.inc_by(count as u64);
        self.metrics.exports.note_sent(self.name, seq);
        if count > 0 && std::mem::take(&mut self.is_failing) {
            note_recovery(&self.metrics, self.name);
        }
    }

    async fn save(&mut self) {
        let (journal, name, sent) = (self.journal.clone(), self.name, self.sent);
        if self.saved.0 != sent {
            let _ = tokio::task::spawn_blocking(move || journal.set_bookmark(name, sent)).await;
        }
        self.saved = (sent, Instant::now());
    }
}

fn note_recovery(metrics: &Metrics, export: &str) {
    metrics.exports.note_error(export, None);
    log::info!("the export to {export} goes on");
}
