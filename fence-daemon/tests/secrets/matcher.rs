//! The request matcher, held against a plain model of it, `explain` and the gateway itself.

use crate::stage::Stage;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;

#[derive(Clone, Debug)]
struct Entry {
    methods: &'static str,
    names: Vec<&'static str>,
}

impl Entry {
    fn text(&self) -> String {
        format!("{} api.test/{}", self.methods, self.names.join("/"))
    }

    fn covers(&self, method: &str, names: &[&str]) -> bool {
        fn fits(pattern: &[&str], names: &[&str]) -> bool {
            match (pattern, names) {
                (["**", rest @ ..], _) => (0..=names.len()).any(|at| fits(rest, &names[at..])),
                ([one, rest @ ..], [name, more @ ..]) => {
                    ["*", name].contains(one) && fits(rest, more)
                }
                _ => pattern.is_empty() && names.is_empty(),
            }
        }
        (self.methods == "*" || self.methods.contains(method)) && fits(&self.names, names)
    }
}

fn entries() -> impl Strategy<Value = Vec<Entry>> {
    let names = prop::collection::vec(select(vec!["a", "b", "*", "**"]), 1..4);
    let entry = (select(vec!["GET", "GET|PUT", "PUT", "*"]), names);
    prop::collection::vec(entry.prop_map(|(methods, names)| Entry { methods, names }), 1..4)
}

#[test]
fn the_gateway_explain_and_the_model_agree() {
    let (stage, mut runner) = (Stage::start(), TestRunner::deterministic());
    let names = prop::collection::vec(select(vec!["a", "b", "c"]), 1..4);
    let requests = prop::collection::vec((select(vec!["GET", "PUT"]), names, any::<bool>()), 10);
    let mut verdicts = std::collections::BTreeSet::new();
    for _ in 0..crate::common::sized(10, 200) {
        let case = (entries(), entries(), &requests).new_tree(&mut runner).unwrap().current();
        let (allowed, denied, requests) = &case;
        let texts = |all: &[Entry]| Vec::from_iter(all.iter().map(Entry::text));
        let policy = stage.policy(&format!(
            "allow.http = {:?}\n[[deny]]\nid = 'no'\nhttp = {:?}",
            texts(allowed),
            texts(&denied[..1])
        ));
        let (mut script, mut statuses, mut rules) = (String::new(), String::new(), Vec::new());
        for (method, names, is_escaped) in requests {
            let path = names.join("/").replace('a', if *is_escaped { "%61" } else { "a" });
            let url = format!("https://api.test/{path}");
            let rule = match allowed.iter().any(|it| it.covers(method, names)) {
                _ if denied[0].covers(method, names) => Some("no"),
                true => None,
                false => Some("default-http"),
            };
            let explained =
                stage.fence.fencectl(&["explain", &policy, "--json", "http", method, &url]);
            assert_eq!(explained.json()["rule"].as_str(), rule, "{method} {url} in {case:?}");
            script += &format!("curl -s -o /dev/null -w '%{{http_code}} ' -X {method} {url}\n");
            statuses += if rule.is_some() { "403 " } else { "200 " };
            rules.extend(rule.map(|rule| serde_json::json!({"rule": rule})));
            verdicts.insert(rule);
        }
        stage.sh(&[&policy], &script).assert_stdout(&statuses).assert_violations(&rules);
    }
    assert_eq!(verdicts.len(), 3);
}

#[test]
fn no_spelling_of_an_entry_or_a_request_breaks_the_matchers_promises() {
    let pieces = "GET |PUT |api.test|/|/|/|a|A|%61|%2F|%2e|.|..|*|**|[|]|{|,|}|;|%|%25|\\|?|:80|é";
    let text = prop::collection::vec(select(Vec::from_iter(pieces.split('|'))), 0..8);
    let text = text.prop_map(|it| it.concat());
    let mut runner = TestRunner::new_with_rng(
        ProptestConfig::with_cases(5000),
        proptest::test_runner::TestRng::deterministic_rng(Default::default()),
    );
    let outcome = runner.run(&(&text, &text), |(entry, request)| {
        for start in ["", "GET api.test/"] {
            crate::fuzz::match_any_text(&format!("{start}{entry}\n{start}{request}"));
        }
        Ok(())
    });
    outcome.unwrap();
}
