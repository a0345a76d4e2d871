//! A session's policy at any moment, so that each act is judged by that of its own.

use super::record::Record;
use super::translator::Translator;
use anyhow::Result;
use fence_common::record::Subject;
use fence_model::{Entries, Event, Kind, Verdict};
use fence_policy::judge::{Act, Judgement};
use fence_policy::requests::HttpRequest;
use fence_policy::{Amendment, Compiled, History, Peer, PeerPattern, Step, builtin};
use parking_lot::{Mutex, MutexGuard};
use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

const MAX_COMPILED: usize = 12;
const OLDER: &str = "This process is older than the grant that allows it. Run it in a new call, or start the session with that path.";
const ENDING: &str = "The grant that allowed this is ending.";

/// A policy with the changes that were in force at some time.
pub struct Version {
    pub policy: Arc<Compiled>,
    /// Oldest first.
    pub changes: Vec<Arc<Amendment>>,
}

/// Clones share one history.
#[derive(Clone)]
pub struct Policies(Arc<Shared>);

struct Shared {
    has_steps: AtomicBool,
    history: Mutex<History>,
    /// The session's own, and then those that were used last.
    versions: Mutex<(Arc<Version>, VecDeque<Arc<Version>>)>,
}

impl Version {
    pub fn unchanged(policy: Arc<Compiled>) -> Arc<Self> {
        Arc::new(Self { policy, changes: Vec::new() })
    }

    /// The change that has the last word on an act.
    pub fn deciding(&self, act: &Act) -> Option<&Amendment> {
        self.changes.iter().rev().find(|change| change.concerns(act)).map(|change| &**change)
    }
}

impl Policies {
    pub fn new(base: Arc<Compiled>, history: History) -> Self {
        Self(Arc::new(Shared {
            has_steps: (!history.steps().is_empty()).into(),
            history: history.into(),
            versions: (Version::unchanged(base), VecDeque::new()).into(),
        }))
    }

    pub fn base(&self) -> Arc<Compiled> {
        self.0.versions.lock().0.policy.clone()
    }

    pub fn set_base(&self, base: Arc<Compiled>) {
        *self.0.versions.lock() = (Version::unchanged(base), VecDeque::new());
    }

    /// Records wait while this is held.
    pub fn history(&self) -> MutexGuard<'_, History> {
        self.0.history.lock()
    }

    /// If `save` succeeds. No record is judged between the two, since a resolver acts on what is saved.
    pub fn add(&self, step: Step, save: impl FnOnce(&Step) -> io::Result<()>) -> io::Result<()> {
        let mut history = self.history();
        self.0.has_steps.store(true, SeqCst);
        save(&step).map(|()| history.push(step))
    }

    /// With the changes that no step has ended, though their time may have run out.
    pub fn unended(&self) -> Result<Arc<Version>> {
        let changes = self.history().unended().cloned().collect();
        self.with(changes)
    }

    pub fn with(&self, changes: Vec<Arc<Amendment>>) -> Result<Arc<Version>> {
        let base = {
            let (base, recent) = &*self.0.versions.lock();
            if let Some(known) = recent.iter().find(|it| it.changes == changes) {
                return Ok(known.clone());
            }
            base.clone()
        };
        let version = Arc::new(Version { policy: base.policy.amended(&changes)?.into(), changes });
        let (current, recent) = &mut *self.0.versions.lock();
        if Arc::ptr_eq(current, &base) {
            recent.truncate(MAX_COMPILED - 1);
            recent.push_front(version.clone());
        }
        Ok(version)
    }

    pub fn of_generation(&self, generation: u32) -> Result<Arc<Version>> {
        let changes = self.history().in_force(generation);
        self.with(changes)
    }
}

impl Translator {
    /// Takes up the policy under which the record was made. False if that cannot be had.
    pub(super) fn choose_policy(&mut self, record: &Record) -> bool {
        let policies = &self.profile.policies;
        let generation = match record.subject {
            _ if !policies.0.has_steps.load(SeqCst) => 0,
            Subject::CONNECT | Subject::LISTEN | Subject::LOOKUP | Subject::REQUEST => {
                record.detail
            }
            _ => policies.history().generation_at(record.time),
        };
        if generation == 0 && !Arc::ptr_eq(&self.version.policy, &self.profile.policy) {
            self.version = Version::unchanged(self.profile.policy.clone());
        } else if generation != self.generation {
            let Ok(version) = policies.of_generation(generation) else { return false };
            self.version = version;
        }
        if std::mem::replace(&mut self.generation, generation) != generation {
            // The same name may get another answer now.
            self.peers.lookups.clear();
        }
        true
    }

    pub(super) fn note_change(&self, act: &Act, judgement: &mut Judgement) {
        let mut change = self.version.deciding(act);
        // No grant of a name opens an address that is revoked, so the hint must give the address.
        if let (Act::Connect { peer, host: Some(_), .. }, true) = (act, is_unlisted(judgement)) {
            let names = |it: &PeerPattern| it.peer != Peer::Any && it.matches_address(*peer);
            let mut changes = self.version.changes.iter().rev();
            let last = changes.find(|it| it.patterns.connect.iter().any(names));
            if let Some(revoke) = last.filter(|it| it.revokes) {
                change = Some(revoke);
                judgement.grantable.iter_mut().for_each(|it| it.connect = vec![peer.to_string()]);
            }
        }
        change.into_iter().for_each(|change| credit(change, judgement));
    }

    pub(super) fn note_change_to(&self, request: &HttpRequest, judgement: &mut Judgement) {
        let change = self.version.changes.iter().rev().find(|it| it.concerns_request(request));
        change.into_iter().for_each(|change| credit(change, judgement));
    }

    /// The hint's entries, unless the session could make no use of them.
    pub(super) fn grantable(&self, judgement: &mut Judgement) -> Option<Entries> {
        let (entries, profile) = (judgement.grantable.take()?, &self.profile);
        let is_laid_out =
            profile.is_ephemeral || (profile.is_attached && !profile.masks.is_empty());
        let has_paths = !entries.read.is_empty() || !entries.write.is_empty();
        let is_useless =
            (is_laid_out && !entries.write.is_empty()) || (profile.is_single_command && has_paths);
        (!is_useless || judgement.revoked.is_some()).then_some(entries)
    }

    /// Why mounts or Landlock may have refused an act that the policy of its moment allows.
    pub(super) fn lag_behind_grant(&self, errno: i32, event: &Event) -> Option<&'static str> {
        let number = event.details().granted.filter(|_| event.verdict == Verdict::Allow)?;
        let change = self.version.changes.iter().find(|change| change.number == number)?;
        let is_ending = change.until.is_some_and(|until| {
            let left = until as i64 - (event.time.0 - self.booted);
            left <= fence_sandbox::grant_log::LEAD as i64
        });
        let writes = event.kind == Kind::Write;
        let is_by_mode = || {
            self.root.may_have_denied(event.target.as_bytes(), self.profile.uid, writes, event.time)
        };
        match errno {
            _ if self.profile.is_attached || !matches!(event.kind, Kind::Read | Kind::Write) => {
                None
            }
            libc::EACCES | libc::EROFS if is_ending => Some(ENDING),
            libc::EROFS if !self.root.is_read_only(event.target.as_bytes()) => Some(OLDER),
            libc::EACCES if !is_by_mode() => Some(OLDER),
            _ => None,
        }
    }
}

fn is_unlisted(judgement: &Judgement) -> bool {
    judgement.rule.as_deref().is_some_and(builtin::is_default)
}

/// Names the grant that allowed an act, or the revoke that refused it.
fn credit(change: &Amendment, judgement: &mut Judgement) {
    let is_unlisted = is_unlisted(judgement);
    judgement.granted = (!change.revokes && !is_unlisted).then_some(change.number);
    judgement.revoked = (change.revokes && is_unlisted).then_some(change.number);
    if judgement.revoked.is_some() {
        judgement.reason = Some(builtin::REVOKED.into());
    }
}
