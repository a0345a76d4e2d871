//! The agents' add-ons, with the real agents in a terminal and scripted models.

#[allow(dead_code)]
#[path = "../agents/pty.rs"]
mod pty;
#[path = "../support/mod.rs"]
mod support;

mod aider;
mod claude_code;
mod codex;
mod gemini_cli;
mod service;
mod stage;

#[test]
fn the_add_ons_scenarios_pass() {
    let scenarios = support::repository().join("policies/scenarios/add-ons.toml");
    support::finish(support::Fence::start().ctl(&["test"]).arg(scenarios)).assert_status(0);
}
