//! A released store opens whole.

use crate::shared::release::Release;
use crate::shared::site::Site;
use serde_json::json;

#[test]
fn every_session_event_and_filter_gives_its_released_answer() {
    for release in Release::all() {
        let site = Site::new(&release);
        site.restore_store();
        site.assert_answers_kept(&release, "store");
        // Whatever the first start did to the store, the next must find it the same.
        site.restart();
        site.assert_answers_kept(&release, "store");
    }
}

#[test]
fn new_events_are_stored_after_the_released_ones() {
    for release in Release::all() {
        let site = Site::new(&release);
        site.restore_store();
        let before = site.record("");
        let run = site.sh("cat ~/.bash_history");
        run.assert_violations(&[json!({"rule": "shell-history"})]);
        site.restart();
        assert!(!before.is_empty() && site.record("") == [before, run.events].concat());
    }
}
