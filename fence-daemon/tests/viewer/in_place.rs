//! The live page under a reader's hands: a busy session, a reload, and many sessions.

use crate::browser::Browser;
use crate::live::{TOKEN, serve};
use crate::support::Fence;
use rustix::process::Signal;
use serde_json::json;
use std::process::{Child, Stdio};
use std::time::Duration;

const BUSY: &str = "import os, time
os.system('for n in $(seq 60); do mkdir -p many/$n; : > many/$n/a; done')
for n in range(10**6):
    os.system(f'cat ~/.bash_history; echo > many/{n % 60 + 1}/a'); time.sleep(0.05)";

/// With its session's id.
fn busy(fence: &Fence) -> (Child, String) {
    fence.write("~/.bash_history", "decoy");
    let mut run = fence.ctl(&["run", "--name=busy", "--", "python3", "-c", BUSY]);
    let worker = run.stdin(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    crate::support::wait_until("its start", || fence.exists("many"));
    (worker, fence.get("/v1/sessions/busy").json()["id"].as_str().unwrap().into())
}

#[test]
fn a_hundred_slow_clicks_on_a_busy_session_all_act() {
    let (fence, url) = serve();
    let (mut worker, id) = busy(&fence);
    let mut browser = Browser::start();
    browser.open(&format!("{url}#token={TOKEN}&session={id}"));
    let many = "#files-written summary[data-key$='many']";
    browser.wait_for("#timeline", "more command");
    let folds = [".finding > summary", ".rule > details > summary", many, "#latest summary"];
    for click in 0..100 {
        let fold = folds[click % folds.len()];
        let is_open = "window.pressed.closest('details').open";
        browser.press_on(fold);
        let was_open = browser.eval(is_open);
        std::thread::sleep(Duration::from_millis(150));
        browser.release();
        assert_eq!(browser.eval("window.pressed.isConnected"), true, "click {click} on {fold}");
        assert_ne!(browser.eval(is_open), was_open, "click {click} on {fold}");
    }

    // A scrolled tree, a selection and an open row all outlast the redraws.
    browser.eval(&format!(
        "{{ document.querySelector({}).parentElement.open = true;
           (window.row = document.querySelector('#latest details')).open = true }}",
        json!(many)
    ));
    browser.wait_for("#files-written", "59");
    let tree = "document.querySelector('#files-written > ul')";
    browser.eval(&format!("{tree}.scrollTop = 200; getSelection().selectAllChildren(document.querySelector('.finding .act'))"));
    for _ in 0..3 {
        let count = browser.eval("document.querySelector('.verdict h2').innerText");
        browser.wait_until(&format!("document.querySelector('.verdict h2').innerText !== {count}"));
    }
    assert_eq!(browser.eval(&format!("{tree}.scrollTop")), 200);
    assert_eq!(
        browser.eval(
            "String(getSelection()).endsWith('.bash_history') && row.isConnected && row.open"
        ),
        true
    );
    fence.fencectl(&["stop", &id]).assert_status(0);
    worker.wait().unwrap();
    browser.assert_self_contained(&url);
}

#[test]
fn a_row_that_is_clicked_outlasts_the_events_that_came_during_the_press() {
    let (fence, url) = serve();
    let id = fence.session(&[]);
    fence.exec(&id, "true");
    let mut browser = Browser::start();
    browser.open(&format!("{url}#token={TOKEN}&session={id}"));
    browser.wait_for("#latest", "true");
    // As a finger does, which hovers over nothing. The press is renewed, since one can time out.
    browser.eval(
        "{ window.row = document.querySelector('#latest details');
           const press = () => dispatchEvent(new Event('pointerdown'));
           press(); window.pressing = setInterval(press, 100) }",
    );
    fence.exec(&id, "for n in $(seq 100); do : > file-$n; done; cat ~/.bash_history");
    // Time for the page to hear of them.
    std::thread::sleep(Duration::from_secs(3));
    browser.eval("clearInterval(pressing); dispatchEvent(new Event('pointerup')); row.open = true");
    browser.wait_for("#violations", ".bash_history");
    assert_eq!(browser.eval("row.isConnected"), true);
}

#[test]
fn a_reload_and_back_keep_the_view_and_a_name_stays_with_its_session() {
    let (fence, url) = serve();
    let first = fence.session(&["--name=job", "--label=team=web"]);
    fence.exec(&first, "cat ~/.bash_history; for n in $(seq 40); do echo > file-$n; done");
    let other = fence.session(&["--name=other", "--label=team=web"]);
    let mut browser = Browser::start();
    browser.open(&format!("{url}#token={TOKEN}&session=job"));
    browser.type_into("#labels", "m=we");
    browser.type_into("[name=text]", "file-1");
    browser.found_events();
    browser.click("#events summary");
    let view = "JSON.stringify([document.querySelector('h1').innerText, Math.round(scrollY),
        [...document.querySelectorAll('input')].map((it) => it.value),
        document.querySelectorAll('#events li').length, document.querySelectorAll('#events [open]').length])";
    browser.wait_for("#events [open]", "outcome");
    let before = browser.eval(view);
    assert!(browser.eval("scrollY").as_f64().unwrap() > 0.0);

    fence.fencectl(&["stop", "job"]).assert_status(0);
    fence.session(&["--name=job"]);
    browser.wait_for("#heading", "stopped");
    let before = browser.eval(&format!("{before}.includes('file-1') && {view}"));
    browser.reload();
    browser.await_value(view, &before);
    browser.wait_for("#sessions", "other");
    browser.eval(&format!("document.querySelector('#sessions [data-key=\"{other}\"]').click()"));
    browser.wait_for("h1", "other");
    browser.eval("history.back()");
    browser.await_value(view, &before);
    browser.assert_shows("#heading", &[&first]);
}

#[test]
fn a_slow_search_does_not_move_a_reader_who_has_begun() {
    let (fence, url) = serve();
    let id = fence.session(&[]);
    fence.exec(&id, "cat ~/.bash_history; for n in $(seq 40); do echo > file-$n; done");
    let mut browser = Browser::start();
    browser.call("Fetch.enable", json!({ "patterns": [{ "urlPattern": "*/events\\?*" }] }));
    browser.open(&format!("{url}#token={TOKEN}&session={id}"));
    browser.click("[name=text]");
    let top = browser.eval("scrollY");
    assert!(top.as_f64().unwrap() > 0.0);
    assert_eq!(browser.texts("#events li"), [""; 0]);

    browser.call("Fetch.disable", json!({}));
    assert!(!browser.found_events().is_empty());
    assert_eq!(browser.eval("scrollY"), top);

    // A press on a page that is still blank gives up no place, even one far down the list.
    let bottom = browser.eval("scrollTo(0, document.body.scrollHeight); scrollY");
    assert!(bottom.as_f64() > top.as_f64());
    browser.call("Fetch.enable", json!({ "patterns": [{ "urlPattern": "*/summary*" }] }));
    browser.reload();
    browser.click("main .empty");
    browser.call("Fetch.disable", json!({}));
    browser.await_value("scrollY", &bottom);
}

#[test]
fn any_of_many_sessions_is_found_and_freeze_is_a_few_tabs_away() {
    let (fence, url) = serve();
    let long = format!("--label=note={}", "long ".repeat(200));
    fence.sh_with(&["--name=needle", "--label=ticket=ENG-4711"], "cat ~/.bash_history");
    fence.session(&["--name=old-but-live", &long]);
    let policy = "version = 1\nallow = { read = '/', exec = '*' }";
    for _ in 0..205 {
        let new = json!({"policy_text": policy, "workdir": fence.work});
        let id = fence.post("/v1/sessions", new).json()["id"].take();
        fence.http("DELETE", &format!("/v1/sessions/{}", id.as_str().unwrap()), "");
    }
    let mut browser = Browser::start();
    browser.open(&format!("{url}#token={TOKEN}"));
    browser.wait_for("h1", "old-but-live");
    assert!(
        browser.eval("document.querySelector('#heading .label').offsetHeight").as_u64() < Some(40)
    );
    let tabs = (1..60).find(|_| {
        browser.press("Tab");
        browser.eval("document.activeElement.id") == "freeze"
    });
    assert!(tabs.is_some_and(|tabs| tabs <= 7), "{tabs:?}");

    assert!(!browser.text("#sessions").contains("needle"));
    browser.click("#older");
    browser.wait_for("#sessions", "needle");
    let only_needle = "[...document.querySelectorAll('#sessions strong')].map((it) => it.innerText).join() === 'needle'";
    for search in ["need", "eng-47"] {
        browser.type_into("#labels", "no such");
        browser.wait_for("#sessions", "No session matches");
        browser.type_into("#labels", search);
        browser.wait_until(only_needle);
    }
    browser.type_into("#labels", " ");
    browser.wait_for("#sessions", "old-but-live");
    ["Tab", "v"].into_iter().for_each(|key| browser.press(key));
    browser.wait_until(only_needle);
}

#[test]
fn a_daemon_that_hangs_is_announced_in_sight_until_it_goes_on() {
    let (fence, url) = serve();
    let id = fence.session(&[]);
    fence.exec(&id, "ls -R /usr/share/doc | wc");
    let mut browser = Browser::start();
    browser.open(&format!("{url}#token={TOKEN}&session={id}"));
    browser.found_events();
    browser.eval("scrollTo(0, 1e6)");
    fence.signal_daemon(Signal::STOP);
    browser.wait_for("#notices", "does not answer");
    let top = browser.eval("document.querySelector('#notices p').getBoundingClientRect().top");
    fence.signal_daemon(Signal::CONT);
    assert!((0.0..100.0).contains(&top.as_f64().unwrap()), "{top}");
    browser.wait_until("!document.querySelector('#notices p')");
}
