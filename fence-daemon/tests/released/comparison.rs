//! The comparison that the other tests rest on.

use crate::shared::answer::keeps;
use serde_json::json;

#[test]
fn an_added_field_passes_and_any_other_change_fails() {
    let released = json!({"end": null, "events": [{"seq": 1}]});
    let added = json!({"end": null, "new": 1, "events": [{"seq": 1, "new": 2}]});
    assert_eq!(keeps(&added, &released), Ok(()));
    for (new, difference) in [
        (json!({"events": [{"seq": 1}]}), ".end is gone"),
        (json!({"end": null, "events": [{}]}), ".events[0].seq is gone"),
        (json!({"end": null, "events": [{"seq": "1"}]}), r#".events[0].seq is "1", and was 1"#),
        (json!({"end": null, "events": []}), ".events has 0 items, and had 1"),
        (json!({"end": null, "events": [{"seq": 1}, {}]}), ".events has 2 items, and had 1"),
    ] {
        assert_eq!(keeps(&new, &released), Err(difference.into()));
    }
}
