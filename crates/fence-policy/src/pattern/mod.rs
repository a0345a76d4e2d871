//! The entries of a policy's lists: how each kind is written, and what it matches.

mod command;
mod glob;
mod http;
mod path;
mod peer;

pub use command::{CommandPattern, Program, Word, WrittenCommand, WrittenExcuse, WrittenProgram};
pub use glob::{ByteSet, Glob, Token, escape};
pub use http::{HttpPattern, gated_hosts};
pub use path::{Anchors, PathPattern, WrittenPath, XDG_FOLDERS};
pub use peer::{Peer, PeerPattern, WrittenPeer, parse_peer};
