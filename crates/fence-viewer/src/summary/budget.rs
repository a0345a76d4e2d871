//! Keeps each part of a summary small, however long the agent's texts are.

use crate::embed;
use fence_model::text::abridged;
use fence_model::{Event, Kind};
use serde::Serialize;

const MAX_TEXT_CHARS: usize = 600;
const MAX_ARGUMENTS: usize = 40;

/// The bytes of embedded JSON that one part may still take.
pub struct Budget(usize);

impl Budget {
    pub const fn new(bytes: usize) -> Self {
        Self(bytes)
    }

    /// Takes the room for `value`. After one refusal it refuses all, and cheaply.
    pub fn admits(&mut self, value: &impl Serialize) -> bool {
        if !self.is_spent() {
            self.0 = self.0.saturating_sub(embed::json(value).len());
        }
        !self.is_spent()
    }

    pub fn is_spent(&self) -> bool {
        self.0 == 0
    }
}

/// The start of `text`, with an ellipsis if there was more.
pub fn clip(text: &str) -> String {
    match text.char_indices().nth(MAX_TEXT_CHARS) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}

/// A copy of `event` with each of its texts clipped, and without its labels.
pub fn clip_event(event: &Event) -> Event {
    let mut clipped = Event {
        target: match event.kind {
            Kind::Command => abridged(&event.target, MAX_TEXT_CHARS),
            _ => clip(&event.target),
        },
        exe: clip(&event.exe).into(),
        labels: None,
        ..event.clone()
    };
    if let Some(details) = &mut clipped.details {
        for text in [&mut details.from, &mut details.hint, &mut details.cwd].into_iter().flatten() {
            *text = clip(text);
        }
        details.grant = None;
        details.argv = details.argv.as_deref().map(clip_arguments);
    }
    clipped
}

pub fn clip_arguments(argv: &[String]) -> Vec<String> {
    let mut clipped = Vec::new();
    let mut bytes = 0;
    for argument in argv {
        if clipped.len() == MAX_ARGUMENTS || bytes > MAX_TEXT_CHARS {
            clipped.push("…".to_owned());
            break;
        }
        bytes += argument.len();
        clipped.push(clip(argument));
    }
    clipped
}
