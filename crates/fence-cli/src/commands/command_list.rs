//! `fencectl commands`.

use super::table::{Table, span, write_json};
use crate::client::{Address, session_path};
use crate::launch;
use anyhow::Result;
use fence_model::commands::{Command, CommandList};
use fence_model::text::{abridged, counted};
use std::collections::BTreeMap;
use std::io::{self, Write};

const MAX_TEXT_CHARS: usize = 200;
const MAX_SHOWN_VIOLATIONS: usize = 5;
const MAX_INDENT: usize = 8;
const HEAD: [&str; 9] =
    ["#", "STATUS", "TOOK", "READS", "WRITES", "EXECS", "CONNECTS", "VIOLATIONS", "COMMAND"];

#[derive(clap::Args)]
pub struct Args {
    /// The session's id or name
    id: String,
    /// Only commands that broke a rule
    #[arg(long)]
    violations: bool,
    /// Show the wrappers that agents put around their commands
    #[arg(long)]
    full: bool,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args, daemon: &Address) -> Result<i32> {
    let path = format!("{}/commands", session_path(&args.id));
    let CommandList { mut commands, missing_events } = launch::reach(daemon)?.get(&path)?;
    commands.retain(|command| !args.violations || command.violation_count > 0);
    if args.json {
        write_json(&commands)?;
    } else {
        let mut out = io::BufWriter::new(io::stdout().lock());
        table(&commands, args.full).write(&mut out)?;
        out.flush()?;
        if !args.full && commands.iter().any(|command| command.inner.is_some()) {
            eprintln!("fence: an agent's wrapper around its commands is left out; --full shows it");
        }
    }
    if missing_events > 0 {
        let missing = counted(missing_events, "event");
        eprintln!("fence: the record lacks {missing}, so this list may be incomplete");
    }
    Ok(0)
}

/// A command is indented below the one that started it, and its violations below it.
fn table(commands: &[Command], is_full: bool) -> Table {
    let mut table = Table::default();
    table.row(HEAD);
    let mut depths = BTreeMap::new();
    for command in commands {
        let parent = command.parent.and_then(|parent| depths.get(&parent));
        let depth = parent.map_or(0, |depth| MAX_INDENT.min(depth + 1));
        depths.insert(command.number, depth);
        let indent = "  ".repeat(depth);
        let text = command.inner.as_ref().filter(|_| !is_full).unwrap_or(&command.text);
        table.row([
            command.number.to_string(),
            command.status.map_or("-".into(), |status| status.to_string()),
            command.duration_ms.map_or("-".into(), span),
            command.reads.to_string(),
            command.writes.to_string(),
            command.execs.to_string(),
            command.connects.to_string(),
            command.violation_count.to_string(),
            format!(
                "{indent}{}",
                abridged(text, if is_full { usize::MAX } else { MAX_TEXT_CHARS })
            ),
        ]);
        let mut rest = command.violation_count;
        for violation in command.violations.iter().take(MAX_SHOWN_VIOLATIONS) {
            table.row(["", &format!("! {}", violation.refusal())]);
            rest = rest.saturating_sub(violation.count);
        }
        if rest > 0 {
            table.row(["", &format!("! and {rest} more")]);
        }
    }
    table
}
