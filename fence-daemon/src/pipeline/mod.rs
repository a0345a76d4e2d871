//! From the kernel's rings to the journal: decode, resolve, judge, count.
//!
//! One thread does it all and never waits for the disk or a client. It is the only one that
//! changes a session's record, so counts, events and ring positions are always stored together.

mod batch_builder;
mod cursor;
mod feedback;
mod files;
mod masks;
mod network;
mod processes;
mod reader;
mod recent_peers;
mod record;
mod root;
mod session_events;
mod stderr_capture;
mod tracker;

pub use masks::MaskTable;
pub use reader::RingReader;
pub use root::Root;
pub use session_events::ending_event;
pub use tracker::Watched;

// The released name.
pub use RingReader as Reader;

use crate::journal::Journal;
use crate::kernel::Kernel;
use crate::metrics::Metrics;
use anyhow::Result;
use fence_model::{End, Event, Labels, Session, State};
use rustix::event::EventfdFlags;
use std::os::fd::OwnedFd;
use std::sync::{Arc, mpsc};

/// What the pipeline asks of whoever keeps the sessions. Neither method may wait for the pipeline.
pub trait Owner: Send {
    /// Makes a session of a cgroup that the programs matched to an attach rule.
    fn adopt(&self, key: u64, cgroup: &str) -> Option<Watched>;

    fn must_end(&self, key: u64, end: End);
}

type Update = Box<dyn FnOnce(&mut Session) -> Vec<Event> + Send>;

enum ReaderCommand {
    Nothing,
    Relabel(u64, Labels),
    SetState(u64, State),
    Update(u64, Update),
    Finish(u64, End),
    Stop,
}

/// Each method but [`Self::watch`] returns once all that happened before it, and its own effect,
/// can be read from the journal.
pub struct Pipeline {
    arrivals: mpsc::Sender<Watched>,
    commands: mpsc::Sender<(ReaderCommand, mpsc::Sender<()>)>,
    eventfd: Arc<OwnedFd>,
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
            RingReader::new(kernel, journal, metrics, arrived, commanded, eventfd.clone())?;
        Ok((Self { arrivals, commands, eventfd }, reader))
    }

    /// Call it before the session's first process starts.
    pub fn watch(&self, session: Watched) {
        let _ = self.arrivals.send(session);
        self.wake();
    }

    /// False if the pipeline has stopped.
    pub fn sync(&self) -> bool {
        self.command(ReaderCommand::Nothing)
    }

    pub fn relabel(&self, key: u64, labels: Labels) {
        self.command(ReaderCommand::Relabel(key, labels));
    }

    pub fn set_state(&self, key: u64, state: State) {
        self.command(ReaderCommand::SetState(key, state));
    }

    /// Changes a session's record, and adds the events that `update` gives. Their session, labels
    /// and time are filled in. False if the pipeline has stopped.
    pub fn update(
        &self,
        key: u64,
        update: impl FnOnce(&mut Session) -> Vec<Event> + Send + 'static,
    ) -> bool {
        self.command(ReaderCommand::Update(key, Box::new(update)))
    }

    /// False if the pipeline has stopped, which leaves the session to the next daemon.
    pub fn finish(&self, key: u64, end: End) -> bool {
        self.command(ReaderCommand::Finish(key, end))
    }

    pub fn stop(&self) {
        self.command(ReaderCommand::Stop);
    }

    fn command(&self, command: ReaderCommand) -> bool {
        let (tell, told) = mpsc::channel();
        let _ = self.commands.send((command, tell));
        self.wake();
        told.recv().is_ok()
    }

    fn wake(&self) {
        let _ = rustix::io::write(&self.eventfd, &1u64.to_ne_bytes());
    }
}
