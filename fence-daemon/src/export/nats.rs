//! Publishing to NATS JetStream.

use super::cursor::{Cursor, Sink};
use super::cut;
use super::fields::message_id;
use crate::config::{NatsConfig, machine_name};
use crate::journal::Query;
use anyhow::{Context as _, Result};
use async_nats::jetstream::context::{GetStreamErrorKind, PublishAckFuture, PublishError};
use async_nats::jetstream::{self, Context, ErrorCode, stream};
use async_nats::{HeaderMap, header};
use fence_model::{Event, Kind, Search};
use fence_nats::{HOST_HEADER, connect, shown, token, until_lost};
use std::error::Error;
use std::time::Duration;
use tokio::runtime::{Builder, Runtime};

/// How long a stream that fence makes remembers message ids, and keeps messages.
const DUPLICATE_WINDOW: Duration = Duration::from_secs(3600);
const STREAM_AGE: Duration = Duration::from_secs(30 * 24 * 3600);
const HEADER_ROOM: usize = 1024;

pub struct Nats {
    config: NatsConfig,
    host: String,
}

impl Sink for Nats {
    const NAME: &'static str = "nats";

    fn query(&self) -> Search {
        Query { skip_allowed_reads: !self.config.allowed_reads, ..Query::default() }.into()
    }

    async fn send_all(&mut self, cursor: &mut Cursor) -> Result<()> {
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let (tasks, config) = (runtime.handle().clone(), self.config.clone());
        let _runtime = ClientRuntime(Some(runtime));
        let (client, lost) = tasks.spawn(async move { connect(&config).await }).await??;
        let published = until_lost(lost, self.publish_to(&jetstream::new(client), cursor)).await;
        published.with_context(|| format!("cannot publish to NATS at {}", shown(&self.config)))
    }
}

impl Nats {
    pub fn new(config: NatsConfig) -> Self {
        Self { host: token(&config.host.clone().unwrap_or_else(machine_name)), config }
    }

    async fn publish_to(&self, broker: &Context, cursor: &mut Cursor) -> Result<()> {
        self.ensure_stream(broker).await?;
        let most = broker.client().server_info().max_payload.saturating_sub(HEADER_ROOM);
        let mut room = Room { proven: 0, most };
        while let Some(events) = cursor.next().await? {
            self.publish(broker, &mut room, &events, cursor).await?;
        }
        Ok(())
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

    async fn publish(
        &self,
        broker: &Context,
        room: &mut Room,
        events: &[Event],
        cursor: &mut Cursor,
    ) -> Result<()> {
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
                await_acknowledgements(&mut pending, cursor).await?;
                match self.send(broker, event, &id, payload).await?.await {
                    Err(error) if is_too_large(&error) && size <= room.most => room.most = size - 1,
                    acknowledged => {
                        acknowledged?;
                        room.proven = size;
                        cursor.mark_sent(event.seq, 1);
                        break;
                    }
                }
            }
        }
        await_acknowledgements(&mut pending, cursor).await?;
        events.last().inspect(|last| cursor.mark_sent(last.seq, 0));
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
}

async fn await_acknowledgements(
    pending: &mut Vec<(u64, PublishAckFuture)>,
    cursor: &mut Cursor,
) -> Result<()> {
    for (seq, acknowledgement) in pending.drain(..) {
        acknowledgement.await?;
        cursor.mark_sent(seq, 1);
    }
    Ok(())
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

fn is_too_large(error: &PublishError) -> bool {
    let cause = error.source().and_then(|cause| cause.downcast_ref::<jetstream::Error>());
    cause.is_some_and(|cause| cause.error_code() == ErrorCode::STREAM_MESSAGE_EXCEEDS_MAXIMUM)
}
