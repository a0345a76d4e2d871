//! Heavy toolchains under `default`, each beside a bare run.

#[path = "../support/mod.rs"]
mod support;
