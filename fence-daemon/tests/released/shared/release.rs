//! A released commit: its fixtures, and its build.

use crate::support::repository;
use std::fs;
use std::path::PathBuf;

pub struct Release {
    pub commit: String,
}

fn fixtures() -> PathBuf {
    repository().join("fence-daemon/tests/released")
}

impl Release {
    pub fn all() -> Vec<Self> {
        let names = fs::read_dir(fixtures()).unwrap().map(|entry| entry.unwrap().file_name());
        let commits = names
            .filter_map(|name| name.into_string().ok())
            .filter(|name| name.bytes().all(|byte| byte.is_ascii_hexdigit()));
        let all: Vec<_> = commits.map(|commit| Self { commit }).collect();
        assert!(!all.is_empty(), "{} holds no release", fixtures().display());
        all
    }

    pub fn path(&self, name: &str) -> String {
        format!("{}/{}/{name}", fixtures().display(), self.commit)
    }

    #[track_caller]
    pub fn read(&self, name: &str) -> String {
        let path = self.path(name);
        fs::read_to_string(&path).unwrap_or_else(|error| panic!("cannot read {path}: {error}"))
    }

    /// The folder of its `fence-daemon` and `fencectl`.
    #[track_caller]
    pub fn build(&self) -> PathBuf {
        let folder = repository().join("target/released").join(&self.commit);
        let is_built = ["fence-daemon", "fencectl"].iter().all(|name| folder.join(name).exists());
        assert!(
            is_built,
            "{} lacks its programs; `cargo xtask test` builds them",
            folder.display()
        );
        folder
    }
}
