//! The metrics, as Prometheus sees them.

use crate::common::Talker;
use crate::support::{Fence, Response, finish_with_input, free_port, repository, wait_for};
use fence_daemon::client::escape;
use serde_json::json;
use std::net::TcpStream;
use std::process::Stdio;

#[test]
fn prometheus_sees_the_very_first_violation_as_an_increase() {
    let (fence, address) = Fence::listening();
    let config = format!(
        "scrape_configs: [{{job_name: fence, scrape_interval: 1s, \
         static_configs: [{{targets: ['{address}']}}]}}]"
    );
    let web = format!("127.0.0.1:{}", free_port());
    let mut command = fence.command("prometheus");
    command.args(["--config.file", &fence.write("prometheus.yml", config)]);
    command.args(["--storage.tsdb.path", &fence.path("tsdb"), "--web.listen-address", &web]);
    let _prometheus = Talker::spawn(command.stderr(Stdio::null()));
    let answer = |query: &str| {
        wait_for(query, || {
            let path = format!("/api/v1/query?query={}", escape(query));
            let reply = Response::fetch(TcpStream::connect(&web).ok()?, "GET", &path, &[], "").ok();
            reply.filter(|reply| reply.status == 200)?.json()["data"]["result"].get(0).cloned()
        })
    };

    // No session has existed yet.
    answer(r#"fence_violations_total{rule="shell-history"} == 0"#);
    fence.write("~/.bash_history", "decoy");
    fence.sh("cat ~/.bash_history").assert_status(1);
    let labels = json!({
        "policy": "default", "rule": "shell-history", "kind": "read", "outcome": "blocked",
        "job": "fence", "instance": address,
    });
    assert_eq!(answer("increase(fence_violations_total[5m]) > 0")["metric"], labels);
    assert_eq!(answer("sum(fence_violations_total)")["value"][1], "1");
}

#[test]
fn promtool_finds_no_fault_and_the_manual_lists_every_metric() {
    let fence = Fence::start();
    let id = fence.create(json!({}));
    fence.call(&id, "cat ~/.ssh/key");
    let text = fence.get("/metrics").body;
    let check = finish_with_input(fence.command("promtool").args(["check", "metrics"]), &*text);
    assert_eq!(check.assert_status(0).stderr, "");

    assert_eq!(fence.metric("fence_events_total"), fence.record("").len() as f64);
    for series in ["fence_sessions_active", "fence_sessions_started_total", "fence_build_info"] {
        assert_eq!(fence.metric(series), 1.0, "{series}");
    }
    for series in ["fence_event_delay_seconds_count", "fence_store_size_bytes", "process_open_fds"]
    {
        assert!(fence.metric(series) > 0.0, "{series}");
    }
    let manual = std::fs::read_to_string(repository().join("docs/metrics.md")).unwrap();
    let names =
        text.lines().filter_map(|line| line.strip_prefix("# TYPE fence_")?.split(' ').next());
    let documented =
        manual.lines().filter_map(|line| line.strip_prefix("| `fence_")?.split('`').next());
    let mut documented: Vec<_> = documented.collect();
    documented.sort_unstable();
    assert_eq!(names.collect::<Vec<_>>(), documented);
}

#[test]
fn a_label_is_text_in_every_series_and_the_manual_lists_those_of_sessions() {
    let fence = Fence::with_config(
        "listen = '127.0.0.1:9477'\n[metrics]\nlabels = ['team', 'a.b']\nsessions = true",
    );
    let odd = "r\"e\\d\n} 1 é";
    let id = fence.create(
        json!({"name": "a\"b", "labels": {"team": odd, "a.b": "x".repeat(999), "other": "unseen"}}),
    );
    fence.call(&id, "for n in 1 2 3; do cat ~/.ssh/key; done; cat ~/.ssh/other");
    fence.http("DELETE", &format!("/v1/sessions/{id}"), "").ok();
    let text = fence.get("/metrics").body;
    let check = finish_with_input(fence.command("promtool").args(["check", "metrics"]), &*text);
    assert_eq!(check.assert_status(0).stderr, "");
    let tags = format!(r#"label_a_b="{}",label_team="r\"e\\d }} 1 é""#, "x".repeat(128));
    let value = |name: &str| {
        let own = text
            .lines()
            .filter(|line| line.starts_with(&format!("{name}{{")) && line.contains(&tags));
        own.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum::<f64>()
    };
    let names = [
        "violations_total",
        "distinct_violations_total",
        "sessions_ended_total",
        "session_violations",
        "session_recent_acts",
    ];
    assert_eq!(names.map(|name| value(&format!("fence_{name}"))), [4.0, 2.0, 1.0, 4.0, 2.0]);
    assert!(
        text.contains(&format!(r#"link="http://127.0.0.1:9477/#session={id}""#))
            && !text.contains("unseen")
    );

    let manual = std::fs::read_to_string(repository().join("docs/metrics.md")).unwrap();
    let names = text.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next());
    let of_sessions: Vec<_> = names.filter(|name| name.starts_with("fence_session_")).collect();
    assert_eq!(of_sessions.iter().filter(|name| manual.contains(&format!("`{name}`"))).count(), 7);
}
