//! The stored form of a batch of one session's events.
//!
//! A version byte, the unpacked length, an LZ4 block, and a CRC-32 of all that. Inside, an event is
//! a set of flags and what differs from the event before it. Numbers are LEB128; words that recur
//! are sent once.

use anyhow::{Context, Result, ensure};
use fence_model::{Event, Kind, Labels, Outcome, Time, Verdict};
use rustc_hash::FxHashMap;
use std::sync::Arc;

const VERSION: u8 = 1;
/// LZ4 cannot pack tighter than this, so a greater stated length is damage.
const MAX_RATIO: usize = 256;

const CALL: u64 = 1 << 0;
const PROCESS: u64 = 1 << 1;
const COUNT: u64 = 1 << 2;
const DETAILS: u64 = 1 << 3;
const LABELS: u64 = 1 << 4;
const TRUNCATED: u64 = 1 << 5;
const UNRESOLVED: u64 = 1 << 6;
const ESCAPED: u64 = 1 << 7;

/// `events` are of one session, in the order of their `seq`.
pub fn encode(events: &[&Event]) -> Result<Vec<u8>> {
    let mut out = Encoder { bytes: Vec::with_capacity(events.len() * 48), ..Encoder::default() };
    let start = Event::default();
    let mut last = &start;
    for &event in events {
        out.event(event, last)?;
        last = event;
    }
    let mut packed = vec![VERSION];
    packed.extend(lz4_flex::block::compress_prepend_size(&out.bytes));
    packed.extend(checksum(&packed));
    Ok(packed)
}

/// SQLite checks only its own structure, and a changed byte here would alter many events.
fn checksum(bytes: &[u8]) -> [u8; 4] {
    let mut crc = flate2::Crc::new();
    crc.update(bytes);
    crc.sum().to_le_bytes()
}

/// Passes on each event in turn. It is lent, so that one which is not wanted costs no allocation.
pub fn decode(packed: &[u8], session: Arc<str>, mut each: impl FnMut(&Event)) -> Result<()> {
    let (packed, sum) = packed.split_last_chunk().context("it is cut short")?;
    let (&[version, a, b, c, d], block) = packed.split_first_chunk().context("it is cut short")?;
    ensure!(version == VERSION, "its format, {version}, is unknown");
    ensure!(*sum == checksum(packed), "its checksum is wrong");
    let length = u32::from_le_bytes([a, b, c, d]) as usize;
    ensure!(length <= block.len() * MAX_RATIO, "its length is impossible");
    let bytes = lz4_flex::block::decompress(block, length)?;
    let mut from = Decoder { bytes: &bytes, words: Vec::new() };
    let mut event = Event { session, ..Event::default() };
    while !from.bytes.is_empty() {
        from.advance(&mut event)?;
        each(&event);
    }
    Ok(())
}

#[derive(Default)]
struct Encoder<'a> {
    bytes: Vec<u8>,
    words: FxHashMap<&'a str, u64>,
}

impl<'a> Encoder<'a> {
    fn event(&mut self, event: &'a Event, last: &Event) -> Result<()> {
        let call = |e: &Event| (e.kind, e.verdict, e.outcome);
        let process = |e: &Event| (e.pid, e.ppid, e.command, e.call);
        let new_call = call(event) != call(last)
            || (&event.op, &event.result, &event.rule) != (&last.op, &last.result, &last.rule);
        let new_process = process(event) != process(last) || event.exe != last.exe;
        let flag = |is_set: bool, bit: u64| if is_set { bit } else { 0 };
        let flags = flag(new_call, CALL)
            | flag(new_process, PROCESS)
            | flag(event.count != 1, COUNT)
            | flag(event.details.is_some(), DETAILS)
            | flag(event.labels != last.labels, LABELS)
            | flag(event.truncated, TRUNCATED)
            | flag(event.unresolved, UNRESOLVED)
            | flag(event.escaped, ESCAPED);
        self.number(flags);
        self.number(event.seq.wrapping_sub(last.seq));
        let step = event.time.0.wrapping_sub(last.time.0);
        self.number(((step << 1) ^ (step >> 63)) as u64);
        let shared = shared_prefix(&event.target, &last.target);
        self.number(shared as u64);
        self.text(&event.target.as_bytes()[shared..]);
        if new_call {
            self.bytes.extend([event.kind as u8, event.verdict as u8, event.outcome as u8]);
            self.word(&event.op);
            self.word(&event.result);
            self.number(event.rule.is_some().into());
            event.rule.iter().for_each(|rule| self.word(rule));
        }
        if new_process {
            self.number(event.pid.into());
            self.number(event.ppid.into());
            self.number(event.command.map_or(0, |number| u64::from(number) + 1));
            self.number(event.call.map_or(0, |number| u64::from(number) + 1));
            self.word(&event.exe);
        }
        if flags & COUNT != 0 {
            self.number(event.count);
        }
        if flags & DETAILS != 0 {
            self.text(&serde_json::to_vec(&event.details)?);
        }
        if flags & LABELS != 0 {
            self.text(&serde_json::to_vec(&event.labels)?);
        }
        Ok(())
    }

    fn number(&mut self, mut number: u64) {
        while number >= 0x80 {
            self.bytes.push(number as u8 | 0x80);
            number >>= 7;
        }
        self.bytes.push(number as u8);
    }

    fn text(&mut self, text: &[u8]) {
        self.number(text.len() as u64);
        self.bytes.extend_from_slice(text);
    }

    /// The word's number, followed by its text the first time.
    fn word(&mut self, word: &'a str) {
        let next = self.words.len() as u64;
        let number = *self.words.entry(word).or_insert(next);
        self.number(number);
        if number == next {
            self.text(word.as_bytes());
        }
    }
}

fn shared_prefix(text: &str, other: &str) -> usize {
    text.floor_char_boundary(text.bytes().zip(other.bytes()).take_while(|(a, b)| a == b).count())
}

struct Decoder<'a> {
    bytes: &'a [u8],
    words: Vec<Arc<str>>,
}

impl<'a> Decoder<'a> {
    /// Turns one event into the next.
    fn advance(&mut self, event: &mut Event) -> Result<()> {
        let flags = self.number()?;
        event.seq = event.seq.wrapping_add(self.number()?);
        let step = self.number()?;
        event.time = Time(event.time.0.wrapping_add((step >> 1) as i64 ^ -((step & 1) as i64)));
        let shared = self.number()?.try_into()?;
        ensure!(event.target.is_char_boundary(shared), "a target shares more than there is");
        event.target.truncate(shared);
        event.target.push_str(self.text()?);
        if flags & CALL != 0 {
            event.kind = self.one_of(Kind::ALL)?;
            event.verdict = self.one_of(Verdict::ALL)?;
            event.outcome = self.one_of(Outcome::ALL)?;
            event.op = self.word()?.to_string().into();
            event.result = self.word()?.to_string().into();
            event.rule = if self.number()? != 0 { Some(self.word()?) } else { None };
        }
        if flags & PROCESS != 0 {
            event.pid = self.number()?.try_into()?;
            event.ppid = self.number()?.try_into()?;
            event.command = self.number()?.checked_sub(1).map(u32::try_from).transpose()?;
            event.call = self.number()?.checked_sub(1).map(u32::try_from).transpose()?;
            event.exe = self.word()?;
        }
        event.count = if flags & COUNT != 0 { self.number()? } else { 1 };
        event.details =
            if flags & DETAILS != 0 { serde_json::from_str(self.text()?)? } else { None };
        if flags & LABELS != 0 {
            event.labels = serde_json::from_str::<Option<Labels>>(self.text()?)?.map(Arc::new);
        }
        event.truncated = flags & TRUNCATED != 0;
        event.unresolved = flags & UNRESOLVED != 0;
        event.escaped = flags & ESCAPED != 0;
        Ok(())
    }

    fn number(&mut self) -> Result<u64> {
        let mut number = 0;
        for shift in (0..64).step_by(7) {
            let byte = *self.bytes.split_off_first().context("a number is cut short")?;
            number |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(number);
            }
        }
        anyhow::bail!("a number is too long")
    }

    fn one_of<T: Copy>(&mut self, all: &[T]) -> Result<T> {
        all.get(usize::try_from(self.number()?)?).copied().context("a code is unknown")
    }

    fn text(&mut self) -> Result<&'a str> {
        let length: usize = self.number()?.try_into()?;
        Ok(str::from_utf8(self.bytes.split_off(..length).context("a text is cut short")?)?)
    }

    fn word(&mut self) -> Result<Arc<str>> {
        let number: usize = self.number()?.try_into()?;
        if number == self.words.len() {
            let word = self.text()?.into();
            self.words.push(word);
        }
        self.words.get(number).cloned().context("a word is unknown")
    }
}
