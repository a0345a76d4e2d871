//! Wildcards: `*`, `**`, `?` and `[a-z]`, with `\` to take a character as it is.

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

/// The work of compiling a pattern grows with the square of their number.
const MAX_STARS: usize = 128;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct ByteSet(pub [u64; 4]);

impl ByteSet {
    pub const ALL: Self = Self([u64::MAX; 4]);

    pub fn range(first: u8, last: u8) -> Self {
        let mut set = Self::default();
        (first..=last).for_each(|byte| set.insert(byte));
        set
    }

    pub fn insert(&mut self, byte: u8) {
        self.0[usize::from(byte / 64)] |= 1 << (byte % 64);
    }

    pub fn without(mut self, byte: u8) -> Self {
        self.0[usize::from(byte / 64)] &= !(1 << (byte % 64));
        self
    }

    pub fn contains(&self, byte: u8) -> bool {
        self.0[usize::from(byte / 64)] >> (byte % 64) & 1 != 0
    }

    pub fn union(self, other: Self) -> Self {
        Self(std::array::from_fn(|block| self.0[block] | other.0[block]))
    }

    pub fn complement(self) -> Self {
        Self(self.0.map(|block| !block))
    }

    pub fn has_most(&self) -> bool {
        self.0.iter().map(|block| block.count_ones()).sum::<u32>() > 128
    }

    pub fn pop(&mut self) -> Option<u8> {
        let (index, block) = self.0.iter_mut().enumerate().find(|(_, block)| **block != 0)?;
        let bit = block.trailing_zeros();
        *block &= *block - 1;
        Some(index as u8 * 64 + bit as u8)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Token {
    Byte(u8),
    OneOf(ByteSet),
    /// Any run of bytes but `/`.
    Name,
    /// Any run of bytes.
    Anything,
    /// Any number of whole folders, each with its `/`. It only stands where a name starts.
    Folders,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "Stored", into = "Stored")]
pub struct Glob {
    stored: Stored,
    tokens: Vec<Token>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Stored {
    Path(String),
    Text(String),
}

impl TryFrom<Stored> for Glob {
    type Error = anyhow::Error;

    fn try_from(stored: Stored) -> Result<Self> {
        let tokens = match &stored {
            Stored::Path(text) => tokens(text.as_bytes(), true)?,
            Stored::Text(text) => tokens(text.as_bytes(), false)?,
        };
        Ok(Self { stored, tokens })
    }
}

impl From<Glob> for Stored {
    fn from(glob: Glob) -> Self {
        glob.stored
    }
}

impl Glob {
    /// A glob in which only `**` crosses a `/`.
    pub fn path(text: &str) -> Result<Self> {
        Self::new(Stored::Path(text.to_owned()))
    }

    /// A glob for which `/` is a byte like any other.
    pub fn text(text: &str) -> Result<Self> {
        Self::new(Stored::Text(text.to_owned()))
    }

    /// The limit is not on a stored one, since the first release's sessions may have any.
    fn new(stored: Stored) -> Result<Self> {
        let glob = Self::try_from(stored)?;
        let runs = glob.tokens.iter().filter(|it| !matches!(it, Token::Byte(_) | Token::OneOf(_)));
        ensure!(runs.count() <= MAX_STARS, "it has more than {MAX_STARS} `*`");
        Ok(glob)
    }

    pub fn as_str(&self) -> &str {
        let (Stored::Path(text) | Stored::Text(text)) = &self.stored;
        text
    }

    pub fn tokens(&self) -> &[Token] {
        &self.tokens
    }

    /// The one string that it matches, if it has no wildcard.
    pub fn literal(&self) -> Option<String> {
        let bytes = self.tokens.iter().map(|token| match token {
            Token::Byte(byte) => Some(*byte),
            _ => None,
        });
        String::from_utf8(bytes.collect::<Option<_>>()?).ok()
    }

    pub fn matches(&self, input: &[u8]) -> bool {
        self.run(input, false)[self.tokens.len()]
    }

    /// Whether it matches `path` or a folder above it.
    pub fn matches_tree(&self, path: &[u8]) -> bool {
        self.run(path, true)[self.tokens.len()]
    }

    /// Whether it matches `folder` or a folder above it, or could match something in it.
    pub fn may_match_in(&self, folder: &[u8]) -> bool {
        self.run(&[folder, b"/"].concat(), true).contains(&true)
    }

    /// Follows every way of matching at once, so that no input takes more than linear time.
    /// Says of each token, and of the end, whether a match has got that far.
    fn run(&self, input: &[u8], or_above: bool) -> Vec<bool> {
        let end = self.tokens.len();
        let mut reached = vec![false; end + 1];
        reached[0] = true;
        self.skip_empty(&mut reached, true);
        for &byte in input {
            if or_above && byte == b'/' && reached[end] {
                break;
            }
            reached[end] = false;
            for (at, token) in self.tokens.iter().enumerate().rev() {
                if !reached[at] {
                    continue;
                }
                let (stays, moves) = match token {
                    Token::Byte(wanted) => (false, *wanted == byte),
                    Token::OneOf(set) => (false, set.contains(byte)),
                    Token::Name => (byte != b'/', false),
                    Token::Anything | Token::Folders => (true, false),
                };
                reached[at] = stays;
                reached[at + 1] |= moves;
            }
            self.skip_empty(&mut reached, byte == b'/');
        }
        reached
    }

    fn skip_empty(&self, reached: &mut [bool], at_name_start: bool) {
        for (at, token) in self.tokens.iter().enumerate() {
            reached[at + 1] |= reached[at]
                && match token {
                    Token::Name | Token::Anything => true,
                    Token::Folders => at_name_start,
                    Token::Byte(_) | Token::OneOf(_) => false,
                };
        }
    }
}

fn tokens(mut text: &[u8], is_path: bool) -> Result<Vec<Token>> {
    let one_of = |set: ByteSet| Token::OneOf(if is_path { set.without(b'/') } else { set });
    let mut tokens = Vec::with_capacity(text.len());
    while let Some(&byte) = text.split_off_first() {
        let token = match byte {
            b'\\' => Token::Byte(*text.split_off_first().context("it ends in a lone `\\`")?),
            b'?' => one_of(ByteSet::ALL),
            b'[' => one_of(class(&mut text)?),
            b'*' => {
                let more = text.iter().take_while(|&&next| next == b'*').count();
                text = &text[more..];
                let starts_name =
                    matches!(tokens.last(), None | Some(Token::Byte(b'/') | Token::Folders));
                if is_path && more == 0 {
                    Token::Name
                } else if is_path && starts_name && text.starts_with(b"/") {
                    text = &text[1..];
                    Token::Folders
                } else {
                    Token::Anything
                }
            }
            b'{' if is_path => {
                bail!("`{{a,b}}` is not supported: write one entry for each, or `\\{{` for a brace")
            }
            byte => Token::Byte(byte),
        };
        tokens.push(token);
    }
    Ok(tokens)
}

/// Reads what follows a `[`.
fn class(text: &mut &[u8]) -> Result<ByteSet> {
    let end = text.iter().position(|&byte| byte == b']');
    let end = end.context("a `[` is not closed: write `\\[` for a bracket")?;
    let (negated, mut members) = match &text[..end] {
        [b'!' | b'^', members @ ..] => (true, members),
        members => (false, members),
    };
    *text = &text[end + 1..];
    ensure!(!members.is_empty() && members.is_ascii(), "`[...]` must list ASCII characters");
    let mut set = ByteSet::default();
    while let [first, b'-', last, rest @ ..] | [first @ last, rest @ ..] = members {
        ensure!(first <= last, "the range `{}-{}` runs backwards", *first as char, *last as char);
        set = set.union(ByteSet::range(*first, *last));
        members = rest;
    }
    Ok(if negated { set.complement() } else { set })
}

/// The pattern that matches exactly `text`, for a path.
pub fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if matches!(character, '\\' | '*' | '?' | '[' | '{') {
            escaped.push('\\');
        }
        escaped.push(character);
    }
    escaped
}
