//! Sending the record off the machine, at least once, from a bookmark in the journal.

mod context;
mod cursor;
mod cut;
mod fields;
pub(crate) mod journald;
mod nats;
mod otlp;

pub use fence_nats::read_fleet;
pub(crate) use otlp::Otlp;

use crate::config::NatsConfig;
use crate::journal::Journal;
use crate::metrics::Metrics;
use std::sync::Arc;

/// Publishes to NATS until `shutdown`, then for at most five seconds more to send what is waiting.
/// It counts as an export from this call on.
pub fn run<F: Future>(
    config: NatsConfig,
    journal: Arc<Journal>,
    metrics: Arc<Metrics>,
    shutdown: F,
) -> impl Future<Output = ()> + use<F> {
    cursor::run(nats::Nats::new(config), journal, metrics, shutdown)
}

/// As [`run`].
pub(crate) fn run_otlp<F: Future>(
    otlp: Otlp,
    journal: Arc<Journal>,
    metrics: Arc<Metrics>,
    shutdown: F,
) -> impl Future<Output = ()> + use<F> {
    cursor::run(otlp, journal, metrics, shutdown)
}
