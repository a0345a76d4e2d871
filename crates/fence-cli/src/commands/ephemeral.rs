//! `diff`, `apply` and `discard`.

use super::table::write_json;
use crate::client::{Address, session_path};
use crate::launch;
use anyhow::Result;
use fence_model::Session;
use fence_model::changes::{Applied, Change, ChangeKind, Diff, EntryKind, Failure};
use fence_model::text::{counted, printable};
use std::io::{self, BufWriter, Write};

#[derive(clap::Args)]
pub struct DiffArgs {
    /// The session's id or name
    id: String,
    /// List the paths without their contents
    #[arg(long)]
    summary: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct ApplyArgs {
    /// The session's id or name
    id: String,
    /// Where the host has changed a file too, take the session's version
    #[arg(long)]
    force: bool,
    /// Where the host has changed a file too, keep the host's version
    #[arg(long, conflicts_with = "force")]
    skip_conflicts: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct DiscardArgs {
    /// The session's id or name
    id: String,
}

pub fn diff(args: DiffArgs, daemon: &Address) -> Result<i32> {
    let route = format!("{}/diff?patch={}", session_path(&args.id), !args.summary);
    let diff: Diff = launch::reach(daemon)?.get(&route)?;
    if args.json {
        write_json(&diff)?;
    } else {
        let mut out = BufWriter::new(io::stdout().lock());
        diff.changes.iter().try_for_each(|change| write_change(&mut out, change))?;
        out.flush()?;
        report("cannot read", &diff.unreadable);
        if diff.changes.is_empty() && diff.unreadable.is_empty() {
            eprintln!("fence: no changes");
        }
    }
    Ok(if diff.unreadable.is_empty() { 0 } else { fence_model::exit_status::INCONCLUSIVE })
}

fn write_change(out: &mut impl Write, change: &Change) -> io::Result<()> {
    let word = match change.change {
        ChangeKind::Added => "added",
        ChangeKind::Modified => "modified",
        ChangeKind::Deleted => "deleted",
    };
    let slash = if change.kind == EntryKind::Folder { "/" } else { "" };
    let note = if change.conflict { "  (conflict: the host has changed it too)" } else { "" };
    let note = if change.scratch { "  (scratch: it is never applied)" } else { note };
    writeln!(out, "{word:8} {}{slash}{note}", printable(&change.path))?;
    for line in change.patch.iter().flat_map(|patch| patch.split_terminator('\n')) {
        writeln!(out, "{}", line.split('\t').map(printable).collect::<Vec<_>>().join("\t"))?;
    }
    Ok(())
}

pub fn apply(args: ApplyArgs, daemon: &Address) -> Result<i32> {
    let on_conflict = match (args.force, args.skip_conflicts) {
        (true, _) => "overwrite",
        (_, true) => "skip",
        _ => "refuse",
    };
    let route = format!("{}/apply?on_conflict={on_conflict}", session_path(&args.id));
    let outcome: Applied = launch::reach(daemon)?.post(&route, &())?;
    if args.json {
        write_json(&outcome)?;
    }
    for path in &outcome.conflicts {
        eprintln!("fence: conflict: {} has changed since the session began", printable(path));
    }
    report("cannot apply", &outcome.failures);
    outcome.warnings.iter().for_each(|warning| eprintln!("fence: {}", printable(warning)));
    let advice = match (outcome.complete, outcome.failures.is_empty()) {
        (true, _) => "",
        (_, true) => "; choose with --force (the session's version) or --skip-conflicts (yours)",
        (_, false) => "; the rest is kept, so remove the cause and run `apply` again",
    };
    eprintln!("fence: applied {}{advice}", counted(outcome.applied, "change"));
    Ok(i32::from(!outcome.complete))
}

fn report(what: &str, failures: &[Failure]) {
    for Failure { path, reason } in failures {
        eprintln!("fence: {what} {}: {}", printable(path), printable(reason));
    }
}

pub fn discard(args: DiscardArgs, daemon: &Address) -> Result<i32> {
    let route = format!("{}/discard", session_path(&args.id));
    launch::reach(daemon)?.post::<Session>(&route, &())?;
    Ok(0)
}
