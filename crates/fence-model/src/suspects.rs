//! What fence did quietly to a command that then failed.

use super::{Event, Kind, Outcome, Verdict};

const MAX_LINES: usize = 3;
/// The C library and Python try these in nearly every program, and never mind the answer.
const HARMLESS: [&str; 4] = ["/__pycache__", "/nscd/", "/sss/pipes/", "/systemd/userdb"];

/// The last few, since a program gives up soon after what it cannot do without.
#[derive(Default)]
pub struct Suspects(Vec<String>);

impl Suspects {
    pub fn is_one(event: &Event) -> bool {
        let is_fences_doing = matches!(event.outcome, Outcome::Blocked | Outcome::Killed)
            || event.details().redacted
            || event.kind == Kind::Http;
        event.verdict == Verdict::Quiet
            && is_fences_doing
            && !HARMLESS.iter().any(|it| event.target.contains(it))
    }

    pub fn add(&mut self, event: &Event) {
        if !Self::is_one(event) {
            return;
        }
        let what = match event.details().redacted {
            true => {
                format!("{} was shown without its secrets", super::text::printable(&event.target))
            }
            false => event.refusal(),
        };
        let line = format!("this may be why it failed: {what}");
        self.0.retain(|known| *known != line);
        self.0.push(line);
        self.0.drain(..self.0.len().saturating_sub(MAX_LINES));
    }

    pub fn lines(&self) -> &[String] {
        &self.0
    }

    /// Adds each as a line of fence's.
    pub fn append_to(&self, stderr: &mut String) {
        for line in &self.0 {
            let parting = if stderr.is_empty() || stderr.ends_with('\n') { "" } else { "\n" };
            *stderr += &format!("{parting}fence: {line}\n");
        }
    }
}
