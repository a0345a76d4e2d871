//! Working memory for the tracepoint programs, which is far more than a stack holds: the record
//! being built, the path being walked, and the state of every loop.

use crate::kernel::{self, Dentry, Mount};
use crate::lookup::Lookup;
use crate::lsm::MountSearch;
use crate::lsm::notes::Notes;
use crate::maps::PROCESSES;
use crate::records::{self, Priority};
use crate::runtime::Standing;
use crate::session::{PolicyTable, Session};
use crate::verifier::{below, repeat};
use fence_common::automaton::{self, KernelAction};
use fence_common::command::{ArgumentScan, Finding, TermScan, Words};
use fence_common::maps::{Grant, Name, Process, ProcessFlags, Shell};
use fence_common::message::SupervisorMessage;
use fence_common::record::{Header, MAX_PATH, MAX_RECORD, RecordFlags, Subject};

/// The longest string that a syscall takes, with its zero byte.
pub const MAX_STRING: usize = 4096;
/// A longer folder is matched anew for each file.
pub const MAX_FOLDER: usize = 256;

/// The buffers have slack, so that any start in range plus any length in range is in bounds.
#[repr(C)]
pub struct Scratch {
    /// Nonzero while a run of a program has it. Only `pool` touches this.
    pub is_claimed: u64,
    /// How many bytes of the record are filled, counting the header.
    pub length: u32,
    /// Where the part being filled starts.
    pub part_start: u32,
    pub arguments: [u64; 8],
    pub standing: Standing,
    pub walk: Walk,
    pub matching: Matching,
    pub name: GivenName,
    pub normalising: Normalising,
    pub lookup: Lookup,
    pub mount_search: MountSearch,
    pub word_scan: WordScan,
    pub finding: Finding,
    pub argument_scan: ArgumentScan,
    pub term_scan: TermScan,
    pub shell_options: ShellOptions,
    pub process: Process,
    pub message: SupervisorMessage,
    pub grant: Grant,
    pub words: Words,
    pub shell: Shell,
    pub notes: Notes,
    pub last_folder: LastFolder,
    pub string: [u8; 2 * MAX_STRING],
    pub path: [u8; 2 * MAX_PATH],
    pub header: Header,
    pub rest: [u8; MAX_RECORD + MAX_PATH],
}

#[repr(C)]
pub struct Walk {
    pub dentry: Dentry,
    pub mount: Mount,
    pub mount_root: Dentry,
    pub top_dentry: Dentry,
    pub top_mount: Mount,
    /// The path is `path[start..MAX_PATH]`.
    pub start: u32,
    /// The length of its last name, with the slash before it.
    pub last_name: u32,
    pub flags: RecordFlags,
}

/// An automaton on its way through part of the record.
#[repr(C)]
pub struct Matching {
    pub state: u32,
    /// Where in the record its input starts.
    start: u32,
}

/// The name that a call was given, which is in `string`.
#[repr(C)]
pub struct GivenName {
    pub length: u32,
    /// How many of its first bytes `folder` stands for.
    pub offset: u32,
    /// The descriptor that it is relative to, or `AT_FDCWD`.
    pub folder: u32,
    /// The length of that folder's path, or 0.
    pub walked: u32,
}

/// Taking `.`, `..` and doubled slashes out of a path, from its end.
#[repr(C)]
pub struct Normalising {
    /// Where in `path` the name at hand ends.
    pub name_end: u32,
    /// One for each `..` that has not met its folder yet.
    pub names_to_skip: u32,
    pub has_dot_dot: u32,
    /// How many names follow the walked folder.
    pub given_names: u32,
}

/// Reading a new program's arguments.
#[repr(C)]
pub struct WordScan {
    pub offset: u32,
    pub is_past_program_name: u32,
    pub is_complete: u32,
}

/// What a shell's arguments say of where its commands come from.
#[repr(C)]
pub struct ShellOptions {
    /// Where in `string` the argument being read starts.
    pub start: u32,
    /// The next argument is the value of an option.
    pub skip: u32,
    pub dash_c: u32,
    pub dash_s: u32,
    pub has_operand: u32,
    pub padding: u32,
    /// The last bytes of the name that BusyBox was started by, until that has turned out a shell's.
    pub applet: u64,
}

/// The folder of the last file that was opened with this memory, and how far it took the automaton.
#[repr(C)]
pub struct LastFolder {
    pub session: u64,
    pub table: u32,
    pub length: u32,
    /// Of the path automaton, after the folder's name.
    pub state: u32,
    pub differs: u32,
    /// An amended policy's table may come to lie where an earlier one did.
    pub generation: u32,
    pub padding: u32,
    pub name: [u8; 2 * MAX_FOLDER],
}

impl Scratch {
    /// The record's byte at `offset`, with at least `MAX_PATH` bytes of room after it.
    #[inline(always)]
    pub fn at(&mut self, offset: u32) -> *mut u8 {
        (&raw mut self.header).cast::<u8>().wrapping_add(below::<MAX_RECORD>(offset))
    }

    #[inline(always)]
    pub fn byte(&mut self, offset: u32) -> u8 {
        // SAFETY: `at` keeps the pointer within `header` and `rest`.
        unsafe { *self.at(offset) }
    }

    #[inline(always)]
    pub fn set_byte(&mut self, offset: u32, byte: u8) {
        // SAFETY: `at` keeps the pointer within `header` and `rest`.
        unsafe { *self.at(offset) = byte };
    }

    #[inline(always)]
    pub fn argument(&self, position: u8) -> u64 {
        self.arguments[below::<8>(position.into())]
    }

    #[inline(always)]
    pub fn flag(&mut self, flags: RecordFlags) {
        self.header.flags.set(flags, true);
    }

    /// Starts a record about `pid`. The syscall's number and error are left as they are.
    #[inline(never)]
    pub fn begin(&mut self, session: u64, pid: u32, subject: Subject) {
        let (syscall, errno) = (self.header.syscall, self.header.errno);
        let process = PROCESSES.get(&pid);
        records::describe(&mut self.header, session, pid, process, subject);
        (self.header.syscall, self.header.errno) = (syscall, errno);
        if let Some(process) = process {
            let length = below::<{ Name::CAPACITY }>(process.exe.length);
            kernel::copy(self.rest.as_mut_ptr(), length, process.exe.bytes.as_ptr() as u64);
            self.header.flags.set(RecordFlags::CUT, process.flags.has(ProcessFlags::EXE_CUT));
        }
        self.header.body = size_of::<Header>() as u16 + self.header.exe_length;
        self.length = self.header.body.into();
        self.part_start = self.length;
    }

    /// Adds up to `MAX_PATH - 1` bytes of kernel memory to the part being filled.
    #[inline(always)]
    pub fn append(&mut self, from: u64, length: u32) {
        let length = below::<MAX_PATH>(length);
        kernel::copy(self.at(self.length), length, from);
        self.length += length as u32;
    }

    #[inline(always)]
    pub fn append_byte(&mut self, byte: u8) {
        self.set_byte(self.length, byte);
        self.length += 1;
    }

    #[inline(always)]
    pub fn end_part<const PART: usize>(&mut self) {
        self.header.parts[PART] = self.length - self.part_start;
        self.part_start = self.length;
    }

    /// The value that an automaton gives for `length` bytes of the record from `start`.
    #[inline(never)]
    pub fn match_bytes(&mut self, table: PolicyTable, root: u32, start: u32, length: u32) -> u32 {
        self.matching.state = root;
        self.matching.start = start;
        repeat(length, |index| {
            let byte = self.byte(self.matching.start + index);
            self.matching.state = automaton::step(&table, self.matching.state, byte);
            !automaton::is_settled(self.matching.state)
        });
        automaton::value(&table, self.matching.state)
    }

    /// As `match_bytes`, for the part being filled.
    #[inline(always)]
    pub fn match_part(&mut self, table: PolicyTable, root: u32) -> u32 {
        self.match_bytes(table, root, self.part_start, self.length - self.part_start)
    }

    /// The tripwire: kills the caller if what it has just done is to be stopped.
    #[inline(always)]
    pub fn trip(&mut self, action: KernelAction) {
        if action == KernelAction::Stop {
            // If the signal cannot be sent, the daemon must end the session instead.
            self.flag(if kernel::kill_current() {
                RecordFlags::KILLED
            } else {
                RecordFlags::MUST_KILL
            });
        }
    }

    #[inline(always)]
    pub fn send(&mut self, session: &mut Session, priority: Priority) {
        // SAFETY: `rest` follows the header, and is longer than any record.
        unsafe { records::send(session, &raw const self.header, self.length, priority) };
    }
}
