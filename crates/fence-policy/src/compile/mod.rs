//! Compiling a bound policy to the table of `fence_common::automaton`.

mod access;
mod amended;
mod commands;
mod dfa;
mod facts;
mod nfa;
mod table;

pub use facts::Facts;

use super::Bound;
use amended::AmendedTable;
use anyhow::{Context, Result};
use fence_common::automaton::{self, Endpoint, MatchResult, Roots};
use fence_common::command::{self, Finding};
use fence_model::Mode;
use nfa::Nfa;
use std::net::SocketAddr;
use std::sync::Arc;
use table::TableBuilder;

/// A table and its root, which allow reading just the paths that `glob` matches.
pub fn matcher(glob: &str) -> Result<(Vec<u32>, u32)> {
    matcher_except(glob, &[])
}

/// As [`matcher`], but for the trees that `exceptions` match.
pub fn matcher_except(glob: &str, exceptions: &[&str]) -> Result<(Vec<u32>, u32)> {
    let (mut nfa, mut table) = (Nfa::new(), TableBuilder::new());
    let glob = super::pattern::Glob::path(glob)?;
    nfa.add(b"", glob.tokens(), nfa::Extent::Exact, facts::label::READ_ALLOWED);
    for exception in exceptions {
        let exception = super::pattern::Glob::path(exception)?;
        nfa.add(b"", exception.tokens(), nfa::Extent::Tree, facts::label::READ_STOPPED);
    }
    let value = |labels: &[u32]| Ok(Facts::of(labels).path_result(Mode::Enforce).0);
    let root = table.add(&dfa::determinise(nfa, facts::moot, value)?)?;
    Ok((table.finish(), root))
}

#[derive(Debug)]
pub struct Compiled {
    bound: Bound,
    table: Arc<[u32]>,
    roots: Roots,
    /// Its automata stand in for those of `table`.
    amended: Option<AmendedTable>,
}

fn too_large(what: &str) -> String {
    format!("cannot compile the policy's {what} patterns")
}

fn add_automaton(
    table: &mut TableBuilder,
    what: &str,
    nfa: Nfa,
    result: fn(Facts, Mode) -> MatchResult,
    mode: Mode,
) -> Result<u32> {
    let value = |labels: &[u32]| Ok(result(Facts::of(labels), mode).0);
    let dfa = dfa::determinise(nfa, facts::moot, value);
    dfa.and_then(|dfa| table.add(&dfa)).with_context(|| too_large(what))
}

impl Compiled {
    pub fn new(bound: Bound) -> Result<Self> {
        let mut table = TableBuilder::new();
        let mut add = |what, nfa, result| add_automaton(&mut table, what, nfa, result, bound.mode);
        let connect = access::addresses(&bound, &bound.connect, |rule| &rule.connect);
        let listen = access::listeners(&bound);
        let paths = add("path", access::paths(&bound), Facts::path_result)?;
        let connect = add("connect", connect, Facts::peer_result)?;
        let listen = add("listen", listen, Facts::peer_result)?;
        let unix = add("socket", access::sockets(&bound), Facts::peer_result)?;
        let (programs, words) =
            commands::compile(&bound, &mut table).with_context(|| too_large("exec"))?;
        let roots = Roots { paths, connect, listen, unix, programs, words };
        Ok(Self { bound, table: table.finish().into(), roots, amended: None })
    }

    pub fn bound(&self) -> &Bound {
        &self.bound
    }

    pub fn dfa_table(&self) -> &[u32] {
        &self.table
    }

    pub fn roots(&self) -> Roots {
        self.roots
    }

    /// `path` is absolute and resolved.
    pub fn match_path(&self, path: &[u8]) -> MatchResult {
        self.run(self.roots.paths, |it| it.paths, path)
    }

    /// `name` is a resolved path, or `@` and an abstract name.
    pub fn match_unix(&self, name: &[u8]) -> MatchResult {
        self.run(self.roots.unix, |it| Some(it.unix), name)
    }

    pub fn match_connect(&self, peer: SocketAddr) -> MatchResult {
        self.run(
            self.roots.connect,
            |it| Some(it.connect),
            bytemuck::bytes_of(&Endpoint::from(peer)),
        )
    }

    pub fn match_listen(&self, address: SocketAddr) -> MatchResult {
        self.run(
            self.roots.listen,
            |it| Some(it.listen),
            bytemuck::bytes_of(&Endpoint::from(address)),
        )
    }

    /// What the kernel would find. `arguments` leaves out the program's name.
    pub fn finding(&self, program: &[u8], invoked: &[u8], arguments: &[Vec<u8>]) -> Finding {
        let arguments = arguments.iter().map(Vec::as_slice);
        command::find(&self.table[..], &self.roots, program, invoked, arguments)
    }

    /// For an amended policy: what the kernel makes of a port of a host that was looked up.
    pub fn match_name(&self, name: &str, port: u16) -> Option<MatchResult> {
        let input = Vec::from_iter(port.to_be_bytes().into_iter().chain(name.bytes().rev()));
        self.amended.as_ref().map(|_| self.run(0, |it| Some(it.names), &input))
    }

    fn run(
        &self,
        own: u32,
        amended: fn(&AmendedTable) -> Option<u32>,
        input: &[u8],
    ) -> MatchResult {
        let amended = self.amended.as_ref().and_then(|it| Some((&it.cells[..], amended(it)?)));
        let (table, root) = amended.unwrap_or((&self.table, own));
        MatchResult(automaton::value(table, automaton::run(table, root, input)))
    }
}
