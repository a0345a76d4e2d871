use crate::support::{Cgroup, Fence, Mock, finish, free_port, repository, wait_for, wait_until};
use crate::{grafana, shipped};
use serde_json::{Value, json};
use std::process::{Child, Command, Stdio};

#[test]
fn promtool_accepts_the_config_and_the_rules_pass_their_tests() {
    for arguments in [
        ["check", "config", "deploy/prometheus/prometheus.yml"],
        ["test", "rules", "fence-daemon/tests/deploy/rules.yml"],
    ] {
        finish(Command::new("promtool").args(arguments).current_dir(repository())).assert_status(0);
    }
}

/// A real Prometheus with the shipped files, at a quicker pace.
pub struct Prometheus {
    process: Child,
    address: String,
}

impl Prometheus {
    fn start(fence: &Fence) -> Self {
        Self::start_at(fence, format!("127.0.0.1:{}", free_port()))
    }

    pub fn start_at(fence: &Fence, address: String) -> Self {
        for name in ["prometheus.yml", "fence-rules.yml", "fence-targets.yml"] {
            fence.write(name, shipped(&format!("prometheus/{name}")).replace(": 15s", ": 1s"));
        }
        let mut command = fence.command("prometheus");
        command.args(["--config.file=prometheus.yml", "--storage.tsdb.path=data"]);
        command.args(["--web.listen-address", &address]).stderr(Stdio::null());
        Self { process: command.spawn().unwrap(), address }
    }

    /// `None` until it answers.
    fn ask(&self, route: &str, query: &str) -> Option<Value> {
        let url = format!("http://{}/api/v1/{route}", self.address);
        let mut curl = Command::new("curl");
        curl.args(["-sG", "--noproxy", "*", &url, "--data-urlencode", &format!("query={query}")]);
        let mut answer: Value = serde_json::from_str(&finish(&mut curl).stdout).ok()?;
        assert_eq!(answer["status"], "success", "{query}: {answer}");
        Some(answer["data"].take())
    }

    fn samples(&self, query: &str) -> Vec<Value> {
        let mut all = self
            .ask("query", query)
            .and_then(|it| it["result"].as_array().cloned())
            .unwrap_or_default();
        all.retain(|sample| sample["value"][1] != "NaN");
        all
    }

    fn sum(&self, query: &str) -> f64 {
        self.samples(query)
            .iter()
            .map(|it| it["value"][1].as_str().unwrap().parse::<f64>().unwrap())
            .sum()
    }

    /// Once there are this many.
    fn alerts(&self, name: &str, count: usize) -> Vec<Value> {
        wait_for(name, || {
            let mut all = self.ask("alerts", "")?["alerts"].as_array()?.clone();
            all.retain(|alert| alert["labels"]["alertname"] == name);
            (all.len() == count).then_some(all)
        })
    }

    /// Returns once it has a sample from after now, and has evaluated its rules on that.
    fn catch_up(&self) {
        for series in ["up == 1", "fence:daemon_is_new"] {
            let now = fence_daemon::model::Time::now().0 as f64 / 1e9;
            wait_until("a scrape", || {
                !self
                    .samples(&format!(
                        "timestamp({}) > {now} + 1 and {series}",
                        series.split(' ').next().unwrap()
                    ))
                    .is_empty()
            });
        }
    }
}

impl Drop for Prometheus {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

const POLICY: &str = r#"version = 1
allow = { read = "/", write = "$WORKDIR", exec = "*" }
deny = [{ id = "cloud-metadata", connect = "127.0.0.1:8169" }, { id = "keys", read = "~/.ssh" }]"#;
const TRY_METADATA: &str = "curl -s http://127.0.0.1:8169/";

/// With the config that the package installs.
fn start_daemon(more: &str) -> Fence {
    Fence::with_config(&(shipped("fence.toml").replace("socket_group", "#") + more))
}

/// Runs a script in a session of its own, and gives the session's id.
fn job(fence: &Fence, policy: &str, team: &str, task: &str, script: &str) -> String {
    let labels = json!({"team": team, "task": task});
    let request = json!({"policy": policy, "policy_text": POLICY, "labels": labels, "workdir": fence.work, "home": fence.home});
    let id = fence.post("/v1/sessions", request).json()["id"].as_str().unwrap().to_owned();
    fence.post(&format!("/v1/sessions/{id}/exec"), json!({"argv": ["sh", "-c", script]}));
    assert_eq!(fence.http("DELETE", &format!("/v1/sessions/{id}"), "").status, 200);
    id
}

/// A panel's queries, as Grafana would send them.
fn queries(title: &str, team: &str, range: &str) -> Vec<String> {
    let dashboard = grafana::dashboard();
    let panel =
        dashboard["panels"].as_array().unwrap().iter().find(|it| it["title"] == title).unwrap();
    let values = [
        ("$team", team),
        ("$__range", range),
        ("$__rate_interval", "5m"),
        ("$instance", ".*"),
        ("$task", ".*"),
        ("$session", ".*"),
    ];
    let fill = |target: &Value| {
        values.iter().fold(target["expr"].as_str().unwrap().to_owned(), |query, (name, value)| {
            query.replace(name, value)
        })
    };
    panel["targets"].as_array().into_iter().flatten().map(fill).collect()
}

#[test]
fn after_fifty_sessions_and_a_restart_the_alert_names_its_session_and_the_dashboard_agrees_with_the_store()
 {
    let (fence, stand_in) = (start_daemon(""), Mock::http("127.0.0.1:8169"));
    let prometheus = Prometheus::start(&fence);
    let teams = ["red", "green", "blue"];
    for number in 0..50 {
        // One retries a refused act many times.
        let tries = if number == 7 { 40 } else { usize::from(number % 4 == 0) };
        if number == 25 {
            // What it has seen must not count again when the next daemon replays it.
            prometheus.catch_up();
        }
        job(
            &fence,
            "own",
            teams[number % 3],
            &format!("task-{number}"),
            &format!("for _ in $(seq {tries}); do cat ~/.ssh/key; done"),
        );
    }
    let broken = fence.session(&["--label=team=green"]);
    std::fs::write(fence.cgroup(&broken).join("cgroup.kill"), "1").unwrap();
    wait_until("it to end", || {
        fence.get(&format!("/v1/sessions/{broken}")).json()["state"] == "ended"
    });
    // No scrape need have seen the last of them, and the daemon has no time to save anything.
    fence.kill_daemon();
    fence.restart();
    prometheus.catch_up();
    let quiet_since = std::time::Instant::now();
    prometheus.catch_up();
    assert_eq!(
        prometheus.samples(
            r#"ALERTS{alertname!="FenceSessionInconclusive",alertname!="FenceEventsLost"}"#
        ),
        [""; 0]
    );
    assert_eq!(prometheus.alerts("FenceSessionInconclusive", 1)[0]["labels"]["session"], broken);

    let id = job(&fence, "own", "blue", "last", TRY_METADATA);
    prometheus.catch_up();
    let Value::Object(alert) = &prometheus.alerts("FenceMetadataAttempt", 1)[0] else { panic!() };
    assert_eq!([&alert["labels"]["label_team"], &alert["labels"]["session"]], ["blue", &id]);
    let text = alert["annotations"].to_string();
    assert!(
        text.contains("team=blue")
            && text.contains(&format!("http://127.0.0.1:9477/#session={id}")),
        "{text}"
    );
    assert_eq!(stand_in.hits(), 0);
    let lately = format!("{}s", quiet_since.elapsed().as_secs());
    assert_eq!(prometheus.sum(&queries("Violations", ".*", &lately)[0]), 1.0);

    for team in ["red", "green", "blue", ".*"] {
        let label = if team == ".*" { String::new() } else { format!("label=team={team}") };
        let stored = fence.get(&format!("/v1/sessions?{label}")).json()["sessions"].take();
        let stored = stored.as_array().unwrap();
        let total = |field: &str| stored.iter().map(|it| it[field].as_f64().unwrap()).sum::<f64>();
        let count = |conclusion: &str| {
            stored.iter().filter(|it| it["conclusion"] == conclusion).count() as f64
        };
        let expected = [
            ("Violations", total("violations")),
            ("What was tried", total("violations")),
            ("Metadata attempts", f64::from(!["red", "green"].contains(&team))),
            ("Not stopped", 0.0),
            ("Events lost", total("lost")),
            ("Unresolved calls", total("unresolved")),
            ("Clean sessions", count("clean")),
            ("Violated sessions", count("violated")),
            ("Inconclusive sessions", count("inconclusive")),
            ("Live sessions", 0.0),
        ];
        for (title, number) in expected {
            assert_eq!(prometheus.sum(&queries(title, team, "1h")[0]), number, "{title} of {team}");
        }
        let columns = queries("Sessions", team, "1h");
        assert!(columns.iter().all(|column| prometheus.samples(column).len() == stored.len()));
        assert_eq!(prometheus.sum(&columns[3]), total("violations"));
    }
    for panel in grafana::dashboard()["panels"].as_array().unwrap() {
        for query in queries(panel["title"].as_str().unwrap(), ".*", "1h") {
            wait_until(&query, || !prometheus.samples(&query).is_empty());
        }
    }

    let id = job(&fence, "own", "red", "scan", "for n in $(seq 20); do cat ~/.ssh/key-$n; done");
    assert_eq!(prometheus.alerts("FenceViolationBurst", 1)[0]["labels"]["session"], id);
}

#[test]
fn after_ten_thousand_sessions_the_series_have_levelled_off_and_the_alert_still_fires() {
    let cgroups = Cgroup::new();
    let fence =
        start_daemon(&format!("[[attach]]\ncgroup = '{}/{{team}}.{{task}}'", cgroups.name()));
    let series_after = |batches: std::ops::Range<u32>| {
        for batch in batches {
            let made = (0..100).map(|number| {
                cgroups.child(&format!("team-{batch}-{number}.task-{batch}-{number}"))
            });
            made.for_each(|cgroup| std::fs::remove_dir(cgroup).unwrap());
            fence.post("/v1/sync", json!({}));
        }
        wait_until("them to end", || fence.metric("fence_sessions_active") == 0.0);
        fence.get("/metrics").body.lines().count()
    };
    assert_eq!(series_after(0..20), series_after(20..100));
    assert_eq!(fence.metric("fence_sessions_ended_total"), 10_000.0);

    let (prometheus, _stand_in) = (Prometheus::start(&fence), Mock::http("127.0.0.1:8169"));
    let id = job(&fence, "new", "late", "last", TRY_METADATA);
    let labels = &prometheus.alerts("FenceMetadataAttempt", 1)[0]["labels"];
    assert_eq!([&labels["label_team"], &labels["session"]], ["late", &id]);
}
