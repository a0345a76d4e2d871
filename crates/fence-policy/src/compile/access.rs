//! The automata that give a match result: on paths, addresses and unix sockets.

use super::facts::{RuleLabels, label};
use super::nfa::{Extent, Label, Nfa};
use crate::pattern::{ByteSet, Glob, PathPattern, Peer, PeerPattern, Token};
use crate::{Action, Bound, BoundRule, builtin};
use rustc_hash::FxHashMap;
use std::hash::Hash;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

pub fn paths(bound: &Bound) -> Nfa {
    let mut nfa = Nfa::new();
    add_paths(&mut nfa, &bound.read, label::READ_ALLOWED);
    add_paths(&mut nfa, &bound.write, label::WRITE_ALLOWED);
    let open = builtin::OPEN_PATHS.iter().map(|&path| (path, label::WRITE_ALLOWED));
    let private = bound.private.iter().map(|folder| (folder.as_str(), label::PRIVATE));
    let real = bound.real_in_private().map(|path| (path, label::NOT_PRIVATE));
    for (path, label) in open.chain(private).chain(real) {
        nfa.add(path.as_bytes(), &[], Extent::Tree, label);
    }
    for folder in bound.above_allowed_folders() {
        nfa.add(folder, &[], Extent::Exact, label::ABOVE_ALLOWED_FOLDER);
    }
    let digit = Token::OneOf(ByteSet::range(b'0', b'9'));
    nfa.add(b"/proc/", &[digit], Extent::Onward, label::WRITE_ALLOWED);
    nfa.add(b"/dev", &[], Extent::Exact, label::READ_ALLOWED);

    let mut groups = Groups::default();
    for rule in &bound.denies {
        let group = groups.number(&rule.except_paths, rule.except_paths.is_empty());
        let labels = RuleLabels::new(&mut nfa, rule, bound.mode, group);
        add_paths(&mut nfa, &rule.read, labels.read);
        add_paths(&mut nfa, &rule.write, labels.write);
        add_paths(&mut nfa, &rule.except_paths, labels.except);
        for folder in rule.ancestors() {
            nfa.add(folder, &[], Extent::Exact, labels.rename);
        }
    }
    nfa
}

pub fn addresses(
    bound: &Bound,
    allowed: &[PeerPattern],
    denied: fn(&BoundRule) -> &[PeerPattern],
) -> Nfa {
    let mut nfa = Nfa::new();
    add_addresses(&mut nfa, allowed, label::READ_ALLOWED);
    let mut groups = Groups::default();
    for rule in bound.denies.iter().filter(|rule| !denied(rule).is_empty()) {
        let group = groups.number(&rule.except_peers, rule.except_peers.is_empty());
        let labels = RuleLabels::new(&mut nfa, rule, bound.mode, group);
        add_addresses(&mut nfa, denied(rule), labels.read);
        add_addresses(&mut nfa, &rule.except_peers, labels.except);
    }
    nfa
}

/// Where loopback is allowed, so is a bind to every address, but only this machine gets in.
pub fn listeners(bound: &Bound) -> Nfa {
    let mut nfa = addresses(bound, &bound.listen, |rule| &rule.listen);
    let widened = |pattern: &PeerPattern| {
        let has = |ip: IpAddr| pattern.matches_address((ip, pattern.port.unwrap_or(0)).into());
        let (v4, v6) = (has(Ipv4Addr::LOCALHOST.into()), has(Ipv6Addr::LOCALHOST.into()));
        let wide =
            [(v4, Ipv4Addr::UNSPECIFIED.to_ipv6_mapped()), (v4 || v6, Ipv6Addr::UNSPECIFIED)];
        let port = pattern.port;
        let wide = wide.into_iter().filter(|it| it.0);
        wide.map(move |(_, address)| PeerPattern { peer: Peer::Range { address, bits: 128 }, port })
    };
    add_addresses(&mut nfa, &Vec::from_iter(bound.listen.iter().flat_map(widened)), label::PRIVATE);
    let refusing = bound.denies.iter().filter(|rule| rule.action != Action::Flag);
    let denied = refusing.flat_map(|rule| &rule.listen).flat_map(widened);
    add_addresses(&mut nfa, &Vec::from_iter(denied), label::NOT_PRIVATE);
    nfa
}

pub fn sockets(bound: &Bound) -> Nfa {
    let mut nfa = Nfa::new();
    if bound.any_unix {
        nfa.add(b"", &[], Extent::Onward, label::READ_ALLOWED);
    }
    add_sockets(&mut nfa, &bound.unix, &bound.abstract_names, label::READ_ALLOWED);
    let mut groups = Groups::default();
    for rule in &bound.denies {
        let (paths, names) = (&rule.except_unix, &rule.except_abstract);
        let group = groups.number((paths, names), paths.is_empty() && names.is_empty());
        let labels = RuleLabels::new(&mut nfa, rule, bound.mode, group);
        add_sockets(&mut nfa, &rule.unix, &rule.abstract_names, labels.read);
        add_sockets(&mut nfa, paths, names, labels.except);
    }
    nfa
}

/// Numbers the distinct lists of exceptions.
struct Groups<T>(FxHashMap<T, usize>);

impl<T> Default for Groups<T> {
    fn default() -> Self {
        Self(FxHashMap::default())
    }
}

impl<T: Hash + Eq> Groups<T> {
    fn number(&mut self, exceptions: T, is_empty: bool) -> Option<usize> {
        let next = self.0.len();
        (!is_empty).then(|| *self.0.entry(exceptions).or_insert(next))
    }
}

pub fn add_path(nfa: &mut Nfa, pattern: &PathPattern, label: Label) {
    match pattern.glob() {
        None => nfa.add(pattern.stem(), &[], Extent::Tree, label),
        Some(glob) => nfa.add(&[pattern.stem(), b"/"].concat(), glob.tokens(), Extent::Tree, label),
    }
}

fn add_paths(nfa: &mut Nfa, patterns: &[PathPattern], label: Label) {
    patterns.iter().for_each(|pattern| add_path(nfa, pattern, label));
}

fn add_sockets(nfa: &mut Nfa, paths: &[PathPattern], names: &[Glob], label: Label) {
    add_paths(nfa, paths, label);
    names.iter().for_each(|name| nfa.add(b"", name.tokens(), Extent::Exact, label));
}

fn add_addresses(nfa: &mut Nfa, patterns: &[PeerPattern], label: Label) {
    for pattern in patterns {
        let (octets, bits) = match pattern.peer {
            Peer::Any => ([0; 16], 0),
            Peer::Range { address, bits } => (address.octets(), usize::from(bits).min(128)),
            Peer::Host(_) | Peer::Below(_) => continue,
        };
        let (whole, rest) = octets.split_at(bits / 8);
        let mut tokens = Vec::new();
        if bits % 8 != 0 {
            let free = u8::MAX >> (bits % 8);
            tokens.push(Token::OneOf(ByteSet::range(rest[0] & !free, rest[0] | free)));
        }
        if let Some(port) = pattern.port {
            tokens.resize(rest.len(), Token::OneOf(ByteSet::ALL));
            tokens.extend(port.to_be_bytes().map(Token::Byte));
        }
        nfa.add(whole, &tokens, Extent::Onward, label);
    }
}
