//! What a supervisor tells the programs, by a `prctl` option that the kernel itself rejects.
//!
//! Going through the kernel puts a supervisor's messages in the same ring as the agent's acts: in
//! order, and kept while the daemon is away. Only the supervisor's cgroup is listened to.

use crate::automaton::Endpoint;
use crate::maps::{Effect, Name};
use bytemuck::{Pod, Zeroable};

/// `prctl(PRCTL_MESSAGE, &message, session_key)`. Spells "FENC".
pub const PRCTL_MESSAGE: u32 = 0x4645_4e43;

/// Where a session sends its name lookups. The hooks turn port 53 into its resolver's.
pub const RESOLVER_ADDRESS: [u8; 4] = [127, 70, 69, 78];

/// However long its answer says that it lasts, a lookup's grant ends after this.
pub const MAX_GRANT_SECONDS: u32 = 7 * 24 * 3600;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct SupervisorMessage {
    pub topic: Topic,
    /// For a call, its number. For a lookup, the asker's port. For a grant, its seconds.
    pub number: u32,
    /// For a lookup, the error that it stands for, or 0. For a line or a spawn, the pid on the host of
    /// the shell or the spawner.
    pub errno: u32,
    /// For a lookup, it holds the generation of the policy that decided it.
    pub effect: Effect,
    /// For a grant; port 0 is every port.
    pub peer: Endpoint,
    /// For a grant, or to forget one, the start of its key's padding.
    pub padding: [u8; 2],
    /// A host's, or for a call what its first process is called until it runs a program.
    pub name: Name,
}

codes! {
    Topic(u32) {
        /// The caller's next child is an agent, whose shell commands are counted one by one.
        AGENT = 1,
        /// The caller's next child is one tool call.
        TOOL_CALL = 2,
        /// The session looked up a name.
        LOOKUP = 3,
        /// An address belongs to a name.
        GRANT = 4,
        /// A grant has ended, or must make room for another.
        FORGET = 5,
        /// The caller's next child is a lasting shell, which is no command itself.
        SHELL = 6,
        /// The caller's next child stands for a line, whose call and command a lasting shell takes on.
        LINE = 7,
        /// A spawner's next child is one tool call.
        SPAWN = 8,
        /// From a gateway: it has taken the connection from `peer`, whose port is `number`.
        ACCEPTED = 9,
        /// From a gateway: a request of the process `number`. The name has the length of a text, and
        /// starts with its address. The padding is not 0 for a refusal.
        REQUEST = 10,
    }
}
