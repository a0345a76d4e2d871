//! Ephemeral sessions: their writes go to layers in the daemon's state, until `apply` or `discard`.

mod apply;
mod change_set;
mod overlay;
mod patch;
mod steps;
mod tree;

use anyhow::{Context, Result, anyhow};
use change_set::ChangeSet;
use fence_model::text::from_bytes;
use fence_sandbox::confine::mounts::bytes;
use fence_sandbox::confine::user::as_user;

pub use fence_model::changes::*;
use std::path::Path;

/// A walk goes one call deeper for each folder in a path.
const STACK_BYTES: usize = 16 << 20;

/// `folder` is the session's own in the daemon's state.
pub fn diff(folder: &Path, with_patches: bool) -> Result<Diff> {
    on_own_thread(|| {
        let Some(change_set) = ChangeSet::open(folder)? else { return Ok(Diff::default()) };
        let saved = change_set.saved_steps()?;
        as_user(change_set.account(), || {
            let steps = saved.map_or_else(|| steps::find(&change_set), Ok)?;
            Ok(patch::describe(&change_set, steps, with_patches))
        })
    })
}

/// Writes an ended session's changes to the real files, as the session's user.
pub fn apply(folder: &Path, on_conflict: OnConflict) -> Result<Applied> {
    on_own_thread(|| {
        let Some(change_set) = ChangeSet::open(folder)? else {
            return Ok(Applied { complete: true, ..Applied::default() });
        };
        let outcome = apply::run(&change_set, on_conflict)?;
        if outcome.complete {
            change_set::remove(folder)?;
        }
        Ok(outcome)
    })
}

pub fn discard(folder: &Path) -> Result<()> {
    on_own_thread(|| {
        // Changes that cannot be read can still be thrown away.
        let _lock = ChangeSet::open(folder);
        change_set::remove(folder)
    })
}

/// The work takes on the user's rights, which no shared thread should ever have.
fn on_own_thread<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().name("ephemeral".into()).stack_size(STACK_BYTES);
        let thread = thread.spawn_scoped(scope, work).context("cannot start a thread")?;
        thread.join().map_err(|_| anyhow!("the work on the session's changes broke off"))?
    })
}

fn shown(path: &Path) -> String {
    from_bytes(bytes(path)).into_owned()
}

fn failure(path: &Path, error: impl ToString) -> Failure {
    Failure { path: shown(path), reason: error.to_string() }
}
