//! The two ends of an output that may be too long to keep.

use std::collections::VecDeque;

#[derive(Clone, Debug, Default)]
pub struct Excerpt {
    /// How much is kept from each end.
    half: usize,
    head: Vec<u8>,
    tail: VecDeque<u8>,
    omitted: u64,
}

/// An excerpt as text, with a line in place of what is left out.
pub struct Text {
    pub text: String,
    pub omitted: u64,
    /// Some of it was not UTF-8.
    pub is_lossy: bool,
}

impl Excerpt {
    /// One that keeps this many bytes in all.
    pub fn new(limit: usize) -> Self {
        Self { half: limit / 2, ..Self::default() }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        let (head, rest) = bytes.split_at(bytes.len().min(self.half - self.head.len()));
        self.head.extend(head);
        self.tail.extend(rest);
        self.omitted += self.tail.drain(..self.tail.len().saturating_sub(self.half)).len() as u64;
    }

    /// Counts bytes of the middle that were never read.
    pub fn skip(&mut self, bytes: u64) {
        self.omitted += bytes;
    }

    pub fn omitted(&self) -> u64 {
        self.omitted
    }

    /// The same output, with at most this many bytes kept.
    pub fn shortened(&self, limit: usize) -> Self {
        let mut short = Self::new(limit.min(2 * self.half));
        let (front, back) = self.tail.as_slices();
        [&self.head[..], front, back].into_iter().for_each(|part| short.push(part));
        short.skip(self.omitted);
        short
    }

    /// The two ends, with nothing between them.
    pub fn into_bytes(mut self) -> Vec<u8> {
        self.head.extend(self.tail);
        self.head
    }

    pub fn into_text(mut self) -> Text {
        if self.omitted > 0 {
            self.omit_split_characters();
            self.head.extend(gap(self.omitted).bytes());
        }
        let omitted = self.omitted;
        match String::from_utf8(self.into_bytes()) {
            Ok(text) => Text { text, omitted, is_lossy: false },
            Err(error) => {
                let text = String::from_utf8_lossy(error.as_bytes()).into_owned();
                Text { text, omitted, is_lossy: true }
            }
        }
    }

    /// Otherwise the cut itself would make good text look bad.
    fn omit_split_characters(&mut self) {
        let whole = whole_characters(&self.head).len();
        let rest = self.tail.iter().take(3).take_while(|&&byte| byte & 0xc0 == 0x80).count();
        self.omitted += (self.head.drain(whole..).len() + self.tail.drain(..rest).len()) as u64;
    }
}

/// Without a last character that has only begun.
pub fn whole_characters(bytes: &[u8]) -> &[u8] {
    let has_begun = |&start: &usize| {
        str::from_utf8(&bytes[start..])
            .is_err_and(|error| error.valid_up_to() == 0 && error.error_len().is_none())
    };
    &bytes[..(bytes.len().saturating_sub(3)..bytes.len()).find(has_begun).unwrap_or(bytes.len())]
}

/// What stands in text for bytes that are left out.
pub fn gap(bytes: u64) -> String {
    format!("\n[fence: {bytes} bytes left out]\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(text: &[u8], limit: usize, piece: usize) -> Excerpt {
        let mut excerpt = Excerpt::new(limit);
        text.chunks(piece).for_each(|part| excerpt.push(part));
        excerpt
    }

    #[test]
    fn good_text_stays_good_wherever_it_is_cut() {
        let whole = "aé€😀".repeat(4);
        for (limit, piece) in (0..50).flat_map(|limit| (1..8).map(move |piece| (limit, piece))) {
            let direct = of(whole.as_bytes(), limit, piece).into_text();
            let Text { text, omitted, is_lossy } =
                of(whole.as_bytes(), 30.max(limit), piece).shortened(limit).into_text();
            assert_eq!((&direct.text, is_lossy), (&text, false));
            let (head, tail) = text.split_once(&gap(omitted)).unwrap_or((&text, ""));
            assert!(whole.starts_with(head) && whole.ends_with(tail), "{text}");
            assert_eq!(head.len() + tail.len() + omitted as usize, whole.len());
        }
    }

    #[test]
    fn other_bytes_are_flagged_as_text_and_exact_as_bytes() {
        assert!(of(b"a\xffb", 100, 1).into_text().is_lossy);
        assert!(of(b"ends early \xe2\x82", 100, 1).into_text().is_lossy);
        assert_eq!(of(b"\xff\x00-----\x80\xc3", 4, 3).into_bytes(), b"\xff\x00\x80\xc3");
    }
}
