//! The files in deploy/, each checked by the program that reads it, and the manual.
//! `cargo xtask vm-test` covers
//! the package and the running service.

#[path = "../support/mod.rs"]
mod support;

mod cloud_init;
mod grafana;
mod manual;
mod pages;
mod prometheus;
mod reference;
mod systemd;
mod tutorial;

/// The text of a file in deploy/.
fn shipped(name: &str) -> String {
    std::fs::read_to_string(support::repository().join("deploy").join(name)).unwrap()
}
