//! What must hold for any `http` entry and any request. The property tests use this file too.

use fence_policy::HttpPattern;
use fence_policy::requests::{HttpRequest, Report, request_entry};

/// The first line is an entry, and the rest a request.
pub fn match_any_text(text: &str) {
    let (entry, request) = text.split_once('\n').unwrap_or((text, text));
    let patterns = HttpPattern::parse(entry).unwrap_or_default();
    let Ok(request) = HttpRequest::parse(request) else { return };
    let report =
        Report { request: request.clone(), fault: request.fault(), status: 0, command: 1, call: 2 };
    assert_eq!(Report::parse(&report.to_string()), Some(report));
    if request.fault().is_some() {
        return;
    }
    let escaped = HttpRequest { path: escape_letters(&request.path), ..request.clone() };
    for pattern in &patterns {
        // What an entry would allow, the same entry in a deny rule refuses.
        assert!(!pattern.matches(&request) || pattern.may_match(&request));
        assert_eq!(pattern.matches(&request), pattern.matches(&escaped), "{escaped}");
    }
    // A hint opens its own request, and none beside or below it.
    for hint in request_entry(&request).iter().flat_map(|it| HttpPattern::parse(it).unwrap()) {
        for path in ["x", "/x"].map(|more| format!("{}{more}", request.path)) {
            assert!(!hint.matches(&HttpRequest { path, ..request.clone() }), "{hint}");
        }
    }
}

/// Those that cannot be part of an escape already.
fn escape_letters(path: &str) -> String {
    let spell = |it: char| match it {
        'g'..='z' => format!("%{:02x}", it as u8),
        _ => it.into(),
    };
    path.chars().map(spell).collect()
}
