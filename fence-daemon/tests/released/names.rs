//! No released name goes. New ones may come.

use crate::shared::keys;
use crate::shared::names::{self, Names};
use crate::shared::release::Release;
use crate::shared::site::Site;

#[track_caller]
fn assert_none_is_gone(subject: &str, list: impl Fn(&Site) -> Names) {
    for release in Release::all() {
        let released = release.read(&format!("names/{subject}.txt"));
        assert!(!released.is_empty(), "{} lists no {subject}", release.commit);
        let current = list(&Site::new(&release));
        let gone: Vec<_> = released.lines().filter(|name| !current.contains(*name)).collect();
        assert!(gone.is_empty(), "true of {}, and no longer:\n{}", release.commit, gone.join("\n"));
    }
}

#[test]
fn commands_and_flags_stay() {
    assert_none_is_gone("commands", names::commands);
}

#[test]
fn routes_and_fields_stay() {
    assert_none_is_gone("api", |site| {
        site.serve("");
        names::api(site)
    });
}

#[test]
fn metrics_and_labels_stay() {
    assert_none_is_gone("metrics", |site| {
        site.serve("");
        names::metrics(site)
    });
}

#[test]
fn shipped_policies_and_their_rules_stay() {
    assert_none_is_gone("shipped-policies", names::shipped_policies);
}

/// Other tests show that the files are accepted.
#[test]
fn no_key_of_a_policy_scenario_or_config_is_merely_ignored() {
    assert_none_is_gone("keys", keys::names);
}
