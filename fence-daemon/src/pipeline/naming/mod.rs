//! Naming the object of a call that the kernel recorded only as a string.
//!
//! The string is resolved after the call, when its symlinks may have changed. But every such change
//! is a record too, so [`Namer`] reads ahead in the rings, and [`trace`] follows each name through
//! those changes to the file system as it is now. What cannot be followed is marked as doubt.

mod change;
mod history;
mod question;
mod trace;
mod walk;

pub use change::{Moment, Spelling};
pub use question::{Doubt, Named, Question, needs_name};

use super::record::{self, Record};
use super::root::Root;
use crate::kernel::{Ring, clock};
use anyhow::Result;
use change::Change;
use history::{History, Look};
use rustc_hash::FxHashMap;

/// How often a name is resolved anew because a change to it came in meanwhile.
const MAX_RETRIES: usize = 3;

pub struct Namer {
    /// At or ahead of the pipeline's own positions, so that nothing before them is freed.
    rings: [Ring; 2],
    histories: FxHashMap<u64, History>,
}

impl Namer {
    pub fn new(rings: [Ring; 2]) -> Self {
        Self { rings, histories: FxHashMap::default() }
    }

    /// Notes the changes in all records so far.
    pub fn read_ahead(&mut self) -> Result<()> {
        for ring in &mut self.rings {
            let end = ring.end();
            while let Some(bytes) = ring.peek(end)? {
                let record = record::header(bytes).and_then(|header| Record::parse(header, bytes));
                if let Some(record) = record
                    && let Some(change) = Change::of(&record)
                {
                    let history = self.histories.entry(record.session).or_default();
                    history.add_ahead(Moment::of(&record), change);
                }
                let length = bytes.len();
                ring.skip(length);
            }
        }
        Ok(())
    }

    /// Forgets the other sessions. Call it only when the pipeline has read all that there is.
    pub fn retain(&mut self, is_watched: impl Fn(u64) -> bool) {
        self.histories.retain(|&key, _| is_watched(key));
    }

    pub fn positions(&self) -> [u64; 2] {
        self.rings.each_ref().map(Ring::position)
    }

    /// What the string of a call led to when the call was made.
    pub fn name(&mut self, root: &Root, session: u64, question: Question) -> Named {
        if let Some(named) = question.without_lookup() {
            return named;
        }
        let mut retries = 0..MAX_RETRIES;
        loop {
            let history = self.histories.entry(session).or_default();
            history.review_looks(root);
            let answer = question::answer(history, root, &question);
            // The same error stops the pipeline in its next round.
            let is_current = self.read_ahead().is_ok();
            let history = self.histories.entry(session).or_default();
            if !history.has_news_of(&answer.names) || retries.next().is_none() {
                let mut named = answer.named.clone();
                if !is_current {
                    named.doubt = Doubt::Folder;
                }
                history.remember(Look { question, answer, at: clock::now() });
                return named;
            }
        }
    }

    /// Takes note of where the change in `record` took place. True if those names cannot be trusted,
    /// or if it shows that an earlier call was given the wrong one.
    pub fn settle(&mut self, root: &Root, record: &Record, names: [Option<&Named>; 2]) -> bool {
        let Some(history) = self.histories.get_mut(&record.session) else { return false };
        history.review_looks(root);
        history.settle(Moment::of(record), names)
    }

    /// The sessions for which [`Self::unexplained`] may have something.
    pub fn with_missing(&self) -> Vec<u64> {
        let missing = self.histories.iter().filter(|(_, history)| history.has_missing());
        missing.map(|(&key, _)| key).collect()
    }

    /// The names that calls went through, and that something other than the session has removed.
    /// While it runs, the record of its own removal is awaited for a while.
    pub fn unexplained(&mut self, root: &Root, session: u64, has_ended: bool) -> Vec<Vec<u8>> {
        let now = if has_ended { u64::MAX } else { clock::now() };
        let history = self.histories.get_mut(&session);
        history.map(|history| history.unexplained(root, now)).unwrap_or_default()
    }

    /// The kernel's own walk shows that `path` is no symlink.
    pub fn found_file(&mut self, record: &Record, path: &[u8]) {
        let history = self.histories.entry(record.session).or_default();
        history.add_found(Moment::of(record), path, trace::Entry::NoLink);
    }
}
