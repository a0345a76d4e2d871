//! The policies inside the binaries.

use super::language::suggestion;

pub struct Shipped {
    pub name: &'static str,
    pub text: &'static str,
    /// It is no whole policy, but something to extend one with.
    pub is_add_on: bool,
}

macro_rules! ship {
    ($name:literal, add_on: $is_add_on:literal) => {
        Shipped {
            name: $name,
            text: include_str!(concat!("../../../policies/", $name, ".toml")),
            is_add_on: $is_add_on,
        }
    };
}

pub static SHIPPED: [Shipped; 12] = [
    ship!("default", add_on: false),
    ship!("strict", add_on: false),
    ship!("container", add_on: false),
    ship!("machine", add_on: false),
    ship!("github", add_on: true),
    ship!("gitlab", add_on: true),
    ship!("claude-code", add_on: true),
    ship!("codex", add_on: true),
    ship!("gemini-cli", add_on: true),
    ship!("aider", add_on: true),
    ship!("hidden-keys", add_on: true),
    ship!("no-push", add_on: true),
];

impl Shipped {
    pub const DEFAULT: &Self = &SHIPPED[0];

    pub fn find(name: &str) -> Option<&'static Self> {
        SHIPPED.iter().find(|shipped| shipped.name == name)
    }

    /// The comment on its first line.
    pub fn summary(&self) -> &'static str {
        self.text.lines().next().unwrap_or_default().trim_start_matches("# ")
    }

    /// `; did you mean ...?` with the shipped name nearest to `wrong`.
    pub fn suggestion(wrong: &str) -> String {
        suggestion(wrong, SHIPPED.iter().map(|shipped| shipped.name))
    }
}
