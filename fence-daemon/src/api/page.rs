//! The route of the live page.

use axum::response::{Html, IntoResponse};
use fence_viewer::LivePage;
use std::sync::LazyLock;

/// The live page, at `/`. It holds no data, so it needs no token.
pub fn routes() -> axum::Router<()> {
    axum::Router::new().route("/", axum::routing::get(live_page))
}

async fn live_page() -> impl IntoResponse {
    static PAGE: LazyLock<LivePage> = LazyLock::new(fence_viewer::live_page);
    let headers = [
        ("cache-control", "no-store"),
        ("content-security-policy", PAGE.policy.as_str()),
        ("cross-origin-opener-policy", "same-origin"),
        ("cross-origin-resource-policy", "same-origin"),
        ("referrer-policy", "no-referrer"),
        ("x-content-type-options", "nosniff"),
        ("x-frame-options", "DENY"),
    ];
    (headers, Html(PAGE.html.as_str()))
}
