//! The page that shows what a session did: served live by the daemon, or printed as a report.
//!
//! Events are folded into a [`Summary`] of bounded size, which the scripts in `assets/` draw. The
//! live page fetches it from the API; a [`Report`] carries it inside, with the events themselves.

#![forbid(unsafe_code)]

mod archive;
mod embed;
mod page;
mod report;
mod summary;

pub use page::{LivePage, live_page};
pub use report::Report;
pub use summary::Summary;
