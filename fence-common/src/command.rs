//! Matching a command against exec patterns, a byte or a term at a time, so that the kernel can
//! drive it from a bounded loop and user space from a plain one.
//!
//! The program's path selects a list of [`Term`]s. One pass over the arguments collects the
//! [`Words`] among them. The list then says which sets of words allow or deny the command.

use crate::automaton::{self, DfaTable, Roots};
use bytemuck::{Pod, Zeroable};

/// Words below this are short flags, numbered by their letter: `-rf` holds `r` and `f`.
pub const FIRST_WORD: u32 = 128;
pub const MAX_WORDS: u32 = 16_384;
/// The most entries in a list of terms, or of the words that one argument matches.
pub const MAX_LIST: u32 = 65_536;
/// Stands where a rank would, when no deny rule matched.
pub const NO_RANK: u32 = 0xffff;

/// The programs whose `-c` strings and input lines are commands in the record. The eBPF programs
/// compare one word, so a name has at most seven bytes.
pub const SHELLS: [&str; 8] = ["sh", "bash", "dash", "zsh", "ash", "ksh", "ksh93", "mksh"];

pub fn is_shell(program: &[u8]) -> bool {
    let name = program.rsplit(|&byte| byte == b'/').next().unwrap_or(program);
    SHELLS.iter().any(|shell| shell.as_bytes() == name)
}

/// One cell of a program's list. A run of `Word`s holds if the arguments have them all, and the
/// term after the run says what follows from that. Lists carry no edge label, so they can lie
/// among the states. A rank orders deny rules: the lowest one that matches is reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Term {
    End,
    Word(u32),
    Allow,
    /// The `Deny` terms of this rank, which must come next, do not count.
    Except {
        rank: u32,
    },
    /// `stops` is false for a rule that only reports, by its action or by the mode.
    Deny {
        rank: u32,
        stops: bool,
    },
}

impl Term {
    pub const fn pack(self) -> u32 {
        match self {
            Self::End => 0,
            Self::Word(word) => 1 << 16 | word,
            Self::Allow => 2 << 16,
            Self::Except { rank } => 3 << 16 | rank,
            Self::Deny { rank, stops } => (4 + stops as u32) << 16 | rank,
        }
    }

    #[inline(always)]
    pub const fn unpack(cell: u32) -> Self {
        let low = cell & 0xffff;
        match cell >> 16 {
            1 => Self::Word(low),
            2 => Self::Allow,
            3 => Self::Except { rank: low },
            4 => Self::Deny { rank: low, stops: false },
            5 => Self::Deny { rank: low, stops: true },
            _ => Self::End,
        }
    }
}

/// The set of words found among a command's arguments.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Words(pub [u64; Words::BLOCKS]);

impl Words {
    pub const BLOCKS: usize = MAX_WORDS as usize / 64;

    #[inline(always)]
    fn insert(&mut self, word: u32) {
        self.0[(word as usize / 64) % Self::BLOCKS] |= 1 << (word % 64);
    }

    #[inline(always)]
    fn contains(&self, word: u32) -> bool {
        self.0[(word as usize / 64) % Self::BLOCKS] >> (word % 64) & 1 != 0
    }
}

/// Reads the arguments after the program's name, each ended by a zero byte.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct ArgumentScan {
    root: u32,
    state: u32,
    shape: u32,
    /// The next entry of the list of words that the last argument matched, or 0.
    matched: u32,
    letters: [u64; 2],
}

impl ArgumentScan {
    const EMPTY: u32 = 0;
    const FLAGS: u32 = 1;
    const OTHER: u32 = 2;

    #[inline(always)]
    pub const fn new(root: u32) -> Self {
        Self { root, state: root, shape: Self::EMPTY, matched: 0, letters: [0; 2] }
    }

    /// Takes one byte. Call [`Self::collect`] until it is done before the next.
    #[inline(always)]
    pub fn feed<T: DfaTable + ?Sized>(&mut self, table: &T, words: &mut Words, byte: u8) {
        if byte == 0 {
            if self.shape == Self::FLAGS {
                words.0[0] |= self.letters[0];
                words.0[1] |= self.letters[1];
            }
            let matched = automaton::value(table, self.state);
            *self = Self { matched, ..Self::new(self.root) };
            return;
        }
        self.state = automaton::step(table, self.state, byte);
        if self.shape == Self::EMPTY && byte == b'-' {
            self.shape = Self::FLAGS;
        } else if self.shape == Self::FLAGS && byte.is_ascii_alphanumeric() {
            self.letters[usize::from(byte >> 6) & 1] |= 1 << (byte & 63);
        } else {
            self.shape = Self::OTHER;
        }
    }

    /// Notes one word that the argument just ended matched; false once there is none left.
    #[inline(always)]
    pub fn collect<T: DfaTable + ?Sized>(&mut self, table: &T, words: &mut Words) -> bool {
        if self.matched == 0 {
            return false;
        }
        match Term::unpack(table.cell(self.matched)) {
            Term::Word(word) => {
                words.insert(word);
                self.matched += 1;
            }
            _ => self.matched = 0,
        }
        true
    }
}

/// What the exec patterns say of one command.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Finding {
    /// The lowest rank among the deny rules that matched, or [`NO_RANK`].
    pub rank: u16,
    /// 1 if an allow pattern matched.
    pub allowed: u8,
    /// 1 if a deny rule that stops the command matched.
    pub stopped: u8,
}

impl Finding {
    pub const NOTHING: Self = Self { rank: NO_RANK as u16, allowed: 0, stopped: 0 };
}

/// Reads one program's list of terms.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct TermScan {
    next: u32,
    holds: u32,
    excepted: u32,
    may_allow: u32,
}

impl TermScan {
    /// `list` is the value of the program automaton; 0 is the empty list.
    #[inline(always)]
    pub const fn new(list: u32, may_allow: bool) -> Self {
        Self { next: list, holds: 1, excepted: NO_RANK, may_allow: may_allow as u32 }
    }

    /// Takes one term; false at the end of the list.
    #[inline(always)]
    pub fn advance<T: DfaTable + ?Sized>(
        &mut self,
        table: &T,
        words: &Words,
        finding: &mut Finding,
    ) -> bool {
        if self.next == 0 {
            return false;
        }
        let term = Term::unpack(table.cell(self.next));
        self.next += 1;
        let held = core::mem::replace(&mut self.holds, 1) != 0;
        match term {
            Term::End => return false,
            Term::Word(word) => self.holds = u32::from(held && words.contains(word)),
            Term::Allow if held => finding.allowed |= self.may_allow as u8,
            Term::Except { rank } if held => self.excepted = rank,
            Term::Deny { rank, stops } if held && rank != self.excepted => {
                finding.rank = finding.rank.min(rank as u16);
                finding.stopped |= u8::from(stops);
            }
            _ => {}
        }
        true
    }
}

/// Matches a whole command as the kernel does. `program` is the resolved file that runs.
/// `invoked` is the absolute name that it was started by, which differs for a link or a script:
/// it can deny a command but not allow one. `arguments` leaves out the program's name.
pub fn find<'a>(
    table: &[u32],
    roots: &Roots,
    program: &[u8],
    invoked: &[u8],
    arguments: impl IntoIterator<Item = &'a [u8]>,
) -> Finding {
    let mut words = Words::zeroed();
    let mut scan = ArgumentScan::new(roots.words);
    for argument in arguments {
        for &byte in argument.iter().chain(&[0]) {
            scan.feed(table, &mut words, byte);
            while scan.collect(table, &mut words) {}
        }
    }
    let mut finding = Finding::NOTHING;
    for (path, may_allow) in [(program, true), (invoked, false)] {
        let list = automaton::value(table, automaton::run(table, roots.programs, path));
        let mut terms = TermScan::new(list, may_allow);
        while terms.advance(table, &words, &mut finding) {}
    }
    finding
}
