//! What the API asks of the sessions behind it.

use fence_model::{ExecReply, ExecRequest, Labels, NewSession, Session};
use std::time::Duration;

/// A start that takes longer fails.
pub(crate) const START_TIME: Duration = Duration::from_secs(60);

pub(crate) fn too_slow_to_start() -> String {
    format!(
        "the session did not start within {} s; a mount in its work folder or home, or under a path \
         that its policy names, may be hanging",
        START_TIME.as_secs()
    )
}

/// Who is asking: the peer of the unix socket, or root for the holder of the token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Caller {
    pub uid: u32,
    pub gid: u32,
}

impl Caller {
    pub const ROOT: Self = Self { uid: 0, gid: 0 };

    pub fn is_root(self) -> bool {
        self.uid == 0
    }

    pub fn may_see(self, session: &Session) -> bool {
        self.is_root() || self.uid == session.owner
    }
}

/// Why a request was not carried out, with the message for the caller.
#[derive(Debug)]
pub enum Refusal {
    Invalid(String),
    Forbidden(String),
    NotFound(String),
    /// The session is in the wrong state, or its name or cgroup is taken.
    Conflict(String),
    /// A stated limit was reached.
    TooMany(String),
    /// This machine cannot do it, or a step failed.
    Unavailable(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Freeze,
    Thaw,
    /// Kill every process, and end the session.
    Kill,
    /// End the session. The processes of an attached one go on.
    Stop,
}

/// The live sessions. Any method may block. Each `id` is a whole id that the caller may see.
pub trait Sessions: Send + Sync {
    fn create(&self, caller: Caller, request: NewSession) -> Result<Session, Refusal>;

    /// A caller who is not root gets a session with these supplementary groups and no others.
    fn create_with_groups(
        &self,
        caller: Caller,
        _groups: &[u32],
        request: NewSession,
    ) -> Result<Session, Refusal> {
        self.create(caller, request)
    }

    /// The sessions that have not ended, with their current counts.
    fn live(&self) -> Vec<Session>;

    /// The one of those with this id, or else with this name.
    fn find_live(&self, key: &str) -> Option<Session> {
        let live = self.live();
        let by_name = || live.iter().find(|session| session.name.as_deref() == Some(key));
        live.iter().find(|session| session.id == key).or_else(by_name).cloned()
    }

    /// The sessions that ended last, newest first, even if the store has dropped them.
    fn lately_ended(&self) -> Vec<Session> {
        Vec::new()
    }

    /// The ended sessions whose changes wait, even if the store has dropped them.
    fn unapplied(&self) -> Vec<Session> {
        Vec::new()
    }

    /// Returns once the action has taken effect; for an ending, once all its events are stored.
    fn act(&self, id: &str, action: Action) -> Result<Session, Refusal>;

    fn relabel(&self, id: &str, labels: Labels) -> Result<Session, Refusal>;

    fn exec(&self, id: &str, request: ExecRequest) -> Result<ExecReply, Refusal>;

    /// Returns once everything that has happened so far has reached the journal's readers.
    fn sync(&self);

    /// As [`Self::sync`], for the live session with this id or name. It waits for no other.
    fn sync_session(&self, _key: &str) {
        self.sync();
    }

    /// If the session has begun to end, waits a while for that to be recorded. True if it is.
    fn await_ending(&self, _id: &str) -> bool {
        false
    }

    /// Where the session keeps its files. An ephemeral one's changes stay there after its end.
    fn folder(&self, id: &str) -> std::path::PathBuf;

    /// Whether the process is inside a session, or cannot be shown to be outside.
    fn holds_process(&self, pid: u32) -> bool;

    /// Why sessions cannot be started and recorded now, if they cannot. It brings the metrics of
    /// that up to date.
    fn trouble(&self) -> Option<String>;
}
