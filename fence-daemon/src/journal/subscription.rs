//! Following the record. A subscriber that keeps up is handed each commit; one that falls behind
//! is handed nothing more, and reads from the store until it has caught up.

use super::{Journal, Query};
use crate::store::{kind_bit, weight};
use anyhow::Result;
use fence_model::{Event, Search, State, Verdict};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use std::collections::VecDeque;
use std::sync::Arc;
use tokio::sync::Notify;

/// A subscriber with more than this waiting has fallen behind. Subscribers share the memory.
const MAX_WAITING_BYTES: usize = 4 << 20;

#[derive(Default)]
pub(super) struct Subscribers(Mutex<Vec<Arc<Inbox>>>);

/// The events of one commit.
struct Published {
    events: Vec<Event>,
    sessions: FxHashMap<Arc<str>, Part>,
    bytes: usize,
}

impl Published {
    fn last_seq(&self) -> u64 {
        self.events.last().map_or(0, |last| last.seq)
    }
}

/// Enough of one session's events to tell who may want them.
struct Part {
    owner: Option<u32>,
    /// For each verdict, a set of kinds.
    kinds: [u32; Verdict::ALL.len()],
}

impl Part {
    fn may_match(&self, query: &Search) -> bool {
        (query.owner.is_none() || query.owner == self.owner)
            && Verdict::ALL.iter().any(|&v| self.kinds[v as usize] & query.kind_mask(v) != 0)
    }
}

struct Inbox {
    query: Search,
    mail: Mutex<Mail>,
    arrived: Notify,
}

#[derive(Default)]
struct Mail {
    waiting: VecDeque<Arc<Published>>,
    bytes: usize,
    overflowed: bool,
    session_ended: bool,
}

impl Subscribers {
    pub fn publish(
        &self,
        events: Vec<Event>,
        ended: &[String],
        owner_of: impl Fn(&str) -> Option<u32>,
    ) {
        let inboxes = self.0.lock();
        if inboxes.is_empty() {
            return;
        }
        let mut sessions = FxHashMap::default();
        for run in events.chunk_by(|a, b| a.session == b.session) {
            let id = &run[0].session;
            let new = || Part { owner: owner_of(id), kinds: Default::default() };
            let part = sessions.entry(id.clone()).or_insert_with(new);
            run.iter().for_each(|event| part.kinds[event.verdict as usize] |= kind_bit(event.kind));
        }
        let bytes = events.iter().map(weight).sum();
        let published = Arc::new(Published { events, sessions, bytes });
        inboxes.iter().for_each(|inbox| inbox.offer(&published, ended));
    }
}

impl Inbox {
    fn offer(&self, published: &Arc<Published>, ended: &[String]) {
        let may_match = |part: &Part| part.may_match(&self.query);
        let (wanted, has_ended) = match &self.query.session {
            Some(id) => (published.sessions.get(&**id).is_some_and(may_match), ended.contains(id)),
            None => (published.sessions.values().any(may_match), false),
        };
        if !wanted && !has_ended {
            return;
        }
        let mut mail = self.mail.lock();
        mail.session_ended |= has_ended;
        if mail.overflowed || mail.bytes > MAX_WAITING_BYTES {
            (mail.waiting, mail.bytes, mail.overflowed) = (VecDeque::new(), 0, true);
        } else if wanted {
            mail.bytes += published.bytes;
            mail.waiting.push_back(published.clone());
        }
        self.arrived.notify_one();
    }
}

/// Every match of a query, once and in order: first the stored ones, then each as it happens.
pub struct Subscription {
    journal: Arc<Journal>,
    inbox: Arc<Inbox>,
    /// Its `after` moves on as events are handed out.
    query: Search,
    behind: bool,
    until_ended: bool,
    /// Why it is not known whether the session has ended.
    failure: Option<anyhow::Error>,
}

impl Journal {
    /// Starts after `query.after`.
    pub fn subscribe(self: &Arc<Self>, query: Query) -> Subscription {
        self.follow(query.into())
    }

    /// As [`Self::subscribe`].
    pub fn follow(self: &Arc<Self>, mut query: Search) -> Subscription {
        let inbox = Inbox { query: query.clone(), mail: Mutex::default(), arrived: Notify::new() };
        let inbox = Arc::new(inbox);
        self.shared.subscribers.0.lock().push(inbox.clone());
        self.shared.metrics.subscribers.inc();
        // A place beyond the end is from another record, and would hide what comes next in this one.
        query.after = query.after.min(self.last_seq());
        Subscription {
            journal: self.clone(),
            inbox,
            query,
            behind: true,
            until_ended: false,
            failure: None,
        }
    }
}

impl Subscription {
    /// Makes it finish once the query's session has ended. This reads the store.
    pub fn until_session_ends(mut self) -> Self {
        // One that has only just begun may still be on its way to the store.
        self.journal.flush();
        let found = self.query.session.as_deref().map(|id| self.journal.find_session(id, None));
        match found.unwrap_or(Ok(None)) {
            Ok(Some(session)) if session.state != State::Ended => {}
            Ok(_) => {
                // Its last commit may be stored, but not yet published.
                self.journal.flush();
                self.inbox.mail.lock().session_ended = true;
            }
            Err(error) => self.failure = Some(error),
        }
        self.until_ended = true;
        self
    }

    /// Every match up to this `seq` has been handed out.
    pub fn place(&self) -> u64 {
        self.query.after
    }

    /// Whether its next events will come from the store.
    pub(crate) fn is_behind(&self) -> bool {
        self.behind || self.inbox.mail.lock().overflowed
    }

    /// How many events it may hand out at once.
    pub(crate) fn set_limit(&mut self, limit: usize) {
        self.query.limit = limit;
    }

    /// Waits for one or more events. Nothing is lost if the future is dropped.
    pub async fn next(&mut self) -> Result<Option<Vec<Event>>> {
        loop {
            if let Some(events) = self.ready().await? {
                return Ok(Some(events));
            }
            let finished = {
                let mail = self.inbox.mail.lock();
                self.until_ended
                    && mail.session_ended
                    && mail.waiting.is_empty()
                    && !mail.overflowed
            };
            if finished {
                return Ok(None);
            }
            self.inbox.arrived.notified().await;
        }
    }

    /// Like [`Subscription::next`], but gives `None` rather than wait for what has yet to happen.
    pub async fn ready(&mut self) -> Result<Option<Vec<Event>>> {
        if let Some(error) = self.failure.take() {
            return Err(error);
        }
        loop {
            let events = if self.behind {
                self.read_stored().await?
            } else {
                let mut mail = self.inbox.mail.lock();
                if mail.overflowed {
                    self.behind = true;
                    continue;
                }
                let is_read = |it: &mut Arc<Published>| it.last_seq() <= self.query.after;
                while let Some(read) = mail.waiting.pop_front_if(is_read) {
                    mail.bytes -= read.bytes;
                }
                let Some(published) = mail.waiting.front().cloned() else { return Ok(None) };
                drop(mail);
                self.take_matches(&published)
            };
            if !events.is_empty() {
                return Ok(Some(events));
            }
        }
    }

    async fn read_stored(&mut self) -> Result<Vec<Event>> {
        // Whatever is above the horizon will reach the inbox after it is emptied here.
        let horizon = {
            let mut mail = self.inbox.mail.lock();
            let horizon = self.journal.last_seq();
            if std::mem::take(&mut mail.overflowed) {
                (mail.waiting, mail.bytes) = (VecDeque::new(), 0);
            }
            horizon
        };
        let (journal, query) = (self.journal.clone(), self.query.clone());
        let mut page = super::Page::default();
        if query.after < horizon {
            page = tokio::task::spawn_blocking(move || journal.events_up_to(&query, horizon))
                .await??;
        }
        self.behind = page.next.is_some();
        self.query.after = page.next.unwrap_or(horizon);
        Ok(page.events)
    }

    fn take_matches(&mut self, published: &Published) -> Vec<Event> {
        let query = &self.query;
        let is_owned = |event: &Event| published.sessions[&event.session].owner == query.owner;
        let unread = published.events.partition_point(|event| event.seq <= query.after);
        let matches = published.events[unread..].iter().filter(|event| query.matches(event));
        let matches = matches.filter(|event| query.owner.is_none() || is_owned(event));
        let events: Vec<_> = matches.take(query.page_size()).cloned().collect();
        let last_of_page = events.last().filter(|_| events.len() == query.page_size());
        self.query.after = last_of_page.map_or(published.last_seq(), |last| last.seq);
        events
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let shared = &self.journal.shared;
        shared.subscribers.0.lock().retain(|inbox| !Arc::ptr_eq(inbox, &self.inbox));
        shared.metrics.subscribers.dec();
    }
}
