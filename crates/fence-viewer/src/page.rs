//! Puts the embedded assets together into one HTML document, under a policy that names them by hash.

use base64::prelude::{BASE64_STANDARD, Engine};
use sha2::{Digest, Sha256};

macro_rules! assets {
    ($($name:literal),+ $(,)?) => { &[$(include_str!(concat!("../assets/", $name))),+] };
}

const STYLES: &[&str] = assets!["theme.css", "session.css", "live.css"];

/// Each list has a module after those that it imports, and the entry last.
const SHARED_MODULES: &[&str] = assets![
    "patch.js",
    "dom.js",
    "address.js",
    "words.js",
    "grants.js",
    "verdict.js",
    "violations.js",
    "timeline.js",
    "files.js",
    "hosts.js",
    "coverage.js",
    "event-list.js",
    "explorer.js",
    "session-view.js",
];
const REPORT_MODULES: &[&str] = assets!["archive.js", "report.js"];
const LIVE_MODULES: &[&str] =
    assets!["api.js", "notices.js", "sign-in.js", "session-list.js", "live-session.js", "live.js"];

pub struct LivePage {
    pub html: String,
    /// The content security policy, for the header.
    pub policy: String,
}

pub fn live_page() -> LivePage {
    let (html, policy) = document(LIVE_MODULES, "'self'", "");
    // Browsers ignore this directive in a `<meta>` element.
    LivePage { html, policy: format!("{policy}; frame-ancestors 'none'") }
}

/// `data` is HTML: the elements that hold the report's summary and events.
pub fn report(data: &str) -> String {
    document(REPORT_MODULES, "'none'", data).0
}

fn document(modules: &[&str], connect: &str, data: &str) -> (String, String) {
    let style = STYLES.concat().replace('\r', "");
    let script = bundle(SHARED_MODULES.iter().chain(modules).copied());
    let policy = format!(
        "default-src 'none'; script-src {}; style-src {}; connect-src {connect}; img-src data:; \
         base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'",
        hash_source(&script),
        hash_source(&style),
    );
    let html = format!(
        r#"<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="referrer" content="no-referrer">
<title>fence</title>
<link rel="icon" href="data:,">
<style>{style}</style>
</head>
<body>
<noscript>This page needs JavaScript. It loads nothing from the network.</noscript>
{data}<script type="module">{script}</script>
</body>
</html>
"#
    );
    (html, policy)
}

/// Joins modules into one, so that building needs no Node. For that, each import stands on one
/// line and renames nothing, and no two modules declare the same top-level name.
fn bundle<'a>(modules: impl Iterator<Item = &'a str>) -> String {
    modules
        .flat_map(str::lines)
        .filter(|line| !line.starts_with("import "))
        .flat_map(|line| [line.strip_prefix("export ").unwrap_or(line), "\n"])
        .collect()
}

fn hash_source(text: &str) -> String {
    format!("'sha256-{}'", BASE64_STANDARD.encode(Sha256::digest(text)))
}
