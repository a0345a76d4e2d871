//! Where the programs under test and the tools for tests are.

use std::path::{Path, PathBuf};

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// `fencectl` or `fence-daemon`. In a guest they are in `FENCE_BIN_DIR`.
pub fn binary(name: &str) -> PathBuf {
    match (std::env::var_os("FENCE_BIN_DIR"), option_env!("CARGO_BIN_EXE_fencectl")) {
        (Some(folder), _) => Path::new(&folder).join(name),
        (None, Some(fencectl)) => Path::new(fencectl).with_file_name(name),
        (None, None) => panic!("cargo tells only tests where {name} is; set FENCE_BIN_DIR"),
    }
}

pub fn tools() -> PathBuf {
    repository().join("target/tools")
}

/// A program from `tests/requirements.txt`, or the `python` that can import those packages.
#[track_caller]
pub fn venv_tool(name: &str) -> String {
    installed(&format!("venv/bin/{name}"))
}

/// A program from `tests/package.json`.
#[track_caller]
pub fn node_tool(name: &str) -> String {
    installed(&format!("node_modules/.bin/{name}"))
}

#[track_caller]
pub fn node_modules() -> String {
    installed("node_modules")
}

/// What `xtask/containers.sh` has made.
#[track_caller]
pub fn container_tools() -> String {
    installed("containers")
}

/// A path below `target/tools`, such as one that a suite's `install.sh` makes.
#[track_caller]
pub fn installed(below: &str) -> String {
    let path = tools().join(below);
    assert!(path.exists(), "{} is missing; `cargo xtask test` installs it", path.display());
    path.into_os_string().into_string().unwrap()
}
