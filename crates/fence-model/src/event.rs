//! One entry of the record.

use super::words::words;
use super::{Caveat, Conclusion, Coverage, Entries, Grant, Labels, Mode, Time};
use serde::{Deserialize, Serialize};
use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;
use utoipa::ToSchema;

/// The `v` of every event that this release writes.
pub const EVENT_VERSION: u32 = 1;

words! {
    /// What an event is about.
    #[derive(Default)]
    Kind {
        #[default]
        Read = 0 "read",
        Write = 1 "write",
        Exec = 2 "exec",
        Connect = 3 "connect",
        Listen = 4 "listen",
        Dns = 5 "dns",
        Syscall = 6 "syscall",
        Command = 7 "command",
        Exit = 8 "exit",
        Session = 9 "session",
        Lost = 10 "lost",
        Http = 11 "http",
    }
}

words! {
    /// What the policy says of an act.
    #[derive(Default)]
    Verdict {
        #[default]
        Allow = 0 "allow",
        Quiet = 1 "quiet",
        Violation = 2 "violation",
    }
}

words! {
    /// What really happened.
    #[derive(Default)]
    Outcome {
        #[default]
        Allowed = 0 "allowed",
        Blocked = 1 "blocked",
        Killed = 2 "killed",
        Failed = 3 "failed",
    }
}

/// One thing that a session did or tried.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Event {
    /// The version of this format.
    pub v: u32,
    /// The event's place in the daemon's record. It only grows.
    pub seq: u64,
    pub time: Time,
    #[schema(value_type = String)]
    pub session: Arc<str>,
    pub kind: Kind,
    /// The syscall. `start` or `end` for a command or session; the stage for a loss.
    #[schema(value_type = String)]
    pub op: Cow<'static, str>,
    /// A resolved path, `ip:port`, `unix:PATH`, a host name, a syscall's name or a command's text.
    pub target: String,
    /// `ok`, or the name of the error.
    #[schema(value_type = String)]
    pub result: Cow<'static, str>,
    pub verdict: Verdict,
    pub outcome: Outcome,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    pub rule: Option<Arc<str>>,
    /// As the host sees it.
    #[serde(default)]
    pub pid: u32,
    #[serde(default)]
    pub ppid: u32,
    #[serde(default)]
    #[schema(value_type = String)]
    pub exe: Arc<str>,
    /// The number of the agent's command that caused it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub command: Option<u32>,
    /// The number of the `run` or `exec` call that it descends from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub call: Option<u32>,
    /// How many like calls this stands for; on `lost`, how many events.
    #[serde(default = "one")]
    pub count: u64,
    /// The session's labels at the time.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<BTreeMap<String, String>>)]
    pub labels: Option<Arc<Labels>>,
    /// A value was cut short.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub truncated: bool,
    /// fence could not tell what the call was aimed at, so the run is inconclusive.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unresolved: bool,
    /// A value was not UTF-8: its stray bytes are written `\xNN` and its backslashes doubled.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub escaped: bool,
    /// Boxed, since most events have none of it. Read it with [`Event::details`].
    #[serde(flatten, deserialize_with = "some_details")]
    #[schema(value_type = Details)]
    pub details: Option<Box<Details>>,
}

/// The fields that only some events have.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Details {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub argv: Option<Vec<String>>,
    /// The old name of a rename or link; for an exec, the name that it was started by.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from: Option<String>,
    /// The name that the address was looked up by.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
    /// Why the rule exists, or why a session ended or events were lost.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// The lines of a policy that would allow the act.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hint: Option<String>,
    /// What following the hint would hand over.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub warning: Option<String>,
    /// The grant that would allow the act while the session is live.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub grantable: Option<Entries>,
    /// The number of the change that allowed the act.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub granted: Option<u32>,
    /// The number of the change that had taken it away.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub revoked: Option<u32>,
    /// On a session's `grant`, `revoke`, `withdraw` and `expire`: the change.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub grant: Option<Grant>,
    /// The peer is a socket of the session's own.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub own: bool,
    /// The file was a copy without its secrets.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub redacted: bool,
    /// On a session's `start`: `PATH` and the XDG folders, on which its rules depend.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub variables: Option<BTreeMap<String, String>>,
    /// The folder in which a command or session started.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cwd: Option<String>,
    /// What `~` stood for, on a session's `start`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub home: Option<String>,
    /// The command within which this command started.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parent: Option<u32>,
    /// The exit status of a process or command, or 128 plus its signal.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub status: Option<i32>,
    /// The log that the event was read from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub file: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub line: Option<u64>,
    /// On a session's `start`: as the session's `policy_digest`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub policy_digest: Option<String>,
    /// On a session's `start`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mode: Option<Mode>,
    /// On a session's `start`: whom its commands run as; empty if attached. On a change: who made it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    /// On a session's `start` and `end`: how well each rule held at the time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub coverage: Option<BTreeMap<String, Coverage>>,
    /// What `coverage` cannot say.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub caveats: Option<Vec<Caveat>>,
    /// On a session's `start`: the release that recorded it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fence_version: Option<String>,
    /// On a session's `end`: its final counts, with this event.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub counts: Option<Counts>,
    /// On a session's `end`, and on what `check` finds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub conclusion: Option<Conclusion>,
}

/// What a session's record adds up to, so that a reader can tell whether it has all of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Counts {
    pub events: u64,
    pub violations: u64,
    pub lost: u64,
    pub unresolved: u64,
}

impl Counts {
    pub fn add(&mut self, event: &Event) {
        let add = |total: &mut u64, applies: bool, count| {
            *total = total.saturating_add(if applies { count } else { 0 });
        };
        add(&mut self.events, true, 1);
        add(&mut self.violations, event.is_violation(), event.count);
        add(&mut self.lost, event.kind == Kind::Lost, event.count);
        add(&mut self.unresolved, event.unresolved, 1);
    }
}

fn one() -> u64 {
    1
}

fn some_details<'de, D: serde::Deserializer<'de>>(
    from: D,
) -> Result<Option<Box<Details>>, D::Error> {
    let details = Details::deserialize(from)?;
    Ok((details != Details::default()).then(|| Box::new(details)))
}

impl Default for Event {
    fn default() -> Self {
        Self {
            v: EVENT_VERSION,
            seq: 0,
            time: Time::default(),
            session: Arc::default(),
            kind: Kind::default(),
            op: Cow::Borrowed(""),
            target: String::new(),
            result: Cow::Borrowed("ok"),
            verdict: Verdict::default(),
            outcome: Outcome::default(),
            rule: None,
            pid: 0,
            ppid: 0,
            exe: Arc::default(),
            command: None,
            call: None,
            count: 1,
            labels: None,
            truncated: false,
            unresolved: false,
            escaped: false,
            details: None,
        }
    }
}

impl Event {
    pub fn details(&self) -> &Details {
        static NONE: std::sync::LazyLock<Details> = std::sync::LazyLock::new(Details::default);
        self.details.as_deref().unwrap_or(&NONE)
    }

    pub fn details_mut(&mut self) -> &mut Details {
        self.details.get_or_insert_default()
    }

    pub fn is_violation(&self) -> bool {
        self.verdict == Verdict::Violation
    }

    /// What was tried, in a few words. Agent text: pass it through `text::printable` to show it.
    pub fn act(&self) -> String {
        let details = self.details();
        match (&details.argv, &details.from, &details.host) {
            (Some(argv), ..) if self.kind == Kind::Exec => {
                format!("exec {}", super::text::command_line(argv))
            }
            (_, Some(from), _) => format!("{} {} (from {from})", self.kind, self.target),
            (.., Some(host)) if *host != self.target && self.kind != Kind::Http => {
                format!("{} {} ({host})", self.kind, self.target)
            }
            _ => format!("{} {}", self.kind, self.target),
        }
    }

    /// One line for a terminal: what happened, to what, by which rule and why.
    pub fn refusal(&self) -> String {
        const MAX_ACT_CHARS: usize = 300;
        let act = super::text::shortened(&self.act(), MAX_ACT_CHARS);
        let happened = match self.outcome {
            Outcome::Allowed => "flagged",
            Outcome::Failed => "tried",
            stopped => stopped.as_str(),
        };
        let mut line = format!("{happened} {act} [{}]", self.rule.as_deref().unwrap_or("-"));
        if let Some(reason) = &self.details().reason {
            line = format!("{line}: {reason}");
        }
        super::text::printable(&line).into_owned()
    }

    /// As [`Self::refusal`], for the agent. It is not led to ask for what would hand the machine over.
    pub fn feedback(&self) -> String {
        let Details { grantable, warning, .. } = self.details();
        let Some(entries) = grantable.as_ref().filter(|_| warning.is_none()) else {
            return self.refusal();
        };
        let command = entries.command(&self.session);
        format!("{} Your user can grant it: {}", self.refusal(), super::text::printable(&command))
    }
}

/// The name of an error number, as `result` gives it.
pub fn result_name(errno: i32) -> &'static str {
    match errno {
        0 => "ok",
        errno => syscalls::Errno::new(errno).name().unwrap_or("EUNKNOWN"),
    }
}
