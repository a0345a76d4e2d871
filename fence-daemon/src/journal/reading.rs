//! Answers from the store and the backlog together.
//!
//! The backlog is read first: its contents move to the store, never the other way. A store that
//! cannot be read is an error, unless the backlog has the whole answer.

use super::{Journal, Page, Query, SessionFilter};
use crate::store::MAX_PAGE_EVENTS;
use anyhow::Result;
use fence_model::{Event, Search, Session};
use std::sync::atomic::Ordering;

impl Journal {
    pub fn events(&self, query: &Query) -> Result<Page> {
        self.search(&query.clone().into())
    }

    pub fn search(&self, search: &Search) -> Result<Page> {
        self.events_up_to(search, self.last_seq())
    }

    /// Passes on the session's events so far that follow `after`, and moves that past them.
    pub(crate) fn each_event(
        &self,
        session: &str,
        after: &mut u64,
        mut each: impl FnMut(&Event),
    ) -> Result<()> {
        // A busy session would otherwise keep this going for ever.
        let end = self.last_seq();
        let page = |after| {
            let query = Query { after, limit: MAX_PAGE_EVENTS, ..Query::of_session(session) };
            self.events_up_to(&query.into(), end)
        };
        let mut current = page(*after)?;
        while let Some(next) = current.next {
            current = std::thread::scope(|scope| {
                let ahead = std::thread::Builder::new().spawn_scoped(scope, || page(next))?;
                current.events.iter().for_each(&mut each);
                *after = next;
                ahead.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            })?;
        }
        current.events.iter().for_each(each);
        *after = end.max(*after);
        Ok(())
    }

    pub(super) fn events_up_to(&self, query: &Search, horizon: u64) -> Result<Page> {
        let backlog = self.shared.backlog.lock();
        let mut found = backlog.find(query, horizon);
        let is_whole = query.after >= self.shared.stored_seq.load(Ordering::SeqCst)
            || query.session.as_ref().is_some_and(|id| backlog.only_here.contains(id));
        let is_written_off =
            query.session.as_deref().is_some_and(|id| backlog.written_off.contains(id));
        drop(backlog);
        match self.shared.disk.read(|reader| reader.search(query, horizon)) {
            Ok(stored) => found.merge(stored),
            Err(_) if is_whole => {}
            Err(error) => {
                // A session that was recovered without its store has a `lost` event for all that
                // it had there. What it has done since can be shown, but not that it did nothing.
                let page = found.into_page(query);
                let is_recovered = is_written_off && self.readable_after() > 0;
                return if is_recovered && !page.events.is_empty() { Ok(page) } else { Err(error) };
            }
        }
        Ok(found.into_page(query))
    }

    /// The session with that id, or else the newest with that name.
    pub fn session(&self, id_or_name: &str) -> Option<Session> {
        logged(self.find_session(id_or_name, None))
    }

    /// Like [`Journal::session`], among the sessions of `owner` if one is given.
    pub fn find_session(&self, id_or_name: &str, owner: Option<u32>) -> Result<Option<Session>> {
        self.find_anywhere(id_or_name, owner).or_else(|error| {
            // One that the store has never had is newer than any of that name in it.
            let name = Some(id_or_name.to_owned());
            let named = SessionFilter { name, owner, ..SessionFilter::default() };
            let backlog = self.shared.backlog.lock();
            let waiting = backlog.only_here.iter().filter_map(|id| backlog.sessions.get(id));
            let newest =
                waiting.filter(|it| named.matches(it)).max_by_key(|it| it.started).cloned();
            drop(backlog);
            newest.map(|session| Some(self.with_store_loss(session))).ok_or(error)
        })
    }

    fn find_anywhere(&self, id_or_name: &str, owner: Option<u32>) -> Result<Option<Session>> {
        let waiting = self.shared.backlog.lock().sessions.get(id_or_name).cloned();
        let by_id = match waiting {
            Some(session) => Some(self.with_store_loss(session)),
            None => self.shared.disk.read(|reader| reader.session(id_or_name))?,
        };
        if let Some(session) = by_id.filter(|session| owner.is_none_or(|uid| uid == session.owner))
        {
            return Ok(Some(session));
        }
        let name = Some(id_or_name.to_owned());
        let newest = SessionFilter { name, owner, limit: Some(1), ..SessionFilter::default() };
        Ok(self.sessions(&newest)?.pop())
    }

    /// Newest first.
    pub fn sessions(&self, filter: &SessionFilter) -> Result<Vec<Session>> {
        let waiting = self.shared.backlog.lock().sessions.clone();
        let limit = filter.limit.map(|limit| limit + waiting.len());
        let wider = SessionFilter { limit, ..filter.clone() };
        let mut sessions = self.shared.disk.read(|reader| reader.sessions(&wider))?;
        sessions.retain(|session| !waiting.contains_key(&session.id));
        let waiting = waiting.into_values().map(|session| self.with_store_loss(session));
        sessions.extend(waiting.filter(|session| filter.matches(session)));
        sessions.sort_by(|a, b| (b.started, &b.id).cmp(&(a.started, &a.id)));
        sessions.truncate(filter.limit.unwrap_or(usize::MAX));
        Ok(sessions)
    }

    /// With their counts as they were appended, so that they can be appended again.
    pub fn unfinished_sessions(&self) -> Vec<Session> {
        let filter = SessionFilter { unfinished: true, ..SessionFilter::default() };
        let mut sessions = logged(self.sessions(&filter));
        for session in &mut sessions {
            session.lost = session.lost.saturating_sub(logged(self.try_unstored(&session.id)));
        }
        sessions
    }

    /// For a session that did not come from the journal: counts what the store missed as lost.
    pub fn with_store_loss(&self, session: Session) -> Session {
        Session { lost: session.lost + self.unstored(&session.id), ..session }
    }

    /// How many of the session's events could not be stored. At least one, if the store cannot say.
    pub fn unstored(&self, id: &str) -> u64 {
        self.try_unstored(id).unwrap_or_else(|_| self.shared.backlog.lock().dropped(id) + 1)
    }

    fn try_unstored(&self, id: &str) -> Result<u64> {
        // Held throughout, so that a gap on its way to the store is counted once.
        let backlog = self.shared.backlog.lock();
        if backlog.only_here.contains(id) {
            return Ok(backlog.dropped(id));
        }
        Ok(backlog.dropped(id) + self.shared.disk.read(|reader| reader.missing(id))?.0)
    }

    /// How many of the session's events retention has dropped.
    pub fn expired(&self, id: &str) -> u64 {
        // If the store cannot say, `unstored` has the session as incomplete already.
        self.shared.disk.read(|reader| reader.missing(id)).map_or(0, |missing| missing.1)
    }
}

fn logged<T: Default>(result: Result<T>) -> T {
    result.inspect_err(|error| log::error!("{error:#}")).unwrap_or_default()
}
