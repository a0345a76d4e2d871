//! `fencectl`: its commands, the API's client, and all that needs no daemon. It runs as its user.

pub mod client;
pub mod commands;
pub mod dry_run;
pub mod formats;
pub mod launch;
pub mod offline;
pub mod reach;
pub mod runtime;
pub mod scenario;
mod users;
