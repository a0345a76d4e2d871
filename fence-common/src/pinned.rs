//! The maps that pass from one daemon to the next. `tests/layout.rs` holds their types to the
//! released layout.

use crate::amended::Amended;
use crate::attached::{Attachment, Mark, Network, Resolver};
use crate::gateway::{Gate, OriginKey};
use crate::maps::{Control, Grant, GrantKey, Overflows, Page, Process, SessionRules, Shell};
use crate::sockets::{Attempt, Connection, SocketState};

pub struct PinnedMap {
    pub name: &'static str,
    pub key_bytes: usize,
    pub value_bytes: usize,
}

const fn map<Key, Value>(name: &'static str) -> PinnedMap {
    PinnedMap { name, key_bytes: size_of::<Key>(), value_bytes: size_of::<Value>() }
}

pub const PINNED_MAPS: [PinnedMap; 24] = [
    map::<(), ()>("URGENT"),
    map::<(), ()>("BULK"),
    map::<u32, Control>("CONTROL"),
    map::<u32, [u32; 2]>("CELLS"),
    map::<u64, SessionRules>("SESSIONS"),
    map::<u32, Process>("PROCESSES"),
    map::<u32, Shell>("SHELLS"),
    map::<u32, Attempt>("PENDING"),
    map::<u32, u32>("HANDLED"),
    map::<GrantKey, Grant>("GRANTS"),
    map::<[u64; 2], u32>("ASKERS"),
    map::<i32, SocketState>("SOCKETS"),
    map::<GrantKey, Grant>("HOSTS"),
    map::<u32, Page>("PAGES"),
    map::<u64, Overflows>("OVERFLOWS"),
    map::<u64, Attachment>("ATTACHMENTS"),
    map::<Network, Resolver>("RESOLVERS"),
    map::<u32, Network>("WAITERS"),
    map::<u32, Mark>("MARKS"),
    map::<u32, u32>("DAEMON"),
    map::<u64, Amended>("AMENDED"),
    map::<i32, Connection>("CONNECTIONS"),
    map::<u64, Gate>("GATES"),
    map::<OriginKey, Connection>("ORIGINS"),
];
