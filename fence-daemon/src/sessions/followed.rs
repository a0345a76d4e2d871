//! The containers that were attached by name. An engine removes a container's cgroup when it stops
//! and makes it anew when it starts, so each has a template in the kernel, as an attach rule does.

use super::Registry;
use super::cgroup::Cgroup;
use super::policy_cache::InstalledPolicy;
use super::saved::write_whole;
use crate::engine;
use crate::kernel::rules_of;
use anyhow::{Context, Result, ensure};
use fence_common::attached::{PATH_HASH_START, followed_key, hash_path_byte};
use fence_model::Session;
use fence_policy::Bound;
use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

pub const FOLDER: &str = "followed";
const VERSION: u32 = 1;
/// How often the engine is asked whether a container that has stopped is still there.
const PAUSE: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
pub struct Terms {
    pub container: String,
    pub engines: Vec<PathBuf>,
    /// The first one. The later ones have its name, labels and policy.
    pub session: Session,
    pub timeout: Option<Duration>,
}

#[derive(Serialize, Deserialize)]
struct Stored<T> {
    version: u32,
    terms: T,
    bound: Bound,
}

pub struct Followed {
    pub terms: Terms,
    pub installed: InstalledPolicy,
    /// A thread is waiting for the container to start again or to be removed.
    is_awaited: AtomicBool,
}

impl Registry {
    pub(super) fn follow(&self, terms: Terms, installed: InstalledPolicy) -> Result<()> {
        let stored =
            Stored { version: VERSION, terms: &terms, bound: installed.policy.bound().clone() };
        let (folder, text) = (self.site.state_dir.join(FOLDER), serde_json::to_vec(&stored)?);
        std::fs::create_dir_all(&folder)
            .and_then(|()| write_whole(&folder, &format!("{}.json", terms.container), &text))
            .with_context(|| format!("cannot write in {}", folder.display()))?;
        self.install(terms, installed)
    }

    fn install(&self, terms: Terms, installed: InstalledPolicy) -> Result<()> {
        let cgroup = PathBuf::from(&terms.session.cgroup);
        let (key, rules) =
            (self.template_for(&cgroup), rules_of(&installed.policy, &installed.lease, 0));
        let followed = Followed { terms, installed, is_awaited: false.into() };
        self.followed.lock().insert(cgroup, Arc::new(followed));
        self.kernel.put_session(key, rules)?;
        self.kernel.wake().map(drop)
    }

    pub(super) fn stop_following(&self, cgroup: &Cgroup) {
        let Some(followed) = self.followed.lock().remove(&cgroup.0) else { return };
        self.kernel.remove_session(self.template_for(&cgroup.0));
        let file =
            self.site.state_dir.join(FOLDER).join(format!("{}.json", followed.terms.container));
        if let Err(error) = std::fs::remove_file(&file) {
            log::warn!("cannot remove {}: {error}", file.display());
        }
    }

    pub(super) fn recover_followed(&self) {
        let files =
            std::fs::read_dir(self.site.state_dir.join(FOLDER)).into_iter().flatten().flatten();
        for file in files.map(|it| it.path()).filter(|it| it.extension() == Some("json".as_ref())) {
            let recover = || {
                let Stored { version, terms, bound } =
                    serde_json::from_slice(&std::fs::read(&file)?)?;
                ensure!(version == VERSION, "it has version {version}");
                self.install(terms, self.policy_cache.get(&self.kernel, bound)?)
            };
            if let Err(error) = recover() {
                log::error!(
                    "the container of {} will restart unwatched: {error:#}",
                    file.display()
                );
            }
        }
        let known: Vec<_> = self.followed.lock().keys().map(|it| self.template_for(it)).collect();
        let strays = self
            .kernel
            .keys()
            .into_iter()
            .filter(|key| *key >= followed_key(0) && !known.contains(key));
        strays.for_each(|key| self.kernel.remove_session(key));
    }

    /// Forgets, in time, each one that its engine has removed.
    pub(crate) fn watch_for_removals(self: &Arc<Self>) {
        for (cgroup, followed) in self.followed.lock().clone() {
            if cgroup.exists() || followed.is_awaited.swap(true, SeqCst) {
                continue;
            }
            let registry = self.clone();
            let ask = move || {
                match engine::find(&followed.terms.engines, &followed.terms.container) {
                    Ok(None) => registry.stop_following(&Cgroup(cgroup)),
                    _ => std::thread::sleep(PAUSE),
                }
                followed.is_awaited.store(false, SeqCst);
            };
            if let Err(error) = std::thread::Builder::new().name("engine".into()).spawn(ask) {
                log::warn!("cannot ask an engine about a container: {error}");
            }
        }
    }

    fn template_for(&self, cgroup: &Path) -> u64 {
        followed_key(self.path_from_root(cgroup).bytes().fold(PATH_HASH_START, hash_path_byte))
    }

    pub(super) fn path_from_root(&self, cgroup: &Path) -> String {
        format!("/{}", cgroup.strip_prefix(&self.cgroup_root.0).unwrap_or(cgroup).display())
    }
}
