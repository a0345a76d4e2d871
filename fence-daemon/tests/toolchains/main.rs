//! Heavy toolchains under `default`, each beside a bare run.
//!
//! They run as `nobody`, who must be able to reach `target/tools`.

#[path = "../support/mod.rs"]
mod support;

mod desk;
mod first_runs;
mod javascript;
mod jvm;
mod learning;
#[path = "../work/machine.rs"]
mod machine;
mod mirrors;
mod servers;
