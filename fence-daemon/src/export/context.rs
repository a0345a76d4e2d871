//! What a reader far from the store needs beside an event: its session's policy and its command's text.

use crate::journal::{Journal, Query};
use anyhow::Result;
use fence_model::{Event, Kind};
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

    fn describe_one(&mut self, journal: &Journal, event: Event) -> Described {
        if self.sessions.len() + self.commands.len() >= MAX_REMEMBERED {
            *self = Self::default();
        }
        let session = self.sessions.entry(event.session.clone()).or_insert_with(|| {
            let session = journal.find_session(&event.session, None).unwrap_or_default();
            session
                .map(|it| Arc::new(Names { name: it.name, policy: Some(it.policy) }))
                .unwrap_or_default()
        });
        let text = |start: &Event| cut(&start.target).into();
        let stored = || {
            let (kind, command) = (Some(Kind::Command), event.command);
            let query = Query { kind, command, limit: 1, ..Query::of_session(&event.session) };
            journal.events(&query).ok()?.events.first().map(text)
        };
        let is_start = event.kind == Kind::Command && event.op == "start";
        let command = event.command.and_then(|number| {
            let known = self.commands.entry((event.session.clone(), number));
            known.or_insert_with(|| if is_start { Some(text(&event)) } else { stored() }).clone()
        });
        Described { session: session.clone(), command, event }
    }
}

pub fn cut(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_BYTES)]
}
