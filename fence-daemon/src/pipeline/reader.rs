//! The pipeline's own thread: it drains the rings, and hands the journal what the workers have made.

use super::batch_builder::BatchBuilder;
use super::cursor::Cursor;
use super::dispatch::{BULK, Dispatcher, Lanes, Progress, TIDY_PAUSE, URGENT};
use super::stderr_capture::StderrCapture;
use super::tracker::Watched;
use super::{Owner, ReaderCommand};
use crate::journal::Journal;
use crate::kernel::{Freed, Kernel, Ring};
use crate::metrics::Metrics;
use anyhow::{Context, Result};
use rustix::event::{Timespec, epoll};
use rustix::time::{ClockId, clock_gettime};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

/// How long ordinary records gather while they keep coming.
const BUSY_PAUSE: Duration = Duration::from_millis(10);
/// On a slow machine they gather for longer, so that rounds leave the workers most of the time.
const PAUSE_IN_ROUNDS: u32 = 4;
const MAX_BUSY_PAUSE: Duration = Duration::from_millis(200);
/// A lost record does not wake the reader, so losses are polled.
const QUIET_PAUSE: Duration = Duration::from_secs(1);
/// Above agents, so that a flood is drained in time.
const NICENESS: i32 = -10;
/// What has woken the reader.
const RING: u64 = 1;
const THREAD: u64 = 0;

type Done = mpsc::Sender<()>;

pub struct RingReader {
    dispatcher: Arc<Dispatcher>,
    freed: [Freed; 2],
    poller: OwnedFd,
    arrivals: mpsc::Receiver<Watched>,
    commands: mpsc::Receiver<(ReaderCommand, Done)>,
    /// Each command waits for the records that the rings held when it came.
    waiting: Vec<([u64; 2], ReaderCommand, Done)>,
    journal: Arc<Journal>,
    batch_builder: BatchBuilder,
    /// When the reader last drained the rings, and how far.
    drained: (Instant, [u64; 2]),
    /// That found records.
    was_busy: bool,
    busy_pause: Duration,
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
        let sources = rings.iter().map(|ring| (ring.as_fd(), RING));
        for (source, kind) in sources.chain([(eventfd.as_fd(), THREAD)]) {
            epoll::add(&poller, source, epoll::EventData::new_u64(kind), on_edge)?;
        }
        let (freed, positions) =
            (rings.each_ref().map(Ring::freed), rings.each_ref().map(Ring::position));
        let progress = Progress { positions, ahead: cursor.ahead.clone(), ..Progress::default() };
        let dispatcher = Dispatcher::new(rings, stderr_capture, progress, eventfd);
        Ok(Self {
            batch_builder: BatchBuilder::new(kernel, metrics, cursor, dispatcher.clone()),
            waiting: Vec::new(),
            drained: (Instant::now(), positions),
            was_busy: false,
            busy_pause: BUSY_PAUSE,
            dispatcher,
            freed,
            poller,
            arrivals,
            commands,
            journal,
        })
    }

    /// Runs until it is told to stop.
    pub fn run(mut self, owner: &dyn Owner) -> Result<()> {
        let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), NICENESS);
        fence_model::secrets::prepare();
        self.arrivals.try_iter().for_each(|watched| self.batch_builder.admit_recovered(watched));
        self.dispatcher.add_worker().context("cannot start the pipeline's worker")?;
        let result = self.go_round(owner);
        self.dispatcher.stop();
        result
    }

    fn go_round(&mut self, owner: &dyn Owner) -> Result<()> {
        let mut is_called = true;
        loop {
            let commands: Vec<_> = self.commands.try_iter().collect();
            // Not for a worker's sake, or records would never gather.
            if is_called || !commands.is_empty() || self.drained.0.elapsed() >= self.busy_pause {
                self.take_in(commands, owner)?;
            }
            self.admit_arrivals();
            let began = cpu_time();
            if !self.hand_over(owner)? {
                return Ok(());
            }
            self.busy_pause =
                (PAUSE_IN_ROUNDS * (cpu_time() - began)).clamp(BUSY_PAUSE, MAX_BUSY_PAUSE);
            self.dispatcher.put_to_work();
            is_called = self.pause()?;
        }
    }

    fn admit_arrivals(&mut self) {
        self.arrivals.try_iter().for_each(|watched| self.batch_builder.admit(watched));
    }

    /// A session arrives before its records, and those before its commands. So they are taken in the
    /// opposite order.
    fn take_in(&mut self, commands: Vec<(ReaderCommand, Done)>, owner: &dyn Owner) -> Result<()> {
        let mut lanes = self.dispatcher.lock();
        let ends = lanes.drain()?;
        if commands.iter().any(|(command, _)| matches!(command, ReaderCommand::Stop)) {
            lanes.last_ends.get_or_insert(ends);
        }
        drop(lanes);
        self.dispatcher.put_to_work();
        self.was_busy = std::mem::replace(&mut self.drained, (Instant::now(), ends)).1 != ends;
        self.waiting.extend(commands.into_iter().map(|(command, done)| (ends, command, done)));
        self.admit_arrivals();
        let strangers = self.dispatcher.lock().take_strangers(ends);
        strangers.into_iter().for_each(|it| self.batch_builder.meet_stranger(it, ends, owner));
        self.batch_builder.adopt_unannounced(owner)?;
        self.batch_builder.count_losses(owner)
    }

    /// False once told to stop.
    fn hand_over(&mut self, owner: &dyn Owner) -> Result<bool> {
        let mut lanes = self.dispatcher.lock();
        let (outputs, progress) = lanes.collect()?;
        let due = self.waiting.extract_if(.., |(ends, command, _)| is_due(command, *ends, &lanes));
        let due: Vec<_> = due.collect();
        drop(lanes);
        outputs.into_iter().for_each(|(key, output)| self.batch_builder.take(key, output, owner));
        let (mut goes_on, mut counted) = (true, Vec::new());
        for (_, command, done) in due {
            if matches!(command, ReaderCommand::Count(_)) {
                counted.push(done);
                continue;
            }
            goes_on &= !matches!(command, ReaderCommand::Stop);
            self.batch_builder.handle(command);
            self.batch_builder.once_stored(move || _ = done.send(()));
        }
        let (freed, positions) = (self.freed.clone(), progress.positions);
        let free = move || freed.iter().zip(positions).for_each(|(freed, at)| freed.advance_to(at));
        let batch = self.batch_builder.close_batch(progress, free);
        counted.into_iter().for_each(|done| _ = done.send(()));
        batch.into_iter().for_each(|batch| self.journal.append(batch));
        Ok(goes_on)
    }

    /// True if a ring has woken it.
    fn pause(&self) -> Result<bool> {
        let BatchBuilder { kernel, metrics, trackers, .. } = &self.batch_builder;
        kernel.control().set_reader_asleep(!self.was_busy);
        let lanes = self.dispatcher.lock();
        metrics.set_ring_fill("urgent", lanes.rings[URGENT].fill());
        metrics.set_ring_fill("bulk", lanes.rings[BULK].fill());
        let pause = if self.was_busy || lanes.is_busy() || !self.waiting.is_empty() {
            Some(self.busy_pause.saturating_sub(self.drained.0.elapsed()))
        } else if lanes.is_untidy() {
            Some(TIDY_PAUSE)
        } else {
            (!trackers.is_empty()).then_some(QUIET_PAUSE)
        };
        drop(lanes);
        let mut woken = [const { std::mem::MaybeUninit::uninit() }; 3];
        let pause = pause.map(Timespec::try_from).transpose()?;
        match epoll::wait(&self.poller, &mut woken, pause.as_ref()) {
            Ok((woken, _)) => Ok(woken.iter().any(|source| source.data.u64() == RING)),
            Err(rustix::io::Errno::INTR) => Ok(false),
            Err(error) => Err(error.into()),
        }
    }
}

fn cpu_time() -> Duration {
    Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default()
}

fn is_due(command: &ReaderCommand, ends: [u64; 2], lanes: &Lanes) -> bool {
    use ReaderCommand::*;
    match *command {
        Ping => true,
        Sync(None) | Stop => lanes.has_passed(None, ends),
        Finish(key, ..) => lanes.is_closed(key),
        Sync(Some(key))
        | Count(key)
        | Relabel(key, _)
        | AddLabels(key, _)
        | SetState(key, _)
        | SetPolicy(key, _)
        | Update(key, _)
        | Close(key, _) => lanes.has_passed(Some(key), ends),
    }
}
