//! The root daemon: eBPF programs and maps, the pipeline, the store, sessions, the API and the
//! export. docs/architecture.md says how its modules and the other crates fit together.

#![doc(hidden)]

pub mod api;
mod compat;
pub mod config;
pub mod daemon;
mod engine;
pub mod ephemeral;
pub mod export;
mod gateway;
pub mod journal;
pub mod kernel;
mod memory;
pub mod metrics;
pub mod pipeline;

pub mod service;
pub mod sessions;
pub mod store;
mod supervise;

pub use compat::*;
