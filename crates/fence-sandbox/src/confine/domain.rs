//! One Landlock domain for all of a session's commands.
//!
//! Landlock hides each domain's processes and abstract sockets from every other, and a process gets
//! into one only by descent. The supervisor must stay outside, to lay masks. So a thread of its own
//! is inside, and forks for it.

use super::landlock::Ruleset;
use anyhow::{Context, Result};
use std::cell::OnceCell;
use std::sync::mpsc::{self, Sender};

const STACK_BYTES: usize = 1 << 20;

#[derive(Default)]
pub struct Domain(OnceCell<Sender<Job>>);

struct Job(Box<dyn FnOnce()>);

// SAFETY: the sender waits until the job has run, so only one thread touches its data at a time.
unsafe impl Send for Job {}

impl Domain {
    /// Runs `work` inside. The caller waits and holds no lock, so `work` may fork.
    pub fn run<T: Send>(&self, ruleset: &Ruleset, work: impl FnOnce() -> T) -> Result<T> {
        let jobs = match self.0.get() {
            Some(jobs) => jobs,
            None => {
                let (jobs, queue) = mpsc::channel::<Job>();
                let thread = std::thread::Builder::new().stack_size(STACK_BYTES);
                thread.spawn(|| queue.into_iter().for_each(|job| (job.0)()))?;
                hand_over(&jobs, || ruleset.enforce())?
                    .context("cannot enforce the Landlock ruleset")?;
                self.0.get_or_init(|| jobs)
            }
        };
        hand_over(jobs, work)
    }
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
