//! Finds each process's parent before the process acts.
//!
//! A child's lines often come before its parent's fork has returned. From such a line on,
//! everything waits, in order, until the parent shows. The child then starts with the folder and
//! descriptors that its parent had at that line.

use super::machine::Machine;
use super::stitch::{Item, Mark, UNNAMED, What};
use super::syntax::TracedCall;
use super::syscalls::Syscall;
use super::tasks::Sharing;
use fence_policy::syscalls::Role;
use rustc_hash::FxHashMap;
use std::collections::VecDeque;

/// How much may wait. Past that, the process counts as one whose parent is not in the log.
const MAX_HELD_BYTES: usize = 2 << 20;
const MAX_ANCESTORS: usize = 64;

struct Held {
    mark: Mark,
    what: What,
    text: Box<[u8]>,
    /// The process whose parent it shows.
    child: Option<u32>,
}

impl Held {
    fn size(&self) -> usize {
        size_of::<Self>() + self.text.len()
    }
}

#[derive(Clone, Copy)]
struct Birth {
    parent: u32,
    sharing: Sharing,
    /// The child has been started ahead of the line that shows its parent.
    is_done: bool,
}

pub struct Lineage<'a, 'o> {
    pub machine: Machine<'a, 'o>,
    held: VecDeque<Held>,
    held_bytes: usize,
    /// What the held lines say of each child, in their order: pids are used again.
    births: FxHashMap<u32, VecDeque<Birth>>,
    /// The processes that strace has announced, while the first one has no pid. It is never
    /// announced itself, so it is the one that is missing here.
    announced: Vec<u32>,
}

impl<'a, 'o> Lineage<'a, 'o> {
    pub fn new(machine: Machine<'a, 'o>) -> Self {
        let (held, births, announced) = Default::default();
        Self { machine, held, held_bytes: 0, births, announced }
    }

    pub fn take(&mut self, item: Item) {
        if matches!(item.what, What::Attached) {
            if self.is_first_unnamed() && self.announced.len() < MAX_ANCESTORS {
                self.announced.push(item.mark.tid);
            }
            return;
        }
        if self.held.is_empty() && self.admit(item.mark.tid, item.what, false) {
            return self.machine.take(item);
        }
        let birth = birth(&item);
        if let Some((child, birth)) = birth {
            self.births.entry(child).or_default().push_back(birth);
        }
        let child = birth.map(|(child, _)| child);
        let held = Held { mark: item.mark, what: item.what, text: item.text.into(), child };
        self.held_bytes += held.size();
        self.held.push_back(held);
        if child.is_some() || self.held_bytes > MAX_HELD_BYTES {
            self.release(MAX_HELD_BYTES);
        }
    }

    pub fn finish(mut self) -> Machine<'a, 'o> {
        self.release(0);
        self.machine
    }

    /// Passes on what can go, and as much more as it takes to hold at most `limit` bytes.
    fn release(&mut self, limit: usize) {
        while let Some(&Held { mark, what, .. }) = self.held.front()
            && self.admit(mark.tid, what, self.held_bytes > limit)
            && let Some(held) = self.held.pop_front()
        {
            self.held_bytes -= held.size();
            let birth = held.child.and_then(|child| self.take_birth(child));
            self.machine.is_child_started = birth.is_some_and(|birth| birth.is_done);
            self.machine.take(Item { mark, what, text: &held.text });
            self.machine.is_child_started = false;
        }
    }

    fn take_birth(&mut self, child: u32) -> Option<Birth> {
        let births = self.births.get_mut(&child)?;
        let first = births.pop_front();
        if births.is_empty() {
            self.births.remove(&child);
        }
        first
    }

    fn is_first_unnamed(&self) -> bool {
        self.machine.tasks.has(UNNAMED)
    }

    /// Starts the process if it is new. Returns false if it has to wait for its parent.
    fn admit(&mut self, tid: u32, what: What, must: bool) -> bool {
        if matches!(what, What::Gap(_)) || self.machine.tasks.find(tid).is_some() {
            return true;
        }
        // Each process after its child, as far as they are new.
        let mut line = Vec::new();
        let mut top = tid;
        while self.machine.tasks.find(top).is_none()
            && line.len() < MAX_ANCESTORS
            && let Some(&birth) = self.births.get(&top).and_then(VecDeque::front)
        {
            line.push((top, birth));
            top = birth.parent;
        }
        if self.machine.tasks.find(top).is_none() && !self.start_orphan(top, what, must) {
            return false;
        }
        for (child, birth) in line.into_iter().rev() {
            self.machine.tasks.fork(birth.parent, child, birth.sharing);
            let first = self.births.get_mut(&child).and_then(VecDeque::front_mut);
            first.into_iter().for_each(|birth| birth.is_done = true);
        }
        true
    }

    fn start_orphan(&mut self, tid: u32, what: What, must: bool) -> bool {
        let is_unannounced =
            (1..MAX_ANCESTORS).contains(&self.announced.len()) && !self.announced.contains(&tid);
        let may_be_first = self.is_first_unnamed() && !self.announced.contains(&tid);
        let tasks = &mut self.machine.tasks;
        if may_be_first && (is_unannounced || must) {
            tasks.name_first(tid);
        } else if tasks.is_empty() || must {
            tasks.adopt(tid);
        } else {
            // A process whose only line is its end needs no parent.
            return matches!(what, What::Exited)
                && !may_be_first
                && !self.births.contains_key(&tid);
        }
        true
    }
}

/// The child that the item shows, by a fork or, where forks are not traced, by SIGCHLD.
fn birth(item: &Item) -> Option<(u32, Birth)> {
    let (child, sharing) = match item.what {
        What::Call(Syscall { role: Role::Fork, .. }) => {
            let call = TracedCall::parse(item.text);
            (call.child()?, Sharing::of(&call))
        }
        What::ChildEnded { child } => (child, Sharing::default()),
        _ => return None,
    };
    Some((child, Birth { parent: item.mark.tid, sharing, is_done: false }))
}
