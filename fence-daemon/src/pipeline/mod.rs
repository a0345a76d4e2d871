//! From the kernel's rings to the journal: decode, resolve, judge, count.
//!
//! Workers turn each session's records into events. One thread, the reader, gathers those, and never
//! waits for a session or a client. It is the only one that changes a session's record, so counts,
//! events and ring positions are always stored together.

mod batch_builder;
mod cursor;
mod dispatch;
mod feedback;
mod files;
mod losses;
mod masks;
mod misses;
mod naming;
mod network;
mod policies;
mod processes;
mod reader;
mod recent_peers;
mod record;
mod requests;
mod root;
mod session_events;
mod side_effects;
mod stderr;
mod stderr_capture;
mod tracker;
mod translator;

pub use masks::MaskTable;
pub(crate) use policies::{Policies, Version};
pub use reader::RingReader;
pub use root::Root;
pub use session_events::ending_event;
pub(crate) use session_events::{bare_event, lower_coverage};
pub use tracker::Watched;

// The released name.
pub use RingReader as Reader;

use crate::journal::Journal;
use crate::kernel::Kernel;
use crate::metrics::Metrics;
use anyhow::Result;
use fence_model::{End, Event, Labels, Session, State, Time};
use fence_policy::Compiled;
use parking_lot::Mutex;
use rustix::event::EventfdFlags;
use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

const MAX_ENDED: usize = 256;
const STUCK_AFTER: Duration = Duration::from_secs(2);

/// What the pipeline asks of whoever keeps the sessions. No method may wait for the pipeline.
pub trait Owner: Send {
    /// Makes a session of a cgroup that the programs matched to an attach rule.
    fn adopt(&self, key: u64, cgroup: &str) -> Option<Watched>;

    /// As [`Self::adopt`], for a cgroup whose announcement may have found the ring full.
    fn adopt_unannounced(&self, _key: u64) -> Option<Watched> {
        None
    }

    /// Whether to leave such a cgroup's records waiting a little, so that they get its labels.
    fn awaits_labels(&self, _cgroup: &str) -> bool {
        false
    }

    /// A process of an attached session needs a resolver, or masks.
    fn serve(&self, _key: u64, _arrival: Arrival) {}

    fn must_end(&self, key: u64, end: End);

    /// Ends an attached session if its cgroup is gone, since the record of that may be lost.
    fn check_cgroup(&self, _key: u64) {}
}

/// A process that is in namespaces which its attached session has not had before.
#[derive(Clone, Copy)]
pub struct Arrival {
    pub pid: u32,
    /// A runtime has just started it in a container.
    pub is_payload: bool,
    pub time: Time,
}

type Update = Box<dyn FnOnce(&mut Session) -> Vec<Event> + Send>;

enum ReaderCommand {
    /// Of one session, or of all.
    Sync(Option<u64>),
    /// As `Sync`, but only until the session's counts are whole.
    Count(u64),
    /// Waits for no record.
    Ping,
    Relabel(u64, Labels),
    AddLabels(u64, Labels),
    SetState(u64, State),
    SetPolicy(u64, Arc<Compiled>),
    Update(u64, Update),
    Close(u64, mpsc::Sender<Arc<Mutex<Session>>>),
    /// With how many of its events the store could not take.
    Finish(u64, End, u64),
    Stop,
}

/// Each method but [`Self::watch`] and those that queue returns once its own effect, and all that
/// happened before it in the sessions that it is about, can be read from the journal.
pub struct Pipeline {
    arrivals: mpsc::Sender<Watched>,
    commands: mpsc::Sender<(ReaderCommand, mpsc::Sender<()>)>,
    eventfd: Arc<OwnedFd>,
    journal: Arc<Journal>,
    /// The sessions that ended last, newest first.
    ended: Mutex<VecDeque<Session>>,
    /// The one that is overdue, and when it was sent.
    ping: Mutex<Option<(Instant, mpsc::Receiver<()>)>>,
}

impl Pipeline {
    /// Recovered sessions must be watched before the reader runs.
    pub fn new(
        kernel: Arc<Kernel>,
        journal: Arc<Journal>,
        metrics: Arc<Metrics>,
    ) -> Result<(Self, RingReader)> {
        let eventfd =
            Arc::new(rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        let ((arrivals, arrived), (commands, commanded)) = (mpsc::channel(), mpsc::channel());
        let reader =
            RingReader::new(kernel, journal.clone(), metrics, arrived, commanded, eventfd.clone())?;
        let (ended, ping) = Default::default();
        Ok((Self { arrivals, commands, eventfd, journal, ended, ping }, reader))
    }

    /// Call it before the session's first process starts.
    pub fn watch(&self, session: Watched) {
        let _ = self.arrivals.send(session);
        self.wake();
    }

    /// False if the pipeline has stopped.
    pub fn sync(&self) -> bool {
        self.command(ReaderCommand::Sync(None))
    }

    /// As [`Self::sync`], but it waits for no other session.
    pub fn sync_session(&self, key: u64) -> bool {
        self.command(ReaderCommand::Sync(Some(key)))
    }

    /// Only until the session's counts include all that has happened. The store may lag.
    pub(crate) fn count_session(&self, key: u64) -> bool {
        self.command(ReaderCommand::Count(key))
    }

    /// Whether the reader or the journal has left a question unanswered for too long.
    pub fn is_stuck(&self) -> bool {
        let mut ping = self.ping.lock();
        let (sent, told) =
            ping.take().unwrap_or_else(|| (Instant::now(), self.send(ReaderCommand::Ping)));
        let is_stuck = told.recv_timeout(STUCK_AFTER.saturating_sub(sent.elapsed()))
            == Err(mpsc::RecvTimeoutError::Timeout);
        *ping = is_stuck.then_some((sent, told));
        is_stuck
    }

    /// Has the reader ask again about the cgroups that await their labels.
    pub(crate) fn nudge(&self) {
        self.send(ReaderCommand::Ping);
    }

    /// Adds to a session's labels, and replaces none.
    pub(crate) fn add_labels(&self, key: u64, labels: Labels) {
        self.command(ReaderCommand::AddLabels(key, labels));
    }

    pub fn relabel(&self, key: u64, labels: Labels) {
        self.command(ReaderCommand::Relabel(key, labels));
    }

    /// For a session whose policy has been bound anew. Its later records are judged by this one.
    pub(crate) fn set_policy(&self, key: u64, policy: Arc<Compiled>) {
        self.command(ReaderCommand::SetPolicy(key, policy));
    }

    pub fn set_state(&self, key: u64, state: State) {
        self.command(ReaderCommand::SetState(key, state));
    }

    /// Changes a session's record, and adds the events that `update` gives. Their session and
    /// labels are filled in, and their time if they have none. False if the pipeline has stopped.
    pub fn update(
        &self,
        key: u64,
        update: impl FnOnce(&mut Session) -> Vec<Event> + Send + 'static,
    ) -> bool {
        self.command(ReaderCommand::Update(key, Box::new(update)))
    }

    /// As [`Self::update`], for a caller that a session's backlog must not hold up. A later sync
    /// waits for it, and the result hears when it is stored.
    pub(crate) fn queue_update(
        &self,
        key: u64,
        update: impl FnOnce(&mut Session) -> Vec<Event> + Send + 'static,
    ) -> mpsc::Receiver<()> {
        self.send(ReaderCommand::Update(key, Box::new(update)))
    }

    pub(crate) fn queue_state(&self, key: u64, state: State) {
        self.send(ReaderCommand::SetState(key, state));
    }

    /// False if the pipeline has stopped, which leaves the session to the next daemon.
    pub fn finish(&self, key: u64, end: End) -> bool {
        // The last event has the conclusion, so it must count what the store has missed. That is
        // read here, since the pipeline's thread never waits for the disk.
        let (tell, told) = mpsc::channel();
        let is_running = self.command(ReaderCommand::Close(key, tell));
        let Ok(shared) = told.try_recv() else { return is_running };
        let id = shared.lock().id.clone();
        let unstored = self.journal.unstored(&id);
        if !self.command(ReaderCommand::Finish(key, end, unstored)) {
            return false;
        }
        let mut session = shared.lock().clone();
        session.lost += unstored;
        let mut ended = self.ended.lock();
        ended.truncate(MAX_ENDED - 1);
        ended.push_front(session);
        true
    }

    /// The sessions that ended last, newest first, whether or not the store still has them.
    pub(crate) fn lately_ended(&self) -> Vec<Session> {
        self.ended.lock().iter().cloned().collect()
    }

    pub fn stop(&self) {
        self.command(ReaderCommand::Stop);
    }

    fn command(&self, command: ReaderCommand) -> bool {
        self.send(command).recv().is_ok()
    }

    fn send(&self, command: ReaderCommand) -> mpsc::Receiver<()> {
        let (tell, told) = mpsc::channel();
        let _ = self.commands.send((command, tell));
        self.wake();
        told
    }

    fn wake(&self) {
        let _ = rustix::io::write(&self.eventfd, &1u64.to_ne_bytes());
    }
}
