//! Using a daemon from another machine: TLS, the read-only token and the listener for metrics.

use crate::common::over_tcp;
use crate::support::{Fence, Response, Run, finish, wait_until};
use rustix::process::Signal;
use serde_json::json;
use std::net::TcpStream;

const ADDRESS: &str = "127.0.0.1:9477";

/// As people make one: it is its own authority.
pub fn certificate(fence: &Fence, name: &str, host: &str) -> String {
    let make = format!(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=fence \
         -addext subjectAltName={host} -keyout {0}/{name}.key -out {0}/{name}.pem",
        fence.root
    );
    fence.unfenced(&make).assert_status(0);
    format!("{}/{name}.pem", fence.root)
}

fn config(fence: &Fence, text: &str) -> String {
    let text = format!("listen = '{ADDRESS}'\nread_token_file = 'ROOT/reader'\n{text}");
    fence.write(&format!("{}/fence.toml", fence.root), text.replace("ROOT", &fence.root))
}

const TLS: &str = "[tls]\ncert = 'ROOT/own.pem'\nkey = 'ROOT/own.key'";

#[test]
fn the_read_only_token_reads_every_route_and_is_refused_on_every_other() {
    let fence = Fence::without_daemon();
    fence.start_daemon(&["--config", &config(&fence, "")]);
    let id = fence.create(json!({"ephemeral": true}));
    fence.post(&format!("/v1/sessions/{id}/calls"), json!({"argv": ["touch", "new"]})).ok();
    fence.get(&format!("/v1/sessions/{id}/calls/1?wait=1h")).ok();
    let reader = fence.read(&format!("{}/reader", fence.root));
    let (before, document) = (fence.describe(&id), fence.get("/openapi.json").ok());
    let mut refused = 0;
    for (path, operations) in
        document["paths"].as_object().unwrap().iter().filter(|it| !it.0.ends_with("/stream"))
    {
        for method in operations.as_object().unwrap().keys().map(|it| it.to_uppercase()) {
            let ask = |token: &str| {
                let (stream, header) = (
                    TcpStream::connect(ADDRESS).unwrap(),
                    format!("Authorization: Bearer {}", token.trim()),
                );
                Response::fetch(
                    stream,
                    &method,
                    &path.replace("{id}", &id).replace("{n}", "1"),
                    &[&header],
                    "",
                )
                .unwrap()
            };
            if method == "GET" && !path.ends_with("/files") && !path.ends_with("/archive") {
                assert_eq!(ask(&reader).status, 200, "{path}");
            } else {
                ask(&reader).assert_problem(403, "only read");
                refused += 1;
            }
            assert_eq!(ask("wrong").status, if path.starts_with("/v1") { 401 } else { 200 });
        }
    }
    assert!(refused >= 11);
    assert_eq!(fence.describe(&id), before);
    let run = fence.exec(&id, &format!("cat {}/reader", fence.root));
    run.assert_stdout("").assert_event(json!({"rule": "fence-protected"}));
    fence.fencectl(&["stop", &id]);
    fence.fencectl(&["discard", &id]).assert_status(0);
}

#[test]
fn fencectl_and_curl_work_over_tls_and_a_reload_renews_the_certificate() {
    let fence = Fence::without_daemon();
    let own = certificate(&fence, "own", "IP:127.0.0.1");
    fence.start_daemon(&["--config", &config(&fence, TLS)]);
    let url = format!("https://{ADDRESS}");
    let far = |token: &str, arguments: &[&str]| -> Run {
        let mut command =
            fence.ctl(&["--url", &url, "--token-file", &format!("{}/{token}", fence.root)]);
        finish(
            command.env("FENCE_SOCKET", "/nonexistent").env("FENCE_CA_FILE", &own).args(arguments),
        )
    };
    let (root, reader) = (|it: &[&str]| far("state/token", it), |it: &[&str]| far("reader", it));
    root(&["start", "--name=far", "--label=team=red", "--home", &fence.home]).assert_status(0);
    let script = format!("echo ran; cat {}/own.key; exit 7", fence.root);
    root(&["exec", "far", "--", "sh", "-c", &script])
        .assert_status(7)
        .assert_stdout("ran\n")
        .assert_stderr_has("[fence-protected]");
    for (command, shown) in
        [("show", "violated"), ("commands", "echo ran"), ("events", "own.key"), ("report", "<html")]
    {
        reader(&[command, "far"]).assert_status(0).assert_stdout_has(shown);
    }
    reader(&["sessions", "--conclusion=violated"]).assert_stdout_has("team=red");
    reader(&["kill", "far"]).assert_status(2).assert_stderr_has("only read");
    root(&["stop", "far", "--fail-on-violation"]).assert_status(1);
    reader(&["events", "far", "--follow", "--new"]).assert_status(0);
    root(&["run", "--", "true"]).assert_status(125).assert_stderr_has("`start` and `exec`");
    root(&["start", "--workdir=."]).assert_status(125).assert_stderr_has("absolute");

    let curl = |ca: &str| fence.unfenced(&format!("curl -sS --cacert {ca} {url}/healthz")).status;
    assert_eq!(curl(&own), 0);
    over_tcp(ADDRESS, "/healthz", &[]).assert_problem(400, "https://");
    let other = certificate(&fence, "other", "IP:127.0.0.1");
    reader(&["sessions", "--ca-file", &other])
        .assert_status(2)
        .assert_stderr_has("no authority that is trusted");

    certificate(&fence, "own", "DNS:elsewhere.test");
    fence.signal_daemon(Signal::HUP);
    wait_until("the reload", || fence.daemon_log().contains("reloaded the settings"));
    reader(&["sessions"]).assert_status(2).assert_stderr_has("not valid for name");

    // As certbot renews one: the name becomes a link to a new file.
    let (name, renewed) = (own.replace(".pem", ".key"), own.replace(".pem", "2.key"));
    std::fs::rename(&name, &renewed).unwrap();
    std::os::unix::fs::symlink(&renewed, &name).unwrap();
    fence.signal_daemon(Signal::HUP);
    wait_until("the reload", || fence.daemon_log().matches("reloaded the settings").count() == 2);
    fence.sh(&format!("cat {renewed}")).assert_stdout("");
    let mut local = fence.ctl(&["--socket", &fence.socket, "sessions"]);
    finish(local.env("FENCE_URL", &url)).assert_status(0);
}

#[test]
fn the_listener_for_metrics_serves_nothing_else_to_any_token() {
    let fence = Fence::with_config("[metrics]\nlisten = '127.0.0.1:9478'");
    let token = format!("Authorization: Bearer {}", fence.token());
    let status = |path| over_tcp("127.0.0.1:9478", path, &[&token]).status;
    assert_eq!(["/metrics", "/healthz", "/readyz"].map(status), [200; 3]);
    assert_eq!(
        ["/", "/v1/sessions", "/openapi.json", "/metrics/../v1/events"].map(status),
        [404; 4]
    );
}

#[test]
fn a_bad_certificate_or_setting_is_named_with_its_line() {
    let fence = Fence::without_daemon();
    certificate(&fence, "own", "IP:127.0.0.1");
    let other = certificate(&fence, "other", "IP:127.0.0.1");
    let pem = fence.read(&other);
    fence.write(&format!("{}/cut.pem", fence.root), pem.replacen("MI", "", 2));
    let faults = [
        (TLS.replace("own.pem", "absent.pem"), ":4: in `tls.cert`: cannot read"),
        (TLS.replace("own.pem", "own.key"), ":4: in `tls.cert`"),
        (TLS.replace("own.pem", "cut.pem"), ":4: in `tls.cert`"),
        (TLS.replace("own.key", "own.pem"), "holds no private key"),
        (TLS.replace("own.key", "other.key"), ":5: in `tls.key`: it is not the key of"),
        ("token_file = 'ROOT/reader'".into(), ":2: in `read_token_file`: it has the same token"),
        (format!("[metrics]\nlisten = '{ADDRESS}'"), ":4: in `metrics.listen`: cannot listen"),
        ("[metrics]\nlabels = ['a.b', 'a-b']".into(), ":4: two labels would both be `label_a_b`"),
        ("[otlp]\nendpoint = '127.0.0.1:4318'".into(), ":4: it is not a URL"),
        ("[otlp]\nendpoint = 'http://127.0.0.1:99999'".into(), ":4: "),
        (
            "[otlp]\nendpoint = 'https://127.0.0.1'\nca_file = 'ROOT/absent'".into(),
            ":5: in `otlp.ca_file`",
        ),
    ];
    for (text, cause) in faults {
        let run = finish(fence.daemon_command().args(["--config", &config(&fence, &text)]));
        run.assert_status(78).assert_stderr_has(cause);
    }
    // As an editor on Windows saves them.
    for name in ["own.pem", "own.key"].map(|name| format!("{}/{name}", fence.root)) {
        fence.write(&name, format!("\u{feff}{}", fence.read(&name).replace('\n', "\r\n")));
    }
    fence.start_daemon(&["--config", &config(&fence, TLS)]);
}
