//! Taking the steps. They are noted down first, with copies of all that they move, and each can be
//! taken twice. So an `apply` that is cut short at any point can be run again.

use super::baseline::Baseline;
use super::change_set::ChangeSet;
use super::steps::{self, Pending, Source, Step, Steps};
use super::{Applied, Failure, OnConflict, Selection, Wanted, failure, git, patch, shown};
use anyhow::{Context, Result};
use fence_sandbox::confine::files;
use fence_sandbox::confine::mounts::from_root;
use fence_sandbox::confine::user::as_user;
use rustix::fs::Mode;
use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::path::Path;

pub fn run(change_set: &ChangeSet, on_conflict: OnConflict, paths: &Selection) -> Result<Applied> {
    let saved = change_set.saved_steps()?;
    let is_resumed = saved.is_some();
    let mut baseline = Baseline::read(change_set)?;
    let find = || as_user(change_set.account(), || steps::find(change_set, &mut baseline));
    let mut steps = saved.map_or_else(find, Ok)?;
    let failures = unchanged(change_set, &steps, paths);
    if !failures.is_empty() {
        return Ok(Applied { failures, ..Applied::default() });
    }
    if on_conflict != OnConflict::Overwrite {
        let failures = as_user(change_set.account(), || missing_trees(change_set))?;
        if !failures.is_empty() {
            return Ok(Applied { failures, ..Applied::default() });
        }
    }
    if on_conflict == OnConflict::Refuse {
        let conflicts = as_user(change_set.account(), || Ok(conflicts(change_set, &steps, paths)))?;
        if !conflicts.is_empty() {
            return Ok(Applied { conflicts, ..Applied::default() });
        }
    }
    if !is_resumed {
        as_user(change_set.account(), || copy_moved(change_set, &mut steps))?;
        change_set.save_steps(&steps)?;
    }
    as_user(change_set.account(), || take_all(change_set, &steps, on_conflict, paths))
}

/// The paths that were asked for, and have no change at or below them.
fn unchanged(change_set: &ChangeSet, steps: &Steps, paths: &Selection) -> Vec<Failure> {
    let has_step = |path| steps.steps.iter().any(|step| step.path(change_set).starts_with(path));
    let unchanged = paths.0.iter().filter(|path| !has_step(*path));
    unchanged.map(|path| failure(path, "the session has changed nothing there")).collect()
}

/// A path needs the folders above it.
fn is_chosen(change_set: &ChangeSet, step: &Step, paths: &Selection) -> bool {
    let path = step.path(change_set);
    paths.has(&path) || (!step.removes && paths.looks_into(&path))
}

/// The trees with changes that the host has renamed, removed or unmounted.
fn missing_trees(change_set: &ChangeSet) -> Result<Vec<Failure>> {
    const GONE: &str = "the folder is gone; put it back, or have --force make it anew";
    const UNMOUNTED: &str = "it is no longer mounted; mount it, or have --force write in its place";
    let mut missing = Vec::new();
    for (number, layer) in change_set.layers.iter().enumerate() {
        let is_gone = !change_set.may_make(number)
            && !change_set.host.entry(&layer.path)?.is_some_and(|top| top.is_folder());
        if (is_gone || change_set.is_unmounted(number))
            && let Some(upper) = layer.upper.entry(Path::new(""))?
            && !upper.names()?.is_empty()
        {
            missing.push(failure(&layer.path, if is_gone { GONE } else { UNMOUNTED }));
        }
    }
    Ok(missing)
}

fn conflicts(change_set: &ChangeSet, steps: &Steps, paths: &Selection) -> Vec<String> {
    let chosen = steps.steps.iter().filter(|step| is_chosen(change_set, step, paths));
    let pending = chosen.filter_map(|step| step.pending(change_set).ok()?);
    pending.filter(|step| step.conflict).map(|step| shown(&step.path)).collect()
}

/// One step may delete what a later one needs, so nothing is left to come from the host.
fn copy_moved(change_set: &ChangeSet, steps: &mut Steps) -> Result<()> {
    for (number, step) in steps.steps.iter_mut().enumerate() {
        if let Some(Source::Host(path)) = &step.source {
            let (path, copy) = (Path::new(path), number.to_string());
            files::remove(&change_set.moved.0, copy.as_ref())?;
            files::copy(
                &change_set.host.0,
                &from_root(path),
                &change_set.moved.0,
                copy.as_ref(),
                change_set.session(),
            )
            .with_context(|| format!("cannot copy {}, which the session moved", shown(path)))?;
            step.source = Some(Source::Moved(number));
        }
    }
    // The layers were written without any waiting for the disk.
    Ok(rustix::fs::syncfs(&change_set.moved.0)?)
}

fn take_all(
    change_set: &ChangeSet,
    steps: &Steps,
    on_conflict: OnConflict,
    paths: &Selection,
) -> Result<Applied> {
    let wanted = Wanted { with_patches: false, folds: false, paths: Selection(paths.0.clone()) };
    let changes = patch::describe(change_set, steps, &wanted).changes;
    let (unreadable, unchosen): (Vec<_>, Vec<_>) =
        steps.unreadable.iter().cloned().partition(|it| paths.has(it.path.as_ref()));
    let (chosen, others): (Vec<_>, Vec<_>) =
        steps.steps.iter().partition(|step| is_chosen(change_set, step, paths));
    let mut outcome = Applied { failures: unreadable, ..Applied::default() };
    let layers: BTreeSet<_> = chosen.iter().map(|step| step.layer).collect();
    let tops = || layers.iter().map(|&layer| &change_set.layers[layer].path);
    for top in tops() {
        make_folders(change_set, top).with_context(|| format!("cannot make {}", shown(top)))?;
    }
    // What is removed may have been renamed, so it stays until all else is in place.
    let (removals, writes): (Vec<_>, Vec<_>) = chosen.into_iter().partition(|step| step.removes);
    writes.into_iter().for_each(|step| attempt(change_set, step, on_conflict, &mut outcome));
    if outcome.failures.is_empty() {
        removals.into_iter().for_each(|step| attempt(change_set, step, on_conflict, &mut outcome));
    }
    // The session's copy is about to go.
    for top in tops() {
        if let Some(folder) = change_set.host.entry(top)? {
            rustix::fs::syncfs(folder.open()?)?;
        }
    }
    let is_done = |step: &Step| step.pending(change_set).is_ok_and(|it| it.is_none());
    outcome.left =
        (others.into_iter().filter(|step| !is_done(step)).count() + unchosen.len()) as u64;
    if !outcome.conflicts.is_empty() || !outcome.failures.is_empty() || outcome.left > 0 {
        let paths = steps.steps.iter().map(|step| (step.path(change_set), is_done(step)));
        outcome.warnings = git::half_applied(&paths.collect::<Vec<_>>());
    }
    let is_taken = |path: &String| {
        !outcome.conflicts.contains(path) && outcome.failures.iter().all(|it| it.path != *path)
    };
    let later = changes.into_iter().filter_map(|it| Some((it.runs_later?, it.path)));
    let later = later.filter(|(_, path)| is_taken(path));
    let later = Vec::from_iter(later.map(|(why, path)| format!("{path} may run later: {why}")));
    outcome.warnings.extend(later);
    let is_settled = outcome.conflicts.is_empty() || on_conflict == OnConflict::Skip;
    outcome.complete = is_settled && outcome.failures.is_empty() && outcome.left == 0;
    Ok(outcome)
}

fn attempt(change_set: &ChangeSet, step: &Step, on_conflict: OnConflict, outcome: &mut Applied) {
    let path = step.path(change_set);
    let taken = match step.pending(change_set) {
        Ok(None) => return,
        Ok(Some(pending)) if pending.conflict && on_conflict != OnConflict::Overwrite => {
            return outcome.conflicts.push(shown(&path));
        }
        Ok(Some(pending)) => take(change_set, &pending),
        Err(error) => Err(error),
    };
    // The path, or a folder above it, is one that was left as the host has it.
    let is_in_the_way = |error: &io::Error| match error.kind() {
        ErrorKind::DirectoryNotEmpty => true,
        _ => path.ancestors().any(|folder| outcome.conflicts.contains(&shown(folder))),
    };
    match taken {
        Ok(()) => outcome.applied += 1,
        Err(error) if is_in_the_way(&error) => outcome.conflicts.push(shown(&path)),
        Err(error) => outcome.failures.push(failure(&path, error)),
    }
}

fn take(change_set: &ChangeSet, step: &Pending) -> io::Result<()> {
    let target = from_root(&step.path);
    let Some(new) = &step.new else { return files::remove(&change_set.host.0, &target) };
    if step.old.as_ref().is_some_and(|old| old.is_folder() != new.is_folder()) {
        files::remove(&change_set.host.0, &target)?;
    }
    files::copy(&new.tree.0, &new.path, &change_set.host.0, &target, change_set.session())
}

/// A cache folder that was made for the session is removed after it.
fn make_folders(change_set: &ChangeSet, path: &Path) -> io::Result<()> {
    if change_set.host.entry(path)?.is_none() {
        path.parent().map_or(Ok(()), |parent| make_folders(change_set, parent))?;
        let path = from_root(path);
        let (parent, name) = files::split(&change_set.host.0, &path)?;
        rustix::fs::mkdirat(parent, name, Mode::from_raw_mode(0o755))?;
    }
    Ok(())
}
