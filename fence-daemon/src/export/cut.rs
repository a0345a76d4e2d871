//! Fitting an event into a message. One that did not fit would block all behind it.

use anyhow::Result;
use fence_model::{Details, Event};

const KEPT_BYTES: usize = 256;
const KEPT_ARGUMENTS: usize = 8;
const LEAST_BYTES: usize = 48;

/// The fullest form of the event that has at most `max_bytes`, or else the smallest.
pub fn payload(event: &Event, max_bytes: usize) -> Result<Vec<u8>> {
    let mut payload = serde_json::to_vec(event)?;
    for smaller in [shortened, bare] {
        if payload.len() > max_bytes {
            payload = serde_json::to_vec(&smaller(event))?;
        }
    }
    Ok(payload)
}

fn cut(text: &str, bytes: usize) -> &str {
    &text[..text.floor_char_boundary(bytes)]
}

fn shortened(event: &Event) -> Event {
    let shorten = |text: &mut String| text.truncate(text.floor_char_boundary(KEPT_BYTES));
    let mut event = Event { truncated: true, ..event.clone() };
    shorten(&mut event.target);
    if let Some(details) = &mut event.details {
        (details.grantable, details.grant) = (None, None);
        details.argv.iter_mut().for_each(|argv| argv.truncate(KEPT_ARGUMENTS));
        let others = [&mut details.from, &mut details.hint, &mut details.reason, &mut details.cwd];
        details.argv.iter_mut().flatten().chain(others.into_iter().flatten()).for_each(shorten);
    }
    event
}

/// Only what a session's conclusion rests on.
pub fn bare(event: &Event) -> Event {
    let details =
        event.details.as_deref().map(|&Details { status, counts, conclusion, .. }| {
            Box::new(Details { status, counts, conclusion, ..Details::default() })
        });
    Event {
        target: cut(&event.target, LEAST_BYTES).into(),
        exe: cut(&event.exe, LEAST_BYTES).into(),
        labels: None,
        truncated: true,
        details,
        ..event.clone()
    }
}
