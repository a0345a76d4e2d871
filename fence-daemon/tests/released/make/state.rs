//! Running sessions, and keeping what the release writes for them.

use crate::service::{OBEY, Talker, open_many};
use crate::shared::release::Release;
use crate::shared::restore::TAR;
use crate::shared::site::Site;
use crate::support::{Cgroup, finish};
use crate::{save, site_of};
use serde_json::json;
use std::fs;

pub fn make(release: &Release) {
    let site = site_of(release);
    // Rings keep their size while a session lives, so the small ones come first.
    site.serve("ring_size = '16KiB'");
    lose_events(&site);
    site.serve("");
    work(&site, release);
    end_in_every_way(&site);
    attach(&site);
    leave_changes(&site, release);
    leave_live(&site, release);
}

fn options(site: &Site, name: &str) -> Vec<String> {
    let policy = site.file("policies/rules.toml");
    let options = [("name", name), ("policy", &policy), ("user", "nobody"), ("home", &site.home)];
    let options = options.into_iter().map(|(flag, value)| format!("--{flag}={value}"));
    // In the C locale a program opens few files, which keeps the record small.
    options.chain(["--env=LANG=C".into()]).collect()
}

#[track_caller]
fn run(site: &Site, name: &str, more: &[&str], status: i32) {
    finish(site.ctl(&["run"]).args(options(site, name)).args(more)).assert_status(status);
}

#[track_caller]
fn start(site: &Site, name: &str, more: &[&str]) -> String {
    let run = finish(site.ctl(&["start"]).args(options(site, name)).args(more));
    run.assert_status(0).stdout.trim().to_owned()
}

#[track_caller]
fn act(site: &Site, verb: &str, name: &str) {
    site.fencectl(&[verb, name]).assert_status(0);
}

fn pack(site: &Site, release: &Release, archive: &str, folder: &str, names: &[&str]) {
    let path = site.fresh("archive", "tar.gz");
    site.tool(&[&TAR[..], &["--sort=name", "-czf", &path, "-C", folder], names].concat());
    save(release, archive, fs::read(path).unwrap());
}

/// While the daemon is away a ring overflows, and a link that led to a refusal goes.
fn lose_events(site: &Site) {
    let mut command = site.ctl(&["run", "--quiet"]);
    let mut agent =
        Talker::spawn(command.args(options(site, "gaps")).args(["--", "sh", "-c", OBEY]));
    assert_eq!(agent.obey("ln -s ../outside link"), 0);
    site.kill_daemon();
    assert_eq!(agent.obey("true > link/file; rm link"), 0);
    agent.obey(&open_many(&format!("{}/", "absent".repeat(40)), 200));
    site.restart();
    agent.say("exit");
    agent.status();
    site.wait_for_end("gaps");
}

fn work(site: &Site, release: &Release) {
    let recording = site.fresh("recording", "jsonl");
    let script = site.file("agent.sh");
    let labels = ["--label=team=red", "--label=task=naïve \"quotes\""];
    run(
        site,
        "agent",
        &[&labels[..], &["--events", &recording, "--", "bash", &script]].concat(),
        3,
    );
    save(release, "recording.jsonl", site.read(&recording));

    run(site, "audit", &["--mode=audit", "--", "sh", "-c", "true < ~/plans/launch"], 0);

    // Several calls, with labels that change between them, nested commands and a cut `exe`.
    let id = start(site, "calls", &["--label=team=blue", "--label=step=1"]);
    site.call(&id, "true < ~/.bash_history");
    let labels = json!({"labels": {"step": "2", "team": null}}).to_string();
    site.http("PATCH", &format!("/v1/sessions/{id}"), &labels).ok();
    let exec = |request| site.post(&format!("/v1/sessions/{id}/exec"), request).ok();
    exec(json!({"argv": ["sh", "-c", "sh -c 'exit 5'; true"], "agent": true}));
    let long_name = format!("{}/true", site.mkdir(&format!("{0}/{0}", "long".repeat(40))));
    fs::copy("/bin/true", &long_name).unwrap();
    exec(json!({"argv": [long_name]}));
    act(site, "stop", "calls");
}

fn end_in_every_way(site: &Site) {
    start(site, "killed", &[]);
    act(site, "kill", "killed");
    start(site, "timeout", &["--timeout=1s"]);
    site.wait_for_end("timeout");
    start(site, "violation", &["--mode=kill"]);
    site.fencectl(&["exec", "violation", "--", "sh", "-c", "true < ~/plans/launch"]);
    site.wait_for_end("violation");
}

fn attach(site: &Site) {
    let cgroups = Cgroup::new();
    let cgroup = cgroups.child("agent");
    let policy = site.file("policies/rules.toml");
    site.fencectl(&["attach", "--name=attached", "--cgroup", &cgroup, "--policy", &policy])
        .assert_status(0);
    let script = format!("echo $$ > {cgroup}/cgroup.procs; true < ~/plans/launch");
    finish(site.command("sh").args(["-c", &script])).assert_status(137);
    act(site, "detach", "attached");
}

fn leave_changes(site: &Site, release: &Release) {
    site.tool(&["find", &site.work, "-mindepth", "1", "-delete"]);
    for name in ["changed", "deleted", "kept", "script", "remade/old", "moved/inner"] {
        site.write(name, format!("{name}, as it was\n"));
    }
    pack(site, release, "ephemeral/project.tar.gz", &site.work, &["."]);
    let script =
        "echo new > added; echo more >> changed; chmod 755 added script; rm -r deleted remade
        mkdir remade; echo new > remade/new; ln -s kept link; mv moved elsewhere";
    run(site, "draft", &["--ephemeral", "--", "sh", "-ec", script], 0);
    let folder = format!("sessions/{}", site.describe("draft")["id"].as_str().unwrap());
    pack(site, release, "ephemeral/layers.tar.gz", &site.state, &[&folder]);
}

/// The store is taken as a crash leaves it: with its log, and with sessions that have not ended.
fn leave_live(site: &Site, release: &Release) {
    start(site, "frozen", &[]);
    act(site, "freeze", "frozen");
    let id = start(site, "running", &["--label=team=green"]);
    site.call(&id, "true < ~/plans/launch");
    save(release, "session.json", site.read(&format!("{}/sessions/{id}/session.json", site.state)));
    site.post("/v1/sync", json!({})).ok();
    site.kill_daemon();
    pack(site, release, "store.tar.gz", &site.state, &["events.db", "events.db-wal", "seq"]);
}
