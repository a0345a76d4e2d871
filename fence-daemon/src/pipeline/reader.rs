//! The pipeline's thread: it reads both rings, and hands the journal one batch a round.

use super::batch_builder::BatchBuilder;
use super::cursor::Cursor;
use super::naming::Namer;
use super::record;
use super::stderr_capture::StderrCapture;
use super::tracker::Watched;
use super::{Owner, ReaderCommand};
use crate::journal::Journal;
use crate::kernel::{Kernel, Ring, clock};
use crate::metrics::Metrics;
use anyhow::Result;
use fence_model::Time;
use parking_lot::Mutex;
use rustix::event::{Timespec, epoll};
use std::collections::VecDeque;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

const URGENT: usize = 0;
const BULK: usize = 1;
/// A round is this short so that a violation never waits long behind one.
const MAX_ROUND_RECORDS: usize = 1024;
/// Past this backlog, urgent records go ahead of earlier ordinary ones.
const OVERTAKE_BYTES: u64 = 128 << 10;
/// How long ordinary records gather while they keep coming.
const BUSY_PAUSE: Duration = Duration::from_millis(10);
const FEEDBACK_PAUSE: Duration = Duration::from_millis(100);
/// A lost record does not wake the reader, so losses are polled.
const QUIET_PAUSE: Duration = Duration::from_secs(1);
/// Above agents, so that a flood is drained in time.
const NICENESS: i32 = -10;

type Done = mpsc::Sender<()>;

pub struct RingReader {
    rings: [Ring; 2],
    stderr_capture: Arc<Mutex<StderrCapture>>,
    poller: OwnedFd,
    arrivals: mpsc::Receiver<Watched>,
    commands: mpsc::Receiver<(ReaderCommand, Done)>,
    /// Each command waits until the rings are read as far as they were filled when it came.
    waiting: VecDeque<([u64; 2], ReaderCommand, Done)>,
    journal: Arc<Journal>,
    batch_builder: BatchBuilder,
}

impl RingReader {
    pub(super) fn new(
        kernel: Arc<Kernel>,
        journal: Arc<Journal>,
        metrics: Arc<Metrics>,
        arrivals: mpsc::Receiver<Watched>,
        commands: mpsc::Receiver<(ReaderCommand, Done)>,
        eventfd: Arc<OwnedFd>,
    ) -> Result<Self> {
        let mut rings = kernel.rings()?;
        let (ids, freed) = (rings.each_ref().map(Ring::id), rings.each_ref().map(Ring::position));
        let cursor = Cursor::resume(journal.cursor(), ids, freed)?;
        rings.iter_mut().zip(cursor.positions).for_each(|(ring, at)| ring.resume_at(at));
        let [mut ahead, _] = kernel.rings()?;
        ahead.resume_at(rings[URGENT].position());
        let stderr_capture = StderrCapture::start(ahead)?;
        let poller = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        // By edge, since a ring counts as readable until the journal has stored what was read.
        let on_edge = epoll::EventFlags::IN | epoll::EventFlags::ET;
        for source in [rings[URGENT].as_fd(), rings[BULK].as_fd(), eventfd.as_fd()] {
            epoll::add(&poller, source, epoll::EventData::new_u64(0), on_edge)?;
        }
        let mut rings_ahead = kernel.rings()?;
        rings_ahead.iter_mut().zip(&rings).for_each(|(ahead, it)| ahead.resume_at(it.position()));
        let batch_builder = BatchBuilder::new(kernel, metrics, cursor, Namer::new(rings_ahead));
        Ok(Self {
            rings,
            stderr_capture,
            poller,
            arrivals,
            commands,
            waiting: VecDeque::new(),
            journal,
            batch_builder,
        })
    }

    /// Runs until it is told to stop.
    pub fn run(mut self, owner: &dyn Owner) -> Result<()> {
        let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), NICENESS);
        fence_model::secrets::prepare();
        self.arrivals.try_iter().for_each(|watched| self.batch_builder.admit_recovered(watched));
        let mut last_release = Instant::now();
        loop {
            // In this order: a session arrives before its records, and those before its commands.
            let commands: Vec<_> = self.commands.try_iter().collect();
            let ends = self.ends();
            self.waiting.extend(commands.into_iter().map(|(command, done)| (ends, command, done)));
            self.arrivals.try_iter().for_each(|watched| self.batch_builder.admit(watched));

            let read = self.read(ends, owner)?;
            if self.rings[URGENT].position() >= ends[URGENT] {
                self.batch_builder.adopt_unannounced(owner)?;
            }
            self.batch_builder.count_losses(owner)?;
            for key in self.batch_builder.namer.with_missing() {
                self.batch_builder.add_late_doubts(key, false);
            }
            let goes_on = self.handle();
            self.hand_over();
            if !goes_on {
                return Ok(());
            }
            if read < MAX_ROUND_RECORDS {
                if last_release.elapsed() >= FEEDBACK_PAUSE && self.ends()[URGENT] == ends[URGENT] {
                    self.batch_builder
                        .trackers
                        .values_mut()
                        .for_each(|it| it.feedback.release_abandoned());
                    last_release = Instant::now();
                }
                self.batch_builder.forget_ended(self.positions());
                self.pause(read > 0)?;
            }
        }
    }

    /// The bulk ring's end is read first, so that a session's `ADOPTED` record, in the urgent ring,
    /// is in range whenever its other records are.
    fn ends(&self) -> [u64; 2] {
        let bulk = self.rings[BULK].end();
        [self.rings[URGENT].end(), bulk]
    }

    fn positions(&self) -> [u64; 2] {
        self.rings.each_ref().map(Ring::position)
    }

    /// Takes the records of both rings in the order of their times.
    fn read(&mut self, ends: [u64; 2], owner: &dyn Owner) -> Result<usize> {
        let overtakes = ends[BULK] - self.rings[BULK].position() > OVERTAKE_BYTES;
        let booted = Time::now().0 - clock::now() as i64;
        let time = |bytes: &[u8]| record::header(bytes).map(|header| header.time);
        self.stderr_capture.lock().capture_up_to(ends[URGENT])?;
        self.batch_builder.namer.read_ahead()?;
        for count in 0..MAX_ROUND_RECORDS {
            let [urgent, bulk] = &mut self.rings;
            let (ring, bytes) = match (urgent.peek(ends[URGENT])?, bulk.peek(ends[BULK])?) {
                (Some(urgent), Some(bulk)) if !overtakes && time(bulk) < time(urgent) => {
                    (BULK, bulk)
                }
                (Some(urgent), _) => (URGENT, urgent),
                (None, Some(bulk)) => (BULK, bulk),
                (None, None) => return Ok(count),
            };
            self.batch_builder.take(
                bytes,
                StderrCapture::claim(&self.stderr_capture, bytes),
                booted,
                owner,
            );
            let length = bytes.len();
            self.rings[ring].skip(length);
        }
        Ok(MAX_ROUND_RECORDS)
    }

    /// False once told to stop.
    fn handle(&mut self) -> bool {
        let [urgent, bulk] = self.positions();
        let is_due =
            |(ends, ..): &mut ([u64; 2], _, _)| ends[URGENT] <= urgent && ends[BULK] <= bulk;
        let mut goes_on = true;
        while let Some((_, command, done)) = self.waiting.pop_front_if(is_due) {
            goes_on &= !matches!(command, ReaderCommand::Stop);
            self.batch_builder.handle(command);
            self.batch_builder.once_stored(move || _ = done.send(()));
        }
        goes_on
    }

    fn hand_over(&mut self) {
        let (positions, freed) = (self.positions(), self.rings.each_ref().map(Ring::freed));
        let free = move || freed.iter().zip(positions).for_each(|(freed, at)| freed.advance_to(at));
        if let Some(batch) = self.batch_builder.close_batch(positions, free) {
            self.journal.append(batch);
        }
    }

    fn pause(&self, was_busy: bool) -> Result<()> {
        let BatchBuilder { kernel, metrics, trackers, .. } = &self.batch_builder;
        metrics.set_ring_fill("urgent", self.rings[URGENT].fill());
        metrics.set_ring_fill("bulk", self.rings[BULK].fill());
        kernel.control().set_reader_asleep(!was_busy);
        let pause = if was_busy || self.ends() != self.positions() {
            Some(BUSY_PAUSE)
        } else if trackers.values().any(|tracker| tracker.feedback.is_holding()) {
            Some(FEEDBACK_PAUSE)
        } else {
            (!trackers.is_empty()).then_some(QUIET_PAUSE)
        };
        let mut woken = [const { std::mem::MaybeUninit::uninit() }; 3];
        let pause = pause.map(Timespec::try_from).transpose()?;
        match epoll::wait(&self.poller, &mut woken, pause.as_ref()) {
            Ok(_) | Err(rustix::io::Errno::INTR) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }
}
