//! A query as a client sends it.

use super::Query;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

/// Which events to read: a [`Query`], or a query string such as `session=web&kind=exec`.
pub struct Filter {
    /// Each is `NAME=VALUE`, escaped.
    pub conditions: Vec<String>,
    pub after: u64,
}

impl<T: AsRef<str> + ?Sized> From<&T> for Filter {
    fn from(text: &T) -> Self {
        let mut filter = Self { conditions: Vec::new(), after: 0 };
        for part in text.as_ref().trim_start_matches('?').split('&').filter(|p| !p.is_empty()) {
            match part.strip_prefix("after=").map(str::parse) {
                Some(Ok(after)) => filter.after = after,
                _ => filter.conditions.push(part.to_owned()),
            }
        }
        filter
    }
}

impl From<&Query> for Filter {
    fn from(query: &Query) -> Self {
        let mut conditions = Vec::new();
        conditions.extend(query.session.iter().map(|key| format!("session={}", escape(key))));
        conditions.extend(query.kind.iter().chain(&query.kinds).map(|kind| format!("kind={kind}")));
        conditions.extend(query.verdict.map(|verdict| format!("verdict={verdict}")));
        conditions.extend(query.call.map(|call| format!("call={call}")));
        conditions.extend(query.command.map(|command| format!("command={command}")));
        Self { conditions, after: query.after }
    }
}

impl Filter {
    pub fn query_string(&self) -> String {
        let conditions: String = self.conditions.iter().map(|part| format!("&{part}")).collect();
        format!("after={}{conditions}", self.after)
    }
}

/// Text as one part of a path or query string.
pub fn escape(text: &str) -> String {
    const RESERVED: &AsciiSet =
        &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
    utf8_percent_encode(text, RESERVED).to_string()
}
