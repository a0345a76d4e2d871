//! Publishing, at least once, from a bookmark in the journal.

mod cut;

use crate::config::NatsConfig;
use crate::journal::{Journal, Query};
use crate::metrics::{ExportProgress, Metrics};
use anyhow::{Context as _, Result};
use async_nats::jetstream::context::{GetStreamErrorKind, PublishAckFuture, PublishError};
use async_nats::jetstream::{self, Context, ErrorCode, stream};
use async_nats::{HeaderMap, header};
use fence_model::{Event, Kind};
use fence_nats::{HOST_HEADER, connect, shown, token, until_lost};
use std::error::Error;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::watch;

pub use fence_nats::read_fleet;

const BOOKMARK: &str = "nats";
const BOOKMARK_PERIOD: Duration = Duration::from_secs(1);
/// Messages that may await their acknowledgement. At most these are sent again after a failure.
const WINDOW: usize = 256;
const FLUSH_TIME: Duration = Duration::from_secs(5);
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// How long a stream that fence makes remembers message ids, and keeps messages.
const DUPLICATE_WINDOW: Duration = Duration::from_secs(3600);
const STREAM_AGE: Duration = Duration::from_secs(30 * 24 * 3600);
const HEADER_ROOM: usize = 1024;

/// Publishes until `shutdown`, then for at most five seconds more to send what is waiting.
pub async fn run(
    config: NatsConfig,
    journal: Arc<Journal>,
    metrics: Arc<Metrics>,
    shutdown: impl Future,
) {
    let machine = || rustix::system::uname().nodename().to_string_lossy().into_owned();
    let host = token(&config.host.clone().unwrap_or_else(machine));
    let (stop, stopping) = watch::channel(false);
    let sent = journal.bookmark(BOOKMARK);
    let (allowed_reads, newest) = (config.allowed_reads, journal.last_seq());
    metrics.watch_export(ExportProgress { allowed_reads, newest, sent });
    let mut export = Export { config, host, journal, metrics, sent, saved: sent, failing: false };
    tokio::select! {
        () = export.keep_publishing(stopping) => {}
        () = async {
            shutdown.await;
            stop.send_replace(true);
            tokio::time::sleep(FLUSH_TIME).await;
        } => log::warn!("NATS is slow; the rest will be published at the next start"),
    }
    export.save().await;
}

struct Export {
    config: NatsConfig,
    host: String,
    journal: Arc<Journal>,
    metrics: Arc<Metrics>,
    /// Everything up to this `seq` is acknowledged, or is not for export.
    sent: u64,
    saved: u64,
    failing: bool,
}

impl Export {
    async fn keep_publishing(&mut self, mut stopping: watch::Receiver<bool>) {
        let mut pause = FIRST_PAUSE;
        loop {
            let is_last_try = *stopping.borrow();
            let Err(error) = self.publish_until_stopped(&mut stopping).await else { return };
            self.metrics.export_errors.inc();
            self.save().await;
            if !std::mem::replace(&mut self.failing, true) {
                log::warn!("the export waits: {error:#}");
                pause = FIRST_PAUSE;
            }
            if is_last_try {
                return;
            }
            let _ = tokio::time::timeout(pause, stopping.wait_for(|&stop| stop)).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    async fn publish_until_stopped(&mut self, stopping: &mut watch::Receiver<bool>) -> Result<()> {
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let (tasks, config) = (runtime.handle().clone(), self.config.clone());
        let _runtime = ClientRuntime(Some(runtime));
        let (client, lost) = tasks.spawn(async move { connect(&config).await }).await??;
        let published = until_lost(lost, self.publish_to(&jetstream::new(client), stopping)).await;
        published.with_context(|| format!("cannot publish to NATS at {}", shown(&self.config)))
    }

    async fn publish_to(
        &mut self,
        broker: &Context,
        stopping: &mut watch::Receiver<bool>,
    ) -> Result<()> {
        self.ensure_stream(broker).await?;
        let skip_allowed_reads = !self.config.allowed_reads;
        // A store that cannot be read must not hold up what waits in memory.
        let after = self.sent.max(self.journal.readable_after());
        let query = Query { after, skip_allowed_reads, ..Query::default() };
        let mut subscription = self.journal.subscribe(query);
        let most = broker.client().server_info().max_payload.saturating_sub(HEADER_ROOM);
        let mut room = Room { proven: 0, most };
        let mut saved_at = Instant::now();
        let mut events = Vec::new();
        loop {
            for window in std::mem::take(&mut events).chunks(WINDOW) {
                self.publish(broker, &mut room, window).await?;
                if std::mem::take(&mut self.failing) {
                    log::info!("the export to NATS goes on");
                }
            }
            let save_at = saved_at + BOOKMARK_PERIOD;
            if save_at <= Instant::now() {
                self.save().await;
                saved_at = Instant::now();
                continue;
            }
            // Read first, so that nothing from before the stop is left behind.
            let is_stopping = *stopping.borrow();
            if let Some(ready) = subscription.ready().await? {
                events = ready;
                continue;
            }
            self.mark_sent(subscription.place());
            if is_stopping {
                return Ok(());
            }
            tokio::select! {
                () = tokio::time::sleep_until(save_at.into()), if self.saved != self.sent => {}
                () = async { drop(stopping.wait_for(|&stop| stop).await) } => {}
                next = subscription.next() => events = next?.unwrap_or_default(),
            }
        }
    }

    async fn ensure_stream(&self, broker: &Context) -> Result<()> {
        let NatsConfig { stream: name, subject, .. } = &self.config;
        let is_missing = |kind| matches!(kind, GetStreamErrorKind::JetStream(error) if error.error_code() == ErrorCode::STREAM_NOT_FOUND);
        // Any other failure may only mean that these credentials can publish and nothing else.
        if broker.get_stream(name).await.is_err_and(|error| is_missing(error.kind())) {
            let stream = stream::Config {
                name: name.clone(),
                subjects: vec![format!("{subject}.>")],
                max_age: STREAM_AGE,
                duplicate_window: DUPLICATE_WINDOW,
                ..stream::Config::default()
            };
            // Publishing tells whether it matters: a stream of another name may take the subjects.
            if let Err(error) = broker.create_stream(stream).await {
                log::warn!("cannot create the NATS stream {name}: {error}");
            }
        }
        Ok(())
    }

    async fn publish(&mut self, broker: &Context, room: &mut Room, events: &[Event]) -> Result<()> {
        let mut pending = Vec::new();
        for event in events {
            // Without these, a reader could not tell a clean session from an unknown one.
            let is_frame = matches!(event.kind, Kind::Session | Kind::Lost);
            if !is_frame && !self.config.verdicts.contains(&event.verdict) {
                continue;
            }
            let id = message_id(event);
            loop {
                let payload = cut::payload(event, room.most.saturating_sub(id.len()))?;
                let size = id.len() + payload.len();
                if size <= room.proven {
                    pending.push((event.seq, self.send(broker, event, &id, payload).await?));
                    break;
                }
                // It may be refused, so it goes alone: a later one must not overtake it.
                self.await_acknowledgements(&mut pending).await?;
                match self.send(broker, event, &id, payload).await?.await {
                    Err(error) if is_too_large(&error) && size <= room.most => room.most = size - 1,
                    acknowledged => {
                        acknowledged?;
                        room.proven = size;
                        self.count_published(event.seq);
                        break;
                    }
                }
            }
        }
        self.await_acknowledgements(&mut pending).await?;
        self.mark_sent(events.last().map_or(self.sent, |last| last.seq));
        Ok(())
    }

    async fn await_acknowledgements(
        &mut self,
        pending: &mut Vec<(u64, PublishAckFuture)>,
    ) -> Result<()> {
        for (seq, acknowledgement) in pending.drain(..) {
            acknowledgement.await?;
            self.count_published(seq);
        }
        Ok(())
    }

    async fn send(
        &self,
        to: &Context,
        event: &Event,
        id: &str,
        payload: Vec<u8>,
    ) -> Result<PublishAckFuture> {
        let (host, session) = (&self.host, token(&event.session));
        let mut headers = HeaderMap::new();
        headers.insert(header::NATS_MESSAGE_ID, id);
        headers.insert(HOST_HEADER, host.as_str());
        let subject = format!("{}.{host}.{session}.{}", self.config.subject, event.verdict);
        Ok(to.publish_with_headers(subject, headers, payload.into()).await?)
    }

    fn count_published(&mut self, seq: u64) {
        self.metrics.exported.inc();
        self.mark_sent(seq);
    }

    fn mark_sent(&mut self, seq: u64) {
        self.sent = seq;
        self.metrics.set_export_sent(seq);
    }

    async fn save(&mut self) {
        let (journal, sent) = (self.journal.clone(), self.sent);
        if self.saved != sent {
            let _ = tokio::task::spawn_blocking(move || journal.set_bookmark(BOOKMARK, sent)).await;
            self.saved = sent;
        }
    }
}

/// Ends a client's tasks when dropped. They would go on to reconnect and send what they still hold,
/// ahead of the earlier messages that were lost with the connection.
struct ClientRuntime(Option<Runtime>);

impl Drop for ClientRuntime {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

/// What is known of the largest message that the stream takes. Credentials that can only publish
/// cannot ask, so it is found by trying.
struct Room {
    /// It has taken a message of this size.
    proven: usize,
    /// It takes no larger one.
    most: usize,
}

/// Its length counts towards a message's size.
fn message_id(event: &Event) -> String {
    // Cloned machines share a name and a numbering, but not their sessions' ids. The time keeps
    // apart two events that a power cut gave one number.
    format!("{}-{}-{}", token(&event.session), event.seq, event.time.0)
}

fn is_too_large(error: &PublishError) -> bool {
    let cause = error.source().and_then(|cause| cause.downcast_ref::<jetstream::Error>());
    cause.is_some_and(|cause| cause.error_code() == ErrorCode::STREAM_MESSAGE_EXCEEDS_MAXIMUM)
}
