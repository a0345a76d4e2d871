//! The agents' add-ons, with the real agents in a terminal and scripted models.

#[path = "../support/mod.rs"]
mod support;
