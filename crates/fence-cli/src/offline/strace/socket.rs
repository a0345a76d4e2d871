//! An IP socket of a traced process.

use std::cell::Cell;
use std::net::SocketAddr;

pub struct Socket {
    pub id: u64,
    pub is_datagram: bool,
    /// Its own address. At first that is any, with no port.
    pub local: Cell<SocketAddr>,
    pub peer: Cell<Option<SocketAddr>>,
    /// Its own address has had its verdict.
    pub is_judged: Cell<bool>,
    pub listens: Cell<bool>,
}
