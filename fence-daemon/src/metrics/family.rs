//! Series that come and go. They are kept as plain data, and become Prometheus's at each scrape.

use fence_model::Time;
use prometheus::core::Collector;
use prometheus::proto::MetricFamily;
use prometheus::{CounterVec, GaugeVec, Opts};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// The values of the chosen session labels, in the config's order.
pub type Tags = Vec<String>;

pub const OTHER: &str = "other";
/// Of one family. Any more have `other` for each tag.
const MAX_TAGGED_SERIES: usize = 2048;

pub struct Family {
    pub name: &'static str,
    pub help: &'static str,
    /// Those before the tags.
    pub labels: &'static [&'static str],
}

impl Family {
    /// `more` are the names of the labels after its own.
    pub fn collect<'a>(
        &self,
        more: &[String],
        series: impl Iterator<Item = (Vec<&'a str>, f64)>,
    ) -> prometheus::Result<Vec<MetricFamily>> {
        let names: Vec<_> =
            self.labels.iter().copied().chain(more.iter().map(|it| &**it)).collect();
        let about = Opts::new(self.name, self.help);
        let mut families = if self.name.ends_with("_total") {
            let all = CounterVec::new(about, &names)?;
            series.for_each(|(labels, value)| all.with_label_values(&labels).inc_by(value));
            all.collect()
        } else {
            let all = GaugeVec::new(about, &names)?;
            series.for_each(|(labels, value)| all.with_label_values(&labels).set(value));
            all.collect()
        };
        families.retain(|family| !family.get_metric().is_empty());
        Ok(families)
    }
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Key {
    pub labels: Vec<String>,
    pub tags: Tags,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Count {
    pub value: u64,
    pub since: Time,
    pub changed: Time,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(from = "Vec<(Key, Count)>", into = "Vec<(Key, Count)>")]
pub struct Counters {
    series: BTreeMap<Key, Count>,
    tagged: usize,
}

impl Counters {
    pub fn add(&mut self, labels: &[&str], tags: &Tags, amount: u64, now: Time) {
        self.add_dated(labels, tags, amount, now, now);
    }

    /// A series is dated by the first thing that it counts, so that counting that again after a crash
    /// gives the same series.
    pub fn add_dated(&mut self, labels: &[&str], tags: &Tags, amount: u64, at: Time, now: Time) {
        let mut key =
            Key { labels: labels.iter().map(|&it| it.into()).collect(), tags: tags.clone() };
        if key.is_tagged() && !self.series.contains_key(&key) {
            // A series at zero is not worth the place of one that counts something.
            if self.tagged < if amount == 0 { MAX_TAGGED_SERIES / 2 } else { MAX_TAGGED_SERIES } {
                self.tagged += 1;
            } else if amount == 0 {
                return;
            } else {
                key.tags.fill(OTHER.into());
            }
        }
        let count = self.series.entry(key).or_insert(Count { value: 0, since: now, changed: now });
        if count.value == 0 && amount > 0 {
            count.since = at;
        }
        (count.value, count.changed) = (count.value + amount, now);
    }

    pub fn retain(&mut self, mut keeps: impl FnMut(&Key, &Count) -> bool) {
        self.series.retain(|key, count| keeps(key, count));
        self.tagged = self.series.keys().filter(|key| key.is_tagged()).count();
    }

    pub fn collect(
        &self,
        family: &Family,
        tag_names: &[String],
    ) -> prometheus::Result<Vec<MetricFamily>> {
        family.collect(
            tag_names,
            self.series.iter().map(|(key, count)| (key.values(), count.value as f64)),
        )
    }

    /// With one more label, `since`, so that a series which starts again is another.
    pub fn collect_dated(
        &self,
        family: &Family,
        tag_names: &[String],
    ) -> prometheus::Result<Vec<MetricFamily>> {
        let dates: Vec<_> =
            self.series.values().map(|it| (it.since.0 / 1_000_000).to_string()).collect();
        let series = self.series.iter().zip(&dates);
        let series = series.map(|((key, count), since)| {
            ([key.values(), vec![since]].concat(), count.value as f64)
        });
        family.collect(&[tag_names, &["since".into()]].concat(), series)
    }
}

impl Key {
    fn is_tagged(&self) -> bool {
        self.tags.iter().any(|tag| !tag.is_empty()) && self.tags.iter().any(|tag| tag != OTHER)
    }

    fn values(&self) -> Vec<&str> {
        self.labels.iter().chain(&self.tags).map(|it| &**it).collect()
    }
}

impl From<Vec<(Key, Count)>> for Counters {
    fn from(series: Vec<(Key, Count)>) -> Self {
        let tagged = series.iter().filter(|(key, _)| key.is_tagged()).count();
        Self { series: series.into_iter().collect(), tagged }
    }
}

impl From<Counters> for Vec<(Key, Count)> {
    fn from(counters: Counters) -> Self {
        counters.series.into_iter().collect()
    }
}
