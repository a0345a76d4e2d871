//! `diff`, `apply` and `discard`.

use super::table::write_json;
use crate::client::{Address, Client, escape, session_path};
use crate::launch;
use anyhow::{Context, Result, ensure};
use fence_model::Session;
use fence_model::changes::{Applied, Change, ChangeKind, Diff, EntryKind, Failure, Fold, Folded};
use fence_model::text::{counted, printable};
use std::collections::BTreeMap;
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct DiffArgs {
    /// The session's id or name
    id: String,
    /// Only the changes at or below these
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Fold nothing: also list git's own files, what git ignores, and scratch trees
    #[arg(long)]
    all: bool,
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
    /// Only the changes at or below these; the others are kept
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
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

/// As parameters. A relative path starts from the current folder if that is within the session's work
/// folder, and else from the work folder.
fn selection(client: &Client, daemon: &Address, id: &str, paths: &[PathBuf]) -> Result<String> {
    let mut base = PathBuf::new();
    if matches!(daemon, Address::Socket(_)) && paths.iter().any(|path| path.is_relative()) {
        let workdir = client.session(id)?.workdir;
        base = std::env::current_dir().ok().filter(|it| it.starts_with(workdir)).unwrap_or(base);
    }
    let parameter = |path: &PathBuf| {
        ensure!(!path.as_os_str().is_empty(), "a path is empty");
        let mut path = base.join(path);
        // Changes are listed by their real paths. A last name that is a link stands for itself.
        if let (Address::Socket(_), Some(folder), Some(name)) =
            (daemon, path.parent(), path.file_name())
            && let Some(real) = folder.canonicalize().ok().filter(|_| folder.is_absolute())
        {
            path = real.join(name);
        }
        let text = path.to_str().with_context(|| format!("the path {path:?} is not UTF-8"))?;
        Ok(format!("&path={}", escape(text)))
    };
    paths.iter().map(parameter).collect()
}

pub fn diff(args: DiffArgs, daemon: &Address) -> Result<i32> {
    let (client, folds) = (launch::reach(daemon)?, !args.all && !args.json);
    let mut route = format!("{}/diff?patch={}", session_path(&args.id), !args.summary);
    route += if folds { "&fold=true" } else { "" };
    route += &selection(&client, daemon, &args.id, &args.paths)?;
    let diff: Diff = client.get(&route)?;
    if args.json {
        write_json(&diff)?;
    } else {
        let mut out = BufWriter::new(io::stdout().lock());
        let (folded, shown): (Vec<_>, Vec<_>) =
            diff.changes.iter().partition(|it| folds && it.folded.is_some() && !it.conflict);
        shown.iter().try_for_each(|change| write_change(&mut out, change))?;
        write_folded(&mut out, &folded)?;
        out.flush()?;
        if !folded.is_empty() {
            let folded = counted(folded.len() as u64, "path");
            eprintln!("fence: {folded} folded; name one, or give --all, to see it");
        }
        for change in &diff.changes {
            let path = printable(&change.path);
            change
                .runs_later
                .iter()
                .for_each(|why| eprintln!("fence: {path} may run later: {why}"));
        }
        report("cannot read", &diff.unreadable);
        if diff.changes.is_empty() && diff.unreadable.is_empty() {
            let place = if args.paths.is_empty() {
                ""
            } else {
                " at those paths; leave them out to see all"
            };
            eprintln!("fence: no changes{place}");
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
    let later = change.runs_later.as_ref().map(|why| format!("  (RUNS LATER: {why})"));
    writeln!(
        out,
        "{word:8} {}{slash}{note}{}",
        printable(&change.path),
        later.unwrap_or_default()
    )?;
    for line in change.patch.iter().flat_map(|patch| patch.split_terminator('\n')) {
        writeln!(out, "{}", line.split('\t').map(printable).collect::<Vec<_>>().join("\t"))?;
    }
    Ok(())
}

/// One line for each path that stands for some.
fn write_folded(out: &mut impl Write, changes: &[&Change]) -> io::Result<()> {
    let mut groups = BTreeMap::new();
    for (change, Folded { into, why }) in
        changes.iter().filter_map(|it| Some((it, it.folded.as_ref()?)))
    {
        let is_file = change.path == *into && change.kind != EntryKind::Folder;
        groups.entry(into).or_insert((0, why, is_file)).0 += 1;
    }
    for (path, (count, why, is_file)) in groups {
        let why = match why {
            Fold::Git => "git's own",
            Fold::Ignored => "ignored by git",
            Fold::Scratch => "scratch: never applied",
        };
        match is_file {
            true => writeln!(out, "added    {}  ({why})", printable(path))?,
            false => {
                writeln!(out, "folded   {}/  ({}, {why})", printable(path), counted(count, "path"))?
            }
        }
    }
    Ok(())
}

pub fn apply(args: ApplyArgs, daemon: &Address) -> Result<i32> {
    let on_conflict = match (args.force, args.skip_conflicts) {
        (true, _) => "overwrite",
        (_, true) => "skip",
        _ => "refuse",
    };
    let client = launch::reach(daemon)?;
    let paths = selection(&client, daemon, &args.id, &args.paths)?;
    let route = format!("{}/apply?on_conflict={on_conflict}{paths}", session_path(&args.id));
    let outcome: Applied = client.post(&route, &())?;
    if args.json {
        write_json(&outcome)?;
    }
    for path in &outcome.conflicts {
        eprintln!("fence: conflict: {} has changed since the session began", printable(path));
    }
    report("cannot apply", &outcome.failures);
    outcome.warnings.iter().for_each(|warning| eprintln!("fence: {}", printable(warning)));
    let is_settled =
        outcome.failures.is_empty() && (outcome.conflicts.is_empty() || args.skip_conflicts);
    let advice = match (is_settled, outcome.failures.is_empty()) {
        (true, _) if outcome.left > 0 => {
            &format!("; {} kept, to `apply` or `discard`", counted(outcome.left, "other"))
        }
        (true, _) => "",
        (_, true) => "; choose with --force (the session's version) or --skip-conflicts (yours)",
        (_, false) => "; the rest is kept, so remove the cause and run `apply` again",
    };
    eprintln!("fence: applied {}{advice}", counted(outcome.applied, "change"));
    Ok(i32::from(!is_settled))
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
