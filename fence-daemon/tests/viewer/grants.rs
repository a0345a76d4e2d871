//! Granting from the page, to a real agent.

use crate::browser::Browser;
use crate::live::TOKEN;
use crate::pty::Pty;
use crate::support::{Fence, Mock, Resolver, free_port, node_tool, wait_until};
use serde_json::{Value, json};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

const HOSTS: [&str; 2] = ["docs.test", "packages.test"];

/// A model that fetches from each host in turn, and tries again for as long as it is refused.
fn model(body: &[u8], port: u16, told: &AtomicUsize) -> Vec<u8> {
    let request: Value = serde_json::from_slice(body).unwrap_or_default();
    let items = request["input"].as_array().into_iter().flatten();
    let outputs = items.filter(|item| item["type"] == "function_call_output");
    let outputs = Vec::from_iter(outputs.map(|item| item["output"].to_string()));
    let count = |text| outputs.iter().filter(|output| output.contains(text)).count();
    told.store(count("Your user can grant it: fencectl allow"), SeqCst);
    let item = match HOSTS.get(count("hello")) {
        Some(host) => json!({
            "type": "function_call", "call_id": format!("call-{}", outputs.len()), "name": "exec_command",
            "arguments": json!({"cmd": format!("curl -sS http://{host}:{port}/ || sleep 1"), "yield_time_ms": 30_000}).to_string(),
        }),
        None => {
            json!({"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Accomplished"}]})
        }
    };
    let events = [
        json!({"type": "response.output_item.done", "item": item}),
        json!({"type": "response.completed", "response": {"id": format!("response-{}", outputs.len())}}),
    ];
    events.map(|event| format!("data: {event}\n\n")).concat().into()
}

#[test]
fn codex_is_granted_a_host_from_a_terminal_and_another_from_the_page_and_finishes() {
    let resolver = Resolver::start(&[
        ("model.test", "127.0.0.2"),
        (HOSTS[0], "127.0.0.3"),
        (HOSTS[1], "127.0.0.3"),
    ]);
    let (server, told) = (Mock::http("127.0.0.3:0"), Arc::new(AtomicUsize::new(0)));
    let (port, seen) = (server.port, told.clone());
    let endpoint = Mock::http_with("127.0.0.2:0", move |_, body| {
        (200, "text/event-stream", model(body, port, &seen))
    });
    let fence = Fence::without_daemon();
    let (token_file, page) =
        (fence.write(&fence.fresh("token", "txt"), TOKEN), format!("127.0.0.1:{}", free_port()));
    fence.start_daemon(&[
        "--listen",
        &page,
        "--token-file",
        &token_file,
        "--resolver",
        &resolver.address,
    ]);
    let address = format!("model.test:{}", endpoint.port);
    let settings = format!(
        "model = 'scripted'\nmodel_provider = 'mock'\n[model_providers.mock]\nname = 'mock'\n\
         base_url = 'http://{address}/v1'\nwire_api = 'responses'\n"
    );
    fence.write("~/.codex/config.toml", settings);
    let mut run =
        fence.ctl(&["run", "--name=codex", "--policy=codex", "--allow-connect", &address, "--"]);
    run.args([&node_tool("codex"), "exec", "--disable=plugins", "--skip-git-repo-check"]);
    let mut terminal = Pty::start(run.args(["--sandbox=danger-full-access", "Fetch both"]));

    terminal.expect(&format!("--connect docs.test:{port}"));
    wait_until("the agent to be told", || told.load(SeqCst) > 0);
    assert_eq!(server.hits(), 0);
    let offer = terminal.screen.lines().find_map(|line| line.split_once("fencectl ")).unwrap().1;
    Pty::start(&mut fence.ctl(&Vec::from_iter(offer.split_whitespace()))).expect("allowed #1");

    terminal.expect(&format!("--connect packages.test:{port}"));
    let mut browser = Browser::start();
    browser.open(&format!("http://{page}/#token={TOKEN}&session=codex"));
    browser.wait_for("#violations", "Allow for 10 minutes");
    browser.assert_shows("#violations", &["Allowed by grant 1"]);
    browser.check_looks("allow");
    assert_eq!(server.hits(), 1);
    browser.click("button.allow");
    assert_eq!(terminal.expect("Accomplished").finish(), 0);
    assert_eq!(server.hits(), 2);
    browser.wait_for("#grants", "by token");
    browser.assert_shows(
        "#grants",
        &["docs.test", "by root", "for the session", "packages.test", "until"],
    );
}

#[test]
fn a_dangerous_grant_asks_first_and_a_grant_can_be_undone() {
    let (fence, url) = crate::live::serve();
    let id = fence.session(&[]);
    fence.write("~/.bashrc", "");
    let write = || fence.exec(&id, "echo x >> ~/.bashrc").status;
    assert_ne!(write(), 0);
    let mut browser = Browser::start();
    browser.open(&format!("{url}#token={TOKEN}&session={id}"));
    browser.click("button.allow + .allow");
    browser.wait_for("dialog", "runs later");
    assert_ne!(write(), 0);
    browser.click("#confirm-allow");
    browser.wait_for("#grants", "~/.bashrc");
    assert_eq!(write(), 0);
    browser.check_looks("grants");
    browser.click(".undo");
    browser.wait_for("#grants", "withdrawn");
    assert_ne!(write(), 0);
    browser.assert_self_contained(&url);
}
