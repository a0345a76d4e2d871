//! What the programs put in the rings.
//!
//! A record is a [`Header`], the program's path, and from `body` on up to three parts, end to end.
//! Each stands alone, so a daemon that has just started can read any of them.

use bytemuck::{Pod, Zeroable};

/// No record is longer.
pub const MAX_RECORD: usize = 128 * 1024;
/// A walk up a path that is longer than this does not finish.
pub const MAX_PATH: usize = 32 * 1024;

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Header {
    /// In nanoseconds since boot.
    pub time: u64,
    /// The id of the session's cgroup.
    pub session: u64,
    pub pid: u32,
    pub parent: u32,
    /// 0 if none.
    pub command: u32,
    pub call: u32,
    pub subject: Subject,
    pub flags: RecordFlags,
    pub syscall: u16,
    pub errno: u16,
    pub exe_length: u16,
    /// Where the parts start, from the start of the record.
    pub body: u16,
    /// Its meaning depends on the subject.
    pub detail: u32,
    pub parts: [u32; 3],
    /// Holds [`Self::walked`].
    pub padding: u32,
}

impl Header {
    /// How many of the first bytes of part 0 or 1 came from the kernel's own walk, and so hold no link.
    pub const fn walked(&self, part: usize) -> usize {
        (self.padding >> (16 * part)) as u16 as usize
    }

    #[inline(always)]
    pub const fn set_walked<const PART: usize>(&mut self, length: u32) {
        self.padding |= (length & 0xffff) << (16 * PART);
    }
}

const _: () = assert!(size_of::<Header>() == 64);

codes! {
    /// What a record is about, and so what its parts and `detail` hold.
    Subject(u16) {
        /// Parts: the path. Detail: the open flags.
        READ = 1,
        /// Parts: the path, the old one of a rename or link, a symlink's text. Detail: the call's flags.
        WRITE = 2,
        /// Parts: the program, the name it was started by, the arguments. Detail: the `Finding`.
        EXEC = 3,
        /// Parts: the path.
        FAILED_EXEC = 4,
        /// Detail: the wait status.
        EXIT = 5,
        /// Parts: the `Endpoint`, its host name. Detail: the policy's generation.
        CONNECT = 6,
        /// Parts: the `Endpoint`. Detail: the policy's generation.
        LISTEN = 7,
        /// Parts: the path, or `@` and the abstract name.
        UNIX_CONNECT = 8,
        UNIX_BIND = 9,
        /// Detail: its second argument.
        SYSCALL = 10,
        FOREIGN_ABI = 11,
        RAW_SOCKET = 12,
        /// Parts: the name. Detail: the policy's generation.
        LOOKUP = 13,
        /// Parts: the folder, the text or the arguments. Detail: the enclosing command.
        COMMAND_START = 14,
        /// Parts: nothing, a further line.
        COMMAND_MORE = 15,
        /// Detail: the wait status, or `UNKNOWN_STATUS`.
        COMMAND_END = 16,
        /// A new cgroup matched an attach rule. Parts: its path. Detail: the rule's number.
        ADOPTED = 17,
        /// The session's cgroup was removed.
        REMOVED = 18,
        /// A socket of a family that the hooks do not see. Detail: the family.
        OTHER_FAMILY = 19,
        /// The kernel has a syscall that fence does not know. Detail: its number.
        UNKNOWN_SYSCALL = 20,
        /// A runtime has started a container's program.
        PAYLOAD = 21,
        /// The process is in a network namespace that has no resolver yet.
        UNSERVED = 22,
        /// Parts: a gateway's report, as text. Detail: the policy's generation.
        REQUEST = 23,
    }
}

pub const UNKNOWN_STATUS: u32 = u32::MAX;

flags! {
    RecordFlags(u16) {
        /// The programs killed the caller.
        KILLED = 1,
        /// A value was cut short.
        CUT = 2,
        /// A path could not be read or walked to its root.
        UNFINISHED = 4,
        /// The first part came from the kernel's own walk, and holds no link.
        RESOLVED = 8,
        /// The file has no path: a pipe, a socket, a memfd.
        ANONYMOUS = 16,
        /// The session must end.
        MUST_KILL = 32,
        /// The peer is the session's own socket.
        OWN = 64,
        /// The resolver opened the peer's address.
        NAMED = 128,
        /// Nothing listens at the peer's address.
        NOBODY = 256,
        /// A datagram socket was connected, which sends nothing.
        UNSENT = 512,
        /// A command's text is its program's arguments, each ended by a zero byte.
        ARGUMENTS = 1024,
        /// A path starts at a mount that has been detached, so it is not the file's whole name.
        DETACHED = 2048,
        /// The peer is a name server, and the session had no resolver to take the lookup.
        LOOKUP_UNSEEN = 4096,
        /// A socket listens without a `bind`.
        UNBOUND = 8192,
        /// The peer is the gateway's: a stream was turned there, and a datagram is refused.
        GATED = 16384,
    }
}

impl RecordFlags {
    /// The released name.
    #[doc(hidden)]
    pub const DOOMED: Self = Self::MUST_KILL;
}
