//! Where this daemon keeps its files, and how it is run.

use fence_policy::Context;
use parking_lot::Mutex;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

/// What a daemon puts in its state folder.
const OWN_ENTRIES: [&str; 14] = [
    super::calls::FOLDER,
    super::followed::FOLDER,
    super::litter::FOLDER,
    "sessions",
    "footprint",
    "bpf",
    "events.db",
    "events.db-wal",
    "events.db-shm",
    "seq",
    "token",
    "instance",
    "daemon.log",
    "fence.sock",
];

/// All its paths are absolute.
pub struct Site {
    pub state_dir: PathBuf,
    /// Tells this daemon's cgroups and pins from those of one with another state folder.
    pub instance: String,
    pub socket: PathBuf,
    pub secret_files: Vec<PathBuf>,
    /// Those that reloads have named: a renewed key may be another file.
    pub later_secrets: Mutex<Vec<PathBuf>>,
    pub config_file: Option<PathBuf>,
    pub policy_dir: Mutex<PathBuf>,
    pub resolver: Option<SocketAddr>,
    pub upstream_ca: Option<PathBuf>,
    pub through_systemd: bool,
}

impl Site {
    /// `base`, with fence's own files and the policy's protected from the session.
    pub(super) fn context(&self, base: Context, policy_files: &[String]) -> Context {
        let hidden = self.hidden(&[&base.workdir, &base.home]);
        Context { hidden, read_only: [policy_files, &self.read_only()].concat(), ..base }
    }
    /// What no session may read. `needed` are folders that must stay within its reach.
    pub fn hidden(&self, needed: &[&str]) -> Vec<String> {
        let holds = |folder: &&str| {
            Path::new(folder).canonicalize().is_ok_and(|it| it.starts_with(&self.state_dir))
        };
        let mut paths = match needed.iter().any(holds) {
            true => OWN_ENTRIES.iter().map(|name| self.state_dir.join(name)).collect(),
            false => vec![self.state_dir.clone()],
        };
        let later = self.later_secrets.lock();
        for own in [&self.socket].into_iter().chain(&self.secret_files).chain(&*later) {
            if !paths.iter().any(|hidden| own.starts_with(hidden)) {
                paths.push(own.clone());
            }
        }
        paths.iter().map(|path| path.to_string_lossy().into()).collect()
    }

    /// What no session may change, since later sessions would obey it.
    pub fn read_only(&self) -> Vec<String> {
        let policy_dir = self.policy_dir.lock().clone();
        let paths = self
            .config_file
            .iter()
            .chain(&self.upstream_ca)
            .chain(Some(&policy_dir))
            .filter(|path| path.exists());
        paths.map(|path| path.to_string_lossy().into()).collect()
    }
}

/// The work folder of a session whose caller named none.
pub fn scratch_folder(id: &str) -> PathBuf {
    Path::new("/var/tmp").join(format!("fence-{id}"))
}
