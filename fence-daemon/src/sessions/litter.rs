//! Removing what a supervisor could not take out of the home: cache folders that another session was
//! using, and all that it had made if it was killed.

use super::Registry;
use anyhow::Result;
use fence_sandbox::confine::made::{self, Made};
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::time::Duration;

/// In the state folder: the lists that are not done with, by session.
pub const FOLDER: &str = "made";
/// The home may be on a mount that hangs.
const PATIENCE: Duration = Duration::from_secs(2);

impl Registry {
    fn list_path(&self, id: &str) -> PathBuf {
        self.site.state_dir.join(FOLDER).join(id)
    }

    /// Takes over the list of a session that has no process left, if its supervisor left one.
    pub(super) fn take_litter(&self, id: &str) {
        let take = || -> Result<()> {
            let own = self.folder_of(id).join(made::FILE_NAME);
            if let Some(made) = Made::read(&own)? {
                self.litter.lock().insert(id.into(), Arc::new(made));
                std::fs::create_dir_all(self.list_path(""))?;
                std::fs::rename(own, self.list_path(id))?;
            }
            Ok(())
        };
        if let Err(error) = take() {
            log::warn!("session {id} may leave empty folders behind: {error:#}");
        }
    }

    /// Once the live sessions are known.
    pub(super) fn recover_litter(self: &Arc<Self>) {
        for list in std::fs::read_dir(self.list_path("")).into_iter().flatten().flatten() {
            let made = Made::read(&list.path()).inspect_err(|error| log::warn!("{error:#}"));
            let id = list.file_name().to_string_lossy().into_owned();
            self.litter.lock().extend(made.ok().flatten().map(|made| (id, Arc::new(made))));
        }
        self.sweep(None);
    }

    /// Goes through the lists of the sessions that had this home, or any.
    pub(super) fn sweep(self: &Arc<Self>, home: Option<&str>) {
        let mut lists = self.litter.lock().clone();
        lists.retain(|_, made| home.is_none_or(|home| made.home == home));
        let (done, all_done) = mpsc::channel::<()>();
        for (id, made) in lists {
            let (registry, done) = (self.clone(), done.clone());
            let sweep = move || {
                registry.sweep_one(&id, &made);
                drop(done);
            };
            if let Err(error) = std::thread::Builder::new().name("sweep".into()).spawn(sweep) {
                log::warn!("cannot remove unused cache folders: {error}");
            }
        }
        drop(done);
        let _ = all_done.recv_timeout(PATIENCE);
    }

    fn sweep_one(&self, id: &str, made: &Made) {
        // Asked first: a session that ends after this will find the list.
        let is_shared = !self.starting.lock().is_empty()
            || self.all().iter().any(|it| !it.has_ended() && it.session.lock().home == made.home);
        let is_all_gone = made.remove_unused(id).inspect_err(|error| log::warn!("{error:#}"));
        if !is_shared || is_all_gone.unwrap_or(false) {
            self.litter.lock().remove(id);
            let _ = std::fs::remove_file(self.list_path(id));
        }
    }
}
