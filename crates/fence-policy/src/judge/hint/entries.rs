//! Spelling a path, a command or an address as an entry of a policy.

use crate::{Bound, escape};
use std::net::SocketAddr;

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

/// The entry for one command line. `None` if that would be too long to read.
pub fn command_entry(bound: &Bound, program: &[u8], arguments: &[Vec<u8>]) -> Option<String> {
    const MAX_BYTES: usize = 400;
    let mut entry = program_entry(bound, program);
    for argument in arguments.iter().filter(|it| !it.is_empty()) {
        entry.push(' ');
        for character in str::from_utf8(argument).ok()?.chars() {
            let is_plain = character.is_ascii_alphanumeric() || "-_=+.,:/@%".contains(character);
            entry.extend((!is_plain).then_some('\\').into_iter().chain([character]));
        }
    }
    (entry.len() <= MAX_BYTES && program.starts_with(b"/")).then_some(entry)
}

pub fn address_entry(address: SocketAddr) -> String {
    let entry = SocketAddr::new(address.ip().to_canonical(), address.port()).to_string();
    entry.strip_suffix(":0").unwrap_or(&entry).to_owned()
}
