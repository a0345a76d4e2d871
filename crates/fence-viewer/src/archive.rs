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
use serde_json::{Map, Value, json};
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
    /// The last event, without its target.
    last: Option<Event>,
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
        let changed = changed_fields(self.last.as_ref(), event);
        let row = match changed.is_empty() {
            true => embed::json(&(step, wait, units, tail)),
            false => {
                self.last = Some(Event { target: String::new(), ..event.clone() });
                embed::json(&(step, wait, units, tail, changed))
            }
        };
        if self.rows > 0 {
            self.text.push(',');
        }
        self.text.push_str(&row);
        (self.rows, self.order, self.millis) = (self.rows + 1, order, millis);
        self.target.clone_from(&event.target);
    }
}

/// A field that the last event had and this one lacks comes back as null.
fn changed_fields(last: Option<&Event>, event: &Event) -> Map<String, Value> {
    let mut changed = Map::new();
    let mut note = |name: &str, value: Value| {
        let value = if value == false { Value::Null } else { value };
        if last.is_some() || !value.is_null() {
            changed.insert(name.into(), value);
        }
    };
    macro_rules! compare {
        ($($field:ident),+) => {
            let Event { v: _, seq: _, time: _, target: _, details: _, $($field),+ } = event;
            $(if last.is_none_or(|last| last.$field != *$field) {
                note(stringify!($field), json!($field));
            })+
        };
    }
    compare!(
        session, kind, op, result, verdict, outcome, rule, pid, ppid, exe, command, call, count,
        labels, truncated, unresolved, escaped
    );
    let before = last.and_then(|last| last.details.as_deref());
    if before != event.details.as_deref() {
        let fields =
            |details| json!(details).as_object_mut().map(std::mem::take).unwrap_or_default();
        let (old, new) = (fields(before), fields(event.details.as_deref()));
        old.keys().filter(|name| !new.contains_key(*name)).for_each(|name| note(name, Value::Null));
        let new = new.into_iter().filter(|(name, value)| old.get(name) != Some(value));
        new.for_each(|(name, value)| note(&name, value));
    }
    changed
}

#[cfg(test)]
mod tests {
    use super::*;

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
    fn the_changes_add_up_to_each_event() {
        let mut odd = Event { pid: 7, truncated: true, rule: Some("a".into()), ..read("") };
        (odd.details_mut().own, odd.details_mut().status) = (true, Some(0));
        let mut other = Event { command: Some(2), verdict: Verdict::Quiet, ..read("") };
        other.details_mut().status = Some(1);
        let (mut last, mut known) = (None, Map::new());
        for event in [&odd, &read(""), &other, &odd, &other, &other, &read("")] {
            known.extend(changed_fields(last.replace(event), event));
            known.retain(|_, value| !value.is_null());
            let mut whole = json!(event).as_object().unwrap().clone();
            whole.retain(|name, _| !["v", "seq", "time", "target"].contains(&name.as_str()));
            assert_eq!(known, whole);
        }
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
