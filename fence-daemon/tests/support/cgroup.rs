//! Cgroups that a test makes, for a daemon to attach to.

use super::{cgroup_root, wait_until};
use std::fs;
use std::path::{Path, PathBuf};

/// A cgroup of the test's own, as an orchestrator would make it.
pub struct Cgroup(pub PathBuf);

impl Cgroup {
    pub fn new() -> Self {
        let folder = tempfile::Builder::new().prefix("fence-test-").tempdir_in(cgroup_root());
        Self(folder.unwrap().keep())
    }

    pub fn child(&self, name: &str) -> String {
        fs::create_dir_all(self.0.join(name)).unwrap();
        self.0.join(name).to_str().unwrap().to_owned()
    }

    pub fn name(&self) -> &str {
        self.0.file_name().unwrap().to_str().unwrap()
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = fs::write(self.0.join("cgroup.kill"), "1");
        remove_cgroup(&self.0);
    }
}

pub fn remove_cgroup(cgroup: &Path) {
    wait_until("the cgroup to be removed", || {
        let folders = walkdir::WalkDir::new(cgroup).contents_first(true).into_iter().flatten();
        folders.for_each(|folder| drop(fs::remove_dir(folder.path())));
        !cgroup.exists()
    });
}
