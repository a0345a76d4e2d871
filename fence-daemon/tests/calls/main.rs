//! What an agent framework plugs into: calls, lasting shells, files, MCP's tools and the Python client.

#[path = "../support/mod.rs"]
mod support;

#[allow(dead_code)]
#[path = "../service/common.rs"]
mod common;

mod background;
mod copy;
mod files;
mod foreground;
mod python;
mod recipes;
mod shell;
mod site;
