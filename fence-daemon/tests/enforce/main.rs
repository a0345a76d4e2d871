//! Enforcement, on the real kernel with the real daemon. Each test ends with a check, in the drop of
//! its `Fence`, that no pin, cgroup, mount or process is left.
//!
//! These tests also run in small guests, so they need only bash, coreutils and python3.

#[path = "../support/mod.rs"]
mod support;

mod acts;
mod callers;
mod coverage;
mod ephemeral;
mod faults;
mod folders;
mod helpers;
mod host;
mod links;
mod masks;
mod model;
mod modes;
mod names;
mod network;
mod preemption;
mod probe;
mod processes;
mod review;
mod routes;
mod syscalls;
mod table;
mod unsupported;
mod writes;
