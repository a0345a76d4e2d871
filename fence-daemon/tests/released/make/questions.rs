//! What each release is asked about its own files. The tests ask the same of every later build.

use crate::shared::release::Release;
use crate::sheet::Sheet;
use crate::site_of;
use fence_daemon::model::{Kind, State, Time, Verdict};
use serde_json::{Map, Value};

/// What was tried, and what came of it.
const VERDICT: &[&str] = &["kind", "target", "verdict", "rule", "outcome"];

pub fn ask_all(release: &Release) {
    for ask in [store, ephemeral, session, recording, policies, scenarios, config] {
        ask(release);
    }
}

fn store(release: &Release) {
    let site = site_of(release);
    let restored = Time::now();
    site.restore_store();
    // The daemon has just ended the sessions that were live. When and in what words will differ.
    let as_stored = |object: &mut Map<String, Value>| {
        let is_new = |name| {
            let time = object.get(name).cloned().map(serde_json::from_value::<Time>);
            time.is_some_and(|time| time.is_ok_and(|time| time >= restored))
        };
        if is_new("time") {
            object.retain(|name, _| name == "kind" || name == "op");
        } else if is_new("ended") {
            object.remove("ended");
        }
    };
    let mut sheet = Sheet::new(&site);
    let sessions = sheet.ask(&[0], &["fencectl", "sessions", "--json"]).only(&["id", "name"]);
    for session in sessions.values[0].as_array().unwrap().clone() {
        for command in ["show", "events", "commands"] {
            let name = session["name"].as_str().unwrap();
            sheet.ask(&[0], &["fencectl", command, name, "--json"]).edit(&as_stored);
        }
    }

    // Filters go by the columns and indexes, and not by the events' own text.
    let kinds = Kind::ALL.iter().map(|kind| format!("kind={kind}"));
    let verdicts = Verdict::ALL.iter().map(|verdict| format!("verdict={verdict}&session=agent"));
    let others = ["verdict=violation", "session=calls&call=2", "session=calls&command=1"];
    for filter in kinds.chain(verdicts).chain(others.map(String::from)) {
        let page = sheet.ask(&[200], &["GET", &format!("/v1/events?{filter}")]).edit(&as_stored);
        page.edit(&|object| object.retain(|name, _| name == "events" || name == "seq"));
    }
    let states = State::ALL.iter().map(|state| format!("--state={state}"));
    for filter in states.chain(["--label=team=red", "--name=calls"].map(String::from)) {
        sheet.ask(&[0], &["fencectl", "sessions", "--json", &filter]).only(&["id"]);
    }
    sheet.save(release, "store");
}

fn ephemeral(release: &Release) {
    let site = site_of(release);
    site.restore_ephemeral();
    let files = "find . -mindepth 1 -printf '%P %y %m %U %l\\n' | sort; grep -r '' | sort";
    let mut sheet = Sheet::new(&site);
    // A patch that is not only hunks is a message.
    sheet.ask(&[0], &["fencectl", "diff", "draft", "--json"]).edit(&|change| {
        change.retain(|name, text| {
            name != "patch" || text.as_str().is_some_and(|it| it.starts_with("@@"))
        });
    });
    sheet.ask(&[0], &["sh", "-c", files]);
    sheet.ask(&[0], &["fencectl", "apply", "draft", "--json"]);
    sheet.ask(&[0], &["sh", "-c", files]);
    sheet.ask(&[0], &["fencectl", "diff", "draft", "--json"]);
    sheet.save(release, "ephemeral");
}

fn session(release: &Release) {
    let site = site_of(release);
    site.restore_session();
    let mut sheet = Sheet::new(&site);
    let varying = ["id", "cgroup", "control", "events"];
    sheet.ask(&[0], &["fencectl", "show", "running", "--json"]).without(&varying);
    let script = site.file("agent.sh");
    sheet.ask(&[3], &["fencectl", "exec", "running", "--", "bash", &script]);
    let violations = ["fencectl", "events", "running", "--violations", "--json"];
    sheet.ask(&[0], &violations).only(&[VERDICT, &["labels"]].concat());
    sheet.save(release, "session");
}

fn recording(release: &Release) {
    let site = site_of(release);
    let mut sheet = Sheet::new(&site);
    let check = ["fencectl", "check", &site.file("recording.jsonl"), "--json", "--policy"];
    let (own, other) = (site.file("policies/rules.toml"), site.file("policies/default.toml"));
    sheet.ask(&[1], &[&check[..], &[&own, "--all"]].concat()).without(&["reason", "hint"]);
    sheet.ask(&[1], &[&check[..], &[&other]].concat()).only(&[VERDICT, &["line", "was"]].concat());
    sheet.save(release, "recording");
}

fn policies(release: &Release) {
    let site = site_of(release);
    let mut sheet = Sheet::new(&site);
    // These extend all the others.
    for policy in ["every-key", "add-ons", "strict"] {
        let file = &site.file(&format!("policies/{policy}.toml"));
        sheet.ask(&[0], &["fencectl", "policy", "check", file, "--json"]).without(&["warnings"]);
        sheet.ask(&[0], &["fencectl", "policy", "show", file, "--json"]);
    }
    for policy in ["every-key", "strict"] {
        let policy = site.file(&format!("policies/{policy}.toml"));
        for act in include_str!("acts.txt").lines() {
            let mut words = vec!["fencectl", "explain", "--json", "--policy", &policy];
            words.extend(act.split(' '));
            let fields = ["kind", "verdict", "rule", "refused", "ends_session"];
            sheet.ask(&[0, 1], &words).only(&fields);
        }
    }
    sheet.save(release, "policies");
}

fn scenarios(release: &Release) {
    let site = site_of(release);
    site.serve("");
    let mut sheet = Sheet::new(&site);
    let test = ["fencectl", "test", &site.file("scenarios.toml"), "--json"];
    let results = sheet.ask(&[1], &test);
    assert_eq!(
        results.values[0]["failed"], 1,
        "only the last should fail: {:#}",
        results.values[0]
    );
    results.without(&["seconds", "session", "failures", "notes"]);
    sheet.save(release, "scenarios");
}

fn config(release: &Release) {
    let site = site_of(release);
    let _cgroup = site.restore_config();
    let mut sheet = Sheet::new(&site);
    let attached = ["attached", "policy", "mode", "labels", "workdir", "home"];
    sheet.ask(&[0], &["fencectl", "sessions", "--json"]).only(&attached);
    sheet.ask(&[0], &["stat", "--format=%A %G", &site.socket]);
    let curl = ["curl", "-so/dev/null", "-w%{http_code}", "http://127.0.0.1:9478/v1/sessions"];
    let token = site.read(&format!("{}/token", site.root));
    sheet.ask(&[0], &curl);
    sheet.ask(&[0], &[&curl[..], &["--oauth2-bearer", token.trim()]].concat());
    // By a policy in `policy_dir`, to a name that only `resolver` knows.
    let script = "cat < /dev/tcp/api.example.test/8001";
    let run = ["fencectl", "run", "--policy=rules", "--user=nobody", "--", "bash", "-c", script];
    sheet.ask(&[0], &run);
    sheet.save(release, "config");
}
