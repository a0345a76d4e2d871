//! Containers, with the real runc, crun, podman and dockerd. Each test starts its own.

#[path = "../support/mod.rs"]
mod support;

#[allow(dead_code)]
#[path = "../service/common.rs"]
mod common;

mod by_name;
mod debian;
mod files;
mod host;
mod network;
mod shim;
mod starts;
mod tags;
