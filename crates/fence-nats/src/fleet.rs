//! Reading what every daemon has published.

use crate::config::NatsConfig;
use crate::connection::{HOST_HEADER, connect, shown, token, until_lost};
use anyhow::{Context, Result};
use async_nats::jetstream::consumer::{DeliverPolicy, pull::OrderedConfig};
use async_nats::jetstream::{self, Message};
use fence_model::Event;
use fence_model::Query;
use futures_util::StreamExt;
use std::time::Duration;

/// Without `follow`, a broker that sends nothing for this long has failed.
const QUIET_TIME: Duration = Duration::from_secs(30);
const RECONNECT_PAUSE: Duration = Duration::from_millis(250);

/// Passes on each match with its host, in the order that the broker received them. Returns the
/// number of messages that were not events. With `follow`, it outlasts the broker's restarts.
pub async fn read_fleet(
    config: &NatsConfig,
    query: &Query,
    follow: bool,
    each: impl FnMut(&str, Event) -> Result<()>,
) -> Result<u64> {
    let mut reader =
        FleetReader { config, query, follow, each, place: None, is_open: false, not_events: 0 };
    loop {
        let read = async {
            let (client, lost) = connect(config).await?;
            until_lost(lost, reader.read(jetstream::new(client))).await
        };
        match read.await {
            Ok(passed_on) => return passed_on.map(|()| reader.not_events),
            Err(error) if !follow || reader.place.is_none() => return Err(error),
            Err(error) if std::mem::take(&mut reader.is_open) => {
                eprintln!("fence: waiting for NATS at {}: {error:#}", shown(config));
            }
            Err(_) => {}
        }
        tokio::time::sleep(RECONNECT_PAUSE).await;
    }
}

struct FleetReader<'a, F> {
    config: &'a NatsConfig,
    query: &'a Query,
    follow: bool,
    each: F,
    /// When the stream was made, and the number of its last message that was read.
    place: Option<(i128, u64)>,
    is_open: bool,
    not_events: u64,
}

impl<F: FnMut(&str, Event) -> Result<()>> FleetReader<'_, F> {
    /// The outer error is the broker's, and the inner one is from `each`.
    async fn read(&mut self, broker: jetstream::Context) -> Result<Result<()>> {
        let NatsConfig { stream: name, subject, .. } = self.config;
        let stream = broker.get_stream(name).await.with_context(|| {
            let place = format!("the stream {name} at {}", shown(self.config));
            format!("cannot open {place}, which the first daemon to publish makes")
        })?;
        // A stream that was made anew numbers its messages anew.
        let made = stream.cached_info().created.unix_timestamp_nanos();
        let last = self.place.filter(|place| place.0 == made).map_or(0, |place| place.1);
        let session = self.query.session.as_deref().map_or("*".into(), token);
        let verdict = self.query.verdict.map_or("*", |verdict| verdict.as_str());
        let wanted = OrderedConfig {
            filter_subject: format!("{subject}.*.{session}.{verdict}"),
            deliver_policy: DeliverPolicy::ByStartSequence { start_sequence: last + 1 },
            ..OrderedConfig::default()
        };
        let consumer = stream.create_consumer(wanted).await.context("cannot read the stream")?;
        let mut waiting = consumer.cached_info().num_pending;
        let mut messages = consumer.messages().await.context("cannot read the stream")?;
        (self.place, self.is_open) = (Some((made, last)), true);
        while self.follow || waiting > 0 {
            let next = match self.follow {
                true => messages.next().await,
                false => (tokio::time::timeout(QUIET_TIME, messages.next()).await)
                    .context("NATS stopped answering before the end of the stream")?,
            };
            let message = next.context("NATS closed the stream")??;
            let info = message.info().map_err(anyhow::Error::from_boxed)?;
            waiting = waiting.saturating_sub(1).min(info.pending);
            self.place = Some((made, info.stream_sequence));
            if let Err(error) = self.pass_on(&message) {
                return Ok(Err(error));
            }
        }
        Ok(Ok(()))
    }

    fn pass_on(&mut self, message: &Message) -> Result<()> {
        let host = message.headers.as_ref().and_then(|headers| headers.get(HOST_HEADER));
        match serde_json::from_slice(&message.payload) {
            Ok(event) if self.query.matches(&event) => {
                (self.each)(host.map_or("-", |host| host.as_str()), event)?;
            }
            Ok(_) => {}
            Err(_) => self.not_events += 1,
        }
        Ok(())
    }
}
