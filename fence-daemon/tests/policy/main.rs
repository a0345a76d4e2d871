//! The policy language, its compiler and judge, and the commands that need no daemon.

#[path = "../support/mod.rs"]
mod support;

mod commands;
mod errors;
mod explain;
mod extending;
mod hints;
mod naive;
mod paths;
mod peers;
mod properties;
mod random;
mod reach;
mod scale;
mod shipped;
mod verdicts;
mod world;
