//! Each new violation as an entry in systemd's journal, with the fields that OTLP has.

use super::context::{Context, Described, cut};
use super::fields::{self, Value};
use crate::journal::{Journal, Query};
use fence_model::Verdict;
use fence_model::text::printable;
use std::os::unix::net::UnixDatagram;
use std::sync::Arc;

const JOURNAL_SOCKET: &str = "/run/systemd/journal/socket";
const WARNING: &str = "4";
const RETRY_PAUSE: std::time::Duration = std::time::Duration::from_secs(1);
const MAX_NAME_BYTES: usize = 64;
/// Any other is its OTLP name in capitals, with `FENCE_` before it.
const SHORT_NAMES: [(&str, &str); 5] = [
    ("session.id", "session"),
    ("security_rule.name", "rule"),
    ("process.command_line", "command"),
    ("process.executable.path", "exe"),
    ("process.pid", "pid"),
];

/// The store stays the whole record: an entry that the journal cannot take at once is left out.
pub async fn log_violations(journal: Arc<Journal>, mut after: u64) -> anyhow::Result<()> {
    let socket = UnixDatagram::unbound()?;
    socket.set_nonblocking(true)?;
    let mut context = Context::default();
    loop {
        let query = Query { verdict: Some(Verdict::Violation), after, ..Query::default() };
        let mut violations = journal.subscribe(query);
        let error = loop {
            match violations.next().await {
                Ok(Some(events)) => {
                    for violation in context.describe(&journal, events).await? {
                        let _ = socket.send_to(entry(&violation).as_bytes(), JOURNAL_SOCKET);
                    }
                }
                Ok(None) => return Ok(()),
                Err(error) => break error,
            }
        };
        log::warn!("systemd's journal may lack some violations: {error:#}");
        after = journal.last_seq();
        tokio::time::sleep(RETRY_PAUSE).await;
    }
}

fn entry(violation: &Described) -> String {
    let message = fields::message(violation);
    let mut entry =
        format!("MESSAGE={message}\nPRIORITY={WARNING}\nSYSLOG_IDENTIFIER=fence-daemon\n");
    for (key, value) in fields::attributes(violation) {
        let short = SHORT_NAMES.iter().find(|(long, _)| *long == key).map(|(_, short)| *short);
        let name = short.or(key.strip_prefix("fence.")).unwrap_or(&key);
        let name = format!(
            "FENCE_{}",
            name.replace(|it: char| !it.is_ascii_alphanumeric(), "_").to_uppercase()
        );
        let value = match value {
            Value::Text(text) => cut(&printable(&text)).to_owned(),
            Value::Number(number) => number.to_string(),
        };
        entry += &format!("{name:.MAX_NAME_BYTES$}={value}\n");
    }
    entry
}

#[cfg(test)]
mod tests {
    use super::*;
    use fence_model::Event;

    #[test]
    fn no_target_command_or_label_can_add_a_field() {
        let odd = "x\nPRIORITY=7";
        let labels = Some(Arc::new([(odd.to_owned(), odd.to_owned())].into()));
        let event =
            Event { target: odd.into(), labels, verdict: Verdict::Violation, ..Event::default() };
        let entry = entry(&Described { event, session: Arc::default(), command: Some(odd.into()) });
        let named = |name| entry.lines().filter(move |line| line.starts_with(name)).count();
        assert_eq!(
            ["PRIORITY=", "FENCE_COMMAND=x", "FENCE_LABEL_X_PRIORITY_7=x"].map(named),
            [1; 3]
        );
    }
}
