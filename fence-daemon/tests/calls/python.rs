//! The Python client's own tests and the frameworks' suites, run on the installed wheel.

use crate::support::{Fence, binary, installed, repository, wait_until};
use std::collections::BTreeSet;
use std::process::Stdio;

/// Gives what pytest printed.
fn pytest(file: &str) -> String {
    let fence = Fence::without_daemon();
    let (root, tests) = (&fence.root, repository().join("clients/python"));
    let make = format!(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=fence \
         -addext subjectAltName=IP:127.0.0.1 -keyout {root}/key.pem -out {root}/cert.pem"
    );
    fence.unfenced(&make).assert_status(0);
    let config = format!(
        "listen = '127.0.0.1:9477'\n[tls]\ncert = '{root}/cert.pem'\nkey = '{root}/key.pem'"
    );
    fence.start_daemon(&["--config", &fence.write("../fence.toml", config)]);
    let note_pid = || fence.write("../pid", fence.daemon_pid().unwrap().to_string());
    let log = fence.write("../pytest.log", "");
    let mut command = fence.command(installed("client/bin/pytest"));
    command.args([
        "-q",
        "--tb=short",
        "-rp",
        "-pno:cacheprovider",
        "--basetemp",
        &fence.path("temp"),
    ]);
    command.arg(tests.join("tests").join(file)).stdin(Stdio::null()).envs([
        ("FENCE_SOCKET", fence.socket.clone()),
        ("PYTHONPYCACHEPREFIX", installed("client") + "/bytecode"),
        ("TEST_URL", "https://127.0.0.1:9477".into()),
        ("TEST_TOKEN_FILE", format!("{}/token", fence.state)),
        ("TEST_CA_FILE", format!("{root}/cert.pem")),
        ("TEST_FENCECTL", binary("fencectl").display().to_string()),
        ("TEST_PID_FILE", note_pid()),
    ]);
    let mut child = command.stdout(std::fs::File::create(&log).unwrap()).spawn().unwrap();
    while child.try_wait().unwrap().is_none() {
        // Each test that ends adds to the log, and so gets the whole of the patience.
        let so_far = fence.read(&log);
        wait_until("pytest to get on", || {
            if fence.daemon_pid().is_none() {
                fence.restart();
                note_pid();
            }
            fence.read(&log) != so_far || child.try_wait().unwrap().is_some()
        });
    }
    child.wait().unwrap();
    fence.read(&log)
}

#[track_caller]
fn assert_passes(file: &str, count: usize) {
    let log = pytest(file);
    let last = log.lines().last().unwrap_or_default();
    let is_all = !["skipped", "xfailed", "error"].iter().any(|word| last.contains(word));
    assert!(last.starts_with(&format!("{count} passed")) && is_all, "{log}");
}

#[test]
fn the_clients() {
    assert_passes("test_client.py", 26);
}

#[test]
fn the_fixture() {
    assert_passes("test_fixture.py", 3);
}

#[test]
fn mcp_under_its_own_sdk() {
    assert_passes("test_mcp.py", 3);
}

#[test]
fn a_deepagents_agent() {
    assert_passes("test_deepagents.py", 3);
}

#[test]
fn inspects_self_check() {
    assert_passes("test_self_check.py", 50);
}

#[test]
fn an_evaluation() {
    assert_passes("test_evaluation.py", 4);
}

#[test]
fn langchains_suite_passes_all_that_passes_without_fence() {
    let log = pytest("test_langchain.py");
    let passed = |class: &str| {
        let lines = log.lines().filter(|line| line.starts_with("PASSED "));
        BTreeSet::from_iter(lines.filter_map(|line| Some(line.split_once(class)?.1)))
    };
    let (bare, fenced) = (passed("::TestBare::"), passed("::TestFence::"));
    eprintln!("{} pass without fence, and {} with it", bare.len(), fenced.len());
    assert!(bare.len() > 70 && fenced.is_superset(&bare), "{log}");
    assert!(passed(".py::").contains("test_a_refusal_reaches_the_model"), "{log}");
    assert!(!log.lines().last().unwrap().contains("error"), "{log}");
}
