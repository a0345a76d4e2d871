//! The page that the daemon serves.

use crate::browser::Browser;
use crate::hostile::{MARKUP, assert_inert};
use crate::support::{Fence, free_port, wait_until};
use std::process::Stdio;

pub const TOKEN: &str = "made-up+token/for=tests";

/// A daemon on TCP, and the address of its page.
pub fn serve() -> (Fence, String) {
    let fence = Fence::without_daemon();
    let token_file = fence.write(&fence.fresh("token", "txt"), TOKEN);
    let address = format!("127.0.0.1:{}", free_port());
    fence.start_daemon(&["--listen", &address, "--token-file", &token_file]);
    (fence, format!("http://{address}/"))
}

pub fn state_of(fence: &Fence, session: &str) -> serde_json::Value {
    fence.fencectl(&["show", session, "--json"]).json()["state"].take()
}

#[test]
fn a_reader_sees_a_violation_arrive_then_filters_freezes_and_kills() {
    let (fence, url) = serve();
    let history = fence.write("~/.bash_history", "decoy");
    let mut browser = Browser::start();
    browser.open(&format!("{url}#token={TOKEN}"));
    browser.wait_for("main", "No sessions yet");
    browser.check_looks("empty-daemon");

    let web = fence.session(&["--name=web", "--label=team=web"]);
    browser.wait_for(".verdict", "Clean so far");
    fence.session(&["--name=batch", "--label=team=data"]);
    browser.wait_for("#sessions", "batch");
    fence.exec(&web, "cat ~/.bash_history");
    browser.wait_for(".verdict", "1 violation");
    browser.wait_for(".rule", "cat ~/.bash_history");
    browser.assert_shows(".rule", &["shell-history", &history, "cat ~/.bash_history"]);
    browser.wait_for("#sessions", "1 violation");
    browser.check_looks("live");

    // Later events add to the summary; none is counted twice.
    fence.exec(&web, "cat ~/.bash_history");
    fence.fencectl(&["exec", &web, "--", "echo", MARKUP]).assert_status(0);
    browser.wait_for("#timeline", r"\u{1b}[2J\u{202e}txt");
    assert_eq!(browser.text(".verdict h2"), "2 violations");
    browser.type_into("[name=text]", "shell-history");
    assert_eq!(browser.found_events().len(), 2);
    let relabel = serde_json::json!({ "labels": { "note": "<img src=x>" } }).to_string();
    assert_eq!(fence.http("PATCH", "/v1/sessions/web", &relabel).status, 200);
    browser.wait_for("#sessions", "note=<img src=x>");
    assert_inert(&mut browser);

    browser.type_into("#labels", "team=data");
    browser.wait_until("document.querySelectorAll('#sessions a').length === 1");
    browser.click("#sessions a");
    browser.wait_for("h1", "batch");
    let mut sleeper = fence.ctl(&["exec", "batch", "--", "sleep", "600"]);
    let mut sleeper = sleeper.stdin(Stdio::null()).spawn().unwrap();
    browser.wait_for("#timeline", "sleep 600");
    for (state, button) in [("frozen", "Thaw"), ("running", "Freeze")] {
        browser.click("#freeze");
        browser.wait_for("#freeze", button);
        assert_eq!(state_of(&fence, "batch"), state);
    }
    browser.click("#kill");
    assert_eq!(state_of(&fence, "batch"), "running", "it was killed without the question");
    browser.click("#confirm-kill");
    browser.wait_for("#heading", "killed on request");
    wait_until("the command to end", || sleeper.try_wait().unwrap().is_some());
    assert_eq!(state_of(&fence, "web"), "running");
    browser.assert_self_contained(&url);
}

#[test]
fn the_page_says_when_the_daemon_is_gone_and_goes_on_when_it_is_back() {
    let (fence, url) = serve();
    let id = fence.session(&[]);
    let mut browser = Browser::start();
    browser.open(&format!("{url}#token={TOKEN}&session={id}"));
    browser.wait_for(".verdict", "Clean so far");
    fence.stop_daemon();
    browser.wait_for("main [role=alert]", "may be out of date");
    fence.restart();
    fence.exec(&id, "cat ~/.bash_history");
    browser.wait_for(".verdict", "1 violation");
    browser.wait_until("document.querySelector('main [role=alert]').innerText.trim() === ''");
}
