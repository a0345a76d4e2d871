//! The subset construction: from an [`Nfa`] to states with one edge for each byte.

use super::nfa::{Edge, FIRST_OWN_LABEL, Label, Nfa, NodeId, Reach, Step, bit};
use crate::pattern::ByteSet;
use anyhow::{Result, ensure};
use rustc_hash::FxHashMap;
use std::ops::Range;
use std::rc::Rc;

const MAX_STATES: usize = 400_000;
/// Bounds time and memory where there are few states, but each follows very many patterns.
const MAX_WORK: usize = 200_000_000;

pub struct State {
    /// Its part of [`Dfa::edges`].
    pub edges: Range<usize>,
    pub otherwise: u32,
    pub value: u32,
    pub is_settled: bool,
}

/// State 0 is the start.
#[derive(Default)]
pub struct Dfa {
    pub states: Vec<State>,
    pub edges: Vec<(u8, u32)>,
}

/// `moot` gives the labels that no longer matter once the given ones are certain. `value` turns
/// the sorted labels that a state matches into its result.
pub fn determinise(
    mut nfa: Nfa,
    moot: fn(Reach) -> Reach,
    mut value: impl FnMut(&[Label]) -> Result<u32>,
) -> Result<Dfa> {
    nfa.share_endings();
    let nfa = &nfa;
    let mut subsets = Subsets { nfa, moot, all: Vec::new(), ids: FxHashMap::default() };
    subsets.ids.reserve(nfa.nodes.len());
    let mut dfa = Dfa::default();
    let (mut edges, mut labels, mut next) = (Vec::new(), Vec::new(), vec![Nfa::ROOT]);
    subsets.intern(&mut next);
    let mut work = 0;
    while let Some(nodes) = subsets.all.get(dfa.states.len()).cloned() {
        ensure!(
            subsets.all.len() <= MAX_STATES && work <= MAX_WORK,
            "they need more than {MAX_STATES} states or too long to build; use fewer patterns \
             with several wildcards, and fewer rules with a `**/` exception"
        );
        edges.clear();
        labels.clear();
        for edge in nodes.iter().flat_map(|&node| nfa.edges(node)) {
            match edge.step {
                Step::Accept => labels.push(edge.to),
                Step::Skip(_) => {}
                _ => edges.push(edge),
            }
        }
        let mut target = |byte: Option<u8>| {
            work += edges.len();
            next.clear();
            next.extend(edges.iter().filter(|edge| takes(nfa, edge, byte)).map(|edge| edge.to));
            subsets.intern(&mut next)
        };
        let otherwise = target(None);
        let first_edge = dfa.edges.len();
        let mut special = special_bytes(nfa, &edges);
        while let Some(byte) = special.pop() {
            let to = target(Some(byte));
            if to != otherwise {
                dfa.edges.push((byte, to));
            }
        }
        labels.sort_unstable();
        labels.dedup();
        dfa.states.push(State {
            edges: first_edge..dfa.edges.len(),
            otherwise,
            value: value(&labels)?,
            is_settled: nodes.iter().all(|&node| nfa.nodes[node as usize].sink_of.is_some()),
        });
    }
    Ok(dfa)
}

/// The bytes that some edge treats unlike most others.
fn special_bytes(nfa: &Nfa, edges: &[Edge]) -> ByteSet {
    let mut special = ByteSet::default();
    for edge in edges {
        match edge.step {
            Step::Byte(byte) => special.insert(byte),
            Step::StayInName => special.insert(b'/'),
            Step::OneOf(set) => {
                let set = nfa.sets[set as usize];
                special = special.union(if set.has_most() { set.complement() } else { set });
            }
            _ => {}
        }
    }
    special
}

/// `None` stands for any byte that is not special.
fn takes(nfa: &Nfa, edge: &Edge, byte: Option<u8>) -> bool {
    match (edge.step, byte) {
        (Step::Byte(own), _) => byte == Some(own),
        (Step::OneOf(set), Some(byte)) => nfa.sets[set as usize].contains(byte),
        (Step::OneOf(set), None) => nfa.sets[set as usize].has_most(),
        (Step::StayInName, _) => byte != Some(b'/'),
        (step, _) => step == Step::Stay,
    }
}

struct Subsets<'a> {
    nfa: &'a Nfa,
    moot: fn(Reach) -> Reach,
    all: Vec<Rc<[NodeId]>>,
    ids: FxHashMap<Rc<[NodeId]>, u32>,
}

impl Subsets<'_> {
    fn intern(&mut self, nodes: &mut Vec<NodeId>) -> u32 {
        self.follow_skips(nodes);
        self.prune(nodes);
        nodes.sort_unstable();
        nodes.dedup();
        if let Some(&id) = self.ids.get(nodes.as_slice()) {
            return id;
        }
        let (subset, id) = (Rc::<[NodeId]>::from(nodes.as_slice()), self.all.len() as u32);
        self.all.push(subset.clone());
        self.ids.insert(subset, id);
        id
    }

    fn follow_skips(&self, nodes: &mut Vec<NodeId>) {
        let mut done = 0;
        while let Some(&node) = nodes.get(done) {
            done += 1;
            if !self.nfa.nodes[node as usize].has_skips {
                continue;
            }
            for edge in self.nfa.edges(node) {
                if matches!(edge.step, Step::Skip(_)) && !nodes.contains(&edge.to) {
                    nodes.push(edge.to);
                }
            }
        }
    }

    /// Leaves out whatever cannot change the result. Without this, each `**/name` pattern could
    /// double the number of states.
    fn prune(&self, nodes: &mut Vec<NodeId>) {
        let node = |id: NodeId| &self.nfa.nodes[id as usize];
        nodes.retain(|&id| node(id).is_active);
        let reach = nodes.iter().fold(0, |reach, &id| reach | node(id).reach);
        let mut certain = 0;
        for id in nodes.iter_mut() {
            if let Some(label @ FIRST_OWN_LABEL..) = node(*id).sink_of
                && let Some(&(exception, plain)) = self.nfa.promotions.get(&label)
                && reach & bit(exception) == 0
            {
                *id = plain;
            }
            if let Some(label @ ..FIRST_OWN_LABEL) = node(*id).sink_of {
                certain |= bit(label);
            }
        }
        let moot = (self.moot)(certain);
        nodes.retain(|&id| {
            let known = if node(id).sink_of.is_some() { moot } else { moot | certain };
            node(id).reach & !known != 0
        });
    }
}
