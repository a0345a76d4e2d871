//! `allow`, `revoke` and `grants`, on processes that are running.

#[path = "../support/mod.rs"]
mod support;

#[allow(dead_code)]
#[path = "../service/common.rs"]
mod common;

mod attached;
mod load;
mod network;
mod paths;
mod record;
mod refusals;
mod restarts;
mod stage;
