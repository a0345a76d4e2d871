//! The traced processes and threads, each with its folder and descriptors.

use super::socket::Socket;
use super::stitch::UNNAMED;
use super::syntax::{self, Names, TracedCall};
use rustc_hash::FxHashMap;
use std::cell::{Cell, RefCell};
use std::rc::Rc;

/// A log need not show every end. Past this many tasks, the older half is forgotten.
const MAX_TASKS: usize = 65_536;
/// Tasks that have called exit are kept for their last line, up to this many.
const MAX_EXITING: usize = 256;
const MAX_DESCRIPTORS: usize = 65_536;
/// With this many in all tables, a child starts with its descriptors unknown.
const MAX_INHERITED: usize = 500_000;

pub type Path = Rc<[u8]>;

#[derive(Clone)]
pub enum Opened {
    File {
        path: Path,
        for_writing: bool,
    },
    Socket(Rc<Socket>),
    /// A pipe, or something else that has no path.
    Nameless,
}

#[derive(Clone)]
pub struct Descriptor {
    pub opened: Opened,
    pub closes_on_exec: bool,
}

#[derive(Clone, Default)]
pub struct Folder {
    /// `None` if the log does not show it.
    pub path: Option<Path>,
    /// A thread other than the first has named a file from here.
    pub is_used_by_thread: bool,
}

/// What the threads of one process have in common.
pub struct Process {
    pub pid: Cell<u32>,
    pub parent: u32,
    pub exe: RefCell<Path>,
}

#[derive(Clone)]
pub struct Task {
    pub process: Rc<Process>,
    pub folder: Rc<RefCell<Folder>>,
    pub descriptors: Rc<RefCell<FxHashMap<i32, Descriptor>>>,
    pub is_thread: bool,
}

impl Task {
    pub fn cwd(&self) -> Option<Path> {
        self.folder.borrow().path.clone()
    }

    pub fn opened(&self, fd: i32) -> Option<Opened> {
        self.descriptors.borrow().get(&fd).map(|descriptor| descriptor.opened.clone())
    }

    /// Returns false if the table is full.
    pub fn set(&self, fd: i32, opened: Option<Opened>, closes_on_exec: bool) -> bool {
        let mut descriptors = self.descriptors.borrow_mut();
        match opened {
            Some(opened) if descriptors.len() < MAX_DESCRIPTORS => {
                descriptors.insert(fd, Descriptor { opened, closes_on_exec });
                true
            }
            unknown => {
                descriptors.remove(&fd);
                unknown.is_none()
            }
        }
    }

    fn unshare(&mut self, kept: Sharing) {
        if !kept.has(libc::CLONE_FS) {
            let path = self.cwd();
            self.folder = Rc::new(RefCell::new(Folder { path, is_used_by_thread: false }));
        }
        if !kept.has(libc::CLONE_FILES) {
            self.descriptors = Rc::new((*self.descriptors).clone());
        }
    }
}

/// The flags of a clone.
#[derive(Clone, Copy, Default)]
pub struct Sharing(pub u64);

impl Sharing {
    pub const NAMESPACES: i32 = fence_common::calls::NEW_NAMESPACES as i32;
    pub const FLAGS: &Names = &[
        ("CLONE_FS", 0x200),
        ("CLONE_FILES", 0x400),
        ("CLONE_THREAD", 0x1_0000),
        ("CLONE_NEW", Self::NAMESPACES as u64),
    ];

    pub fn of(call: &TracedCall) -> Self {
        let flags = syntax::member(call.args[0], "flags=").or(call.named_flags);
        Self(flags.map_or(0, |flags| syntax::flags(flags, Self::FLAGS)))
    }

    pub fn has(self, flags: i32) -> bool {
        self.0 & flags as u64 != 0
    }
}

struct Entry {
    task: Rc<Task>,
    /// Its place in the order of starts.
    born: u64,
    is_exiting: bool,
}

pub struct Tasks {
    entries: FxHashMap<u32, Entry>,
    workdir: Path,
    births: u64,
    exits: usize,
    /// The descriptors in all tables when they were last counted, and those forked since.
    counted: usize,
    forked: usize,
    /// The task of lines without a pid, as last worked out.
    only: Cell<Option<u32>>,
    /// Some task has left the work folder.
    pub has_moved: bool,
}

impl Tasks {
    pub fn new(workdir: &[u8]) -> Self {
        let (entries, only, births, exits, counted, forked) = Default::default();
        let workdir = workdir.into();
        Self { entries, workdir, births, exits, counted, forked, only, has_moved: false }
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn has(&self, tid: u32) -> bool {
        self.entries.contains_key(&tid)
    }

    /// On stderr, strace leaves out the pid whenever it traces only one task.
    fn key(&self, tid: u32) -> Option<u32> {
        if tid == UNNAMED && self.only.get().is_none() {
            let oldest =
                self.entries.iter().min_by_key(|(_, entry)| (entry.is_exiting, entry.born));
            self.only.set(oldest.map(|(&tid, _)| tid));
        }
        if tid == UNNAMED { self.only.get() } else { Some(tid) }
    }

    pub fn find(&self, tid: u32) -> Option<&Rc<Task>> {
        self.entries.get(&self.key(tid)?).map(|entry| &entry.task)
    }

    pub fn live(&self) -> impl Iterator<Item = &Task> {
        self.entries.values().filter(|entry| !entry.is_exiting).map(|entry| &*entry.task)
    }

    /// Starts a task whose parent is unknown. Its folder is known if all others agree on theirs.
    pub fn adopt(&mut self, tid: u32) {
        let path = match self.has_moved {
            false => Some(self.workdir.clone()),
            true => {
                let first = self.live().next().and_then(Task::cwd);
                first.filter(|first| self.live().all(|task| task.cwd().as_ref() == Some(first)))
            }
        };
        let task = Task {
            process: Rc::new(Process { pid: tid.into(), parent: 0, exe: RefCell::default() }),
            folder: Rc::new(RefCell::new(Folder { path, is_used_by_thread: false })),
            descriptors: Rc::default(),
            is_thread: false,
        };
        self.insert(tid, task);
    }

    pub fn name_first(&mut self, tid: u32) {
        if let Some(entry) = self.entries.remove(&UNNAMED) {
            entry.task.process.pid.set(tid);
            self.entries.insert(tid, entry);
            self.only.set(None);
        }
    }

    pub fn fork(&mut self, parent: u32, child: u32, sharing: Sharing) {
        let Some(parent) = self.find(parent) else { return self.adopt(child) };
        let mut task = Task { is_thread: sharing.has(libc::CLONE_THREAD), ..Task::clone(parent) };
        if !sharing.has(libc::CLONE_FILES) && !self.has_room_for(&task) {
            task.descriptors = Rc::default();
        }
        task.unshare(sharing);
        if !task.is_thread {
            let (parent, exe) = (task.process.pid.get(), task.process.exe.clone());
            task.process = Rc::new(Process { pid: child.into(), parent, exe });
        }
        self.insert(child, task);
    }

    /// For a copy of its descriptors.
    fn has_room_for(&mut self, task: &Task) -> bool {
        self.forked += task.descriptors.borrow().len();
        if self.forked > MAX_INHERITED / 4 {
            let processes = self.entries.values().map(|it| &it.task).filter(|it| !it.is_thread);
            self.counted = processes.map(|it| it.descriptors.borrow().len()).sum();
            self.forked = 0;
        }
        self.counted <= MAX_INHERITED
    }

    /// Gives the task its own copy of what `kept` does not name.
    pub fn unshare(&mut self, tid: u32, kept: Sharing) {
        if let Some(entry) = self.key(tid).and_then(|tid| self.entries.get_mut(&tid)) {
            Rc::make_mut(&mut entry.task).unshare(kept);
        }
    }

    pub fn mark_exiting(&mut self, tid: u32) {
        self.exits += 1;
        if self.exits.is_multiple_of(MAX_EXITING) {
            self.entries.retain(|_, entry| !entry.is_exiting);
        }
        if let Some(entry) = self.key(tid).and_then(|tid| self.entries.get_mut(&tid)) {
            entry.is_exiting = true;
        }
        self.only.set(None);
    }

    pub fn remove(&mut self, tid: u32) {
        self.entries.remove(&tid);
        self.only.set(None);
    }

    fn insert(&mut self, tid: u32, task: Task) {
        if self.entries.len() >= MAX_TASKS {
            let (first, middle) = (self.key(UNNAMED), self.births - MAX_TASKS as u64 / 2);
            self.entries.retain(|&tid, entry| entry.born >= middle || Some(tid) == first);
        }
        self.births += 1;
        self.entries
            .insert(tid, Entry { task: Rc::new(task), born: self.births, is_exiting: false });
        if self.only.get().and_then(|only| self.entries.get(&only)).is_none_or(|e| e.is_exiting) {
            self.only.set(None);
        }
    }
}
