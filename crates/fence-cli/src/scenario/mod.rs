//! Scenarios: a command, the decoys around it, and what must and must not come of it.

mod expect;
mod explain;
mod file;
mod matcher;
mod run;
mod scratch;

pub use expect::{Failure, Report, Status};
pub use file::{Scenario, load};
pub use run::Runner;

/// What `~` and `$WORKDIR` stand for in one run of a scenario.
#[derive(Clone, Debug)]
struct Folders {
    home: String,
    workdir: String,
}

impl Folders {
    /// The folder that `text` starts with as a variable, or else nothing, and the rest of it.
    fn split<'t>(&self, text: &'t str) -> (&str, &'t str) {
        let (first, rest) = text.split_at(text.find('/').unwrap_or(text.len()));
        match first {
            "~" | "$HOME" | "${HOME}" => (&self.home, rest),
            "$WORKDIR" | "${WORKDIR}" => (&self.workdir, rest),
            _ => ("", text),
        }
    }

    /// For checking a scenario before it has folders.
    fn example() -> Self {
        Self { home: "/home".into(), workdir: "/work".into() }
    }
}
