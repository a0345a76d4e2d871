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
pub use history::History;
pub use question::{Doubt, Named, Question, needs_name};

use super::record::Record;
use super::root::Root;
use crate::kernel::clock;
use change::{Change, Effect};
use history::Look;
use std::time::Duration;

/// How often a name is resolved anew because a change to it came in meanwhile.
const MAX_RETRIES: usize = 8;
/// A change shows before it is recorded, so an answer in doubt waits this long for its explanation.
const PAUSES: [Duration; 4] = [millis(1), millis(2), millis(4), millis(8)];

/// No answer waits once its session is this many nanoseconds behind.
const MAX_LAG: u64 = 50_000_000;

const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// Changes that a session's [`History`] lacks so far.
pub type News = Vec<(Moment, Change)>;

pub fn change_in(record: &Record) -> Option<(Moment, Change)> {
    Some((Moment::of(record), Change::of(record)?))
}

pub struct Namer<'a> {
    /// The changes in the session's records since it was last called. `None` if they cannot be read.
    pub read_ahead: &'a dyn Fn() -> Option<News>,
}

impl Namer<'_> {
    /// What the string of a call led to when the call was made.
    pub fn name(&self, history: &mut History, root: &Root, question: Question) -> Named {
        if let Some(named) = question.without_lookup() {
            return named;
        }
        if root.is_blind() {
            return Named { path: question.spelling.lexical(), doubt: Doubt::Folder };
        }
        let (mut retries, mut pauses) = (0..MAX_RETRIES, PAUSES.into_iter());
        // Counted apart, so that removals of folders cannot use up the retries that links need.
        let mut proofs = 0..MAX_RETRIES;
        loop {
            history.review_looks(root);
            let answer = question::answer(history, root, &question);
            let is_in_doubt = needs_name(question.errno) && answer.named.doubt == Doubt::Folder;
            // A folder's removal moves no link, but it proves what a missing name was.
            let may_explain = |(_, change): &(Moment, Change)| {
                change.effect == Effect::RemoveFolder
                    && change.names().any(|name| answer.names.contains(&name))
            };
            let mut read_ahead = |history: &mut History| {
                let news = (self.read_ahead)();
                let is_current = news.is_some();
                let has_proof = is_in_doubt
                    && news.iter().flatten().any(may_explain)
                    && proofs.next().is_some();
                history.hear(news.unwrap_or_default());
                (is_current, has_proof, history.has_news_of(&answer.names))
            };
            let (mut is_current, mut has_proof, mut is_outdated) = read_ahead(history);
            if is_in_doubt && clock::now() < question.moment.time + MAX_LAG {
                while !has_proof
                    && !is_outdated
                    && let Some(pause) = pauses.next()
                {
                    std::thread::sleep(pause);
                    (is_current, has_proof, is_outdated) = read_ahead(history);
                }
            }
            if !(has_proof || is_outdated && retries.next().is_some()) {
                let mut named = answer.named.clone();
                if !is_current {
                    named.doubt = Doubt::Folder;
                }
                history.remember(Look { question, answer, at: clock::now() });
                return named;
            }
        }
    }
}
