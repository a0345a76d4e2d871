//! The keys and values of the maps that the daemon and the programs share.

use crate::automaton::{Endpoint, Roots};
use bytemuck::{Pod, Zeroable};

// The released name.
#[doc(hidden)]
pub use SyscallSpec as Call;

pub const MAX_SESSIONS: u32 = 4096;
pub const MAX_PROCESSES: u32 = 32_768;
/// For each port that a rule names of each address that was looked up, and one more for its name.
pub const MAX_GRANTS: u32 = 262_144;
pub const MAX_GRANTS_OF_A_SESSION: u32 = MAX_GRANTS / 16;
/// Compiled policies go on from `CELLS` into `PAGES`, whose memory is taken only when it is used.
pub const MAX_PAGES: u32 = 65_536;
/// With its key, a page then fits one of the kernel's own.
pub const PAGE_CELLS: u32 = 1000;
pub const MAX_SYSCALLS: usize = 512;
pub const MAX_ATTACH_RULES: usize = 16;
/// A session's cgroup may lie this deep below the root. Its children may lie deeper.
pub const MAX_CGROUP_DEPTH: u32 = 12;

/// The one value of the `CONTROL` map, which the daemon maps into its memory.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Control {
    /// Only programs loaded with this generation act.
    pub generation: u32,
    /// Nonzero while two generations are attached.
    pub handover: u32,
    /// Nonzero if the next record of any kind must wake the reader.
    pub reader_asleep: u32,
    pub attach_rule_count: u32,
    /// Grows with any session's count of lost records.
    pub losses: u64,
    pub attach_rules: [AttachMatcher; MAX_ATTACH_RULES],
    /// By syscall number.
    pub calls: [SyscallSpec; MAX_SYSCALLS],
}

/// A path automaton that allows reading the cgroup paths which one attach rule matches.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct AttachMatcher {
    pub table: u32,
    pub root: u32,
}

/// The key in `SESSIONS` of the rules that a match of an attach rule starts from.
pub const fn template_key(rule: u32) -> u64 {
    1 << 63 | rule as u64
}

/// How to read one syscall. Each field but the first two and the last is an argument's position.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct SyscallSpec {
    pub class: Class,
    /// Nonzero once some policy has named this syscall.
    pub named: u8,
    /// The file acted on. With no `folder` it is relative to the current one; with no `name` it
    /// is the descriptor itself.
    pub target: Operand,
    /// The old name of a rename or link; the text of a symlink.
    pub source: Operand,
    pub flags: u8,
    /// Holds [`Self::may_follow`].
    pub padding: u8,
}

impl SyscallSpec {
    /// Whether it changes an existing file, which it may reach through a symlink in the last name.
    pub const fn may_follow(&self) -> bool {
        self.padding != 0
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Operand {
    pub folder: u8,
    pub name: u8,
}

/// In place of an argument's position.
pub const NO_ARGUMENT: u8 = 0xff;

codes! {
    Class(u8) {
        IGNORED = 0,
        OPEN = 1,
        /// `openat2`, whose flags lie behind a pointer.
        OPEN_HOW = 2,
        /// Any other call that changes one file or name.
        CHANGE = 3,
        RENAME = 4,
        LINK = 5,
        EXEC = 6,
        CONNECT = 7,
        BIND = 8,
        LISTEN = 9,
        SEND_TO = 10,
        SEND_MESSAGE = 11,
        SOCKET = 12,
        CLONE = 13,
        IOCTL = 14,
        /// Recorded whenever it is tried.
        DANGEROUS = 15,
        IO_URING = 16,
        READ = 17,
        WAIT = 18,
        PRCTL = 19,
        SET_OPTION = 20,
        /// Newer than `calls::LAST_REVIEWED`.
        UNKNOWN = 21,
    }
}

/// A value of `SESSIONS`, whose key is the id of the session's cgroup.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct SessionRules {
    /// The id of the supervisor's cgroup, from which alone messages are taken; 0 for an attached session.
    pub supervisor: u64,
    /// Records that found their ring full.
    pub lost: u64,
    /// The syscalls that the policy names, a bit for each number.
    pub syscalls: [u64; MAX_SYSCALLS / 64],
    pub bash: BashSymbols,
    /// Where its compiled policy starts, in `CELLS` or past that in `PAGES`.
    pub table: u32,
    pub roots: Roots,
    pub flags: SessionFlags,
    /// Big-endian; 0 if it has no resolver.
    pub resolver_port: u32,
    /// How many commands it has started.
    pub commands: u32,
    /// Nonzero once a denied file has another name: every process of the session must be killed.
    pub doomed: u32,
    /// How many cells its compiled policy takes, for the next daemon to know.
    pub table_length: u32,
}

flags! {
    SessionFlags(u32) {
        /// Its mode is not audit.
        ENFORCING = 1,
        ATTACHED = 2,
        /// The policy allows `self`.
        REACHES_SELF = 4,
        /// Packets are dropped if they go to a socket that listens without a `bind`.
        MUTES_UNBOUND = 8,
        /// A call that follows symlinks could change a forbidden file, so its names are looked up.
        CHECKS_LINKS = 16,
        /// The BPF LSM layer judges its acts.
        BPF_LSM = 32,
        /// The programs have put grants of its in `HOSTS`.
        HAS_GRANTS = 64,
        /// It is attached, and the daemon gives it resolvers and masks.
        HAS_SIDECARS = 128,
        /// Its policy speaks of host names, so every lookup goes to a resolver.
        NAMES_HOSTS = 256,
    }
}

/// Where bash keeps its state, as distances from the start of its code.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct BashSymbols {
    /// The inode of the bash that these are for, or 0.
    pub inode: u64,
    pub last_status: u32,
    pub command_number: u32,
    pub executing: u32,
    pub edited_line: u32,
}

/// A short string: a program's path or a host name.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Name {
    pub length: u32,
    pub bytes: [u8; Name::CAPACITY],
}

impl Name {
    pub const CAPACITY: usize = 256;
}

/// A value of `PROCESSES`, whose key is the pid as the host sees it.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Process {
    pub session: u64,
    pub parent: u32,
    pub command: u32,
    pub call: u32,
    /// The command that ends when this process does, or 0.
    pub leads: u32,
    /// How many threads found no other alive as they exited. Only the first reports the exit.
    pub exits: u32,
    /// For a runtime's process, stands for the mount that was its root outside the container.
    /// With [`ProcessFlags::LINE`], the pid of the lasting shell.
    pub padding: u32,
    pub flags: ProcessFlags,
    pub exe: Name,
}

flags! {
    ProcessFlags(u32) {
        /// Part of the supervisor, about to start a call.
        SPAWNER = 1,
        /// The first process of a call, before its exec.
        NEWBORN = 2,
        /// Within a tool call, so that `sh -c` starts no command of its own.
        IN_TOOL_CALL = 4,
        /// A shell that reads its commands from standard input.
        READS_COMMANDS = 8,
        /// Its use of a 32-bit ABI has been reported.
        FOREIGN = 16,
        /// `exe` holds only the end of the path.
        EXE_CUT = 32,
        /// It has changed a file by a string that the daemon must resolve.
        AWAITS_NAMING = 64,
        /// A container runtime's, before the payload.
        RUNTIME = 128,
        /// As `runc init`, it sets up before it enters the container's mounts too.
        RUNTIME_INIT = 256,
        /// A hook of the runtime's, whatever it runs.
        HOOK = 512,
        /// Its next exec is that of a parent outside every session.
        SPAWNED = 1024,
        /// Its parent is outside the session, so its next program is a command.
        NEWCOMER = 2048,
        /// It is about to become a lasting shell.
        LASTING = 4096,
        /// It is about to stand for a line of a lasting shell.
        LINE = 8192,
    }
}

impl ProcessFlags {
    /// Those that say whose a process is.
    pub const STANDING: Self =
        Self(Self::RUNTIME.0 | Self::RUNTIME_INIT.0 | Self::HOOK.0 | Self::SPAWNED.0);
}

/// A value of `SHELLS`, by pid: a shell that reads its commands from standard input.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Shell {
    /// Where its code starts, if it is the bash whose variables are known; else 0.
    pub bash: u64,
    /// When its current command last read a line or reaped a child.
    pub active: u64,
    /// The command within which it started.
    pub outer: u32,
    /// Its current command, or 0.
    pub running: u32,
    /// The wait status of the command's last child.
    pub status: u32,
    /// bash's count of whole commands when the current one was read.
    pub counted: u32,
    /// How much of the next line has been read; more than `line` holds if it was cut.
    pub length: u32,
    pub padding: u32,
    pub line: [u8; 2 * Shell::MAX_LINE],
}

impl Shell {
    pub const MAX_LINE: usize = 4096;
}

/// A key of `HOSTS` and `GRANTS`. Port 0 stands for every port.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct GrantKey {
    pub session: u64,
    pub peer: Endpoint,
    pub padding: [u8; 6],
}

/// What a session's resolver has said of an address.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Grant {
    /// In nanoseconds since boot.
    pub expires: u64,
    pub effect: Effect,
    pub name: Name,
}

codes! {
    Effect(u32) {
        /// Only tells the address's name.
        NAMES = 0,
        OPENS = 1,
        CLOSES = 2,
    }
}

/// A value of `PAGES`, whose key is its number.
pub type Page = [u32; PAGE_CELLS as usize];

/// A table that can lack room for something of a session's. It indexes [`Overflows`].
#[derive(Clone, Copy)]
pub enum FullTable {
    Sessions = 0,
    Processes = 1,
    Shells = 2,
    Pending = 3,
    Grants = 4,
    Askers = 5,
    Sockets = 6,
    Scratch = 7,
}

/// A value of `OVERFLOWS`, by session: how often each table had no room.
pub type Overflows = [u32; 8];

/// How many slots of scratch memory there are for each CPU.
pub const SCRATCH_OWNERS: u32 = 3;
