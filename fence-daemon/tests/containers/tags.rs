//! Labels from an engine, and attach rules that select by them.

use crate::host::Host;
use crate::support::{finish, wait_until};
use serde_json::json;
use std::os::unix::net::UnixListener;

const LABELS: &str = "--name first --label team=red --label com.example.task=7";

fn every_event_has_the_tags(host: &Host, engine: &str, image: &str) {
    host.watch("labels = { by = 'rule' }");
    let run = host.run(&format!("{engine} run {LABELS} --label by=image"), "true");
    let session = &host.sessions()[0];
    let id = &session["labels"]["container_id"];
    assert!(session["cgroup"].as_str().unwrap().ends_with(id.as_str().unwrap()));
    let expected = json!({
        "by": "rule", "team": "red", "container_id": id, "container_name": "first", "container_image": image
    });
    assert_eq!(run.find(json!({"labels": expected})).len(), run.events.len());
}

#[test]
fn every_event_has_dockers_tags() {
    let host = Host::with_docker("");
    every_event_has_the_tags(&host, "docker", "box");
    host.start_daemon(&format!(
        "container_labels = ['com.example.*']\n{}{}",
        host.engines(),
        host.rule("")
    ));
    host.run(&format!("docker run {LABELS}"), "true");
    let labels = &host.sessions()[0]["labels"];
    assert_eq!((&labels["com.example.task"], &labels["team"]), (&json!("7"), &json!(null)));
}

#[test]
fn every_event_has_podmans_tags() {
    every_event_has_the_tags(&Host::with_podman(), "podman", "localhost/box:latest");
}

fn two_rules(host: &Host) -> String {
    host.rule("select = { team = 'r*', container_image = 'box' }")
        + &host.rule("select = { 'com.example.task' = '*' }\nmode = 'audit'")
}

#[test]
fn a_rule_selects_by_tags() {
    let host = Host::with_docker("");
    host.fence.write("~/.aws/credentials", "decoy");
    host.ok(
        "docker run -d --name early --label team=red box sleep 600 && docker run -d box sleep 600",
    );
    host.start_daemon(&(host.engines() + &two_rules(&host)));
    let read = |options| {
        let volume = format!("-v {}:/root", host.fence.home);
        host.sh(&format!("docker run --rm {volume} {options} box cat /root/.aws/credentials"))
            .stdout
    };
    assert_eq!(
        ["-l team=red", "-l team=blue", "-l com.example.task=1"].map(read),
        ["", "decoy", "decoy"]
    );
    let sessions = host.sessions();
    let modes: Vec<_> = sessions.iter().map(|it| (&it["mode"], &it["violations"])).collect();
    assert_eq!(json!(modes), json!([["audit", 1], ["enforce", 1], ["enforce", 0]]));
    assert_eq!(sessions[2]["labels"]["container_name"], "early");
}

#[test]
fn an_engine_that_is_down_or_silent_delays_only_the_tags() {
    for is_silent in [false, true] {
        let host = Host::with_docker("");
        let link = host.socket("link");
        let silent = is_silent.then(|| UnixListener::bind(&link).unwrap());
        host.start_daemon(&format!("containers = ['unix:{link}']\n{}", two_rules(&host)));
        host.fence.write("~/.aws/credentials", "decoy");
        let names = [("red", "team=red"), ("blue", "team=blue"), ("task", "com.example.task=1")];
        for (name, label) in names {
            host.ok(&format!(
                "docker run -d --name {name} -l {label} -v {}:/root box sleep 600",
                host.fence.home
            ));
        }
        let read = |(name, _)| {
            host.sh(&format!("docker exec {name} sh -c 'sleep 0.1; cat /root/.aws/credentials'"))
                .stdout
        };
        assert_eq!(names.map(read), [""; 3]);
        assert!(host.sessions()[0]["warnings"][0].as_str().unwrap().contains("no engine has said"));

        drop(silent);
        host.ok(&format!("ln -sf {} {link}", host.socket("docker")));
        wait_until("each to be under its own rule", || {
            let live = host.sessions().into_iter().filter(|it| it["state"] != "ended");
            let live: Vec<_> = live
                .map(|it| {
                    json!([it["labels"]["container_name"], it["mode"], it["state"], it["warnings"]])
                })
                .collect();
            json!(live)
                == json!([["task", "audit", "running", null], ["red", "enforce", "running", null]])
        });
        assert_eq!(names.map(read), ["", "decoy", "decoy"]);
    }
}

#[test]
fn a_pods_and_a_containers_ids_come_from_the_path() {
    let host = Host::new();
    host.watch("");
    let (pod, id) = ("1b4e28ba-2fa1-11d2-883f-0016d3cca427", "0123456789abcdef".repeat(4));
    let bundle = host.bundle("pod", &["true"], |config| {
        config["linux"]["cgroupsPath"] = format!("/pod{pod}/{id}").into();
    });
    host.ok(&format!("runc run -b {bundle} pod"));
    assert_eq!(host.sessions()[0]["labels"], json!({"pod_id": pod, "container_id": id}));
}

#[test]
fn a_config_that_cannot_work_is_refused() {
    let fence = crate::support::Fence::without_daemon();
    let configs = [
        (
            "containers = ['tcp://127.0.0.1:2375']",
            ":1: `tcp://127.0.0.1:2375` is not an engine's socket",
        ),
        ("\n[[attach]]\ncgroup = 'a'\nselect = { team = 'red' }", ":2: `select` needs an engine"),
    ];
    for (config, cause) in configs {
        let run =
            finish(fence.daemon_command().args(["--config", &fence.write("config.toml", config)]));
        run.assert_status(78).assert_stderr_has(cause);
    }
}
