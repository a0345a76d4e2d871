//! Sessions, and the requests that make and drive them.

use super::text::counted;
use super::words::words;
use super::{Conclusion, Time};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use std::collections::BTreeMap;
use utoipa::ToSchema;

pub type Labels = BTreeMap<String, String>;

words! {
    /// What a session does about a forbidden act.
    #[derive(Default)]
    Mode {
        /// Record it and let it happen, unless its rule holds always.
        Audit = 0 "audit",
        /// Stop it.
        #[default]
        Enforce = 1 "enforce",
        /// Stop it and end the session.
        Kill = 2 "kill",
    }
}

words! {
    #[derive(Default)]
    State {
        #[default]
        Running = 0 "running",
        Frozen = 1 "frozen",
        Ended = 2 "ended",
    }
}

words! {
    /// How well a rule holds in one session, from strongest to weakest.
    Coverage {
        /// The act has no effect.
        Prevented = 0 "prevented",
        /// The process dies as the call returns.
        Killed = 1 "killed",
        /// The act is only recorded.
        Detected = 2 "detected",
    }
}

/// A limit on a rule that its coverage cannot express.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
pub struct Caveat {
    pub rule: String,
    pub text: String,
}

/// One agent's cgroup under one policy.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
// The derived code covers the fields alone. The impls below add `conclusion`.
#[serde(remote = "Self")]
pub struct Session {
    pub id: String,
    pub name: Option<String>,
    pub state: State,
    pub policy: String,
    /// `sha256:` and the hash of the merged policy with its `allow_*` entries, as TOML. Empty for
    /// a session that an older release started.
    #[serde(default)]
    pub policy_digest: String,
    pub mode: Mode,
    pub labels: Labels,
    /// The uid of the caller who made it.
    pub owner: u32,
    /// The user whom its commands run as; empty if attached.
    pub user: String,
    pub workdir: String,
    pub home: String,
    pub cgroup: String,
    /// Someone else made the cgroup.
    pub attached: bool,
    /// Its writes wait for `apply` or `discard`.
    pub ephemeral: bool,
    /// The variables for which it has a placeholder.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub hidden_env: Vec<String>,
    /// The hosts whose requests go through its gateway.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub gateway_hosts: Vec<String>,
    /// It ends with its first command.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub single_command: bool,
    /// How often its policy has changed since the start.
    #[serde(default)]
    pub policy_changes: u32,
    pub started: Time,
    pub ended: Option<Time>,
    pub end: Option<End>,
    pub events: u64,
    pub violations: u64,
    /// Events that were lost. Any makes the run inconclusive.
    pub lost: u64,
    /// Calls whose target is unknown. Any makes the run inconclusive.
    pub unresolved: u64,
    /// Rule id to how well the rule holds on this kernel.
    pub coverage: BTreeMap<String, Coverage>,
    /// What `coverage` cannot say.
    #[serde(default)]
    pub caveats: Vec<Caveat>,
    /// Trouble of fence's own that its user should know of.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
    /// The names of secret-looking variables that were kept from it.
    pub withheld_env: Vec<String>,
    /// The settings files in which it is not shown a secret.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub redacted_files: Vec<String>,
    /// `PATH` and the XDG folders, on which its rules depend.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub variables: BTreeMap<String, String>,
    /// The supervisor's socket, on which `fencectl` runs commands with its own terminal.
    pub control: Option<String>,
}

impl Session {
    /// A violation may have gone unrecorded.
    pub fn is_inconclusive(&self) -> bool {
        self.lost > 0 || self.unresolved > 0 || self.end == Some(End::Broken)
    }

    /// For a live session, so far.
    pub fn conclusion(&self) -> Conclusion {
        Conclusion::of(self.violations, self.is_inconclusive())
    }

    /// Why a violation may have gone unrecorded, in words.
    pub fn doubts(&self) -> Option<String> {
        let doubts = [
            (self.lost > 0).then(|| format!("{} lost", counted(self.lost, "event"))),
            (self.unresolved > 0)
                .then(|| format!("{} with an unknown target", counted(self.unresolved, "call"))),
            (self.end == Some(End::Broken)).then(|| "the session broke down".to_owned()),
        ];
        let doubts: Vec<_> = doubts.into_iter().flatten().collect();
        self.is_inconclusive().then(|| doubts.join(", "))
    }

    /// The session with only what it has counted since it was `earlier`.
    pub fn since(&self, earlier: &Self) -> Self {
        Self {
            events: self.events.saturating_sub(earlier.events),
            violations: self.violations.saturating_sub(earlier.violations),
            lost: self.lost.saturating_sub(earlier.lost),
            unresolved: self.unresolved.saturating_sub(earlier.unresolved),
            ..self.clone()
        }
    }
}

/// `conclusion` is worked out here and never read back, so it cannot disagree with the counts.
impl Serialize for Session {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct Concluded<'a> {
            #[serde(flatten, serialize_with = "Session::serialize")]
            session: &'a Session,
            conclusion: Conclusion,
        }
        Concluded { session: self, conclusion: self.conclusion() }.serialize(to)
    }
}

impl<'de> Deserialize<'de> for Session {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        Self::deserialize(from)
    }
}

words! {
    /// Why a session ended.
    End {
        /// Its command finished, or its cgroup was removed.
        Exited = 0 "exited",
        /// It was stopped or detached on request.
        Stopped = 1 "stopped",
        /// It was killed on request.
        Killed = 2 "killed",
        /// A violation ended it, by the mode or by the rule's action.
        Violation = 3 "violation",
        /// Its time ran out.
        Timeout = 4 "timeout",
        /// Its supervisor or its rules in the kernel were gone.
        Broken = 5 "broken",
    }
}

/// What to start, or with `cgroup` or `container`, what to attach to.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct NewSession {
    /// Usable in place of the id. No two live sessions share one.
    pub name: Option<String>,
    /// A shipped policy, one in the daemon's policy folder, or (for root) a file. Names add up
    /// with `+` between them. With `policy_text`, only the name to show.
    pub policy: Option<String>,
    /// A whole policy in TOML, which may extend shipped policies only.
    pub policy_text: Option<String>,
    /// The files that `policy_text` came from. The session cannot write them.
    pub policy_files: Vec<String>,
    pub workdir: Option<String>,
    /// What `~` stands for; by default the user's home.
    pub home: Option<String>,
    pub mode: Option<Mode>,
    /// A name or uid. Only root may name another user.
    pub user: Option<String>,
    pub labels: Labels,
    /// The folder of an existing cgroup to attach to. For root only.
    pub cgroup: Option<String>,
    /// The name or id of a running container to attach to. For root only.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub container: Option<String>,
    /// For `fence-runtime`: a container to attach to that has yet to start. For root only.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub created: Option<CreatedContainer>,
    /// The folder of a cgroup, below which the session's own are made. The caller must be able to
    /// write it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cgroup_parent: Option<String>,
    /// Variables to set, whatever they look like.
    pub env: BTreeMap<String, String>,
    /// The caller's variables. Secret-looking ones are withheld unless the policy names them.
    pub inherited_env: BTreeMap<String, String>,
    pub allow_read: Vec<String>,
    pub allow_write: Vec<String>,
    pub allow_connect: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub allow_listen: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub allow_http: Vec<String>,
    /// Each as `NAME@HOST:PORT`. The session gets a placeholder for that variable of `env` or
    /// `inherited_env`, and may reach the host.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub secrets: Vec<String>,
    /// How long the session may last, such as `30s` or `2h`.
    pub timeout: Option<String>,
    pub ephemeral: bool,
    /// End the session when its first command ends.
    pub single_command: bool,
}

/// A container that an OCI runtime is making.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CreatedContainer {
    pub id: String,
    /// Of its first process, which is still the runtime's.
    pub pid: u32,
    /// The folder that is to be its root.
    pub rootfs: String,
    /// The syscalls that its filter refuses whatever their arguments.
    pub refused_syscalls: Vec<String>,
}
