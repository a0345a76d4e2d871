//! The data that users see: events, sessions and the API's bodies. Nothing here does I/O.

#![forbid(unsafe_code)]

mod api;
mod call;
pub mod changes;
pub mod commands;
mod conclusion;
mod event;
pub mod exit_status;
mod filter;
mod grant;
mod query;
mod search;
#[cfg(feature = "secrets")]
pub mod secrets;
mod session;
pub mod size;
pub mod socket_owner;
mod suspects;
pub mod text;
mod time;
mod words;
mod wrappers;

pub use api::*;
pub use call::*;
pub use conclusion::{CallTally, Conclusion};
pub use event::*;
pub use filter::{Filter, escape};
pub use grant::{Entries, Grant, GrantEnd, GrantList, NewGrant, Reach};
pub use query::{MAX_PAGE_EVENTS, Query, kind_bit};
pub use search::Search;
pub use session::*;
pub use suspects::Suspects;
pub use time::Time;
