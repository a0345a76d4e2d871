//! What a reader far from the store needs beside an event: its session's policy and its command's text.

use crate::journal::{Journal, Query};
use anyhow::Result;
use fence_model::{Event, Kind, Labels};
use rustc_hash::FxHashMap;
use std::sync::Arc;

const MAX_REMEMBERED: usize = 4096;
/// Of any one text.
pub const MAX_BYTES: usize = 4096;

pub struct Described {
    pub event: Event,
    pub session: Arc<Names>,
    /// The text of the agent's command that caused it.
    pub command: Option<Arc<str>>,
}

/// Empty if the store no longer has the session.
#[derive(Default)]
pub struct Names {
    pub name: Option<String>,
    pub policy: Option<String>,
    labels: Arc<Labels>,
}

#[derive(Default)]
pub struct Context {
    sessions: FxHashMap<Arc<str>, Arc<Names>>,
    commands: FxHashMap<(Arc<str>, u32), Option<Arc<str>>>,
}

impl Context {
    pub async fn describe(
        &mut self,
        journal: &Arc<Journal>,
        events: Vec<Event>,
    ) -> Result<Vec<Described>> {
        let (mut own, journal) = (std::mem::take(self), journal.clone());
        let describe =
            move || (events.into_iter().map(|it| own.describe_one(&journal, it)).collect(), own);
        let described;
        (described, *self) = tokio::task::spawn_blocking(describe).await?;
        Ok(described)
    }

    fn describe_one(&mut self, journal: &Journal, mut event: Event) -> Described {
        if self.sessions.len() + self.commands.len() >= MAX_REMEMBERED {
            *self = Self::default();
        }
        // What the store cannot say now is asked again for the next event.
        let session = self.sessions.get(&event.session).cloned().or_else(|| {
            let found = journal.find_session(&event.session, None).ok()??;
            let (name, policy, labels) = (found.name, Some(found.policy), found.labels);
            let names = Arc::new(Names { name, policy, labels: labels.into() });
            self.sessions.insert(event.session.clone(), names.clone());
            Some(names)
        });
        let session = session.unwrap_or_default();
        if event.kind == Kind::Lost {
            // The store's gaps have none.
            event.labels.get_or_insert_with(|| session.labels.clone());
        }
        let text = |start: &Event| cut(&start.target).into();
        let stored = || {
            let (kind, command) = (Some(Kind::Command), event.command);
            let query = Query { kind, command, limit: 1, ..Query::of_session(&event.session) };
            journal.events(&query).ok()?.events.first().map(text)
        };
        let is_start = event.kind == Kind::Command && event.op == "start";
        let command = event.command.and_then(|number| {
            let known = self.commands.entry((event.session.clone(), number));
            let known = known.or_default();
            if known.is_none() {
                *known = if is_start { Some(text(&event)) } else { stored() };
            }
            known.clone()
        });
        Described { session, command, event }
    }
}

pub fn cut(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_BYTES)]
}
