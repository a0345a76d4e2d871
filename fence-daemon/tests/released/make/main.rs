//! Makes one release's fixtures by running its build. `cargo xtask fixtures` starts it, as root.
//!
//! First the release writes its files. Then each is restored as a test would restore it, and the
//! release is asked about it.

#[path = "../../support/mod.rs"]
mod support;

#[allow(dead_code)]
#[path = "../../service/common.rs"]
mod service;

#[path = "../shared/mod.rs"]
mod shared;

mod questions;
mod sheet;
mod state;

use shared::release::Release;
use shared::site::Site;
use shared::{keys, names};
use std::fs;
use std::path::Path;
use std::process::Command;
use support::{finish, repository};

fn main() {
    let commit = std::env::args().nth(1).expect("run this by `cargo xtask fixtures REVISION`");
    let release = Release { commit };
    copy_inputs(&release);
    state::make(&release);
    questions::ask_all(&release);
    list_names(&release);
}

/// A site in which the release's own programs run.
fn site_of(release: &Release) -> Site {
    let site = Site::new(release);
    site.use_build(Some(release.build()));
    site
}

fn save(release: &Release, name: &str, content: impl AsRef<[u8]>) {
    let path = release.path(name);
    fs::create_dir_all(Path::new(&path).parent().unwrap()).unwrap();
    fs::write(path, content).unwrap();
}

/// What a user would have written, and the release's shipped policies as a user's own files.
fn copy_inputs(release: &Release) {
    let script = r#"cp -r fence-daemon/tests/released/make/inputs "$2" &&
        git -c safe.directory="$PWD" archive "$1" ':(glob)policies/*.toml' | tar -xC "$2""#;
    let mut shell = Command::new("bash");
    shell.args(["-o", "pipefail", "-c", script, "-", &release.commit, &release.path("")]);
    finish(shell.current_dir(repository())).assert_status(0);
    // Only a shipped add-on may drop a rule that it does not inherit.
    for file in fs::read_dir(release.path("policies")).unwrap().map(|file| file.unwrap().path()) {
        let text = fs::read_to_string(&file).unwrap();
        if text.starts_with("# Add-on") {
            fs::write(
                file,
                text.replacen("\nversion", "\nextends = \"./default.toml\"\nversion", 1),
            )
            .unwrap();
        }
    }
}

fn list_names(release: &Release) {
    let site = site_of(release);
    site.serve("");
    for (subject, names) in [
        ("commands", names::commands(&site)),
        ("api", names::api(&site)),
        ("metrics", names::metrics(&site)),
        ("shipped-policies", names::shipped_policies(&site)),
        ("keys", keys::names(&site)),
    ] {
        let lines: String = names.into_iter().map(|name| name + "\n").collect();
        save(release, &format!("names/{subject}.txt"), lines);
    }
}
