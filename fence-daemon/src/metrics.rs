//! Prometheus metrics. No label grows with sessions, paths or pids.

use fence_model::{Event, Kind, Outcome, Time, Verdict};
use parking_lot::Mutex;
use prometheus::core::Collector;
use prometheus::process_collector::ProcessCollector;
use prometheus::{
    GaugeVec, Histogram, HistogramOpts, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts,
    Registry, TextEncoder,
};
use rustc_hash::{FxHashMap, FxHashSet};
use std::sync::Arc;

/// Pairs of policy and rule whose series start at zero. One policy cannot take them all.
const MAX_EXPECTED_PAIRS: usize = 128;
const MAX_EXPECTED_RULES_OF_A_POLICY: usize = 48;
/// Pairs with series of their own. Later ones count as [`OTHER`].
const MAX_PAIRS: usize = 384;
const MAX_LABEL_BYTES: usize = 64;
const OTHER: &str = "other";

const STAGES: [&str; 8] =
    ["ring", "kernel", "pipeline", "decode", "store", "resolver", "supervisor", OTHER];
const RINGS: [&str; 2] = ["urgent", "bulk"];
const JUDGED_KINDS: [Kind; 7] =
    [Kind::Read, Kind::Write, Kind::Exec, Kind::Connect, Kind::Listen, Kind::Dns, Kind::Syscall];
const DELAY_BUCKETS: [f64; 12] =
    [0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0, 30.0];

pub struct Metrics {
    registry: Registry,
    pairs: Mutex<Pairs>,
    violations: IntCounterVec,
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
    export: Mutex<Option<ExportProgress>>,
}

/// The lag is worked out when it is asked for, since a hung export could not report it.
pub(crate) struct ExportProgress {
    pub allowed_reads: bool,
    /// The `seq` of the newest event that may be for export.
    pub newest: u64,
    pub sent: u64,
}

#[derive(Default)]
struct Pairs {
    rules: FxHashMap<String, FxHashSet<String>>,
    count: usize,
}

impl Pairs {
    fn has(&self, policy: &str, rule: &str) -> bool {
        self.rules.get(policy).is_some_and(|rules| rules.contains(rule))
    }

    fn add(&mut self, policy: &str, rule: &str) {
        self.rules.entry(policy.to_owned()).or_default().insert(rule.to_owned());
        self.count += 1;
    }
}

fn register<C: Collector + Clone + 'static>(to: &Registry, made: prometheus::Result<C>) -> C {
    let collector = made.expect("a metric's name and labels are valid");
    to.register(Box::new(collector.clone())).expect("a metric's name is unique");
    collector
}

impl Metrics {
    pub fn new() -> Arc<Self> {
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
            pairs: Mutex::default(),
            violations: counters(
                "fence_violations_total",
                "Calls that broke a rule.",
                &["policy", "rule", "kind", "outcome"],
            ),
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
            exported: counter("fence_export_published_total", "Events that NATS acknowledged."),
            export_errors: counter("fence_export_errors_total", "Failed attempts to export."),
            export_lag: gauge("fence_export_lag_events", "Events that the export has yet to pass."),
            export: Mutex::default(),
            registry,
        };
        STAGES.iter().for_each(|stage| metrics.count_lost(stage, 0));
        RINGS.iter().for_each(|ring| metrics.set_ring_fill(ring, 0.0));
        metrics.start_at_zero(OTHER, OTHER);
        Arc::new(metrics)
    }

    /// Starts the rules' series at zero, so that the first violation shows in `increase()`.
    pub fn expect_rules<'a>(&self, policy: &str, rules: impl Iterator<Item = &'a str>) {
        let policy = policy_label(policy);
        let mut pairs = self.pairs.lock();
        for rule in rules.take(MAX_EXPECTED_RULES_OF_A_POLICY).map(shortened) {
            if pairs.count < MAX_EXPECTED_PAIRS && !pairs.has(policy, rule) {
                pairs.add(policy, rule);
                self.start_at_zero(policy, rule);
            }
        }
    }

    fn start_at_zero(&self, policy: &str, rule: &str) {
        for kind in JUDGED_KINDS {
            for outcome in Outcome::ALL {
                self.violations.with_label_values(&[policy, rule, kind.as_str(), outcome.as_str()]);
            }
        }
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

    /// Counts the events of one commit. `policy_of` names a session's policy.
    pub(crate) fn count_events<'a>(&self, events: &[Event], policy_of: impl Fn(&str) -> &'a str) {
        let mut by_kind = [0; Kind::ALL.len()];
        for event in events {
            by_kind[event.kind as usize] += 1;
            if event.kind == Kind::Lost {
                self.count_lost(&event.op, event.count);
            } else if event.is_violation() {
                self.count_violation(policy_of(&event.session), event);
            }
        }
        self.events.iter().zip(by_kind).for_each(|(counter, count)| counter.inc_by(count));
        if let Some(export) = &mut *self.export.lock() {
            let is_wanted = |e: &&Event| {
                export.allowed_reads || (e.kind, e.verdict) != (Kind::Read, Verdict::Allow)
            };
            export.newest = events.iter().rfind(is_wanted).map_or(export.newest, |last| last.seq);
        }
        if let Some(oldest) = events.iter().map(|event| event.time).min() {
            self.delay.observe(Time::now().0.saturating_sub(oldest.0).max(0) as f64 / 1e9);
        }
    }

    fn count_violation(&self, policy: &str, event: &Event) {
        let mut pair = (policy_label(policy), shortened(event.rule.as_deref().unwrap_or(OTHER)));
        let mut pairs = self.pairs.lock();
        if !pairs.has(pair.0, pair.1) {
            if pairs.count < MAX_PAIRS {
                pairs.add(pair.0, pair.1);
            } else {
                pair = (OTHER, OTHER);
            }
        }
        let labels = [pair.0, pair.1, event.kind.as_str(), event.outcome.as_str()];
        self.violations.with_label_values(&labels).inc_by(event.count);
    }

    pub(crate) fn watch_export(&self, progress: ExportProgress) {
        *self.export.lock() = Some(progress);
    }

    pub(crate) fn set_export_sent(&self, seq: u64) {
        self.export.lock().iter_mut().for_each(|export| export.sent = seq);
    }

    /// Everything, in Prometheus's text format.
    pub fn render(&self) -> anyhow::Result<String> {
        if let Some(export) = &*self.export.lock() {
            self.export_lag.set(export.newest.saturating_sub(export.sent) as i64);
        }
        Ok(TextEncoder::new().encode_to_string(&self.registry.gather())?)
    }
}

/// A policy file is known by its name alone, since its folder is often a temporary one.
fn policy_label(policy: &str) -> &str {
    let name = policy.rsplit('/').next().unwrap_or(policy);
    shortened(name.strip_suffix(".toml").unwrap_or(name))
}

fn shortened(label: &str) -> &str {
    &label[..label.floor_char_boundary(MAX_LABEL_BYTES)]
}
