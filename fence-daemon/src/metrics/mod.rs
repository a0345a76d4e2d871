//! Prometheus metrics. The number of series is bounded, whatever the sessions do.

mod bounds;
mod exports;
mod family;
mod findings;
mod sessions;

use crate::config::MetricsConfig;
use family::OTHER;
use fence_model::{Event, Kind, Session, Time};
use findings::Findings;
use parking_lot::Mutex;
use prometheus::core::Collector;
use prometheus::process_collector::ProcessCollector;
use prometheus::{
    GaugeVec, Histogram, HistogramOpts, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts,
    Registry, TextEncoder,
};
use std::sync::Arc;

const STAGES: [&str; 9] =
    ["ring", "kernel", "pipeline", "decode", "store", "resolver", "gateway", "supervisor", OTHER];
const RINGS: [&str; 2] = ["urgent", "bulk"];
const DELAY_BUCKETS: [f64; 12] =
    [0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0, 30.0];

pub struct Metrics {
    registry: Registry,
    findings: Mutex<Findings>,
    /// By the kind's place in [`Kind::ALL`].
    events: Vec<IntCounter>,
    lost: IntCounterVec,
    sessions_active: IntGauge,
    ring_fill: GaugeVec,
    table_fill: GaugeVec,
    delay: Histogram,
    pub(crate) pipeline_healthy: IntGauge,
    pub(crate) sessions_stalled: IntGauge,
    pub(crate) sessions_started: IntCounter,
    pub(crate) expired: IntCounter,
    pub(crate) kernel_misses: IntCounter,
    pub(crate) store_size: IntGauge,
    pub(crate) store_healthy: IntGauge,
    pub(crate) subscribers: IntGauge,
    pub(crate) exported: IntCounter,
    pub(crate) export_errors: IntCounter,
    export_lag: IntGauge,
    pub(crate) exports: exports::Exports,
}

fn register<C: Collector + Clone + 'static>(to: &Registry, made: prometheus::Result<C>) -> C {
    let collector = made.expect("a metric's name and labels are valid");
    to.register(Box::new(collector.clone())).expect("a metric's name is unique");
    collector
}

impl Metrics {
    pub fn new() -> Arc<Self> {
        Self::with_config(&MetricsConfig::default(), None)
    }

    /// `page` is the address of the live page, for links to sessions.
    pub fn with_config(config: &MetricsConfig, page: Option<String>) -> Arc<Self> {
        let registry = Registry::new();
        let counter = |name, help| register(&registry, IntCounter::new(name, help));
        let gauge = |name, help| register(&registry, IntGauge::new(name, help));
        let counters = |name, help, labels: &[&str]| {
            register(&registry, IntCounterVec::new(Opts::new(name, help), labels))
        };

        registry.register(Box::new(ProcessCollector::for_self())).expect("registered once");
        let build = Opts::new("fence_build_info", "The daemon's version. Always 1.");
        register(&registry, IntGaugeVec::new(build, &["version"]))
            .with_label_values(&[env!("CARGO_PKG_VERSION")])
            .set(1);
        let events = counters("fence_events_total", "Events recorded.", &["kind"]);
        let fill = Opts::new("fence_ring_fill_ratio", "How full each kernel ring is, from 0 to 1.");
        let tables =
            Opts::new("fence_table_fill_ratio", "How full each kernel table is, from 0 to 1.");
        let delay = HistogramOpts::new(
            "fence_event_delay_seconds",
            "Time from the kernel to the store, for the oldest event of each commit.",
        );
        let metrics = Self {
            findings: Mutex::new(Findings::new(config, page)),
            events: Kind::ALL
                .iter()
                .map(|kind| events.with_label_values(&[kind.as_str()]))
                .collect(),
            lost: counters("fence_events_lost_total", "Events lost, by where.", &["stage"]),
            sessions_active: gauge("fence_sessions_active", "Sessions that have not ended."),
            ring_fill: register(&registry, GaugeVec::new(fill, &["ring"])),
            table_fill: register(&registry, GaugeVec::new(tables, &["table"])),
            pipeline_healthy: gauge(
                "fence_pipeline_healthy",
                "1 if events are moving, 0 if stuck.",
            ),
            sessions_stalled: gauge("fence_sessions_stalled", "Sessions with a hung file system."),
            delay: register(&registry, Histogram::with_opts(delay.buckets(DELAY_BUCKETS.into()))),
            sessions_started: counter("fence_sessions_started_total", "Sessions started."),
            expired: counter("fence_events_expired_total", "Stored events dropped by retention."),
            kernel_misses: counter(
                "fence_kernel_misses_total",
                "Events of any task for which the kernel skipped the programs.",
            ),
            store_size: gauge("fence_store_size_bytes", "The size of the store's files."),
            store_healthy: gauge("fence_store_healthy", "1 if events are being stored, else 0."),
            subscribers: gauge("fence_stream_subscribers", "Open event streams and exports."),
            exported: counter(
                "fence_export_published_total",
                "Events that an export's receiver acknowledged.",
            ),
            export_errors: counter("fence_export_errors_total", "Failed attempts to export."),
            export_lag: gauge(
                "fence_export_lag_events",
                "Events that the slowest export has yet to pass.",
            ),
            exports: exports::Exports::default(),
            registry,
        };
        STAGES.iter().for_each(|stage| metrics.count_lost(stage, 0));
        RINGS.iter().for_each(|ring| metrics.set_ring_fill(ring, 0.0));
        Arc::new(metrics)
    }

    /// Starts the rules' series at zero, so that the first violation shows in `increase()`.
    pub fn expect_rules<'a>(&self, policy: &str, rules: impl Iterator<Item = &'a str>) {
        self.findings.lock().expect_rules(policy, rules);
    }

    /// Call it once.
    pub(crate) fn describe_kernel(&self, tracepoints: &str, bpf_lsm: &str) {
        let about = Opts::new("fence_kernel_info", "How the programs are attached. Always 1.");
        register(&self.registry, IntGaugeVec::new(about, &["tracepoints", "bpf_lsm"]))
            .with_label_values(&[tracepoints, bpf_lsm])
            .set(1);
    }

    pub fn set_sessions_active(&self, count: usize) {
        self.sessions_active.set(count as i64);
    }

    pub fn set_ring_fill(&self, ring: &str, ratio: f64) {
        if RINGS.contains(&ring) {
            self.ring_fill.with_label_values(&[ring]).set(ratio);
        }
    }

    pub(crate) fn set_table_fill(&self, table: &'static str, ratio: f64) {
        self.table_fill.with_label_values(&[table]).set(ratio);
    }

    pub fn count_lost(&self, stage: &str, count: u64) {
        let stage = if STAGES.contains(&stage) { stage } else { OTHER };
        self.lost.with_label_values(&[stage]).inc_by(count);
    }

    /// For events that never reached the store, and so no commit.
    pub(crate) fn count_unstored(&self, count: u64) {
        if count > 0 {
            self.count_lost("store", count);
            self.findings.lock().count_unstored(count, Time::now());
        }
    }

    /// Counts one commit, whose last event is `seq`. `policy_of` names a session's policy.
    pub(crate) fn count_commit<'a>(
        &self,
        changed: &[&Session],
        events: &[Event],
        seq: u64,
        policy_of: impl Fn(&str) -> &'a str,
    ) {
        let mut by_kind = [0; Kind::ALL.len()];
        for event in events {
            by_kind[event.kind as usize] += 1;
            if event.kind == Kind::Lost {
                self.count_lost(&event.op, event.count);
            }
        }
        self.events.iter().zip(by_kind).for_each(|(counter, count)| counter.inc_by(count));
        self.count_findings(changed, events, seq, true, policy_of);
        self.exports.note_events(events);
        if let Some(oldest) = events.iter().map(|event| event.time).min() {
            self.delay.observe(Time::now().0.saturating_sub(oldest.0).max(0) as f64 / 1e9);
        }
    }

    /// `are_new` is false for what the last daemon stored after it had saved its totals.
    pub(crate) fn count_findings<'a>(
        &self,
        changed: &[&Session],
        events: &[Event],
        seq: u64,
        are_new: bool,
        policy_of: impl Fn(&str) -> &'a str,
    ) {
        let (mut findings, now) = (self.findings.lock(), Time::now());
        changed.iter().for_each(|session| findings.update(session, now));
        for event in events.iter().filter(|event| crate::store::is_notable(event)) {
            findings.count(event, policy_of(&event.session), are_new, now);
        }
        findings.close(changed.iter().copied(), seq);
    }

    /// The series that last across restarts.
    pub(crate) fn save_totals(&self) -> serde_json::Result<Vec<u8>> {
        let mut findings = self.findings.lock();
        findings.expire(Time::now());
        findings.save()
    }

    /// Gives the `seq` up to which they count, unless they cannot be used.
    pub(crate) fn restore_totals(&self, saved: &[u8]) -> Option<u64> {
        self.findings.lock().restore(saved)
    }

    /// Everything, in Prometheus's text format.
    pub fn render(&self) -> anyhow::Result<String> {
        self.export_lag
            .set(self.exports.states().iter().map(|it| it.lag).max().unwrap_or(0) as i64);
        let now = Time::now();
        let findings = {
            let mut findings = self.findings.lock();
            findings.expire(now);
            // The journal must not wait while the series are spelt out.
            findings.shown()
        };
        let mut families = findings.collect(now)?;
        for family in &mut families {
            family.mut_metric().sort_by_cached_key(|series| {
                series.get_label().iter().map(|it| it.value().to_owned()).collect::<Vec<_>>()
            });
        }
        families.extend(self.registry.gather());
        families.sort_by(|one, other| one.name().cmp(other.name()));
        Ok(TextEncoder::new().encode_to_string(&families)?)
    }
}
