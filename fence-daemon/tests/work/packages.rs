//! Package managers and compilers, with a fresh home and registries on loopback.

use crate::as_each_user;
use crate::support::{Fence, Mock, venv_tool};
use serde_json::json;
use std::path::Path;

#[test]
fn npm_installs_from_a_registry_and_runs_a_test() {
    as_each_user(|fence| {
        let source = format!("{}/package", fence.outside);
        fence.write(&format!("{source}/package.json"), r#"{"name":"dep","version":"1.0.0"}"#);
        fence.write(&format!("{source}/index.js"), "module.exports = 42");
        fence.unfenced("cd ../outside && tar czf dep.tgz package").assert_status(0);
        let tarball = std::fs::read(format!("{}/dep.tgz", fence.outside)).unwrap();
        let registry = Mock::http_with("127.0.0.1:4873", move |head, _| {
            let dist = json!({"tarball": "http://127.0.0.1:4873/dep.tgz"});
            let versions = json!({"1.0.0": {"name": "dep", "version": "1.0.0", "dist": dist}});
            let listing =
                json!({"name": "dep", "dist-tags": {"latest": "1.0.0"}, "versions": versions});
            match head.contains(".tgz") {
                true => (200, "application/octet-stream", tarball.clone()),
                false => (200, "application/json", listing.to_string().into_bytes()),
            }
        });
        fence.write("package.json", r#"{"scripts":{"test":"node -p 'require(`dep`)'"}}"#);
        let address = format!("npm_config_registry=http://{}", registry.target);
        let options = ["--allow-connect", &registry.target, "--env", &address];
        let run = fence.sh_with(&options, "npm install --silent dep && npm test --silent");
        run.assert_clean().assert_stdout("42\n");
        assert!(fence.exists("~/.npm/_cacache"));
    });
}

#[test]
fn npm_calls_no_registry_for_a_local_job() {
    let fence = Fence::start();
    fence.write("dep/package.json", r#"{"name":"dep","version":"1.0.0"}"#);
    fence.sh("npm install ./dep").assert_clean().assert_stdout_has("added 1 package");
}

/// An index with one wheel, `dep`.
pub fn python_index(fence: &Fence) -> Mock {
    const WHEEL: &str = "dep-1.0-py3-none-any.whl";
    for (name, text) in [
        ("dep.py", "print(42)"),
        ("dep-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: dep\nVersion: 1.0\n"),
        (
            "dep-1.0.dist-info/WHEEL",
            "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        ),
        ("dep-1.0.dist-info/RECORD", "dep.py,,\n"),
    ] {
        fence.write(&format!("{}/{name}", fence.outside), text);
    }
    fence
        .unfenced(&format!("cd ../outside && python3 -m zipfile -c {WHEEL} dep*"))
        .assert_status(0);
    let wheel = std::fs::read(format!("{}/{WHEEL}", fence.outside)).unwrap();
    Mock::http_with("127.0.0.1:0", move |head, _| match head.contains(".whl") {
        true => (200, "application/octet-stream", wheel.clone()),
        false => {
            (200, "text/html", format!("<!DOCTYPE html><a href='/{WHEEL}'>{WHEEL}</a>").into())
        }
    })
}

#[test]
fn pip_installs_into_a_new_venv() {
    let fence = Fence::start_as(crate::support::User::Nobody);
    let index = python_index(&fence);
    let install = format!("venv/bin/pip install -q -i http://{} dep", index.target);
    let script = format!("python3 -m venv venv && {install} && venv/bin/python -c 'import dep'");
    fence
        .sh_with(&["--allow-connect", &index.target], &script)
        .assert_clean()
        .assert_stdout("42\n");
}

#[test]
fn uv_installs_through_its_cache() {
    let fence = Fence::start();
    let (uv, index) = (venv_tool("uv"), python_index(&fence));
    let install = format!("{uv} pip install -q -i http://{} dep", index.target);
    let script = format!("{uv} venv -q && {install} && .venv/bin/python -c 'import dep'");
    fence
        .sh_with(&["--allow-connect", &index.target], &script)
        .assert_clean()
        .assert_stdout("42\n");
    assert!(fence.exists("~/.cache/uv/CACHEDIR.TAG"));
}

#[test]
fn cargo_fetches_builds_and_runs_threads_and_children() {
    let fence = Fence::start();
    fence.write("~/.gitconfig", crate::git::GITCONFIG);
    let package =
        |name: &str| format!("[package]\nname = '{name}'\nversion = '0.1.0'\nedition = '2024'\n");
    let dep = format!("{}/dep", fence.outside);
    fence.write(&format!("{dep}/Cargo.toml"), package("dep"));
    fence.write(&format!("{dep}/src/lib.rs"), "pub const N: &str = \"42\";");
    fence
        .unfenced(&format!("cd {dep} && git init -q && git add . && git commit -qm a"))
        .assert_status(0);
    fence
        .write("Cargo.toml", package("app") + &format!("[dependencies]\ndep.git = 'file://{dep}'"));
    let child = "std::process::Command::new(\"echo\").arg(dep::N).status().unwrap()";
    fence.write(
        "src/main.rs",
        format!("fn main() {{ std::thread::spawn(|| {child}).join().unwrap(); }}"),
    );
    let toolchain = Path::new(env!("CARGO")).parent().unwrap().display();
    let run = fence.sh(&format!("PATH={toolchain}:$PATH cargo run -q"));
    run.assert_clean().assert_stdout("42\n");
    assert!(fence.exists("~/.cargo/git/db"));
}

#[test]
fn programs_and_logins_beside_the_caches_cannot_be_written() {
    let fence = Fence::start();
    let program = fence.write("~/.cargo/bin/cargo", "real");
    let login = fence.write("~/.cargo/credentials.toml", "decoy");
    let script = "echo x >~/.cargo/bin/cargo; echo x >~/.cargo/credentials.toml; echo x >~/.npmrc
                  echo x >~/.cargo/config.toml";
    fence.sh(script).assert_violations(&[
        json!({"rule": "default-write", "target": program}),
        json!({"rule": "credentials", "target": login}),
        json!({"rule": "credentials", "target": fence.path("~/.npmrc")}),
        json!({"rule": "default-write", "target": fence.path("~/.cargo/config.toml")}),
    ]);
    assert_eq!([fence.read(&program), fence.read(&login)], ["real", "decoy"]);
    assert!(!fence.exists("~/.npmrc") && !fence.exists("~/.cargo/config.toml"));
}

#[test]
fn make_and_gcc_build_a_program() {
    as_each_user(|fence| {
        fence.write(
            "main.c",
            "#include <stdio.h>\nint n(void);\nint main() { printf(\"%d\\n\", n()); }",
        );
        fence.write("n.c", "int n(void) { return 42; }");
        fence.write("Makefile", "main: main.o libn.a\nlibn.a: n.o\n\tar rcs $@ $^\n");
        fence.sh("make -s -j2 && ./main").assert_clean().assert_stdout("42\n");
        fence.sh_with(&["--policy", "strict"], "make -s -B").assert_clean();
    });
}
