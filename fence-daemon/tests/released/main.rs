//! What has been released keeps working: its names, the files that it wrote, and its live sessions.
//!
//! Each folder that is named for a commit holds one release's fixtures, and every test runs on all
//! of them. `cargo xtask fixtures` adds one, by the program in `make`.

#[path = "../support/mod.rs"]
mod support;

#[allow(dead_code)]
#[path = "../service/common.rs"]
mod service;

mod comparison;
mod config;
mod ephemeral;
mod names;
mod policies;
mod recording;
mod rust_paths;
mod sessions;
mod shared;
mod store;
mod upgrade;
