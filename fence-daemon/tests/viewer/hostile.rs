//! Whatever an agent writes stays text, and a gap in the record cannot be missed.

use crate::browser::Browser;
use fence_daemon::model::{
    Caveat, Coverage, Details, End, Event, Kind, Outcome, Session, State, Time, Verdict,
};
use fence_daemon::viewer::Report;

pub const MARKUP: &str =
    "</script><!--<img src=x onerror=document.title='taken'>\x1b[2J\u{202e}txt";
const MARKUP_AS_SHOWN: &str = r"<img src=x onerror=document.title='taken'>\u{1b}[2J\u{202e}txt";

/// The page holds no element made from [`MARKUP`], and none of its control codes.
#[track_caller]
pub fn assert_inert(browser: &mut Browser) {
    assert_eq!(browser.eval("document.querySelectorAll('img').length"), 0);
    let page = browser.eval("document.title + document.querySelector('main').outerHTML");
    assert!(!page.as_str().unwrap().contains(['\x1b', '\u{202e}']));
    assert_ne!(browser.eval("document.title"), "taken");
}

fn hostile_event(kind: Kind, op: &'static str) -> Event {
    let text = || Some(MARKUP.to_owned());
    let details = Details {
        argv: Some(vec![MARKUP.into(), "x".repeat(100_000)]),
        from: text(),
        host: text(),
        reason: text(),
        hint: text(),
        cwd: text(),
        file: text(),
        line: Some(1),
        ..Details::default()
    };
    Event {
        time: Time::now(),
        kind,
        op: op.into(),
        target: format!("/__proto__/constructor/{MARKUP}"),
        result: MARKUP.into(),
        verdict: Verdict::Violation,
        outcome: Outcome::Blocked,
        rule: Some(MARKUP.into()),
        pid: 2,
        exe: MARKUP.into(),
        command: Some(1),
        details: Some(details.into()),
        ..Event::default()
    }
}

#[test]
fn markup_and_control_codes_in_every_field_stay_text() {
    let mut report = Report::default();
    report.add(&hostile_event(Kind::Command, "start"));
    Kind::ALL.iter().for_each(|&kind| report.add(&hostile_event(kind, MARKUP)));
    let session = Session {
        id: MARKUP.into(),
        name: Some(MARKUP.into()),
        policy: MARKUP.into(),
        user: MARKUP.into(),
        workdir: MARKUP.into(),
        labels: [(MARKUP.into(), MARKUP.into())].into(),
        coverage: [(MARKUP.into(), Coverage::Killed)].into(),
        withheld_env: vec![MARKUP.into()],
        ..Session::default()
    };
    let html = report.of_session(&session, 0);
    assert!(!html.contains(['\x1b', '\u{202e}']), "printing the report would steer a terminal");

    let mut browser = Browser::start();
    browser.open_report(&html);
    browser.found_events();
    // Opening a fold makes further ones.
    let open_all =
        "document.querySelectorAll('details:not([open])').forEach((fold) => fold.open = true)";
    browser.eval(open_all);
    browser.wait_until(&format!("({open_all}, !document.querySelector('summary:only-child'))"));
    for part in
        ["heading", "gaps", "violations", "timeline", "files", "hosts", "coverage", "events"]
    {
        browser.assert_shows(&format!("#{part}"), &[MARKUP_AS_SHOWN]);
    }
    browser.assert_shows("#files", &["__proto__/constructor"]);
    assert_inert(&mut browser);
    browser.check_looks("hostile");
    browser.assert_self_contained("file:");

    // Should a string ever reach a parser of markup, the page's policy refuses it.
    let attempt = "try { document.body.innerHTML = '<b>'; 'parsed' } catch (error) { error.name }";
    assert_eq!(browser.eval(attempt), "TypeError");
}

#[test]
fn a_record_with_a_gap_is_never_shown_as_clean() {
    let ended = Session { id: "gappy".into(), state: State::Ended, ..Session::default() };
    let page = |event: Event, session: &Session, expired| {
        let mut report = Report::default();
        report.add(&Event { time: Time::now(), ..event });
        report.of_session(session, expired)
    };
    let mut browser = Browser::start();

    let loss = Event { kind: Kind::Lost, op: "ring".into(), count: 1234, ..Event::default() };
    browser.open_report(&page(loss, &ended, 0));
    assert_eq!(browser.text(".verdict h2"), "Inconclusive");
    browser.assert_shows("#gaps", &["1,234 events lost", "ring"]);
    browser.check_looks("gap");

    browser.open_report(&page(Event { unresolved: true, ..Event::default() }, &ended, 0));
    assert_eq!(browser.text(".verdict h2"), "Inconclusive");

    let caveats = vec![Caveat { rule: "keys".into(), text: "<b>a search was cut</b>".into() }];
    let broken = Session { end: Some(End::Broken), caveats, ..ended.clone() };
    browser.open_report(&page(Event::default(), &broken, 0));
    browser.assert_shows("#verdict", &["Inconclusive", "broke down", "1 caveat"]);
    browser.assert_shows("#coverage", &["keys", "<b>a search was cut</b>"]);

    let coverage = [("default-write".into(), Coverage::Detected)].into();
    browser.open_report(&page(Event::default(), &Session { violations: 2, coverage, ..ended }, 70));
    browser
        .assert_shows("#verdict", &["2 violations", "70 events no longer stored", "not enforced"]);
    browser.assert_self_contained("file:");
}
