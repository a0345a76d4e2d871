//! Patterns as one nondeterministic automaton, in which common beginnings are shared.

use crate::pattern::{ByteSet, Token};
use rustc_hash::{FxHashMap, FxHasher};
use std::hash::{Hash, Hasher};

/// What a match stands for. The caller gives labels their meaning.
pub type Label = u32;
pub type NodeId = u32;

/// Labels below this have a bit of their own in a [`Reach`]. The others share the remaining bits.
pub const FIRST_OWN_LABEL: Label = 16;

/// A set of labels that may seem to hold more than it does.
pub type Reach = u128;

pub const fn bit(label: Label) -> Reach {
    match label.checked_sub(FIRST_OWN_LABEL) {
        None => 1 << label,
        // A prime, so that evenly spaced labels still use every bit.
        Some(own) => 1 << (FIRST_OWN_LABEL + own % 109),
    }
}

/// Which inputs a pattern matches, given those that its tokens match.
#[derive(Clone, Copy, PartialEq)]
pub enum Extent {
    Exact,
    /// Also with anything after.
    Onward,
    /// Also with `/` and anything after.
    Tree,
}

#[derive(Clone, Copy, PartialEq, Hash)]
pub enum Step {
    Byte(u8),
    /// An index into the sets.
    OneOf(u32),
    /// From a node to itself, on anything but `/`.
    StayInName,
    /// From a node to itself, on anything.
    Stay,
    /// Taken without input. The kind tells apart the skips that leave one node.
    Skip(Skip),
    /// No edge: the node matches, and `to` is the label.
    Accept,
}

#[derive(Clone, Copy, PartialEq, Hash)]
pub enum Skip {
    Name,
    Anything,
    Folders,
    Other,
}

#[derive(Clone, Copy)]
pub struct Edge {
    pub step: Step,
    pub to: u32,
    next: u32,
}

#[derive(Clone, Copy, Default)]
pub struct Node {
    /// The labels that can still be matched from here.
    pub reach: Reach,
    /// The label that it matches whatever follows, if it does nothing else.
    pub sink_of: Option<Label>,
    /// It reads input or matches, rather than only skip to other nodes.
    pub is_active: bool,
    pub has_skips: bool,
    first_edge: u32,
}

pub struct Nfa {
    pub nodes: Vec<Node>,
    pub sets: Vec<ByteSet>,
    /// Linked lists, one for each node. Entry 0 ends a list.
    edges: Vec<Edge>,
    set_ids: FxHashMap<ByteSet, u32>,
    sinks: FxHashMap<Label, NodeId>,
    /// For a label with exceptions: their label, and the sink that stands for it once none of
    /// them can match any more.
    pub promotions: FxHashMap<Label, (Label, NodeId)>,
}

impl Nfa {
    pub const ROOT: NodeId = 0;

    pub fn new() -> Self {
        Self {
            nodes: vec![Node::default()],
            sets: Vec::new(),
            edges: vec![Edge { step: Step::Accept, to: 0, next: 0 }],
            set_ids: FxHashMap::default(),
            sinks: FxHashMap::default(),
            promotions: FxHashMap::default(),
        }
    }

    pub fn edges(&self, node: NodeId) -> impl Iterator<Item = Edge> {
        let mut next = self.nodes[node as usize].first_edge;
        std::iter::from_fn(move || {
            let edge = (next != 0).then(|| self.edges[next as usize])?;
            next = edge.next;
            Some(edge)
        })
    }

    /// Adds the pattern that is `literal` followed by `tokens`.
    pub fn add(&mut self, literal: &[u8], tokens: &[Token], extent: Extent, label: Label) {
        // A final wildcard is settled as soon as it is reached, which saves many states.
        let (tokens, extent) = match (tokens, extent) {
            ([start @ .., Token::Anything], _) | ([start @ .., Token::Name], Extent::Tree) => {
                (start, Extent::Onward)
            }
            whole => whole,
        };
        let reach = bit(label);
        let mut node = Self::ROOT;
        self.nodes[node as usize].reach |= reach;
        for &byte in literal {
            node = self.child(node, Step::Byte(byte), reach).0;
        }
        for token in tokens {
            node = self.follow(node, token, reach);
        }
        if extent != Extent::Onward {
            self.link_once(node, Step::Accept, label);
        }
        if extent == Extent::Tree {
            node = self.child(node, Step::Byte(b'/'), reach).0;
        }
        if extent != Extent::Exact {
            let sink = self.sink(label);
            self.link_once(node, Step::Skip(Skip::Other), sink);
        }
    }

    /// Says that `label` means the same as `plain` wherever `exception` does not match.
    pub fn promote(&mut self, label: Label, exception: Label, plain: Label) {
        let sink = self.sink(plain);
        self.promotions.insert(label, (exception, sink));
    }

    /// Makes one node of those that match the same. Otherwise each of many `dir/*.key` patterns
    /// would need its own copy of the states for all `**/name` patterns. Nothing is added after.
    pub fn share_endings(&mut self) {
        let mut same: Vec<NodeId> = (0..self.nodes.len() as NodeId).collect();
        let mut by_hash = FxHashMap::default();
        by_hash.reserve(self.nodes.len());
        // Every edge leads to its own node, a later one or a sink.
        for node in (0..self.nodes.len() as NodeId).rev() {
            let mut next = self.nodes[node as usize].first_edge;
            while next != 0 {
                let edge = &mut self.edges[next as usize];
                if edge.step != Step::Accept {
                    edge.to = same[edge.to as usize];
                }
                next = edge.next;
            }
            if self.nodes[node as usize].sink_of.is_none() {
                let mut hasher = FxHasher::default();
                self.meaning(node).for_each(|edge| edge.hash(&mut hasher));
                let known = *by_hash.entry(hasher.finish()).or_insert(node);
                if known != node && self.meaning(known).eq(self.meaning(node)) {
                    same[node as usize] = known;
                }
            }
        }
    }

    /// A node's edges, with no mention of the node itself.
    fn meaning(&self, node: NodeId) -> impl Iterator<Item = (Step, u32)> {
        self.edges(node).map(|edge| match edge.step {
            Step::Stay | Step::StayInName => (edge.step, 0),
            step => (step, edge.to),
        })
    }

    fn follow(&mut self, node: NodeId, token: &Token, reach: Reach) -> NodeId {
        let (skip, stay) = match token {
            Token::Byte(byte) => return self.child(node, Step::Byte(*byte), reach).0,
            Token::OneOf(set) => {
                let id = *self.set_ids.entry(*set).or_insert_with(|| {
                    self.sets.push(*set);
                    self.sets.len() as u32 - 1
                });
                return self.child(node, Step::OneOf(id), reach).0;
            }
            Token::Name => (Skip::Name, Step::StayInName),
            Token::Anything => (Skip::Anything, Step::Stay),
            Token::Folders => (Skip::Folders, Step::Stay),
        };
        let (looping, is_new) = self.child(node, Step::Skip(skip), reach);
        if is_new {
            self.link(looping, stay, looping);
        }
        if skip != Skip::Folders {
            return looping;
        }
        let (after, is_new) = self.child(looping, Step::Byte(b'/'), reach);
        if is_new {
            self.link(node, Step::Skip(Skip::Other), after);
        }
        after
    }

    fn child(&mut self, node: NodeId, step: Step, reach: Reach) -> (NodeId, bool) {
        let known = self.edges(node).find(|edge| edge.step == step).map(|edge| edge.to);
        let child = known.unwrap_or_else(|| {
            let child = self.push(Node::default());
            self.link(node, step, child);
            child
        });
        self.nodes[child as usize].reach |= reach;
        (child, known.is_none())
    }

    fn sink(&mut self, label: Label) -> NodeId {
        if let Some(&sink) = self.sinks.get(&label) {
            return sink;
        }
        let sink = self.push(Node { reach: bit(label), sink_of: Some(label), ..Node::default() });
        self.link(sink, Step::Stay, sink);
        self.link(sink, Step::Accept, label);
        self.sinks.insert(label, sink);
        sink
    }

    fn push(&mut self, node: Node) -> NodeId {
        self.nodes.push(node);
        self.nodes.len() as NodeId - 1
    }

    fn link_once(&mut self, node: NodeId, step: Step, to: u32) {
        if !self.edges(node).any(|edge| edge.step == step && edge.to == to) {
            self.link(node, step, to);
        }
    }

    fn link(&mut self, node: NodeId, step: Step, to: u32) {
        let node = &mut self.nodes[node as usize];
        let next = std::mem::replace(&mut node.first_edge, self.edges.len() as u32);
        self.edges.push(Edge { step, to, next });
        match step {
            Step::Skip(_) => node.has_skips = true,
            _ => node.is_active = true,
        }
    }
}
