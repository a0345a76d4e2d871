//! Putting a fixture back where a daemon finds it, and starting that daemon.

use super::site::Site;
use crate::support::{Cgroup, wait_until};
use serde_json::{Value, json};
use std::fs;
use std::time::SystemTime;

/// Without these, tar drops the marks of opaque and renamed folders.
pub const TAR: [&str; 4] = ["tar", "--xattrs", "--xattrs-include=trusted.*", "--numeric-owner"];

impl Site {
    fn unpack(&self, archive: &str, folder: &str) {
        self.tool(&[&TAR[..], &["-xpf", &self.file(archive), "-C", folder]].concat());
    }

    fn read_json(&self, path: &str) -> Value {
        serde_json::from_str(&self.read(path)).unwrap()
    }

    pub fn restore_store(&self) {
        self.unpack("store.tar.gz", &self.state);
        self.serve("");
    }

    /// The store, the layers of its ephemeral session, and the real files that they cover.
    pub fn restore_ephemeral(&self) {
        self.unpack("ephemeral/project.tar.gz", &self.work);
        self.unpack("ephemeral/layers.tar.gz", &self.state);
        // No call sets a file's ctime, so the session must seem to have started after the unpacking.
        // Otherwise every file would count as changed by the host.
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap();
        for session in fs::read_dir(format!("{}/sessions", self.state)).unwrap() {
            let path = format!("{}/changes/manifest.json", session.unwrap().path().display());
            let mut manifest = self.read_json(&path);
            manifest["started"] = json!([now.as_secs(), now.subsec_nanos()]);
            fs::write(path, manifest.to_string()).unwrap();
        }
        self.restore_store();
    }

    /// A `session.json` is of use only while its session lives. So this starts a session under the
    /// same policy, and leaves the next daemon nothing to know it by but the fixture.
    pub fn restore_session(&self) {
        self.serve("");
        let id = self.session(&["--policy", &self.file("policies/rules.toml")]);
        let live = self.describe(&id);
        self.stop_daemon();

        let path = format!("{}/sessions/{id}/session.json", self.state);
        let mut saved = self.read_json(&self.file("session.json"));
        saved["key"] = self.read_json(&path)["key"].take();
        for place in ["id", "cgroup", "control"] {
            saved["session"][place] = live[place].clone();
        }
        fs::write(path, saved.to_string()).unwrap();
        self.tool(&["find", &self.state, "-maxdepth", "1", "-name", "events.db*", "-delete"]);
        self.restart();
    }

    /// Also makes a cgroup that the config's attach rule matches.
    pub fn restore_config(&self) -> Cgroup {
        self.write(&format!("{}/token", self.root), "a-made-up-token-for-the-fixture\n");
        self.start_daemon(&["--config", &self.file("config.toml")]);
        let cgroup = Cgroup::new();
        cgroup.child("fixture-build");
        wait_until("the attach rule to apply", || {
            self.get("/v1/sessions").ok()["sessions"] != json!([])
        });
        cgroup
    }
}
