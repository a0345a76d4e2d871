//! What fence's eBPF programs and its daemon share: the layout of maps and ring records, and the
//! matchers that both run over a compiled policy.

#![no_std]
#![forbid(unsafe_code)]

#[macro_use]
mod codes;

pub mod amended;
pub mod attached;
pub mod automaton;
pub mod calls;
pub mod command;
pub mod gateway;
pub mod maps;
pub mod message;
pub mod offsets;
pub mod pinned;
pub mod record;
pub mod sockets;

/// The released names of `message`.
#[doc(hidden)]
pub mod note {
    pub use crate::message::{PRCTL_MESSAGE as PRCTL_NOTE, SupervisorMessage as Note, *};
}

/// Names the folder of pins. A daemon takes over only maps and records of its own version, so
/// a change to any layout in this crate needs a new one and a way to drain the old.
pub const LAYOUT_VERSION: u32 = 1;
