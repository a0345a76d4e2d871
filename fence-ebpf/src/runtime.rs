//! Telling a container runtime's set-up from the payload.
//!
//! A runtime builds the container from inside its cgroup, and an agent can do all that it does
//! there. So what decides is how the process was started before it came in, which is beyond the
//! agent's reach: runc and crun start themselves anew, from a copy that no container can overwrite.

use crate::kernel::{self, Task};
use crate::maps::{ATTACHMENTS, Hash, PROCESSES};
use crate::session::Session;
use aya_ebpf::macros::map;
use fence_common::attached::Mark;
use fence_common::maps::{Process, ProcessFlags as Flags, SessionFlags};

#[map]
pub static MARKS: Hash<u32, Mark> = Hash::lru(4096);

/// What a process is to its session.
#[derive(Clone, Copy)]
pub struct Standing(u64);

impl Standing {
    const AGENT: Self = Self(0);

    #[inline(always)]
    fn new(flags: Flags, origin: u32) -> Self {
        Self(u64::from(flags.0 & Flags::STANDING.0) | u64::from(origin) << 32)
    }

    #[inline(always)]
    pub fn has(self, flags: Flags) -> bool {
        Flags(self.0 as u32).has(flags)
    }

    /// Whether it has yet to enter a container's mounts.
    #[inline(always)]
    fn is_at_origin(self) -> bool {
        (self.0 >> 32) as u32 == root_mount()
    }

    #[inline(always)]
    pub fn give_to(self, process: &mut Process) {
        process.flags = Flags(process.flags.0 & !Flags::STANDING.0 | self.0 as u32);
        process.padding = (self.0 >> 32) as u32;
    }
}

#[inline(always)]
fn root_mount() -> u32 {
    Task::current().root().mount().0 as u32
}

/// `has_execed` is for a caller that comes just after an exec, and asks what the process was before.
#[inline(never)]
pub fn standing(session: u64, has_execed: bool) -> Standing {
    let (pid, task) = (kernel::pid(), Task::current());
    if let Some(process) = PROCESSES.get(&pid).filter(|process| process.session == session) {
        return Standing::new(process.flags, process.padding);
    }
    let Some(mark) = MARKS.get(&pid) else { return Standing::AGENT };
    let is_its = match mark.execs == task.execs() {
        true => mark.program == task.memory().exe().inode_number(),
        false => has_execed && mark.execs + 1 == task.execs(),
    };
    let is_new = ATTACHMENTS.get(&session).is_none_or(|attached| attached.since < mark.time);
    if is_its && is_new { Standing::new(mark.flags, mark.origin) } else { Standing::AGENT }
}

/// Whether the current call is the runtime's, and so neither judged nor recorded.
#[inline(always)]
pub fn is_setting_up(session: &Session, changes_namespaces: bool) -> bool {
    session.is(SessionFlags::ATTACHED) && is_runtime(session.key, changes_namespaces)
}

/// Programs other than runtimes are started from sealed copies too, and stay in their own mounts.
#[inline(never)]
fn is_runtime(session: u64, changes_namespaces: bool) -> bool {
    let standing = standing(session, false);
    standing.has(Flags::RUNTIME_INIT | Flags::HOOK)
        || (standing.has(Flags::RUNTIME) && (changes_namespaces || !standing.is_at_origin()))
}

/// What the program that has just been started is, by the name that was given to exec.
#[inline(never)]
fn kind_of_program(filename: u64) -> Flags {
    let (task, memory) = (Task::current(), Task::current().memory());
    let mount = memory.exe().path().mount();
    let is_sealed = mount.parent() == mount && mount != task.root().mount();
    let word = |text: &[u8; 8]| u64::from_ne_bytes(*text);
    let is_itself = kernel::read::<u64>(filename) == word(b"/proc/se")
        && kernel::read::<u64>(filename + 7) == word(b"elf/exe\0");
    if !is_sealed && !is_itself {
        return Flags::NONE;
    }
    let last_argument = kernel::read_user::<u64>(memory.arguments().1 - 8) >> 16;
    match last_argument == word(b"\0init\0\0\0") {
        true => Flags::RUNTIME | Flags::RUNTIME_INIT,
        false if is_sealed => Flags::RUNTIME,
        false => Flags::NONE,
    }
}

#[inline(never)]
fn mark(pid: u32, flags: Flags) {
    let task = Task::current();
    let (execs, program) = (task.execs(), task.memory().exe().inode_number());
    // In this order, so that no mark is later than the attach of its process's cgroup.
    let time = kernel::now();
    if Session::current().is_some() {
        return;
    }
    MARKS.put(&pid, &Mark { time, execs, program, flags, origin: root_mount() });
}

#[inline(always)]
pub fn on_exec_outside(filename: u64) {
    match kind_of_program(filename) {
        Flags::NONE => forget(kernel::pid()),
        flags => mark(kernel::pid(), flags),
    }
}

/// For a parent that `PROCESSES` lacks. A child that shares its memory runs the parent's code until
/// it execs, so that exec is chosen outside even if the child is in a session by then.
#[inline(never)]
pub fn on_fork_of_stranger(child: u32, shares_memory: bool) {
    let parent = kernel::pid();
    if shares_memory && Session::current().is_none() {
        mark(child, Flags::SPAWNED);
    } else if let Some(mark) = MARKS.get(&parent).filter(|it| it.flags.has(Flags::RUNTIME)) {
        MARKS.put(&child, mark);
    }
}

#[inline(always)]
pub fn forget(pid: u32) {
    if MARKS.get(&pid).is_some() {
        MARKS.remove(&pid);
    }
}

/// What a process of a session is after its exec. `AGENT` is for good.
#[inline(never)]
pub fn after_exec(session: u64, before: Standing, filename: u64) -> Standing {
    let is_building = before.has(Flags::RUNTIME) && !before.is_at_origin();
    if before.has(Flags::HOOK) || (is_building && is_hook(session)) {
        return Standing::new(Flags::RUNTIME | Flags::HOOK, 0);
    }
    if !before.has(Flags::RUNTIME | Flags::SPAWNED) || !before.is_at_origin() {
        return Standing::AGENT;
    }
    match kind_of_program(filename) {
        Flags::NONE => Standing::AGENT,
        flags => Standing::new(flags, root_mount()),
    }
}

/// A hook is a child of the container's first process while that is still the runtime's, and is one
/// of the host's programs for as long as the root folder is the host's.
#[inline(always)]
fn is_hook(session: u64) -> bool {
    let (task, parent) = (Task::current(), Task::current().parent());
    let is_runtime =
        |process: &Process| process.session == session && process.flags.has(Flags::RUNTIME);
    PROCESSES.get(&parent.pid()).is_some_and(is_runtime)
        && parent.pid_struct().own_number() == 1
        && task.root().dentry == parent.parent().root().dentry
}
