//! A released recording can still be read and judged.

use crate::shared::answer::keeps;
use crate::shared::release::Release;
use crate::shared::site::Site;
use fence_daemon::model::Event;
use serde_json::Value;

#[test]
fn check_finds_the_same_events_and_violations() {
    for release in Release::all() {
        let site = Site::new(&release);
        for released in release.answers("recording") {
            let mut new = site.ask(&released.ask);
            // The recording has no gap, but a later `check` may note what it cannot prove of it.
            new.values.retain(|event| event["kind"] != "lost");
            released.assert_kept_by(new);
        }
    }
}

#[test]
fn each_event_keeps_every_field_through_the_library() {
    for release in Release::all() {
        for line in release.read("recording.jsonl").lines() {
            let event: Event = serde_json::from_str(line).unwrap();
            let released: Value = serde_json::from_str(line).unwrap();
            assert_eq!(keeps(&serde_json::to_value(event).unwrap(), &released), Ok(()), "{line}");
        }
    }
}
