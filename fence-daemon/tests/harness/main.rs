//! `fencectl check`, `learn` and `test`.

#[path = "../support/mod.rs"]
mod support;

#[path = "../../fuzz/src/lib.rs"]
mod fuzz;

mod formats;
mod handed_files;
mod inputs;
mod learning;
mod lines;
mod logs;
mod properties;
mod recordings;
mod scenarios;
mod sizes;
mod spellings;
mod wander;
mod wholeness;
