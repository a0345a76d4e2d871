//! The events that a report carries for searching, packed to fit a size. `assets/archive.js` reads them.
//!
//! Events are kept in three tiers, so that when not all fit, reads give way first and violations
//! last. A tier is a list of chunks, and a chunk a JSON array of rows. A row says how an event
//! differs from the one before it:
//!
//! ```text
//! [step in order, step in milliseconds, UTF-16 units shared with the last target, rest of the target, {changed fields}?]
//! ```
//!
//! Full chunks are strings, gzipped and in base64; the last one of each tier stays as it is.

use super::embed;
use base64::prelude::{BASE64_STANDARD, Engine};
use fence_model::{Event, Kind, Verdict};
use flate2::{Compression, write::GzEncoder};
use serde_json::{Map, Value};
use std::io::Write;

const CHUNK_BYTES: usize = 128 * 1024;
/// Of gzip. Higher ones take twice the time, and gain little.
const LEVEL: u32 = 3;

pub struct Archive {
    /// From the most worth keeping to the least.
    tiers: [Tier; 3],
    max_bytes: usize,
    added: u64,
}

impl Archive {
    pub fn new(max_bytes: usize) -> Self {
        Self { tiers: Default::default(), max_bytes, added: 0 }
    }

    pub fn add(&mut self, event: &Event) {
        let tier = match event.kind {
            _ if event.is_violation() || event.unresolved => 0,
            Kind::Lost | Kind::Session => 0,
            Kind::Read if event.verdict == Verdict::Allow => 2,
            _ => 1,
        };
        self.added += 1;
        self.tiers[tier].add(self.added, event);
        if self.bytes() > self.max_bytes {
            self.shrink_to(self.max_bytes);
        }
    }

    /// JSON for embedding, of little more than `max_bytes`.
    pub fn finish(mut self, max_bytes: usize) -> String {
        self.shrink_to(max_bytes);
        format!("[{}]", self.tiers.map(Tier::finish).join(","))
    }

    fn bytes(&self) -> usize {
        self.tiers.iter().map(Tier::bytes).sum()
    }

    fn shrink_to(&mut self, max_bytes: usize) {
        while self.bytes() > max_bytes {
            let mut least_first = self.tiers.iter_mut().rev();
            least_first.find(|tier| tier.bytes() > 0).expect("some tier holds the bytes").cut();
        }
    }
}

#[derive(Default)]
struct Tier {
    /// Each packed chunk, as a JSON string, with its number of rows.
    packed: Vec<(String, u64)>,
    packed_bytes: usize,
    open: Chunk,
    /// Once there are any, later events are left out too: what is kept is the start, unbroken.
    left_out: u64,
}

impl Tier {
    fn add(&mut self, order: u64, event: &Event) {
        if self.left_out > 0 {
            self.left_out += 1;
            return;
        }
        self.open.add(order, event);
        if self.open.text.len() >= CHUNK_BYTES {
            let full = std::mem::take(&mut self.open);
            let packed = pack(&format!("[{}]", full.text));
            self.packed_bytes += packed.len();
            self.packed.push((packed, full.rows));
        }
    }

    fn bytes(&self) -> usize {
        self.packed_bytes + self.open.text.len()
    }

    /// Drops the last chunk.
    fn cut(&mut self) {
        if self.open.rows > 0 {
            self.left_out += std::mem::take(&mut self.open).rows;
        } else if let Some((packed, rows)) = self.packed.pop() {
            self.packed_bytes -= packed.len();
            self.left_out += rows;
        }
    }

    fn finish(self) -> String {
        let packed: String = self.packed.iter().flat_map(|(text, _)| [text, ","]).collect();
        format!(r#"{{"left_out":{},"chunks":[{packed}[{}]]}}"#, self.left_out, self.open.text)
    }
}

fn pack(json: &str) -> String {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::new(LEVEL));
    let packed = encoder.write_all(json.as_bytes()).and_then(|()| encoder.finish());
    format!("\"{}\"", BASE64_STANDARD.encode(packed.expect("writing to memory does not fail")))
}

#[derive(Default)]
struct Chunk {
    /// Rows with commas between them.
    text: String,
    rows: u64,
    order: u64,
    millis: i64,
    target: String,
    /// The last event without its order, time and target, and the same as JSON.
    rest: Option<Event>,
    fields: Map<String, Value>,
}

impl Chunk {
    fn add(&mut self, order: u64, event: &Event) {
        let millis = event.time.0.div_euclid(1_000_000);
        let shared =
            event.target.bytes().zip(self.target.bytes()).take_while(|(new, old)| new == old);
        let bytes = event.target.floor_char_boundary(shared.count());
        let start = &event.target[..bytes];
        let units = if start.is_ascii() { bytes } else { start.encode_utf16().count() };
        let (step, wait, tail) = (order - self.order, millis - self.millis, &event.target[bytes..]);
        let row = match self.changed_fields(event) {
            Some(changed) => embed::json(&(step, wait, units, tail, changed)),
            None => embed::json(&(step, wait, units, tail)),
        };
        if self.rows > 0 {
            self.text.push(',');
        }
        self.text.push_str(&row);
        (self.rows, self.order, self.millis) = (self.rows + 1, order, millis);
        self.target.clone_from(&event.target);
    }

    /// A field that the last event had and this one lacks comes back as null.
    fn changed_fields(&mut self, event: &Event) -> Option<Map<String, Value>> {
        if self.rest.as_ref().is_some_and(|last| is_alike(last, event)) {
            return None;
        }
        let rest =
            Event { seq: 0, time: Default::default(), target: String::new(), ..event.clone() };
        let Ok(Value::Object(mut fields)) = serde_json::to_value(&rest) else {
            unreachable!("an event is a JSON object")
        };
        fields.retain(|name, _| !["v", "seq", "time", "target"].contains(&name.as_str()));
        let gone = self.fields.keys().filter(|name| !fields.contains_key(*name));
        let new = fields.iter().filter(|(name, value)| self.fields.get(*name) != Some(value));
        let changed = gone
            .map(|name| (name.clone(), Value::Null))
            .chain(new.map(|(name, value)| (name.clone(), value.clone())))
            .collect();
        (self.rest, self.fields) = (Some(rest), fields);
        Some(changed)
    }
}

/// But for their order, time and target.
fn is_alike(a: &Event, b: &Event) -> bool {
    macro_rules! same {
        ($($field:ident),+) => {{
            let Event { seq: _, time: _, target: _, $($field),+ } = a;
            $(*$field == b.$field)&&+
        }};
    }
    same!(
        pid, kind, op, result, verdict, outcome, rule, ppid, exe, command, call, count, labels,
        truncated, unresolved, escaped, details, session, v
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    fn read(target: &str) -> Event {
        Event { target: target.into(), ..Event::default() }
    }

    fn tiers(archive: Archive, max_bytes: usize) -> Value {
        serde_json::from_str(&archive.finish(max_bytes)).unwrap()
    }

    #[test]
    fn a_row_holds_only_what_changed() {
        let mut archive = Archive::new(usize::MAX);
        archive.add(&Event { command: Some(1), ..read("/\u{1f600}/a") });
        archive.add(&read("/\u{1f600}/b"));
        archive.add(&read("/\u{1f600}/bc"));
        let rows = &tiers(archive, usize::MAX)[2]["chunks"][0];
        assert_eq!(rows[1], json!([1, 0, 4, "b", { "command": null }]));
        assert_eq!(rows[2], json!([1, 0, 5, "c"]));
    }

    #[test]
    fn reads_give_way_to_a_late_violation_and_are_counted() {
        let mut archive = Archive::new(2000);
        (0..500).for_each(|number| archive.add(&read(&format!("/{number}"))));
        archive.add(&Event { verdict: Verdict::Violation, ..read("/secret") });
        let tiers = tiers(archive, 2000);
        assert_eq!(tiers[0]["chunks"][0][0][3], "/secret");
        assert_eq!((&tiers[0]["left_out"], &tiers[2]["left_out"]), (&json!(0), &json!(500)));
    }
}
