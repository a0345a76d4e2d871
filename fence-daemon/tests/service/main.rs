//! The daemon as a service: sessions, the API, metrics and the export, through crashes.
//!
//! With `FENCE_SOAK=1`, the tests whose names hold `soak` run at their full size.

#[path = "../support/mod.rs"]
mod support;

mod attach;
mod bad_requests;
mod broker;
mod callers;
mod cgroup_parent;
mod changes;
mod clients;
mod common;
mod conclusions;
mod crashes;
mod export;
mod filters;
mod floods;
mod fork_server;
mod full_rings;
mod full_tables;
mod health;
mod homes;
mod hung_mounts;
mod listings;
mod load;
mod monitoring;
mod openapi;
mod otlp;
mod passing_mounts;
mod remote;
mod sessions;
mod settings;
mod storage;
mod store_loss;
mod streams;
