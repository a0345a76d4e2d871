//! Ordinary work in a Debian container, under the `container` policy.

use crate::host::{Host, quoted};
use crate::support::{Mock, Resolver, Run, container_tools};
use serde_json::json;

const PACKAGE: &str =
    "Package: hello\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: a test\n";
const WORK: &str = r#"
set -e
apt-get -qq update && apt-get -qq install hello && hello
useradd -m builder && echo builder:made-up | chpasswd && su - builder -c 'touch ~/own'
git config --global user.name a && git config --global user.email a@example.com
git init -q /app/project && cd /app/project
echo 'int puts(const char *); int main(void) { return puts("built") < 0; }' > main.c
gcc -O2 -o main main.c && ./main
git add . && git commit -qm first && git gc -q && git clone -q . ../copy && rm -r ../copy
apt-get -qq purge hello
"#;

#[test]
fn apt_git_and_a_compile_are_clean_while_a_key_and_a_host_are_refused() {
    let host = Host::with_docker("");
    let fence = &host.fence;
    host.ok(&format!("docker import {}/debian.tar debian", container_tools()));
    fence.write("hello/DEBIAN/control", PACKAGE);
    fence.write("hello/usr/bin/hello", "#!/bin/sh\necho installed\n");
    let sum = host
        .ok("dpkg-deb --build hello hello.deb > /dev/null && sha256sum < hello.deb | cut -c -64");
    let package = std::fs::read(fence.path("hello.deb")).unwrap();
    let index = format!("{PACKAGE}Filename: hello.deb\nSize: {}\nSHA256: {sum}\n", package.len());
    fence.write("Packages", index);
    let (port, other) = (crate::support::free_port(), Mock::http("127.0.0.8:0"));
    let _mirror = crate::common::Talker::spawn(
        fence
            .command("python3")
            .args(["-m", "http.server", &port.to_string()])
            .stderr(std::process::Stdio::null()),
    );
    let _resolver = Resolver::start_at(
        "127.0.0.2:53",
        &[("mirror.test", "127.0.0.7"), ("other.test", "127.0.0.8")],
    );
    let sources =
        fence.write("sources.list", format!("deb [trusted=yes] http://mirror.test:{port} ./\n"));
    fence.write("ssh/id_ed25519", "decoy");
    host.watch(&format!(
        "policy = '{}'",
        host.policy(&format!("[allow]\nconnect = 'mirror.test:{port}'"))
    ));

    let volumes = format!("-v {sources}:/etc/apt/sources.list -v {}:/root/.ssh", fence.path("ssh"));
    host.ok(&format!(
        "docker run -d --name long --net host --dns 127.0.0.2 {volumes} debian sleep 600"
    ));
    let exec = |script: &str| {
        let run = host.sh(&format!("docker exec long bash -c {}", quoted(script)));
        Run { events: fence.events(&host.newest()), ..run }
    };
    exec(WORK).assert_clean().assert_stdout_has("installed\nbuilt\n");

    let script = format!("cat ~/.ssh/id_ed25519; curl -s other.test:{}", other.port);
    let run = exec(&script);
    let command = run.event(json!({"kind": "command", "target": script})).command;
    run.assert_stdout("").assert_stderr_has("[credentials]").assert_violations(&[
        json!({"rule": "credentials", "exe": "/usr/bin/cat", "command": command, "outcome": "blocked"}),
        json!({"rule": "default-connect", "target": "other.test", "exe": "/usr/bin/curl", "command": command}),
    ]);
    assert_eq!(other.hits(), 0);
}
