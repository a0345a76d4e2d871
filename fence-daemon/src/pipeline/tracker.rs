//! One session's record as the pipeline keeps it: its labels, counts and coverage.

use super::feedback::Feedback;
use super::masks::MaskTable;
use super::misses::Activity;
use super::policies::Policies;
use super::root::Root;
use super::translator::{Profile, Translator};
use fence_model::{Event, Kind, Labels, Session, Time};
use fence_policy::Compiled;
use parking_lot::Mutex;
use std::sync::Arc;

/// What the pipeline needs in order to follow a session.
pub struct Watched {
    pub key: u64,
    /// The pipeline keeps it current.
    pub session: Arc<Mutex<Session>>,
    pub policy: Arc<Compiled>,
    pub(crate) policies: Policies,
    pub root: Root,
    pub masks: MaskTable,
    pub uid: u32,
    /// The journal has not heard of it yet.
    pub is_new: bool,
}

pub struct SessionTracker {
    pub session: Session,
    pub shared: Arc<Mutex<Session>>,
    pub profile: Arc<Profile>,
    pub activity: Activity,
    /// A violation has happened that ends the session.
    pub must_kill: bool,
    /// It has changed since the last batch.
    pub is_changed: bool,
    /// Its file system does not answer.
    pub is_stalled: bool,
    pub labels: Option<Arc<Labels>>,
}

impl SessionTracker {
    pub fn new(watched: Watched) -> (Self, Translator) {
        let Watched { session: shared, policy, policies, root, masks, uid, is_new, .. } = watched;
        let session = shared.lock().clone();
        let profile = Arc::new(Profile {
            id: session.id.as_str().into(),
            mode: session.mode,
            is_attached: session.attached,
            feedback: Arc::new(Mutex::new(Feedback::of(&session))),
            redacted_files: session.redacted_files.clone(),
            is_ephemeral: session.ephemeral,
            is_single_command: session.single_command,
            policy,
            policies,
            masks,
            uid,
        });
        let is_unused = is_new && !session.attached;
        let mut tracker = Self {
            activity: if is_unused { Activity::unused() } else { Activity::default() },
            profile: profile.clone(),
            labels: None,
            must_kill: false,
            is_changed: false,
            is_stalled: false,
            session,
            shared,
        };
        tracker.relabel(tracker.session.labels.clone());
        (tracker, Translator::new(profile, root))
    }

    /// Whether some forbidden change to a file would only be recorded.
    pub fn has_unheld_files(&self) -> bool {
        fence_policy::has_unheld_files(self.profile.policy.bound(), &self.session.coverage)
    }

    pub fn relabel(&mut self, labels: Labels) {
        self.labels = (!labels.is_empty()).then(|| Arc::new(labels.clone()));
        self.session.labels = labels;
    }

    /// An event of the daemon's own making.
    pub fn own_event(&self, kind: Kind, op: &'static str) -> Event {
        let session = self.profile.id.clone();
        Event { time: Time::now(), session, kind, op: op.into(), ..Event::default() }
    }

    pub fn count(&mut self, event: &Event) {
        let session = &mut self.session;
        session.events += 1;
        session.violations += if event.is_violation() { event.count } else { 0 };
        session.lost += if event.kind == Kind::Lost { event.count } else { 0 };
        session.unresolved += u64::from(event.unresolved);
    }
}
