//! Talking to systemd, where it runs the daemon: readiness, the watchdog and the journal.

use crate::journal::{Journal, Query};
use fence_model::text::printable;
use fence_model::{Event, Verdict};
use sd_notify::NotifyState;
use std::os::unix::net::UnixDatagram;
use std::sync::Arc;

const JOURNAL_SOCKET: &str = "/run/systemd/journal/socket";
const WARNING: &str = "4";
const MAX_FIELD_CHARS: usize = 4096;

pub fn runs_us() -> bool {
    std::env::var_os("NOTIFY_SOCKET").is_some() && sd_notify::booted().unwrap_or(false)
}

pub fn notify(states: &[NotifyState]) {
    if let Err(error) = sd_notify::notify(states) {
        log::warn!("cannot notify systemd: {error}");
    }
}

pub fn notify_reloading() {
    let now = NotifyState::monotonic_usec_now().ok();
    notify(&[NotifyState::Reloading].into_iter().chain(now).collect::<Vec<_>>());
}

/// Writes each new violation as an entry with fields. The store stays the whole record: an entry
/// that the journal cannot take at once is left out.
pub async fn log_violations(journal: Arc<Journal>, after: u64) -> anyhow::Result<()> {
    let socket = UnixDatagram::unbound()?;
    socket.set_nonblocking(true)?;
    let query = Query { verdict: Some(Verdict::Violation), after, ..Query::default() };
    let mut violations = journal.subscribe(query);
    while let Some(events) = violations.next().await? {
        for violation in events.iter().filter(|event| event.is_violation()) {
            let _ = socket.send_to(entry(violation).as_bytes(), JOURNAL_SOCKET);
        }
    }
    Ok(())
}

fn entry(violation: &Event) -> String {
    let fields = [
        ("MESSAGE", &*violation.refusal()),
        ("PRIORITY", WARNING),
        ("SYSLOG_IDENTIFIER", "fence-daemon"),
        ("FENCE_SESSION", &violation.session),
        ("FENCE_SEQ", &violation.seq.to_string()),
        ("FENCE_RULE", violation.rule.as_deref().unwrap_or_default()),
        ("FENCE_KIND", violation.kind.as_str()),
        ("FENCE_OUTCOME", violation.outcome.as_str()),
        ("FENCE_TARGET", &violation.target),
        ("FENCE_EXE", &violation.exe),
        ("FENCE_PID", &violation.pid.to_string()),
    ];
    let line = |(name, value)| format!("{name}={:.MAX_FIELD_CHARS$}\n", printable(value));
    fields.map(line).concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_cannot_add_a_field() {
        let entry = entry(&Event { target: "/x\nPRIORITY=7".into(), ..Event::default() });
        let priorities: Vec<_> =
            entry.lines().filter(|line| line.starts_with("PRIORITY=")).collect();
        assert_eq!(priorities, ["PRIORITY=4"]);
    }
}
