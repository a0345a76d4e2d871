//! Installs the build's toolchain and the tests' tools. Only what is missing is installed.

use crate::cargo;
use crate::shell::{self, Run, as_root, both, find, root, unless_made};
use anyhow::{Context, Result, ensure};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

const BPF_LINKER: &str = "0.13.0";
const CARGO_DENY: &str = "0.19.0";
const BUILD_PACKAGES: &[&str] = &["gcc", "libc6-dev"];
const TEST_PACKAGES: &[&str] = &[
    "bindfs",
    "btrfs-progs",
    "bubblewrap",
    "chromium",
    "curl",
    "default-jdk-headless",
    "gdb",
    "git",
    "golang-go",
    "hyperfine",
    "iproute2",
    "jq",
    "less",
    "lsof",
    "make",
    "mmdebstrap",
    "musl-tools",
    "nats-server",
    "nodejs",
    "npm",
    "openssh-server",
    "openssl",
    "procps",
    "prometheus",
    "python3-pip",
    "python3-venv",
    "shellcheck",
    "strace",
    "sudo",
    "systemd",
    "time",
    "tmux",
    "wget",
];
/// Packages that people often have from elsewhere, and the program that shows it.
const PROGRAMS: &[(&str, &str)] = &[
    ("chromium", "chromium"),
    ("default-jdk-headless", "javac"),
    ("gcc", "cc"),
    ("golang-go", "go"),
    ("nodejs", "node"),
    ("npm", "npm"),
];
/// What a package's scripts call to enable and start its service.
const SERVICE_HELPERS: &[&str] =
    &["deb-systemd-helper", "deb-systemd-invoke", "invoke-rc.d", "update-rc.d"];

#[derive(clap::Args)]
pub struct Args {
    /// Also install the tests' tools
    #[arg(long)]
    tests: bool,
}

pub fn run(args: Args) -> Result<()> {
    toolchain()?;
    if args.tests { test_tools() } else { Ok(()) }
}

/// Where the tests look for the tools that come from PyPI and npm.
pub fn tools() -> PathBuf {
    root().join("target/tools")
}

/// Installs what `cargo build` needs.
pub fn toolchain() -> Result<()> {
    // Elsewhere, that xtask itself was linked shows that there is a C compiler.
    if find("apt-get").is_some() {
        debian_packages(BUILD_PACKAGES)?;
    }
    let sysroot = Command::new("rustc").arg("--print=sysroot").current_dir(root()).read()?;
    let libraries = Path::new(&sysroot).join("lib");
    if !libraries.join("rustlib/src/rust/library/core").exists() {
        Command::new("rustup").args(["component", "add", "rust-src"]).current_dir(root()).run()?;
    }
    if !has_bpf_linker() {
        install_bpf_linker(&libraries)?;
        ensure!(has_bpf_linker(), "put cargo's bin folder on PATH, ahead of any other bpf-linker");
    }
    Ok(())
}

/// Builds `fence-daemon` and `fencectl`, with what that needs, and returns their folder.
pub fn binaries(build: cargo::Build) -> Result<PathBuf> {
    toolchain()?;
    build.arch.install_cross_toolchain()?;
    cargo::build_binaries(build)
}

fn has_bpf_linker() -> bool {
    let version = Command::new("bpf-linker").arg("--version").output();
    version.is_ok_and(|version| String::from_utf8_lossy(&version.stdout).contains(BPF_LINKER))
}

/// Links it against the toolchain's own LLVM, so that no LLVM package is needed.
fn install_bpf_linker(libraries: &Path) -> Result<()> {
    let llvm = fs::read_dir(libraries)?
        .filter_map(|entry| entry.ok()?.file_name().into_string().ok())
        .find(|name| name.starts_with("libLLVM.so.22"))
        .context("this toolchain has no LLVM 22; use Rust 1.95.0 from rustup")?;
    let libraries = libraries.display();
    let flags = [
        format!("-Lnative={libraries}"),
        format!("-Clink-arg=-l:{llvm}"),
        format!("-Clink-arg=-Wl,-rpath,{libraries}"),
    ];
    cargo::command()
        .args(["install", "bpf-linker", "--force", "--locked", "--version", BPF_LINKER])
        .args(["--no-default-features", "--features=llvm-22,no-llvm-linking"])
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
        // LLVM does the work, so optimising the linker itself gains nothing.
        .env("CARGO_PROFILE_RELEASE_OPT_LEVEL", "0")
        .env("CARGO_PROFILE_RELEASE_DEBUG", "false")
        .run()
}

/// From conda-forge if there is a micromamba, since building it takes minutes.
pub fn cargo_deny() -> Result<PathBuf> {
    let prefix = tools().join("cargo-deny");
    unless_made(&tools().join("cargo-deny-installed"), CARGO_DENY, || match find("micromamba") {
        Some(micromamba) => Command::new(micromamba)
            .args(["create", "--yes", "--quiet", "--channel=conda-forge", "--prefix"])
            .arg(&prefix)
            .arg(format!("cargo-deny={CARGO_DENY}"))
            .run(),
        None => cargo::command()
            .args([
                "install",
                "cargo-deny",
                "--debug",
                "--locked",
                "--version",
                CARGO_DENY,
                "--root",
            ])
            .arg(&prefix)
            .run(),
    })?;
    Ok(prefix.join("bin/cargo-deny"))
}

pub fn test_tools() -> Result<()> {
    debian_packages(TEST_PACKAGES)?;
    both(container_tools, || both(npm_tools, || python_tools().and_then(|()| python_client())))
}

pub fn container_tools() -> Result<()> {
    let (script, folder) = (root().join("xtask/containers.sh"), tools().join("containers"));
    debian_packages(&["mmdebstrap"])?;
    fs::create_dir_all(&folder)?;
    unless_made(&folder.join("made"), &shell::read(&script)?, || {
        eprintln!("xtask: unpacking the tests' container runtimes, and making their images");
        as_root(&script)?.arg(&folder).run()
    })
}

/// A suite whose tools are too heavy for CI has a script that installs them.
pub fn suite_tools(suite: &str) -> Result<()> {
    let script = root().join("fence-daemon/tests").join(suite).join("install.sh");
    if !script.exists() {
        return Ok(());
    }
    let folder = tools().join(suite);
    fs::create_dir_all(&folder)?;
    unless_made(&folder.join("made"), &shell::read(&script)?, || {
        eprintln!("xtask: installing the tools of the suite `{suite}`");
        Command::new(&script).current_dir(&folder).run()
    })
}

fn python_tools() -> Result<()> {
    let list = root().join("fence-daemon/tests/requirements.txt");
    let venv = tools().join("venv");
    unless_made(&venv.join("installed"), &shell::read(&list)?, || {
        eprintln!("xtask: installing the tests' Python tools");
        Command::new("python3").args(["-m", "venv"]).arg(&venv).run()?;
        Command::new(venv.join("bin/pip")).args(["install", "--quiet", "-r"]).arg(&list).run()
    })
}

/// Builds the client's wheel, and installs it beside the frameworks that it plugs into.
fn python_client() -> Result<()> {
    let (source, venv) = (root().join("clients/python"), tools().join("client"));
    let uv = || {
        let mut uv = Command::new(tools().join("venv/bin/uv"));
        uv.args(["--quiet", "--no-python-downloads"]).env("VIRTUAL_ENV", &venv);
        uv
    };
    let list = source.join("tests/requirements.txt");
    unless_made(&venv.join("installed"), &shell::read(&list)?, || {
        eprintln!("xtask: installing the frameworks that the Python client is tested with");
        uv().args(["venv", "--allow-existing", "--python=python3"]).arg(&venv).run()?;
        uv().args(["pip", "install", "-r"]).arg(&list).run()
    })?;
    let wheels = root().join("target/package");
    uv().args(["build", "--wheel", "--no-build-isolation", "--python"])
        .arg(&venv)
        .arg("--out-dir")
        .arg(&wheels)
        .arg(source)
        .run()?;
    let wheel = wheels.join(format!("fence_client-{}-py3-none-any.whl", env!("CARGO_PKG_VERSION")));
    uv().args(["pip", "install", "--no-deps", "--reinstall"]).arg(wheel).run()
}

fn npm_tools() -> Result<()> {
    let list = shell::read(&root().join("fence-daemon/tests/package.json"))?;
    unless_made(&tools().join("npm-installed"), &list, || {
        eprintln!("xtask: installing the tests' npm tools");
        shell::write(&tools().join("package.json"), &list)?;
        let lock = root().join("fence-daemon/tests/package-lock.json");
        if lock.exists() {
            fs::copy(lock, tools().join("package-lock.json"))?;
        }
        let quiet = ["--no-audit", "--no-fund", "--loglevel=error"];
        Command::new("npm").arg("install").args(quiet).current_dir(tools()).run()
    })
}

/// Installs those that are missing, and neither enables nor starts their services.
pub fn debian_packages(packages: &[&str]) -> Result<()> {
    let shims = tools().join("no-services");
    fs::create_dir_all(&shims)?;
    // Tasks that run side by side take turns, since `apt-get update` does not wait for its lock.
    let turn = File::open(&shims)?;
    turn.lock()?;

    let missing: Vec<_> = packages.iter().copied().filter(|name| !is_installed(name)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    let names = missing.join(" ");
    ensure!(find("apt-get").is_some(), "there is no apt-get to install these with: {names}");
    eprintln!("xtask: installing {names}");
    for shim in SERVICE_HELPERS.iter().map(|name| shims.join(name)).filter(|shim| !shim.exists()) {
        std::os::unix::fs::symlink("/bin/true", shim)?;
    }
    let apt = || -> Result<Command> {
        let mut apt = as_root("env")?;
        apt.args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq", "-y"]);
        Ok(apt)
    };
    // One source that is down must not stop an install that does not need it.
    if let Err(error) = apt()?.arg("update").run() {
        eprintln!("xtask: {error}; going on with the lists at hand");
    }
    apt()?
        .args(["install", "--no-install-recommends", "--no-remove", "-oDPkg::Lock::Timeout=600"])
        .arg(format!("-oDPkg::Path={}:/usr/sbin:/usr/bin:/sbin:/bin", shims.display()))
        .args(missing)
        .read()
        .map(drop)
}

fn is_installed(package: &str) -> bool {
    let program = PROGRAMS.iter().find(|(name, _)| *name == package);
    if program.is_some_and(|(_, program)| find(program).is_some()) {
        return true;
    }
    let status = Command::new("dpkg-query").args(["-Wf", "${db:Status-Status}", package]).output();
    status.is_ok_and(|status| status.stdout.starts_with(b"installed"))
}
