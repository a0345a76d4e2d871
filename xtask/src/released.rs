//! Builds of released commits, for the upgrade tests and for making fixtures.

use crate::shell::{self, Run, as_root, root, unless_made};
use crate::{cargo, setup};
use anyhow::{Context, Result, ensure};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

#[derive(clap::Args)]
pub struct Args {
    /// The released commit
    revision: String,
}

fn fixtures() -> PathBuf {
    root().join("fence-daemon/tests/released")
}

/// Builds each release that has fixtures, unless that has been done.
pub fn build_all() -> Result<()> {
    for entry in fs::read_dir(fixtures())? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        if name.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            build(&name)?;
        }
    }
    Ok(())
}

pub fn make_fixtures(args: Args) -> Result<()> {
    let name = commit(&args.revision, "--short=7")?;
    let folder = fixtures().join(&name);
    ensure!(!folder.exists(), "{} exists, and a release's fixtures never change", folder.display());
    setup::toolchain()?;
    setup::test_tools()?;
    cargo::command().args(["build", "--locked", "--example=make-fixtures"]).run()?;
    build(&name)?;
    let made = as_root(cargo::target()?.join("debug/examples/make-fixtures"))?.arg(&name).run();
    if made.is_err() {
        return as_root("rm")?.arg("-rf").arg(&folder).run().and(made);
    }
    let owner = fixtures().metadata()?;
    as_root("chown")?.arg("-R").arg(format!("{}:{}", owner.uid(), owner.gid())).arg(folder).run()
}

fn git() -> Command {
    let mut git = Command::new("git");
    git.current_dir(root());
    git
}

fn commit(revision: &str, form: &str) -> Result<String> {
    let found =
        git().args(["rev-parse", "--quiet", form, &format!("{revision}^{{commit}}")]).read();
    found.with_context(|| {
        format!("git has no commit {revision}; in a shallow clone, run `git fetch --unshallow`")
    })
}

/// Leaves the release's two programs in `target/released/NAME`.
fn build(name: &str) -> Result<()> {
    let folder = root().join("target/released").join(name);
    let commit = commit(name, "--verify")?;
    unless_made(&folder.join("commit"), &commit, || {
        eprintln!("xtask: building the release {name}");
        let source = shell::fresh_folder(folder.join("source"))?;
        let (archive, target) = (source.join("source.tar"), source.join("target"));
        borrow_dependencies(&cargo::target()?, &target)?;
        git().args(["archive", &commit, "--output"]).arg(&archive).run()?;
        // With the commit's own dates, cargo would take what was borrowed for a build of these files.
        Command::new("tar").args(["--touch", "-xf"]).arg(&archive).current_dir(&source).run()?;
        // Naming a test selects the tests' features, which the borrowed dependencies have.
        let arguments = ["build", "--locked", "--bins", "--test=deploy", "--target-dir"];
        let mut build = cargo::command();
        build
            .current_dir(&source)
            .env("CARGO_INCREMENTAL", "0")
            .args(arguments)
            .arg(&target)
            .run()?;
        for program in ["fence-daemon", "fencectl"] {
            shell::copy(&target.join("debug").join(program), &folder.join(program))?;
        }
        Ok(fs::remove_dir_all(source)?)
    })
}

/// Copies the compiled dependencies, most of which a release shares with the current build. To
/// build in the same folder would overwrite the current programs.
fn borrow_dependencies(from: &Path, to: &Path) -> Result<()> {
    let ebpf = ["ebpf-build/ebpf", "ebpf-build/bpfel-unknown-none/ebpf"];
    for profile in ebpf.into_iter().chain(["debug"]) {
        for part in [".fingerprint", "build", "deps"] {
            let (from, to) = (from.join(profile).join(part), to.join(profile).join(part));
            let entries = fs::read_dir(&from).into_iter().flatten().flatten();
            let is_wanted = |path: &PathBuf| {
                let name = path.file_name().unwrap_or_default().to_string_lossy();
                let is_program = path.is_file() && path.extension().is_none();
                !is_program && !name.trim_start_matches("lib").starts_with("fence")
            };
            let wanted: Vec<_> = entries.map(|entry| entry.path()).filter(is_wanted).collect();
            fs::create_dir_all(&to)?;
            // In parts, since a command line has a limit.
            for paths in wanted.chunks(500) {
                Command::new("cp").arg("-a").args(paths).arg(&to).run()?;
            }
        }
    }
    Ok(())
}
