//! Ephemeral sessions: their writes go to layers in the daemon's state, until `apply` or `discard`.

mod apply;
mod baseline;
mod change_set;
mod folding;
mod git;
mod overlay;
mod patch;
mod remove;
mod runs_later;
mod selection;
mod steps;
mod tree;

use anyhow::{Context, Result, anyhow};
use baseline::Baseline;
use change_set::ChangeSet;
use fence_model::text::from_bytes;
use fence_sandbox::confine::layers::{CHANGES, MANIFEST};
use fence_sandbox::confine::mounts::bytes;
use fence_sandbox::confine::user::as_user;

pub use fence_model::changes::*;
pub(crate) use patch::Wanted;
pub(crate) use remove::remove_session_folder;
pub(crate) use selection::Selection;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, TryRecvError};
use std::time::Duration;

/// A walk goes one call deeper for each folder in a path.
const STACK_BYTES: usize = 16 << 20;

/// `folder` is the session's own in the daemon's state.
pub fn diff(folder: &Path, with_patches: bool) -> Result<Diff> {
    diff_of(folder, &Wanted { with_patches, folds: false, paths: Selection::default() })
}

pub(crate) fn diff_of(folder: &Path, wanted: &Wanted) -> Result<Diff> {
    on_own_thread(|| {
        let Some(change_set) = ChangeSet::open(folder)? else { return Ok(Diff::default()) };
        let (saved, mut baseline) = (change_set.saved_steps()?, Baseline::read(&change_set)?);
        as_user(change_set.account(), || {
            let mut steps = saved.map_or_else(|| steps::find(&change_set, &mut baseline), Ok)?;
            // What the user cannot read there is no loss, since none of it is applied.
            steps.steps.extend(steps::find_scratch(&change_set, &mut baseline)?.steps);
            Ok(patch::describe(&change_set, &steps, wanted))
        })
    })
}

/// Writes an ended session's changes to the real files, as the session's user.
pub fn apply(folder: &Path, on_conflict: OnConflict) -> Result<Applied> {
    apply_to(folder, on_conflict, &Selection::default())
}

/// The other changes are kept.
pub(crate) fn apply_to(
    folder: &Path,
    on_conflict: OnConflict,
    paths: &Selection,
) -> Result<Applied> {
    on_own_thread(|| {
        let Some(change_set) = ChangeSet::open(folder)? else {
            return Ok(Applied { complete: true, ..Applied::default() });
        };
        let outcome = apply::run(&change_set, on_conflict, paths)?;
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

pub(crate) fn has_changes(folder: &Path) -> bool {
    // Changes that cannot be looked at are not known to be gone.
    let found = folder.join(CHANGES).join(MANIFEST).try_exists();
    found.unwrap_or_else(|error| error.kind() != std::io::ErrorKind::NotADirectory)
}

/// Takes a live session's [`Baseline`], on a thread of its own since the files may be slow.
pub(crate) struct BaselineTaker {
    running: mpsc::Sender<()>,
    done: mpsc::Receiver<()>,
}

impl BaselineTaker {
    pub fn start(folder: PathBuf, workdir: String) -> Self {
        let ((running, ended), (working, done)) = (mpsc::channel(), mpsc::channel::<()>());
        let take = move || {
            let has_ended = || ended.try_recv() == Err(TryRecvError::Disconnected);
            let early = add_to_baseline(&folder, |baseline, change_set| {
                baseline.note_early(change_set, &workdir, has_ended);
                Ok(())
            });
            let _ = ended.recv();
            let late = add_to_baseline(&folder, |baseline, change_set| {
                baseline.start_noting();
                steps::find(change_set, baseline).map(drop)
            });
            if let Err(error) = early.and(late) {
                log::warn!("`apply` may see needless conflicts in {}: {error:#}", folder.display());
            }
            drop(working);
        };
        let thread = std::thread::Builder::new().name("ephemeral".into()).stack_size(STACK_BYTES);
        let _ =
            thread.spawn(take).inspect_err(|error| log::warn!("cannot start a thread: {error}"));
        Self { running, done }
    }

    /// Once the session has no process left. It goes on behind if it takes long.
    pub fn finish(self) {
        const PATIENCE: Duration = Duration::from_secs(3);
        drop(self.running);
        let _ = self.done.recv_timeout(PATIENCE);
    }
}

fn add_to_baseline(
    folder: &Path,
    add: impl FnOnce(&mut Baseline, &ChangeSet) -> Result<()>,
) -> Result<()> {
    let Some(change_set) = ChangeSet::open(folder)? else { return Ok(()) };
    let mut baseline = Baseline::read(&change_set)?;
    as_user(change_set.account(), || add(&mut baseline, &change_set))?;
    baseline.save(&change_set)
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
