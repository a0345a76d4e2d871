//! One session from its start until everything of it is gone, and the thread that tears it down.

use super::Registry;
use super::cgroup::Cgroup;
use super::follow::StatusRecorder;
use super::grants::Grants;
use super::saved::{Saved, UNSAVED};
use super::sidecars::{Errand, Sidecars};
use crate::ephemeral::{self, BaselineTaker};
use crate::pipeline::MaskTable;
use anyhow::Result;
use fence_model::text::printable;
use fence_model::{End, Session, State, Time};
use fence_policy::Compiled;
use fence_sandbox::client::{SupervisorClient, recorded_end};
use fence_sandbox::log_file;
use fence_sandbox::protocol::SOCKET_NAME;
use fence_sandbox::status::Status;
use parking_lot::{Condvar, Mutex};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

/// How long a supervisor may take to end its session before it is killed.
const SUPERVISOR_PATIENCE: Duration = Duration::from_secs(30);
const RETRY_PAUSE: Duration = Duration::from_secs(1);

pub struct Live {
    pub id: String,
    pub key: u64,
    pub session: Arc<Mutex<Session>>,
    /// Where the agent's processes are.
    pub agent: Cgroup,
    /// It holds those that fence has made for the session.
    pub own: Cgroup,
    pub is_attached: bool,
    pub folder: PathBuf,
    pub masks: MaskTable,
    pub grants: Grants,
    /// Whom its commands run as; 0 if it is attached.
    pub uid: u32,
    /// Its `session.json`, while that cannot be written.
    unsaved: Mutex<Option<Vec<u8>>>,
    deadline: Option<Time>,
    reason: OnceLock<End>,
    errands: Mutex<Vec<Errand>>,
    /// Readable once it has a reason to end, or an errand.
    eventfd: OwnedFd,
    phase: Mutex<Phase>,
    advanced: Condvar,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Phase {
    Watched,
    /// Its last event is stored.
    Recorded,
    /// Nothing of it is left.
    Gone,
}

impl Live {
    fn new(
        key: u64,
        session: Session,
        folder: PathBuf,
        own: Cgroup,
        (policy, uid): (Arc<Compiled>, u32),
        deadline: Option<Time>,
    ) -> Result<Arc<Self>> {
        // After a restart, the waiting records are judged before the supervisor is heard from.
        let masks = MaskTable::default();
        logged(Status::read(&folder).map(|it| masks.replace(&it.unwrap_or_default().masks)));
        Ok(Arc::new(Self {
            grants: Grants::open(&folder, policy, session.policy_changes)?,
            uid,
            id: session.id.clone(),
            agent: Cgroup(session.cgroup.clone().into()),
            is_attached: session.attached,
            session: Arc::new(Mutex::new(session)),
            unsaved: Mutex::default(),
            reason: OnceLock::new(),
            errands: Mutex::default(),
            eventfd: rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
            phase: Mutex::new(Phase::Watched),
            advanced: Condvar::new(),
            key,
            own,
            folder,
            masks,
            deadline,
        }))
    }

    /// Before the pipeline has the session.
    pub fn save_later(&self, unsaved: Option<Vec<u8>>) {
        self.session.lock().warnings.extend(unsaved.as_ref().map(|_| UNSAVED.to_owned()));
        *self.unsaved.lock() = unsaved;
    }

    pub fn snapshot(&self) -> Session {
        self.session.lock().clone()
    }

    pub fn has_ended(&self) -> bool {
        self.session.lock().state == State::Ended
    }

    pub fn control(&self) -> Result<SupervisorClient> {
        SupervisorClient::connect(&self.control_socket())
    }

    pub fn control_socket(&self) -> PathBuf {
        self.folder.join(SOCKET_NAME)
    }

    /// It has been asked to end, or its supervisor has ended it.
    pub fn is_ending(&self) -> bool {
        self.reason.get().is_some() || recorded_end(&self.folder).is_some()
    }

    /// Why it has been asked to end.
    pub fn reason(&self) -> Option<End> {
        self.reason.get().copied()
    }

    /// Does not wait. Of several reasons, the first is recorded.
    pub fn ask_to_end(&self, reason: End) {
        let _ = self.reason.set(reason);
        let _ = rustix::io::write(&self.eventfd, &1u64.to_ne_bytes());
        if reason == End::Violation {
            self.agent.kill();
        }
    }

    /// For an attached session's thread. A process whose errand finds no room is found waiting later.
    pub fn send(&self, errand: Errand) {
        const MAX_ERRANDS: usize = 4096;
        let mut errands = self.errands.lock();
        if errands.len() < MAX_ERRANDS && self.reason.get().is_none() {
            errands.push(errand);
            let _ = rustix::io::write(&self.eventfd, &1u64.to_ne_bytes());
        }
    }

    /// `None` once the session is to end.
    pub fn take_errands(&self) -> Option<Vec<Errand>> {
        let _ = rustix::io::read(&self.eventfd, &mut [0; 8]);
        let errands = std::mem::take(&mut *self.errands.lock());
        let is_late = self.deadline.is_some_and(|deadline| deadline <= Time::now());
        (self.reason.get().is_none() && !is_late).then_some(errands)
    }

    /// False if it has not got that far after `patience`.
    pub fn wait_for(&self, wanted: Phase, patience: Duration) -> bool {
        let mut phase = self.phase.lock();
        self.advanced.wait_while_for(&mut phase, |phase| *phase < wanted, patience);
        *phase >= wanted
    }

    fn reach(&self, phase: Phase) {
        *self.phase.lock() = phase;
        self.advanced.notify_all();
    }

    /// Blocks until the session's processes are no longer fence's to watch.
    fn wait_for_end(&self, registry: &Registry, mut sidecars: Option<Sidecars>) -> End {
        if !self.is_attached {
            let end =
                StatusRecorder::new(self, &registry.pipeline, &registry.kernel).record_until_end();
            let _ = self.reason.set(end);
            self.kill_all();
            return end;
        }
        match &mut sidecars {
            Some(sidecars) => sidecars.serve_until_end(registry, self),
            None => {
                while self.take_errands().is_some() {
                    self.wait_for_reason_or(None);
                }
            }
        }
        let end = *self.reason.get_or_init(|| End::Timeout);
        self.errands.lock().clear();
        if end == End::Stopped {
            registry.stop_following(&self.agent);
        }
        if matches!(end, End::Killed | End::Violation | End::Timeout) {
            self.kill_all();
        } else if self.agent.is_frozen() {
            // The record says whether fence froze it, and may lag.
            registry.pipeline.sync_session(self.key);
            if self.session.lock().state == State::Frozen {
                logged(self.agent.set_frozen(false));
            }
        }
        sidecars.into_iter().for_each(|sidecars| sidecars.finish(registry, self));
        end
    }

    /// A process that outlived the session's rules would be free, so this never gives up.
    fn kill_all(&self) {
        // A cgroup of the same name may have been made since, and is not the session's.
        while !self.agent.id().is_ok_and(|id| id != self.key)
            && let Err(error) = self.agent.empty()
        {
            log::warn!("session {} keeps its rules until its processes die: {error:#}", self.id);
            std::thread::sleep(RETRY_PAUSE);
        }
    }

    /// Blocks until it is asked to end, its deadline passes or one of `others` turns readable.
    pub fn wait_for_reason_or<'a>(&'a self, others: impl IntoIterator<Item = BorrowedFd<'a>>) {
        let sources = std::iter::once(self.eventfd.as_fd()).chain(others);
        let mut sources: Vec<_> =
            sources.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        let left =
            |deadline: Time| Duration::from_nanos((deadline.0 - Time::now().0).max(0) as u64);
        while let Err(error) = rustix::io::retry_on_intr(|| {
            let left = self.deadline.and_then(|deadline| Timespec::try_from(left(deadline)).ok());
            rustix::event::poll(&mut sources, left.as_ref())
        }) {
            log::warn!("cannot wait for session {}: {error}", self.id);
            std::thread::sleep(RETRY_PAUSE);
        }
    }
}

impl Registry {
    pub(super) fn new_live(
        &self,
        key: u64,
        session: Session,
        (policy, uid): (Arc<Compiled>, u32),
        deadline: Option<Time>,
    ) -> Result<Arc<Live>> {
        let (folder, own) = (self.folder_of(&session.id), self.own_cgroup(&session.id));
        Live::new(key, session, folder, own, (policy, uid), deadline)
    }

    /// Lists the session, and starts its thread. That thread closes `namespace` last, which is slow.
    pub(super) fn keep(
        self: &Arc<Self>,
        live: &Arc<Live>,
        namespace: Option<Arc<OwnedFd>>,
        sidecars: Option<Sidecars>,
    ) -> Result<()> {
        self.change_live(|all| drop(all.insert(live.key, live.clone())));
        let (registry, own) = (self.clone(), live.clone());
        let tear_down = move || {
            let Session { ephemeral, workdir, home, .. } = own.snapshot();
            let baseline = ephemeral.then(|| BaselineTaker::start(own.folder.clone(), workdir));
            let end = own.wait_for_end(&registry, sidecars);
            registry.close_grants(&own);
            registry.settle_gateway(&own);
            baseline.into_iter().for_each(BaselineTaker::finish);
            own.unsaved.lock().take();
            registry.take_litter(&own.id);
            if registry.pipeline.finish(own.key, end) {
                registry.sweep(Some(&home));
                if ephemeral {
                    registry.keep_changes(registry.journal.with_store_loss(own.snapshot()));
                }
                own.reach(Phase::Recorded);
                registry.kernel.remove_session(own.key);
                registry.clean_up(&own.id, ephemeral);
                registry.change_live(|all| drop(all.remove(&own.key)));
            }
            own.reach(Phase::Gone);
            drop(namespace);
        };
        let started = std::thread::Builder::new().name("session".into()).spawn(tear_down);
        started.inspect_err(|_| self.change_live(|all| drop(all.remove(&live.key))))?;
        Ok(())
    }

    /// Writes each `session.json` for which there was no room.
    pub(crate) fn save_unsaved(&self) {
        for live in self.all() {
            let is_written = |text: &mut Vec<u8>| Saved::write_text(&live.folder, text).is_ok();
            if live.unsaved.lock().take_if(is_written).is_some() {
                self.pipeline.update(live.key, |session| {
                    session.warnings.retain(|warning| warning != UNSAVED);
                    Vec::new()
                });
            }
        }
    }

    /// Returns once its events are stored and, if this is what ended it, nothing of it is left.
    pub(super) fn end(&self, live: &Live, reason: End) -> Result<()> {
        let phase =
            if recorded_end(&live.folder).is_some() { Phase::Recorded } else { Phase::Gone };
        live.ask_to_end(reason);
        if !live.wait_for(phase, SUPERVISOR_PATIENCE) {
            live.own.kill();
            anyhow::ensure!(
                live.wait_for(phase, SUPERVISOR_PATIENCE),
                "its processes will not die"
            );
        }
        anyhow::ensure!(live.has_ended(), "the daemon is stopping");
        Ok(())
    }

    /// Removes a session's own cgroups and its folder, but not the user's files in that.
    pub(super) fn clean_up(&self, id: &str, keeps_changes: bool) {
        logged(self.remove_own_cgroup(id));
        let folder = self.folder_of(id);
        Saved::remove(&folder);
        self.retire_calls(id);
        forward_log(id, &folder);
        let is_kept = keeps_changes && ephemeral::has_changes(&folder);
        if !is_kept
            && let Err(error) = ephemeral::remove_session_folder(&folder)
            && folder.exists()
        {
            log::warn!("cannot remove {}: {error}", folder.display());
        }
        // A work folder of the daemon's making goes unless the session left something in it.
        let _ = std::fs::remove_dir(super::site::scratch_folder(id));
    }
}

/// Moves what the session's supervisor and its helpers logged to the daemon's own log.
fn forward_log(id: &str, folder: &Path) {
    const MAX_FORWARDED_LINES: usize = 200;
    let path = folder.join(log_file::NAME);
    let text = match std::fs::read(&path) {
        Ok(text) => text,
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => return,
        Err(error) => return log::warn!("cannot read {}: {error}", path.display()),
    };
    let text = String::from_utf8_lossy(&text);
    // The last lines say why a session ended.
    let left_out = text.lines().count().saturating_sub(MAX_FORWARDED_LINES);
    if left_out > 0 {
        log::warn!("session {id}: {left_out} earlier lines of its log are left out");
    }
    for line in text.lines().skip(left_out) {
        let is_error = line.split(' ').nth(1) == Some(log::Level::Error.as_str());
        let level = if is_error { log::Level::Error } else { log::Level::Warn };
        log::log!(level, "session {id}: {}", printable(line));
    }
    let _ = std::fs::remove_file(path);
}

fn logged(result: Result<()>) {
    if let Err(error) = result {
        log::warn!("{error:#}");
    }
}
