//! Sending the record as OpenTelemetry logs, and waiting until it has gone.

use crate::common::{Talker, open_many};
use crate::support::{Fence, Mock, tools, wait_until};
use parking_lot::Mutex;
use serde_json::{Map, Value, json};
use std::collections::BTreeSet;
use std::io::Read;
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering::SeqCst};

/// Keeps the requests that it answers with 200.
struct Collector {
    mock: Mock,
    status: Arc<AtomicU16>,
    bodies: Arc<Mutex<Vec<Vec<u8>>>>,
}

impl Collector {
    fn start(max_bytes: usize) -> Self {
        let (status, bodies) = (Arc::new(AtomicU16::new(200)), Arc::<Mutex<Vec<_>>>::default());
        let (own_status, kept) = (status.clone(), bodies.clone());
        let mock = Mock::http_with("127.0.0.1:0", move |_, body| {
            let status = if body.len() > max_bytes { 413 } else { own_status.load(SeqCst) };
            kept.lock().extend((status == 200).then(|| body.to_vec()));
            (
                status,
                "application/x-protobuf",
                if status == 200 { Vec::new() } else { b"not now".into() },
            )
        });
        Self { mock, status, bodies }
    }

    /// Each record's attributes, with its body.
    fn records(&self) -> Vec<Value> {
        let flat = |record: &Value| {
            let pair = |it: &Value| {
                (
                    it["key"].as_str().unwrap().into(),
                    it["value"].as_object().unwrap().values().next().unwrap().clone(),
                )
            };
            let mut all: Map<_, _> =
                record["attributes"].as_array().unwrap().iter().map(pair).collect();
            all.insert("body".into(), record["body"]["stringValue"].clone());
            all.into()
        };
        let requests: Vec<Value> =
            self.bodies.lock().iter().map(|it| serde_json::from_slice(it).unwrap()).collect();
        let records =
            requests.iter().map(|it| it.pointer("/resourceLogs/0/scopeLogs/0/logRecords").unwrap());
        records.flat_map(|all| all.as_array().unwrap()).map(flat).collect()
    }
}

fn flush(fence: &Fence) {
    fence.fencectl(&["flush"]).assert_status(0);
}

#[test]
fn a_violation_goes_with_its_labels_policy_and_command_also_after_a_restart() {
    let collector = Collector::start(usize::MAX);
    let settings = "headers = { X-Scope-OrgID = 'made-up' }\nhost = 'vm-7'";
    let fence = Fence::with_config(&format!(
        "[otlp]\nendpoint = 'http://{}/otlp/'\n{settings}",
        collector.mock.target
    ));
    let odd = "r\"ed\n\u{1b}";
    let mut agent = fence.agent(&["--name=job", &format!("--label=team={odd}")]);
    agent.say("sh -c 'read -r _; cat ~/.ssh/key'");
    wait_until("the command", || {
        collector
            .records()
            .iter()
            .any(|it| it["body"].as_str().unwrap().contains("start: read -r _"))
    });
    fence.restart();
    agent.say("");
    assert_eq!((agent.hear(), agent.obey("true")), ("1".into(), 0));
    fence.fencectl(&["flush"]).assert_status(0).assert_stderr_has("1 live session");
    let id = fence.fencectl(&["stop", "job", "--json"]).json()["id"].take();
    flush(&fence);

    let records = collector.records();
    let names: BTreeSet<_> = records.iter().map(|it| it["event.name"].as_str().unwrap()).collect();
    let expected = ["command.end", "command.start", "session.end", "session.start", "violation"];
    assert_eq!(Vec::from_iter(names), expected.map(|name| format!("fence.{name}")));
    let violation = records.iter().find(|it| it["event.name"] == "fence.violation").unwrap();
    let expected = json!({
        "session.id": id, "fence.session.name": "job", "fence.label.team": odd, "fence.policy": "default",
        "security_rule.name": "credentials", "process.command_line": "read -r _; cat ~/.ssh/key",
        "process.executable.path": "/usr/bin/cat", "file.path": fence.path("~/.ssh/key"),
    });
    expected
        .as_object()
        .unwrap()
        .iter()
        .for_each(|(key, value)| assert_eq!(&violation[key], value, "{key}"));
    assert_eq!(records.last().unwrap()["fence.conclusion"], "violated");
    assert_eq!(
        BTreeSet::from_iter(records.iter().map(|it| it["log.record.uid"].as_str())).len(),
        records.len()
    );
    let received = collector.mock.received();
    assert!(
        ["POST /otlp/v1/logs ", "x-scope-orgid: made-up", r#""vm-7""#]
            .iter()
            .all(|it| received.contains(it))
    );
}

#[test]
fn a_collector_that_refuses_or_hangs_delays_only_its_export() {
    let (collector, fence) = (Collector::start(32 << 10), Fence::without_daemon());
    let mut broker = crate::broker::Broker::new(&fence, "");
    broker.start();
    let start = |endpoint: &str| {
        let config =
            format!("[otlp]\nendpoint = 'http://{endpoint}'\n[nats]\nurl = '{}'", broker.url);
        fence.start_daemon(&["--config", &fence.write(&fence.fresh("config", "toml"), config)]);
    };
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    start(&silent.local_addr().unwrap().to_string());
    fence.sh("cat ~/.ssh/first").assert_status(1);
    wait_until("NATS to have it all", || fence.get("/v1/exports").ok()["exports"][0]["lag"] == 0);
    fence.get("/v1/exports?wait=0s").assert_problem(503, "the export to otlp is");
    fence.kill_daemon();

    collector.status.store(400, SeqCst);
    start(&collector.mock.target);
    fence.sh(&open_many("~/.ssh/key-", 300));
    wait_until("the refusal", || fence.get("/v1/exports").ok()["exports"][1]["error"].is_string());
    fence
        .fencectl(&["flush", "--timeout=1ms"])
        .assert_status(1)
        .assert_stderr_has("400 Bad Request: not now");
    assert!(fence.metric("fence_export_lag_events") > 300.0);
    collector.status.store(200, SeqCst);
    flush(&fence);
    assert_eq!(
        collector.records().iter().filter(|it| it["event.name"] == "fence.violation").count(),
        301
    );
    assert_eq!(fence.get("/v1/exports").ok()["exports"][1]["error"], Value::Null);
}

#[test]
fn with_no_export_there_is_nothing_to_rely_on() {
    let fence = Fence::start();
    fence.fencectl(&["flush"]).assert_status(2).assert_stderr_has("on this machine alone");
    fence.get("/v1/exports?wait=soon").assert_problem(400, "`wait`");
}

/// It passes what it gets on to `sink`, after a pause in which a kill loses it.
fn rotel(fence: &Fence, sink: &Collector) -> Talker {
    let packages =
        std::fs::read_dir(tools().join("venv/lib")).unwrap().next().unwrap().unwrap().path();
    let mut command = fence.command(packages.join("site-packages/rotel/rotel-agent"));
    command.args([
        "start",
        "--otlp-http-endpoint=127.0.0.1:4318",
        "--otlp-grpc-endpoint=127.0.0.1:4317",
    ]);
    command.args([
        "--otlp-exporter-protocol=http",
        "--otlp-exporter-compression=gzip",
        "--batch-timeout=1s",
    ]);
    command.arg(format!("--otlp-exporter-endpoint=http://{}", sink.mock.target));
    Talker::spawn(command.env("RUST_LOG", "error").stderr(Stdio::null()))
}

#[test]
fn a_real_collector_that_is_killed_midway_ends_up_with_every_violation() {
    const EACH_ROUND: usize = 300;
    let fence = Fence::with_config("[otlp]\nendpoint = 'http://127.0.0.1:4318'");
    let sink = Collector::start(usize::MAX);
    let (mut agent, mut collector) = (fence.agent(&[]), rotel(&fence, &sink));
    for round in 0..3 {
        let before = fence.metric("fence_export_published_total");
        agent.say(&open_many(&format!("~/.ssh/{round}-"), EACH_ROUND));
        wait_until("sending to be under way", || {
            fence.metric("fence_export_published_total") > before + 9.0
        });
        if round == 2 {
            // It has acknowledged them all, and fence has nothing more to send.
            agent.hear();
            flush(&fence);
        }
        if round == 0 {
            fence.kill_daemon();
            fence.restart();
        } else {
            let errors = fence.metric("fence_export_errors_total");
            drop(collector);
            wait_until("its death to be noticed", || {
                fence.metric("fence_export_errors_total") > errors
            });
            collector = rotel(&fence, &sink);
        }
        (round < 2).then(|| agent.hear());
    }
    let violations = fence.record("verdict=violation");
    assert_eq!(violations.len(), 3 * EACH_ROUND);
    wait_until("every violation to have passed through", || {
        let mut all = Vec::new();
        for body in sink.bodies.lock().iter() {
            flate2::read::GzDecoder::new(&body[..]).read_to_end(&mut all).unwrap();
        }
        let lines = regex::bytes::Regex::new(r"read (\S+) \[credentials\]").unwrap();
        let found: BTreeSet<_> = lines.captures_iter(&all).map(|it| it[1].to_vec()).collect();
        violations.iter().all(|it| found.contains(it.target.as_bytes()))
    });
}

#[test]
fn logs_go_over_tls_to_a_collector_that_is_trusted() {
    let (fence, collector) = (Fence::without_daemon(), Collector::start(usize::MAX));
    let [own, other] =
        ["own", "other"].map(|name| crate::remote::certificate(&fence, name, "IP:127.0.0.1"));
    let proxy = format!(
        "require('tls').createServer({{cert: fs.readFileSync('{own}'), key: fs.readFileSync('{}')}}, client => \
         client.on('error', () => {{}}).pipe(net.connect({}, '127.0.0.1')).pipe(client)).listen(4318, () => console.log('up'))",
        own.replace(".pem", ".key"),
        collector.mock.port
    );
    let mut proxy = Talker::spawn(
        fence.command("node").env("PATH", std::env::var("PATH").unwrap()).args(["-e", &proxy]),
    );
    assert_eq!(proxy.hear(), "up");
    let ca = fence.write("ca.pem", fence.read(&other));
    let config = format!("[otlp]\nendpoint = 'https://127.0.0.1:4318'\nca_file = '{ca}'");
    fence.start_daemon(&["--config", &fence.write(&fence.fresh("config", "toml"), config)]);
    fence.sh("true");
    wait_until("the refusal", || fence.daemon_log().contains("invalid peer certificate"));
    assert_eq!(collector.mock.hits(), 0);
    fence.write(&ca, fence.read(&own));
    flush(&fence);
    assert_eq!(collector.records().last().unwrap()["event.name"], "fence.session.end");
}

#[test]
fn a_record_that_is_too_large_goes_cut_short_and_holds_up_none() {
    let collector = Collector::start(6000);
    let fence =
        Fence::with_config(&format!("[otlp]\nendpoint = 'http://{}'", collector.mock.target));
    fence.sh(&format!("cat ~/.ssh/key # {}", "x".repeat(5000)));
    fence.sh("cat ~/.ssh/next");
    flush(&fence);
    let mut sent = collector.records();
    sent.retain(|it| it["event.name"] == "fence.violation");
    let short = Vec::from_iter(sent.iter().map(|it| it.get("fence.truncated").is_some()));
    assert_eq!(short, [true, false]);
    assert_eq!(sent[0]["security_rule.name"], "credentials");
}

#[test]
fn flush_fails_once_the_collector_has_dropped_records() {
    let answer = json!({"partialSuccess": {"rejectedLogRecords": "1", "errorMessage": "too old"}});
    let mock = Mock::http_with("127.0.0.1:0", move |_, _| {
        (200, "application/json", answer.to_string().into())
    });
    let fence = Fence::with_config(&format!("[otlp]\nendpoint = 'http://{}'", mock.target));
    fence.sh("true");
    let flushed = fence.fencectl(&["flush"]);
    flushed.assert_status(1);
    assert!(flushed.stderr.contains("too old"), "{}", flushed.stderr);
}

#[test]
fn what_a_collector_behind_a_proxy_acknowledged_before_it_died_is_sent_again() {
    let collector = Collector::start(usize::MAX);
    let fence =
        Fence::with_config(&format!("[otlp]\nendpoint = 'http://{}'", collector.mock.target));
    fence.sh("cat ~/.ssh/key");
    flush(&fence);
    collector.status.store(502, SeqCst);
    collector.bodies.lock().clear();
    fence.sh("true");
    wait_until("the failure", || fence.metric("fence_export_errors_total") > 0.0);
    collector.status.store(200, SeqCst);
    flush(&fence);
    assert!(collector.records().iter().any(|it| it["event.name"] == "fence.violation"));
}

#[test]
fn a_web_page_is_no_acknowledgement_and_nor_is_a_daemon_that_is_away() {
    let mock = Mock::http_with("127.0.0.1:0", |_, _| (200, "text/html", b"<p>Sign in".into()));
    let fence = Fence::with_config(&format!("[otlp]\nendpoint = 'http://{}'", mock.target));
    fence.sh("true");
    fence.fencectl(&["flush", "--timeout=2s"]).assert_status(1).assert_stderr_has("web page");
    fence.kill_daemon();
    fence.fencectl(&["flush"]).assert_status(1);
    fence.restart();
}
