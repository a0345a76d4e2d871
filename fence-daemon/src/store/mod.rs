//! The record on disk, in SQLite.
//!
//! Ordinary events are packed into compressed batches. Notable ones (see [`is_notable`]) get an
//! indexed row each. This folder holds the format and the SQL; `journal` holds the threads.

pub mod codec;
mod query;
mod read;
mod retention;
mod schema;
mod write;

pub use fence_model::{MAX_PAGE_EVENTS, Page, Query, kind_bit};
pub use query::{Found, SessionFilter, weight};
pub use read::Reader;
pub(crate) use schema::set_stray_log_aside;
pub use schema::{Damaged, FILE_NAME, is_damage};
pub use write::{Checkpointer, Commit, Store};

use fence_model::{Event, Kind, Time, Verdict};
use std::sync::Arc;

/// The `op` of a `lost` event that stands for events which could not be stored.
pub const UNSTORED: &str = "store";
/// The `op` of a `lost` event that stands for events which retention dropped.
pub const EXPIRED: &str = "retention";

/// Whether the event gets a row of its own, and is kept for longer when space is short.
pub fn is_notable(event: &Event) -> bool {
    event.verdict != Verdict::Allow || event.unresolved || is_notable_kind(event.kind)
}

fn is_notable_kind(kind: Kind) -> bool {
    matches!(kind, Kind::Session | Kind::Command | Kind::Lost)
}

/// Stands in the record for `count` events that are gone. It takes the `seq` of the last of them,
/// so every reader who would have met one of them meets it.
pub fn gap(session: Arc<str>, op: &'static str, seq: u64, time: Time, count: u64) -> Event {
    let mut event =
        Event { seq, time, session, kind: Kind::Lost, op: op.into(), count, ..Event::default() };
    let reason = match op {
        EXPIRED => "dropped to keep the store within its size and age",
        _ => "the store could not be written",
    };
    event.details_mut().reason = Some(reason.into());
    event
}
