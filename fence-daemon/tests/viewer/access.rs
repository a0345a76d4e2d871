//! Only the holder of the token can use the live page.

use crate::browser::Browser;
use crate::live::{TOKEN, serve, state_of};
use crate::support::Mock;
use serde_json::json;

#[test]
fn the_token_is_asked_for_and_stays_out_of_addresses_and_logs() {
    let (fence, url) = serve();
    fence.session(&["--name=private"]);
    let mut browser = Browser::start();
    browser.open(&url);
    browser.check_looks("sign-in");
    browser.type_into("#token", "a-wrong-guess");
    browser.press("Enter");
    browser.wait_for("[role=alert]", "does not know this token");
    assert!(!browser.text("body").contains("private"));
    browser.type_into("#token", TOKEN);
    browser.press("Enter");
    browser.wait_for("h1", "private");

    browser.click("aside header button");
    browser.wait_for("form", "Token");
    assert_eq!(browser.eval("sessionStorage.length"), 0);

    browser.eval(&format!("location.hash = {}", json!(format!("token={TOKEN}"))));
    browser.wait_for("h1", "private");
    let tab_history = browser.call("Page.getNavigationHistory", json!({}));
    let entries = tab_history["entries"].as_array().unwrap().iter();
    let mut places: Vec<_> = entries.map(|entry| entry["url"].to_string()).collect();
    places.extend(browser.requested_urls());
    assert!(places.iter().any(|url| url.contains("/summary")));
    places.push(browser.eval("document.cookie + JSON.stringify(localStorage)").to_string());
    places.push(fence.daemon_log());
    for place in places {
        assert!(!place.contains("made-up") && !place.contains("wrong-guess"), "{place}");
    }
}

#[test]
fn another_site_can_neither_drive_the_api_nor_frame_the_page() {
    let (fence, url) = serve();
    let id = fence.session(&[]);
    let other = Mock::http_with("127.0.0.1:0", |_, _| (200, "text/html", b"<body>".to_vec()));
    let mut browser = Browser::start();
    browser.open(&format!("{url}#token={TOKEN}"));
    browser.wait_for(".verdict", "Clean so far");

    // The same tab, still signed in, goes on to the other site.
    browser.open(&format!("http://{}/", other.target));
    let kill = format!("{url}v1/sessions/{id}/kill");
    let post = |options: &str| {
        format!(
            "fetch('{kill}', {{ method: 'POST', {options} }}).then((r) => r.status, () => 'refused')"
        )
    };
    let with_token = post(&format!("headers: {{ Authorization: 'Bearer {TOKEN}' }}"));
    assert_eq!(browser.eval(&with_token), "refused");
    browser.eval(&post("mode: 'no-cors', credentials: 'include'"));
    browser.eval(&format!(
        "document.body.innerHTML = `<iframe name=sink></iframe><form method=post target=sink action={kill}>`;
         new Promise((done) => {{ document.querySelector('iframe').onload = done; document.forms[0].submit() }})"
    ));
    browser.eval(&format!(
        "new Promise((done) => Object.assign(document.querySelector('iframe'), {{ onload: done, src: '{url}' }}))"
    ));
    let errors = browser.errors().join("\n");
    assert!(errors.contains("frame-ancestors"), "{errors}");
    assert_eq!(state_of(&fence, &id), "running");

    // The very same request works from the daemon's own page.
    browser.open(&url);
    assert_eq!(browser.eval(&with_token), 200);
    assert_eq!(state_of(&fence, &id), "ended");
}

#[test]
fn the_read_only_token_opens_the_page_without_its_buttons() {
    let fence = crate::support::Fence::without_daemon();
    let reader = fence.write(&fence.fresh("reader", "token"), "made-up-reader");
    let config = format!("listen = '127.0.0.1:9477'\nread_token_file = '{reader}'");
    fence.start_daemon(&["--config", &fence.write(&fence.fresh("config", "toml"), config)]);
    let id = fence.session(&["--name=watched"]);
    let mut browser = Browser::start();
    browser.open(&format!("http://127.0.0.1:9477/#session={id}"));
    browser.type_into("#token", "made-up-reader");
    browser.press("Enter");
    browser.wait_for("h1", "watched");
    assert_eq!(browser.eval("document.querySelectorAll('#freeze, #kill').length"), 0);
}
