//! Duplicating a command's stderr before the command can exit.
//!
//! `cat` on a denied file is over in a millisecond, and the reader may be further behind than that.
//! So a real-time thread looks ahead in the urgent ring, for this and nothing else.

use super::record;
use super::stderr::StderrHandle;
use crate::kernel::{Ring, clock};
use anyhow::Result;
use fence_common::record::{Header, Subject};
use parking_lot::Mutex;
use rustix::event::epoll;
use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};

const MAX_HANDLES: usize = 64;
/// The pid in an older record may have been reused.
const MAX_AGE_SECONDS: u64 = 2;

pub struct StderrCapture {
    /// The reader's ring, with a position of its own that is never behind the reader's.
    ring: Ring,
    /// By session and command.
    handles: VecDeque<((u64, u32), StderrHandle)>,
}

impl StderrCapture {
    pub fn start(ring: Ring) -> Result<Arc<Mutex<Self>>> {
        let poller = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let on_edge = epoll::EventFlags::IN | epoll::EventFlags::ET;
        epoll::add(&poller, &ring, epoll::EventData::new_u64(0), on_edge)?;
        let stderr_capture = Arc::new(Mutex::new(Self { ring, handles: VecDeque::new() }));
        let shared = Arc::downgrade(&stderr_capture);
        std::thread::Builder::new()
            .name("stderr-capture".into())
            .spawn(move || capture_loop(&shared, &poller))?;
        Ok(stderr_capture)
    }

    /// The reader calls this before it reads up to `end`, so that no record is freed unseen.
    pub fn capture_up_to(&mut self, end: u64) -> Result<()> {
        while let Some(bytes) = self.ring.peek(end)? {
            let (header, length) = (start(bytes), bytes.len());
            if let Some(header) = header.filter(is_fresh)
                && self.handles.len() < MAX_HANDLES
                && let Some(handle) = StderrHandle::from_process(header.pid)
            {
                self.handles.push_back(((header.session, header.command), handle));
            }
            self.ring.skip(length);
        }
        Ok(())
    }

    /// The stderr of the command that this record starts, if it was captured. The reader asks for each in turn.
    pub fn claim(stderr_capture: &Mutex<Self>, record: &[u8]) -> Option<StderrHandle> {
        let command = start(record).map(|header| (header.session, header.command))?;
        stderr_capture
            .lock()
            .handles
            .pop_front_if(|(of, _)| *of == command)
            .map(|(_, handle)| handle)
    }
}

fn start(record: &[u8]) -> Option<Header> {
    record::header(record).filter(|header| header.subject == Subject::COMMAND_START)
}

fn is_fresh(header: &Header) -> bool {
    header.time + MAX_AGE_SECONDS * clock::SECOND >= clock::now()
}

fn capture_loop(stderr_capture: &Weak<Mutex<StderrCapture>>, poller: &OwnedFd) -> Option<()> {
    let lowest = libc::sched_param { sched_priority: 1 };
    // SAFETY: it only reads `lowest`, and 0 is this thread.
    if unsafe { libc::sched_setscheduler(0, libc::SCHED_FIFO, &lowest) } != 0 {
        let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), -20);
    }
    loop {
        let mut woken = [const { std::mem::MaybeUninit::uninit() }; 1];
        rustix::io::retry_on_intr(|| epoll::wait(poller, &mut woken, None).map(drop)).ok()?;
        let stderr_capture = stderr_capture.upgrade()?;
        let mut stderr_capture = stderr_capture.lock();
        // Waiting for a half-written record would keep its writer off this CPU.
        let end = stderr_capture.ring.finished_end().ok()?;
        stderr_capture.capture_up_to(end).ok()?;
    }
}
