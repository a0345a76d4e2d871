//! Taking secrets out of what a server sends back. Each gives way to a text of its own length, so no
//! length that was stated changes.

use bytes::Bytes;
use http::{HeaderMap, HeaderValue};
use memchr::memmem::Finder;
use std::sync::Arc;

/// So many bytes that only might start a secret are sent on at once, or a stream that pauses on a
/// common letter would stall.
const FREE_BYTES: usize = 3;

pub struct Swap {
    secret: Finder<'static>,
    stand_in: Vec<u8>,
}

impl Swap {
    pub fn new(secret: &[u8], stand_in: &[u8]) -> Arc<Self> {
        let mut stand_in = stand_in.to_vec();
        stand_in.resize(secret.len(), b'*');
        Arc::new(Self { secret: Finder::new(secret).into_owned(), stand_in })
    }

    /// How many of the last bytes are the start of the secret.
    fn started_in(&self, text: &[u8]) -> usize {
        let secret = self.secret.needle();
        let tail = &text[text.len().saturating_sub(secret.len() - 1)..];
        let mut starts = memchr::memchr_iter(secret[0], tail).map(|at| &tail[at..]);
        starts.find(|start| secret.starts_with(start)).map_or(0, <[u8]>::len)
    }
}

pub struct Scrubber {
    /// Of two that overlap, the first counts.
    swaps: Vec<Arc<Swap>>,
    /// The end of the stream so far, which may be the start of a secret.
    tail: Vec<u8>,
    /// How much of that has been sent on.
    sent: usize,
}

impl Scrubber {
    pub fn new(swaps: Vec<Arc<Swap>>) -> Self {
        Self { swaps, tail: Vec::new(), sent: 0 }
    }

    /// `None` if it has no secret.
    fn cleaned(&self, text: &[u8]) -> Option<Vec<u8>> {
        self.swaps.iter().find(|swap| swap.secret.find(text).is_some())?;
        let mut text = text.to_vec();
        for Swap { secret, stand_in } in self.swaps.iter().map(|it| &**it) {
            for at in Vec::from_iter(secret.find_iter(&text)) {
                text[at..][..stand_in.len()].copy_from_slice(stand_in);
            }
        }
        Some(text)
    }

    pub fn clean_headers(&self, headers: &mut HeaderMap) {
        // A name comes in lower case.
        let has_secret = |name: &&http::HeaderName| {
            let lower = |swap: &Arc<Swap>| swap.secret.needle().to_ascii_lowercase();
            let mut fitting =
                self.swaps.iter().filter(|it| it.stand_in.len() <= name.as_str().len());
            fitting.any(|swap| memchr::memmem::find(name.as_ref(), &lower(swap)).is_some())
        };
        for name in Vec::from_iter(headers.keys().filter(has_secret).cloned()) {
            headers.remove(name);
        }
        for value in headers.values_mut() {
            if let Some(cleaned) = self.cleaned(value.as_bytes()) {
                *value = cleaned.try_into().unwrap_or(HeaderValue::from_static(""));
            }
        }
    }

    /// Gives what can be sent on now.
    pub fn feed(&mut self, piece: Bytes) -> Bytes {
        let text = if self.tail.is_empty() { piece } else { [&self.tail, &*piece].concat().into() };
        let text = self.cleaned(&text).map_or(text, Bytes::from);
        let started = self.swaps.iter().map(|swap| swap.started_in(&text)).max().unwrap_or(0);
        let kept = text.len() - started;
        let end = (kept + started.min(FREE_BYTES)).max(self.sent);
        let ready = text.slice(self.sent..end);
        (self.tail, self.sent) = (text[kept..].to_vec(), end - kept);
        ready
    }

    pub fn finish(&mut self) -> Bytes {
        Bytes::from(std::mem::take(&mut self.tail)).slice(std::mem::take(&mut self.sent)..)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::TestRunner;

    const SECRET: &str = "abcabd-secret";
    const STAND_IN: &str = "abcXXXXXXXXXX";

    #[test]
    fn however_a_stream_is_cut_it_comes_out_as_if_it_were_whole() {
        let parts = prop::collection::vec(
            prop::sample::select(vec![SECRET, "abc", "abcab", "a", "x"]),
            0..12,
        );
        let cases = (parts, prop::collection::vec(1..9usize, 200));
        let outcome = TestRunner::deterministic().run(&cases, |(parts, lengths)| {
            let mut scrubber =
                Scrubber::new(vec![Swap::new(SECRET.as_bytes(), STAND_IN.as_bytes())]);
            let (mut rest, mut sent) = (Bytes::from(parts.concat()), Vec::new());
            for length in lengths {
                sent.extend(scrubber.feed(rest.split_to(length.min(rest.len()))));
            }
            sent.extend(scrubber.finish());
            prop_assert_eq!(
                String::from_utf8(sent).unwrap(),
                parts.concat().replace(SECRET, STAND_IN)
            );
            Ok(())
        });
        outcome.unwrap();
    }

    #[test]
    fn a_piece_that_ends_in_a_common_letter_is_not_held_back() {
        let mut scrubber = Scrubber::new(vec![Swap::new(SECRET.as_bytes(), b"")]);
        assert_eq!(scrubber.feed("data: ab".into()), "data: ab");
        assert_eq!(scrubber.feed("cabd-secret".into()), "***********");
    }
}
