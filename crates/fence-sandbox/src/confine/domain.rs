//! One Landlock domain for all of a session's commands.
//!
//! Landlock hides each domain's processes and abstract sockets from every other, and a process gets
//! into one only by descent. The supervisor must stay outside, to lay masks. So a thread of its own
//! is inside, and forks for it. That thread descends from one that has only the scopes, so that a grant
//! can have it replaced.

use super::landlock::Ruleset;
use anyhow::{Context, Result};
use std::cell::OnceCell;
use std::sync::mpsc::{self, Sender};
use std::thread::JoinHandle;

const STACK_BYTES: usize = 1 << 20;

#[derive(Default)]
pub struct Domain {
    outer: OnceCell<Thread>,
    inner: OnceCell<Thread>,
}

struct Thread(Sender<Job>, JoinHandle<()>);

struct Job(Box<dyn FnOnce()>);

// SAFETY: the sender waits until the job has run, so only one thread touches its data at a time.
unsafe impl Send for Job {}

impl Domain {
    /// Runs `work` inside. The caller waits and holds no lock, so `work` may fork.
    pub fn run<T: Send>(&self, ruleset: &Ruleset, work: impl FnOnce() -> T) -> Result<T> {
        let outer = get_or_start(&self.outer, start, || ruleset.enforce_shared())?;
        let inner = get_or_start(&self.inner, || hand_over(outer, start)?, || ruleset.enforce())?;
        hand_over(inner, work)
    }

    /// Later work gets a new domain.
    pub fn renew(&mut self) {
        if let Some(Thread(jobs, thread)) = self.inner.take() {
            drop(jobs);
            // It must hold no lock at the next fork.
            let _ = thread.join();
        }
    }
}

fn start() -> Result<Thread> {
    let (jobs, queue) = mpsc::channel::<Job>();
    let thread = std::thread::Builder::new().stack_size(STACK_BYTES);
    Ok(Thread(jobs, thread.spawn(|| queue.into_iter().for_each(|job| (job.0)()))?))
}

fn get_or_start(
    cell: &OnceCell<Thread>,
    start: impl FnOnce() -> Result<Thread>,
    restrict: impl FnOnce() -> rustix::io::Result<()>,
) -> Result<&Sender<Job>> {
    if let Some(thread) = cell.get() {
        return Ok(&thread.0);
    }
    let thread = start()?;
    hand_over(&thread.0, restrict)?.context("cannot enforce the Landlock ruleset")?;
    Ok(&cell.get_or_init(|| thread).0)
}

fn hand_over<T: Send>(jobs: &Sender<Job>, work: impl FnOnce() -> T) -> Result<T> {
    let (sender, result) = mpsc::sync_channel(1);
    let job: Box<dyn FnOnce() + '_> = Box::new(move || drop(sender.send(work())));
    // SAFETY: only the lifetime changes, and `recv` returns once `work` has been run or dropped.
    let _ = jobs.send(Job(unsafe {
        std::mem::transmute::<Box<dyn FnOnce() + '_>, Box<dyn FnOnce()>>(job)
    }));
    result.recv().context("the thread that starts commands has died")
}
