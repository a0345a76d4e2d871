//! The policy line that would allow what was refused.

use super::case::Question;
use crate::{Bound, BoundRule, builtin, escape, quoted};
use std::net::SocketAddr;

pub fn to_drop(rule: &BoundRule) -> Option<String> {
    (!builtin::is_reserved(&rule.id)).then(|| format!("drop = [{}]", quoted(&rule.id)))
}

pub fn to_allow(bound: &Bound, question: &Question) -> Option<String> {
    let (key, entry) = match *question {
        Question::Read(path) => ("read", path_entry(bound, path)),
        Question::Write(path) | Question::Rename(path) => ("write", path_entry(bound, path)),
        Question::Exec { program, .. } => ("exec", program_entry(bound, program)),
        Question::Connect(peer, Some(host)) => ("connect", format!("{host}:{}", peer.port())),
        Question::Connect(peer, None) => ("connect", address_entry(peer)),
        Question::Socket(name) => ("connect", format!("unix:{}", path_entry(bound, name))),
        Question::Lookup(name) => ("connect", name.trim_end_matches('.').to_owned()),
        Question::Listen(address) => ("listen", address_entry(address)),
        Question::Syscall(_) | Question::BuiltIn(_) => return None,
    };
    Some(format!("[allow] {key} = [{}]", quoted(&entry)))
}

/// The entry of a policy's list that names `path`, using `$WORKDIR` or `~` where it can.
pub fn path_entry(bound: &Bound, path: &[u8]) -> String {
    let anchors = [("$WORKDIR", &bound.workdir), ("~", &bound.home)];
    let anchored = anchors.into_iter().filter_map(|(variable, folder)| {
        let rest = path.strip_prefix(folder.as_bytes())?;
        matches!(rest, [] | [b'/', ..]).then_some((variable, rest))
    });
    let (variable, rest) = anchored.min_by_key(|(_, rest)| rest.len()).unwrap_or(("", path));
    let mut entry = variable.to_owned();
    for chunk in rest.utf8_chunks() {
        // A policy can hold neither a stray byte nor a zero, but `?` matches them.
        entry.push_str(&escape(chunk.valid()).replace('\0', "?"));
        entry.push_str(&"?".repeat(chunk.invalid().len()));
    }
    entry
}

/// The entry for a program: its path, kept from being split as an exec pattern is.
pub fn program_entry(bound: &Bound, program: &[u8]) -> String {
    let path = path_entry(bound, program);
    let splits = |c: char| c.is_whitespace() || matches!(c, '|' | '\'' | '"');
    path.chars().flat_map(|c| splits(c).then_some('\\').into_iter().chain([c])).collect()
}

pub fn address_entry(address: SocketAddr) -> String {
    let entry = SocketAddr::new(address.ip().to_canonical(), address.port()).to_string();
    entry.strip_suffix(":0").unwrap_or(&entry).to_owned()
}
