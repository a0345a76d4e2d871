//! Calling cargo.

use crate::arch::Arch;
use crate::shell::{Run, root};
use anyhow::{Context, Result};
use std::env;
use std::path::PathBuf;
use std::process::Command;

pub fn command() -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.current_dir(root());
    // `cargo run` describes xtask in these. Build scripts that watch them, as ring's does, would
    // otherwise run again whenever xtask and plain cargo take turns.
    let describes_xtask = |name: &str| {
        ["CARGO_PKG_", "CARGO_MANIFEST_"].iter().any(|prefix| name.starts_with(prefix))
    };
    for (name, _) in env::vars_os().filter(|(name, _)| name.to_str().is_some_and(describes_xtask)) {
        cargo.env_remove(name);
    }
    cargo
}

/// cargo's output folder, wherever it is set to be.
pub fn target() -> Result<PathBuf> {
    let xtask = env::current_exe()?;
    Ok(xtask.ancestors().nth(2).context("xtask is not in a target folder")?.to_owned())
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Profile {
    /// Unoptimised: the binaries that the tests use
    Dev,
    Release,
}

#[derive(Clone, Copy, clap::Args)]
pub struct Build {
    #[arg(long, value_enum, default_value = "release")]
    pub profile: Profile,
    /// Cross-compile if it is not this machine's
    #[arg(long, value_enum, default_value_t = Arch::HOST)]
    pub arch: Arch,
}

impl Build {
    pub fn native(profile: Profile) -> Self {
        Self { profile, arch: Arch::HOST }
    }
}

fn build_for(arch: Arch) -> Command {
    let mut cargo = command();
    cargo.args(["build", "--locked"]);
    if let Some(target) = arch.cross_target() {
        let linker = format!("target.{target}.linker='{}'", arch.tool("gcc"));
        cargo.args(["--target", &target, "--config", &linker]);
    }
    cargo
}

/// Builds `fence-daemon` and `fencectl`, and returns their folder.
pub fn build_binaries(Build { profile, arch }: Build) -> Result<PathBuf> {
    let (flag, folder) = match profile {
        // Naming a test selects the tests' features, so that no dependency is compiled twice.
        Profile::Dev => ("--test=deploy", "debug"),
        Profile::Release => ("--release", "release"),
    };
    build_for(arch).args(["--bins", flag]).run()?;
    Ok(target()?.join(arch.cross_target().unwrap_or_default()).join(folder))
}

/// Builds one integration test, and returns its executable.
pub fn build_test(name: &str, arch: Arch) -> Result<PathBuf> {
    let format = "--message-format=json-render-diagnostics";
    let messages = build_for(arch).args([format, "--test", name]).read()?;
    let executable = messages
        .lines()
        .filter(|message| message.contains(r#""kind":["test"]"#))
        .find_map(|message| message.split_once(r#""executable":""#)?.1.split('"').next());
    Ok(executable.with_context(|| format!("cargo named no executable for {name}"))?.into())
}
