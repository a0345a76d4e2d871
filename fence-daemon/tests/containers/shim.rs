//! `fence-runtime`.

use crate::host::Host;
use crate::support::{binary, container_tools};
use serde_json::json;

fn shim(host: &Host, options: &str) -> String {
    format!("{} --fence-socket={} {options}", binary("fence-runtime").display(), host.fence.socket)
}

fn with_docker(options: &[&str]) -> Host {
    let mut host = Host::new();
    let arguments = [&["--fence-socket", &host.fence.socket], options].concat();
    let runtimes =
        json!({"runtimes": {"fence": {"path": binary("fence-runtime"), "runtimeArgs": arguments}}});
    host.start_dockerd(&format!(
        "--config-file {}",
        host.fence.write("daemon.json", runtimes.to_string())
    ));
    host.ok(&format!("docker import {}/busybox.tar box", container_tools()));
    host
}

/// `bare` and `walled` are the command lines that run a container without and with the shim.
fn has_the_wall(host: &Host, bare: &str, walled: &str) {
    host.fence.write("~/.aws/credentials", "decoy");
    let acts = [
        ("", "cat /root/.aws/credentials", "credentials"),
        ("--cap-add SYS_ADMIN", "mount -t tmpfs none /app", "dangerous-syscalls"),
        ("", "chroot / true", "dangerous-syscalls"),
        ("--security-opt seccomp=unconfined", "unshare -U true", "dangerous-syscalls"),
        ("--cap-add NET_RAW", "ping -c 1 127.0.0.1", "raw-sockets"),
        ("--cap-add NET_RAW", "arping -D -c 1 -I lo 127.0.0.1", "raw-sockets"),
    ];
    for (options, act, rule) in acts {
        let options = format!("--net none -v {}:/root {options}", host.fence.home);
        host.ok(&format!("{bare} --rm {options} box {act}"));
        let run = host.run(&format!("{walled} {options}"), &format!("exec {act}"));
        assert_ne!(run.status, 0, "{run:?}");
        run.assert_violations(&[json!({"rule": rule, "outcome": "blocked"})]);
    }
    let coverage = &host.sessions()[0]["coverage"];
    assert_eq!([&coverage["dangerous-syscalls"], &coverage["raw-sockets"]], ["prevented"; 2]);
    let work = "httpd -p 8000 -h /etc && wget -qO- http://127.0.0.1:8000/group && su agent -c id";
    host.run(&format!("{walled} --net none"), work).assert_clean().assert_stdout_has("uid=1000");

    // The container's own filter still holds.
    let profile = json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [{"names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO"}]});
    let profile = host.fence.write("profile.json", profile.to_string());
    host.run(&format!("{walled} --security-opt seccomp={profile}"), "mkdir /app/new")
        .assert_status(1)
        .assert_violations(&[]);

    host.fence.stop_daemon();
    let run = host.sh(&format!("{walled} --rm box echo ran"));
    run.assert_stdout("").assert_stderr_has("does not start without the daemon");
}

#[test]
fn docker_runs_a_container_behind_the_wall() {
    let host = with_docker(&[]);
    host.start_daemon(&host.engines());
    host.ok("docker run -d --runtime fence --name long box sleep 600");
    host.sh("docker exec long chroot / true").assert_status(1);
    assert_eq!(host.fence.violated(&host.newest()), ["chroot"]);
    host.ok("docker restart -t 0 long && docker exec long true && docker rm -f long");
    let first = &host.events_at_end(&host.sessions()[0])[0];
    assert_eq!(first.labels.as_ref().unwrap()["container_name"], "long");
    has_the_wall(&host, "docker run", "docker run --runtime fence");
}

#[test]
fn podman_runs_a_container_behind_the_wall() {
    let host = Host::with_podman();
    host.start_daemon("");
    let wrapper =
        format!("#!/bin/sh\nexec {} \"$@\"\n", shim(&host, "--fence-runtime /usr/local/bin/crun"));
    has_the_wall(
        &host,
        "podman run",
        &format!("podman --runtime {} run", host.fence.write("fence-crun", wrapper)),
    );
}

#[test]
fn its_policy_replaces_a_rules_and_without_one_it_takes_the_rules() {
    let host = Host::new();
    host.watch("labels = { by = 'rule' }\npolicy = 'default'");
    let policy = host.policy("[[deny]]\nid = 'no-links'\nsyscall = ['symlink', 'symlinkat']");
    let bundle = host.bundle(
        "links",
        &["sh", "-c", "ln -s a /tmp/$(cat /proc/sys/kernel/random/uuid)"],
        |_| {},
    );
    host.ok(&format!("{} run -b {bundle} links", shim(&host, "--fence-mode kill")));
    let session = &host.sessions()[0];
    assert_eq!(
        [&session["policy"], &session["mode"], &session["coverage"]["dangerous-syscalls"]],
        ["default", "kill", "prevented"]
    );
    assert!(host.sessions()[1]["warnings"][0].as_str().unwrap().contains("took its place"));

    host.sh(&format!("{} run -b {bundle} links", shim(&host, &format!("--fence-policy {policy}"))))
        .assert_status(1);
    let session = &host.sessions()[0];
    assert_eq!(
        (&session["labels"]["by"], &session["coverage"]["no-links"]),
        (&json!("rule"), &json!("prevented"))
    );
    assert!(host.events_at_end(session).iter().any(|it| it.rule.as_deref() == Some("no-links")));
}

#[test]
fn a_container_that_cannot_have_the_wall_does_not_start() {
    let host = Host::new();
    host.start_daemon("");
    let bundle = host.bundle("echo", &["echo", "ran"], |_| {});
    let refusals = [
        ("--fence-policy absent.toml run".into(), "absent.toml"),
        (format!("--fence-policy {} run", host.policy("[limits]\npids = 9")), "[limits]"),
        ("--fence-runtime absent run".into(), "cannot run absent"),
        ("restore".into(), "checkpoint"),
    ];
    for (options, cause) in refusals {
        let run = host.sh(&format!("{} -b {bundle} echo", shim(&host, &options)));
        run.assert_status(1).assert_stdout("").assert_stderr_has(cause);
    }
    assert_eq!(host.ok(&format!("{} run -b {bundle} echo", shim(&host, ""))), "ran");
    assert_eq!(host.assert_all_clean(), 1);
}
