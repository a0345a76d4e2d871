//! Host names, from the DNS messages that a log shows.

use hickory_proto::op::Message;
use rustc_hash::FxHashMap;
use std::net::IpAddr;
use std::rc::Rc;

pub const PORT: u16 = 53;
const HEADER_BYTES: usize = 12;
const MAX_ADDRESSES: usize = 65_536;

#[derive(Debug, PartialEq)]
pub enum Query {
    Name(String),
    /// The log ends the message within the name.
    Cut,
}

/// Reads by hand, since strace prints 32 bytes by default and the name is often among them.
pub fn query(message: &[u8]) -> Option<Query> {
    let (header, mut rest) = message.split_at_checked(HEADER_BYTES)?;
    let is_one_question = header[2] & 0xf8 == 0 && header[4..8] == [0, 1, 0, 0];
    let mut labels = Vec::new();
    loop {
        let label =
            rest.split_first().and_then(|(&length, rest)| rest.split_at_checked(length.into()));
        match label {
            _ if !is_one_question => return None,
            None => return Some(Query::Cut),
            Some(([], _)) => return Some(Query::Name(labels.join("."))),
            Some((label, after)) => {
                labels.push(label.to_ascii_lowercase().escape_ascii().to_string());
                rest = after;
            }
        }
    }
}

#[derive(Default)]
pub struct Hosts {
    by_address: FxHashMap<IpAddr, Rc<str>>,
    /// The last lookup that was recorded, and the process that made it.
    last: Option<(u32, String)>,
}

impl Hosts {
    pub fn name_of(&self, address: IpAddr) -> Option<Rc<str>> {
        self.by_address.get(&address).cloned()
    }

    /// A name's A, AAAA and search-suffix queries are one lookup.
    pub fn is_new_lookup(&mut self, pid: u32, name: &str, is_violation: bool) -> bool {
        let repeats = |(asker, last): &(u32, String)| match name.strip_prefix(last.as_str()) {
            Some(suffix) => *asker == pid && (suffix.is_empty() || suffix.starts_with('.')),
            None => false,
        };
        if self.last.as_ref().is_some_and(repeats) {
            return false;
        }
        // A longer name must not pass for a repeat of an allowed one.
        self.last = is_violation.then(|| (pid, name.to_owned()));
        true
    }

    pub fn learn(&mut self, answer: &[u8]) {
        let Ok(message) = Message::from_vec(answer) else { return };
        let Some(question) = message.queries.first() else { return };
        let name = question.name().to_ascii().to_ascii_lowercase();
        let name: Rc<str> = name.trim_end_matches('.').into();
        if self.by_address.len() >= MAX_ADDRESSES {
            self.by_address.clear();
        }
        for address in message.answers.iter().filter_map(|record| record.data.ip_addr()) {
            self.by_address.insert(address.to_canonical(), name.clone());
        }
    }
}
