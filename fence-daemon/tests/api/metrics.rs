//! What the journal counts.

use crate::fixture::{Record, read, session, violation};
use fence_daemon::model::{Event, Session};

const KEYS: &str =
    r#"fence_violations_total{kind="read",outcome="blocked",policy="default",rule="keys"}"#;

#[test]
fn a_known_rule_starts_at_zero_and_counts_calls() {
    let folder = tempfile::tempdir().unwrap();
    let record = Record::open(folder.path());
    record.metrics.expect_rules("default", ["keys"].into_iter());
    assert_eq!(record.metric(KEYS), 0.0);
    record.describe(session("a"));
    record.add([read("a", "/1"), Event { count: 3, ..violation("a", "/2") }]);
    assert_eq!(record.metric(KEYS), 3.0);
    assert_eq!(record.metric(r#"fence_events_total{kind="read"}"#), 2.0);
}

#[test]
fn endless_policies_and_rules_make_no_endless_series_and_no_violation_goes_uncounted() {
    let folder = tempfile::tempdir().unwrap();
    let record = Record::open(folder.path());
    let series_after = |numbers: std::ops::Range<u32>| {
        for number in numbers.clone() {
            let (id, rule) = (number.to_string(), format!("rule\"\n{number}"));
            record.metrics.expect_rules(&id, [&*rule].into_iter());
            record.describe(Session { policy: id.clone(), ..session(&id) });
            record.add([Event { rule: Some(rule.into()), ..violation(&id, "/") }]);
        }
        let text = record.metrics.render().unwrap();
        let series = text.lines().filter(|line| line.starts_with("fence_violations_total{"));
        let counts = series.map(|line| line.rsplit(' ').next().unwrap().parse::<u32>().unwrap());
        assert_eq!(counts.sum::<u32>(), numbers.end);
        text.lines().count()
    };
    assert_eq!(series_after(0..500), series_after(500..600));
}

#[test]
fn past_the_bound_the_policy_is_folded_and_the_rule_is_not() {
    let folder = tempfile::tempdir().unwrap();
    let record = Record::open(folder.path());
    let break_rule = |id: &str, rule: &str| {
        record.describe(Session { policy: id.into(), ..session(id) });
        record.add([Event { rule: Some(rule.into()), ..violation(id, "/") }]);
    };
    let folded = |rule| record.metric(&KEYS.replace("default", "other").replace("keys", rule));
    (0..400).for_each(|number| break_rule(&number.to_string(), "keys"));
    break_rule("late", "own");
    (400..600).for_each(|number| break_rule("rules", &number.to_string()));
    break_rule("last", "cloud-metadata");
    assert_eq!(["keys", "own", "cloud-metadata"].map(folded), [16.0, 1.0, 1.0]);
}
