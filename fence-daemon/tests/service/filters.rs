//! Choosing events by label, rule and time, and sessions by conclusion.

use crate::support::{Fence, parse_events};
use fence_daemon::model::{Event, Time};
use serde_json::json;

#[test]
fn pages_streams_and_fencectl_find_what_a_plain_filter_does() {
    let fence = Fence::start();
    let odd = "a=b&c' OR \"1\"";
    let [red, blue] =
        [odd, "blue"].map(|team| fence.create(json!({"labels": {"team": team, "a.b": "1"}})));
    let work = |id: &str| fence.call(id, "cat ~/.ssh/key ~/.bash_history; ls");
    work(&red);
    let middle = Time::now();
    work(&blue);
    fence.http("PATCH", &format!("/v1/sessions/{blue}"), r#"{"labels": {"team": "green"}}"#).ok();
    work(&blue);
    let all = fence.record("");
    let has = |event: &Event, team: &str| event.labels.as_ref().unwrap()["team"] == team;
    let is_key = |event: &Event| event.rule.as_deref() == Some("credentials");
    type Wanted<'a> = &'a dyn Fn(&Event) -> bool;
    let filters: [(String, Wanted); 5] = [
        (
            format!("label={}&label=a.b=1", fence_daemon::client::escape(&format!("team={odd}"))),
            &|it| has(it, odd),
        ),
        ("label=team=blue".into(), &|it| has(it, "blue")),
        ("rule=credentials".into(), &is_key),
        (format!("since={middle}"), &|it| it.time >= middle),
        ("since=1h&rule=credentials&label=team=green".into(), &|it| is_key(it) && has(it, "green")),
    ];
    for (query, is_wanted) in filters {
        let expected: Vec<_> = all.iter().filter(|it| is_wanted(it)).cloned().collect();
        assert!(!expected.is_empty() && expected.len() < all.len(), "{query}");
        assert_eq!(fence.record(&query), expected, "{query}");
        let mut stream = fence.stream(&query, (!query.contains("since")).then_some(0));
        assert!(expected.iter().all(|event| stream.next().as_ref() == Some(event)), "{query}");
    }
    let mut stream = fence.stream("rule=shell-history&label=team=green", None);
    work(&red);
    work(&blue);
    assert_eq!(
        stream.next().map(|it| (it.session, it.rule)),
        Some((blue.into(), Some("shell-history".into())))
    );

    let run = fence.fencectl(&[
        "events",
        "--json",
        "--violations",
        "--label",
        "team=blue",
        "--since",
        "1h",
    ]);
    assert_eq!(parse_events(&run.assert_status(0).stdout).len(), 2);
    for (query, cause) in [("label=team", "KEY=VALUE"), ("since=yesterday", "`since`")] {
        fence.get(&format!("/v1/events?{query}")).assert_problem(400, cause);
    }
}

#[test]
fn sessions_are_listed_by_their_conclusion() {
    let fence = Fence::start();
    let [clean, violated, broken] = [(); 3].map(|()| fence.create(json!({})));
    fence.call(&violated, "cat ~/.ssh/key");
    std::fs::write(fence.cgroup(&broken).join("cgroup.kill"), "1").unwrap();
    fence.wait_for_end(&broken);
    for (conclusion, id) in [("clean", clean), ("violated", violated), ("inconclusive", broken)] {
        let listed = fence.fencectl(&["sessions", "--json", "--conclusion", conclusion]).json();
        assert_eq!((listed.as_array().unwrap().len(), &listed[0]["id"]), (1, &json!(id)));
    }
    fence.get("/v1/sessions?conclusion=fine").assert_problem(400, "`conclusion`");
}
