//! A session as one self-contained HTML file.

use super::archive::Archive;
use super::{Summary, embed, page};
use fence_model::{Event, Session};
use serde_json::json;

/// The summary takes what it needs of this, and events the rest. With the page itself, a report
/// stays under 10 MB.
const MAX_DATA_BYTES: usize = 9_500_000;

/// Takes a session's events in order, in bounded memory.
pub struct Report {
    summary: Summary,
    archive: Archive,
}

impl Default for Report {
    fn default() -> Self {
        Self { summary: Summary::default(), archive: Archive::new(MAX_DATA_BYTES) }
    }
}

impl Report {
    pub fn add(&mut self, event: &Event) {
        self.summary.add(event);
        self.archive.add(event);
    }

    /// The page for a session of the daemon's, of which retention has dropped `expired` events.
    pub fn of_session(self, session: &Session, expired: u64) -> String {
        self.page(session, expired, None)
    }

    /// The page for events that were read from a file. `policy` is the one that judged them, if known.
    pub fn of_file(self, name: &str, policy: Option<&str>) -> String {
        let mut session = self.summary.implied_session();
        session.name = Some(name.to_owned());
        session.policy = policy.unwrap_or_default().to_owned();
        self.page(&session, 0, Some(name))
    }

    fn page(self, session: &Session, expired: u64, file: Option<&str>) -> String {
        let summary = embed::json(&self.summary.view(session, expired));
        let archive = self.archive.finish(MAX_DATA_BYTES.saturating_sub(summary.len()));
        let blocks = [
            ("summary-data", &summary),
            ("origin-data", &embed::json(&json!({ "file": file }))),
            ("archive-data", &archive),
        ];
        let element =
            |(id, text)| format!("<script type=\"application/json\" id=\"{id}\">{text}</script>\n");
        page::report(&blocks.map(element).concat())
    }
}
