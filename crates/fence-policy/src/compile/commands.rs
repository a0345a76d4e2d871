//! The two automata behind exec patterns: one reads a program's path, the other an argument.

use super::access::add_path;
use super::dfa::determinise;
use super::nfa::{Extent, FIRST_OWN_LABEL, Label, Nfa};
use super::table::TableBuilder;
use crate::Bound;
use crate::pattern::{CommandPattern, Glob, Program, Token, Word};
use anyhow::{Result, ensure};
use fence_common::command::{FIRST_WORD, MAX_WORDS, NO_RANK, Term};
use rustc_hash::FxHashMap;

/// Adds both automata to `table`, and returns the first state for programs and for words.
pub fn compile(bound: &Bound, table: &mut TableBuilder) -> Result<(u32, u32)> {
    ensure!(bound.denies.len() < NO_RANK as usize, "there are more than {NO_RANK} deny rules");
    let mut patterns = Patterns {
        programs: Nfa::new(),
        program_terms: Vec::new(),
        words: Nfa::new(),
        word_ids: FxHashMap::default(),
    };
    patterns.add(&bound.exec, Term::Allow)?;
    for (rank, rule) in (0..).zip(&bound.denies) {
        patterns.add(&rule.except_exec, Term::Except { rank })?;
        patterns.add(&rule.exec, Term::Deny { rank, stops: rule.stops(bound.mode) })?;
    }
    // Labels were given out in order, so each rule's exceptions come just before its denials.
    let program_terms = |label: Label| &patterns.program_terms[(label - FIRST_OWN_LABEL) as usize];
    let programs = add_automaton(table, patterns.programs, |labels| {
        labels.iter().flat_map(|&label| program_terms(label)).copied().collect()
    })?;
    let words = add_automaton(table, patterns.words, |labels| {
        labels.iter().map(|&word| Term::Word(word)).collect()
    })?;
    Ok((programs, words))
}

fn add_automaton(
    table: &mut TableBuilder,
    nfa: Nfa,
    list: impl Fn(&[Label]) -> Vec<Term>,
) -> Result<u32> {
    let mut lists: FxHashMap<Vec<Label>, u32> = FxHashMap::default();
    let value = |labels: &[Label]| {
        if let Some(&index) = lists.get(labels) {
            return Ok(index);
        }
        let index = table.add_list(&list(labels))?;
        lists.insert(labels.to_vec(), index);
        Ok(index)
    };
    let dfa = determinise(nfa, |_| 0, value)?;
    table.add(&dfa)
}

struct Patterns<'a> {
    programs: Nfa,
    /// For each label of `programs`, from the first.
    program_terms: Vec<Vec<Term>>,
    /// Its labels are the words' numbers.
    words: Nfa,
    word_ids: FxHashMap<&'a Glob, u32>,
}

impl<'a> Patterns<'a> {
    fn add(&mut self, patterns: &'a [CommandPattern], outcome: Term) -> Result<()> {
        for pattern in patterns {
            let label = FIRST_OWN_LABEL + self.program_terms.len() as Label;
            pattern.programs.iter().for_each(|program| self.add_program(program, label));
            let mut runs = vec![Vec::new()];
            for either in &pattern.words {
                let mut longer = Vec::new();
                for word in either {
                    let terms = self.terms(word)?;
                    longer.extend(runs.iter().map(|run| [run.as_slice(), &terms].concat()));
                }
                runs = longer;
            }
            let terms = runs.into_iter().flat_map(|run| run.into_iter().chain([outcome]));
            self.program_terms.push(terms.collect());
        }
        Ok(())
    }

    fn add_program(&mut self, program: &Program, label: Label) {
        match program {
            Program::Path(pattern) => add_path(&mut self.programs, pattern, label),
            Program::Name(name) if name.tokens() == [Token::Name] => {
                self.programs.add(b"", &[], Extent::Onward, label);
            }
            Program::Name(name) => {
                let anywhere = [&[Token::Folders], name.tokens()].concat();
                self.programs.add(b"", &anywhere, Extent::Exact, label);
            }
        }
    }

    fn terms(&mut self, word: &'a Word) -> Result<Vec<Term>> {
        let glob = match word {
            Word::Flags(flags) => return Ok(flags.bytes().map(|f| Term::Word(f.into())).collect()),
            Word::Argument(glob) => glob,
        };
        let next = FIRST_WORD + self.word_ids.len() as u32;
        let id = *self.word_ids.entry(glob).or_insert(next);
        if id == next {
            ensure!(id < MAX_WORDS, "they hold more than {} words", MAX_WORDS - FIRST_WORD);
            self.words.add(b"", glob.tokens(), Extent::Exact, id);
        }
        Ok(vec![Term::Word(id)])
    }
}
