//! Secrets and rules on requests, with real clients and a TLS server on loopback.

#[path = "../support/mod.rs"]
mod support;

#[allow(dead_code)]
#[path = "../service/common.rs"]
mod common;
#[allow(dead_code)]
#[path = "../../fuzz/src/requests.rs"]
mod fuzz;
#[allow(dead_code)]
#[path = "../enforce/probe.rs"]
mod probe;

mod bad_input;
mod clients;
mod git;
mod hiding;
mod lifetime;
mod matcher;
mod neighbours;
mod rules;
mod server;
mod stage;
mod streams;
mod traced;
