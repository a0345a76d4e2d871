//! docs/tutorial.md, with the real Codex and Prometheus. The guests install the package.

use crate::prometheus::Prometheus;
use crate::support::manual::Page;
use crate::support::{Fence, Mock, Resolver, node_tool, scripted};

/// It runs the command that its prompt quotes.
fn model(_head: &str, body: &[u8]) -> (u16, &'static str, Vec<u8>) {
    scripted::answer(body, |request, done| {
        let prompt = request["input"].as_array()?.last()?["content"][0]["text"].as_str()?;
        Some(prompt.split('`').nth(1).filter(|_| done == 0)?.into())
    })
}

#[test]
fn the_tutorial_leads_from_a_refusal_by_a_grant_to_an_alert() {
    let resolver =
        Resolver::start(&[("api.openai.com", "127.0.0.2"), ("example.com", "127.0.0.3")]);
    let model = Mock::http_with("127.0.0.2:443", model);
    let site = Mock::http_with("127.0.0.3:80", |_, _| (200, "text/plain", "a page\n".into()));
    let config = crate::shipped("fence.toml").replace("socket_group", "#");
    let fence = Fence::with_config(&format!("resolver = '{}'\n{config}", resolver.address));
    let _prometheus = Prometheus::start_at(&fence, "127.0.0.1:9090".into());
    fence.write(
        "~/.codex/config.toml",
        scripted::codex_settings("api.openai.com:443").replace("OPENAI_API", "CODEX_API"),
    );
    let codex = format!("#!/bin/sh\nexec {} \"$@\"", node_tool("codex"));
    fence.write(&format!("{}/bin/codex", fence.root), codex);

    let page = Page::read("docs/tutorial.md");
    let steps = page.blocks("sh").into_iter().filter(|block| !block.contains("sudo apt install"));
    let script = format!("export CODEX_API_KEY=made-up-key\n{}", String::from_iter(steps));
    let run = fence.as_reader("bash", &["-c", &script]);
    run.assert_status(0).assert_stdout_has("denied: connect").assert_stdout_has("violated");
    for shown in page.blocks("text") {
        let output = format!("{}{}", run.stdout, run.stderr);
        assert!(output.contains(shown.trim_end()), "no {shown} in {output}");
    }
    run.assert_stdout_has("  curl -sS http://example.com/\n");
    assert!(model.received().contains("fence: blocked dns example.com"));
    assert_eq!(fence.read("~/project/greeting"), "hello\n");
    assert_eq!(fence.read("~/project/page.html"), "a page\n");
    assert_eq!(site.received().matches("GET / ").count(), 1);
    assert!(
        !fence.exists("~/stray-1") && fence.read("~/project/wanderer.html").contains("stray-25")
    );
}
