//! Builds the tests as the caller, and runs them as root.

use crate::cargo::{Build, Profile};
use crate::shell::{self, Run, both};
use crate::{cargo, released, setup};
use anyhow::Result;
use std::env;
use std::process::Command;

#[derive(clap::Args)]
pub struct Args {
    /// Passed to `cargo test`, as in `--test enforce network`
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    cargo_args: Vec<String>,
}

pub fn run(args: Args) -> Result<()> {
    let tools = || {
        setup::test_tools()?;
        let named = args.cargo_args.iter().map(|word| word.trim_start_matches("--test="));
        named.into_iter().try_for_each(setup::suite_tools)
    };
    both(tools, || {
        setup::toolchain()?;
        let rest = args.cargo_args.iter().filter(|argument| *argument != "--no-run");
        cargo::command().args(["test", "--no-run"]).args(rest).run()?;
        released::build_all()
    })?;
    cargo_test()?.arg("--no-fail-fast").args(&args.cargo_args).run()
}

pub fn soak() -> Result<()> {
    let binaries = both(setup::test_tools, || setup::binaries(Build::native(Profile::Release)))?;
    cargo_test()?
        .args(["--test=service", "--", "--nocapture", "--test-threads=1", "soak"])
        .env("FENCE_BIN_DIR", binaries)
        .env("FENCE_SOAK", "1")
        .run()
}

pub fn cargo_test() -> Result<Command> {
    let mut cargo = cargo::command();
    // An ordinary user's PATH lacks the folders of sshd and nats-server.
    let path = format!("{}:/usr/sbin:/sbin", env::var("PATH")?);
    cargo.arg("test").env("PATH", &path);
    if !shell::is_root() {
        let sudo = shell::sudo()?.display().to_string();
        // The tests should see root, and not a user who called sudo.
        let unset = ["-uSUDO_USER", "-uSUDO_UID", "-uSUDO_GID"];
        let path = format!("PATH={path}");
        let runner = [&[sudo.as_str(), "--preserve-env", "env"][..], &unset, &[&path]].concat();
        cargo.arg("--config").arg(format!("target.'cfg(unix)'.runner={runner:?}"));
    }
    Ok(cargo)
}
