//! Laying states and lists out in the one array of cells that the kernel reads.

use super::dfa::Dfa;
use anyhow::{Result, ensure};
use fence_common::automaton::{MAX_CELLS, OTHERWISE, SETTLED, VALUE, pack};
use fence_common::command::{MAX_LIST, Term};

/// How far back from the last state the search for a free place starts.
const LOOK_BACK: usize = 16;
const STATE_SPAN: usize = VALUE as usize + 1;

pub struct TableBuilder {
    cells: Vec<u32>,
}

impl TableBuilder {
    pub fn new() -> Self {
        Self { cells: vec![0] }
    }

    pub fn finish(self) -> Vec<u32> {
        self.cells
    }

    /// Adds a list of terms and returns its index, which is 0 for an empty one.
    pub fn add_list(&mut self, terms: &[Term]) -> Result<u32> {
        if terms.is_empty() {
            return Ok(0);
        }
        ensure!(terms.len() < MAX_LIST as usize, "one program has more than {MAX_LIST} terms");
        let start = self.cells.len() as u32;
        self.cells.extend(terms.iter().chain(&[Term::End]).map(|term| term.pack()));
        self.check_size()?;
        Ok(start)
    }

    /// Adds an automaton and returns its first state.
    pub fn add(&mut self, dfa: &Dfa) -> Result<u32> {
        // The states stay clear of all that is there, since a list's end looks like a free cell.
        let mut search_from = self.cells.len();
        let mut placed = Vec::with_capacity(dfa.states.len());
        for state in &dfa.states {
            let bytes = dfa.edges[state.edges.clone()].iter().map(|&(byte, _)| u32::from(byte));
            let symbols = [OTHERWISE, VALUE].into_iter().chain(bytes);
            let is_free = |at: usize| self.cells.get(at).is_none_or(|&cell| cell == 0);
            let mut base = search_from;
            while !symbols.clone().all(|symbol| is_free(base + symbol as usize)) {
                base += 1;
            }
            search_from = search_from.max(base.saturating_sub(LOOK_BACK));
            self.cells.resize(self.cells.len().max(base + STATE_SPAN), 0);
            self.check_size()?;
            symbols.for_each(|symbol| self.cells[base + symbol as usize] = pack(symbol, 0));
            placed.push(base as u32 | if state.is_settled { SETTLED } else { 0 });
        }
        for (state, base) in dfa.states.iter().zip(&placed) {
            let mut set = |symbol: u32, payload: u32| {
                self.cells[((base & !SETTLED) + symbol) as usize] = pack(symbol, payload);
            };
            set(OTHERWISE, placed[state.otherwise as usize]);
            set(VALUE, state.value);
            for &(byte, to) in &dfa.edges[state.edges.clone()] {
                set(byte.into(), placed[to as usize]);
            }
        }
        Ok(placed[0])
    }

    fn check_size(&self) -> Result<()> {
        let fits = self.cells.len() <= MAX_CELLS as usize;
        ensure!(fits, "they need more than {MAX_CELLS} cells; use fewer or shorter patterns");
        Ok(())
    }
}
