//! The automata that a grant or a revoke can change. Those on commands stay the session's own.

use super::facts::{RuleLabels, label};
use super::nfa::{Extent, Label, Nfa};
use super::table::TableBuilder;
use super::{Compiled, Facts, access, add_automaton};
use crate::pattern::{ByteSet, Token};
use crate::{Amendment, Bound, Peer, PeerPattern};
use anyhow::Result;
use fence_common::amended::{STAGE_CELLS, Stage};
use fence_common::maps::SessionFlags;
use std::sync::Arc;

#[derive(Debug)]
pub struct AmendedTable {
    pub cells: Vec<u32>,
    /// `None` if no change has a path.
    pub paths: Option<u32>,
    pub connect: u32,
    pub listen: u32,
    pub unix: u32,
    pub names: u32,
}

impl Compiled {
    /// For a policy that is not amended itself.
    pub fn amended(&self, changes: &[Arc<Amendment>]) -> Result<Self> {
        let bound = self.bound.amended(changes.iter().map(|it| &**it));
        let mut table = TableBuilder::new();
        let mut add = |what, nfa, result| add_automaton(&mut table, what, nfa, result, bound.mode);
        let has_paths = changes.iter().any(|it| it.patterns.has_paths());
        let paths = has_paths.then(|| add("path", access::paths(&bound), Facts::path_result));
        let connect = access::addresses(&bound, &bound.connect, |rule| &rule.connect);
        let amended = AmendedTable {
            paths: paths.transpose()?,
            connect: add("connect", connect, Facts::peer_result)?,
            listen: add("listen", access::listeners(&bound), Facts::peer_result)?,
            unix: add("socket", access::sockets(&bound), Facts::peer_result)?,
            names: add("host", names(&bound), Facts::peer_result)?,
            cells: table.finish(),
        };
        Ok(Self { bound, table: self.table.clone(), roots: self.roots, amended: Some(amended) })
    }

    /// The cells that the kernel gets for amended policies, each with its generation and its end.
    pub fn staged(stages: &[(&Self, u32, u64)]) -> Vec<u32> {
        let mut cells = vec![0; 1 + stages.len() * STAGE_CELLS as usize];
        for (place, &(policy, generation, until)) in stages.iter().enumerate() {
            let Some(own) = &policy.amended else { continue };
            let start = 1 + place * STAGE_CELLS as usize;
            let mut flags = SessionFlags::NONE;
            flags.set(SessionFlags::REACHES_SELF, policy.bound.connect_self);
            flags.set(SessionFlags::NAMES_HOSTS, policy.bound.names_hosts());
            let stage = Stage {
                until: [until as u32, (until >> 32) as u32],
                table: (cells.len() - start) as u32,
                paths: own.paths.unwrap_or(0),
                connect: own.connect,
                listen: own.listen,
                unix: own.unix,
                names: own.names,
                generation,
                flags,
            };
            cells[start..][..STAGE_CELLS as usize].copy_from_slice(bytemuck::cast_slice(&[stage]));
            cells.extend(&own.cells);
        }
        cells
    }
}

/// What [`crate::HostRules`] says of each port of each name.
fn names(bound: &Bound) -> Nfa {
    let mut nfa = Nfa::new();
    add_names(&mut nfa, bound.connect.iter(), label::READ_ALLOWED);
    let with_names = bound.denies.iter().filter(|rule| rule.has_hosts());
    for (place, rule) in with_names.enumerate() {
        let group = (!rule.except_peers.is_empty()).then_some(place);
        let labels = RuleLabels::new(&mut nfa, rule, bound.mode, group);
        add_names(&mut nfa, rule.connect.iter().filter(|it| it.is_name()), labels.read);
        add_names(&mut nfa, rule.except_peers.iter(), labels.except);
    }
    nfa
}

fn add_names<'a>(nfa: &mut Nfa, patterns: impl Iterator<Item = &'a PeerPattern>, label: Label) {
    for pattern in patterns {
        let (name, extent) = match &pattern.peer {
            Peer::Any => (String::new(), Extent::Onward),
            Peer::Host(name) => (name.clone(), Extent::Exact),
            Peer::Below(domain) => (format!(".{domain}"), Extent::Onward),
            Peer::Range { .. } => continue,
        };
        let port = pattern.port.map(|port| port.to_be_bytes().map(Token::Byte));
        let port = port.unwrap_or([Token::OneOf(ByteSet::ALL); 2]);
        let tokens = Vec::from_iter(port.into_iter().chain(name.bytes().rev().map(Token::Byte)));
        nfa.add(b"", &tokens, extent, label);
    }
}
