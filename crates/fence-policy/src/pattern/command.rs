//! Exec patterns: a program, then words that must each be among its arguments.

use super::path::Anchor;
use super::{Anchors, Glob, PathPattern, Token, WrittenPath, escape};
use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

/// The most ways in which the alternatives of one pattern's words may combine.
const MAX_COMBINATIONS: usize = 1024;
/// A longer word after one dash, such as `-delete`, is an option's name.
const MAX_SHORT_FLAGS: usize = 3;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Program {
    /// Matches the last name of a path.
    Name(Glob),
    Path(PathPattern),
}

impl Program {
    pub fn matches(&self, path: &[u8]) -> bool {
        match self {
            Self::Name(name) => name.matches(path.rsplit(|&b| b == b'/').next().unwrap_or(path)),
            Self::Path(pattern) => pattern.matches(path),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Word {
    /// Short flags, which may be spread over several arguments.
    Flags(String),
    /// One whole argument.
    Argument(Glob),
}

impl Word {
    fn parse(text: &str) -> Result<Self> {
        match short_flags(text.as_bytes()) {
            Some(letters)
                if (1..=MAX_SHORT_FLAGS).contains(&letters.len())
                    && (1..letters.len()).all(|at| !letters[..at].contains(&letters[at])) =>
            {
                Ok(Self::Flags(text[1..].to_owned()))
            }
            _ => Glob::text(text).map(Self::Argument),
        }
    }

    /// Whether an argument that starts so, and goes on, could be this word.
    fn may_follow(&self, start: &[u8]) -> bool {
        let Self::Argument(glob) = self else {
            return start.is_empty() || short_flags(start).is_some();
        };
        let mut tokens = glob.tokens().iter();
        for &byte in start {
            match tokens.next() {
                Some(Token::Byte(own)) if *own == byte => {}
                Some(Token::OneOf(set)) if set.contains(byte) => {}
                Some(Token::Byte(_) | Token::OneOf(_)) | None => return false,
                Some(Token::Name | Token::Anything | Token::Folders) => return true,
            }
        }
        tokens.next().is_some()
    }

    fn is_among(&self, arguments: &[Vec<u8>]) -> bool {
        match self {
            Self::Flags(letters) => letters.bytes().all(|letter| {
                arguments.iter().filter_map(|a| short_flags(a)).any(|set| set.contains(&letter))
            }),
            Self::Argument(glob) => arguments.iter().any(|argument| glob.matches(argument)),
        }
    }
}

fn short_flags(argument: &[u8]) -> Option<&[u8]> {
    argument.strip_prefix(b"-").filter(|letters| letters.iter().all(u8::is_ascii_alphanumeric))
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CommandPattern {
    /// Any of these.
    pub programs: Vec<Program>,
    /// One of each list.
    pub words: Vec<Vec<Word>>,
}

impl CommandPattern {
    /// `arguments` leaves out the program's name.
    pub fn matches(&self, program: &[u8], arguments: &[Vec<u8>]) -> bool {
        self.programs.iter().any(|own| own.matches(program))
            && self.words.iter().all(|either| either.iter().any(|word| word.is_among(arguments)))
    }

    /// Whether it could match, if some arguments are `whole` and of the others only `starts` are
    /// known. An empty start stands for any number of unknown arguments.
    pub fn may_match(&self, program: &[u8], whole: &[Vec<u8>], starts: &[&[u8]]) -> bool {
        let is_possible =
            |word: &Word| word.is_among(whole) || starts.iter().any(|start| word.may_follow(start));
        self.programs.iter().any(|own| own.matches(program))
            && self.words.iter().all(|either| either.iter().any(is_possible))
    }
}

#[derive(Clone, Debug)]
pub enum WrittenProgram {
    Name(Glob),
    Path(WrittenPath),
}

impl WrittenProgram {
    fn parse(text: &str) -> Result<Self> {
        ensure!(!text.starts_with('-'), "it must start with a program's name or path");
        if text.contains('/') || text.starts_with(['~', '$']) {
            WrittenPath::parse(text).map(Self::Path)
        } else {
            ensure!(!text.contains("**"), "`**` has no place in a program's name: use `*`");
            Glob::path(text).map(Self::Name)
        }
    }
}

/// An exec pattern whose variables have no value yet.
#[derive(Clone, Debug)]
pub struct WrittenCommand {
    pub programs: Vec<WrittenProgram>,
    words: Vec<Vec<String>>,
}

impl WrittenCommand {
    pub fn parse(text: &str) -> Result<Self> {
        let (programs, words) = split(text)?;
        let combinations = words.iter().map(Vec::len).fold(1, usize::saturating_mul);
        ensure!(
            combinations <= MAX_COMBINATIONS,
            "its alternatives combine in more than {MAX_COMBINATIONS} ways"
        );
        words.iter().flatten().try_for_each(|word| Word::parse(word).map(drop))?;
        Ok(Self { programs, words })
    }

    /// The words, with a leading variable expanded as a shell would have.
    pub fn words(&self, anchors: &Anchors) -> Result<Vec<Vec<Word>>> {
        let expand = |word: &String| match Anchor::split(word) {
            Some((anchor, rest)) => {
                anchor.values(anchors).into_iter().map(|value| escape(value) + rest).collect()
            }
            None => vec![word.clone()],
        };
        let either = |words: &Vec<String>| {
            words.iter().flat_map(expand).map(|word| Word::parse(&word)).collect()
        };
        self.words.iter().map(either).collect()
    }
}

/// An entry of `quiet_for`: a program, then the paths for which it is excused, if not for all.
pub struct WrittenExcuse {
    pub programs: Vec<WrittenProgram>,
    pub paths: Vec<WrittenPath>,
}

impl WrittenExcuse {
    pub fn parse(text: &str) -> Result<Self> {
        let (programs, words) = split(text)?;
        let paths = words.iter().flatten().map(|path| WrittenPath::parse(path));
        Ok(Self { programs, paths: paths.collect::<Result<_>>()? })
    }
}

/// Splits at spaces and then at `|`. What is quoted or follows a `\` comes back escaped.
fn split(text: &str) -> Result<(Vec<WrittenProgram>, Vec<Vec<String>>)> {
    let mut words: Vec<Vec<String>> = Vec::new();
    let mut characters = text.trim_start().chars().peekable();
    while characters.peek().is_some() {
        let (mut either, mut word) = (Vec::new(), String::new());
        while let Some(character) = characters.next_if(|next| !next.is_whitespace()) {
            match character {
                '|' => either.push(std::mem::take(&mut word)),
                '\\' => word.extend(['\\', characters.next().context("it ends in a lone `\\`")?]),
                '\'' | '"' => loop {
                    match characters.next().context("a quote is not closed")? {
                        close if close == character => break,
                        '/' => word.push('/'),
                        quoted => word.extend(['\\', quoted]),
                    }
                },
                plain => word.push(plain),
            }
        }
        either.push(word);
        ensure!(
            either.iter().all(|word| !word.is_empty()),
            "a word is empty; `a|b` means either word, and a pattern cannot match a pipeline"
        );
        words.push(either);
        while characters.next_if(|next| next.is_whitespace()).is_some() {}
    }
    ensure!(!words.is_empty(), "it names no program");
    let programs = words.remove(0);
    Ok((programs.iter().map(|text| WrittenProgram::parse(text)).collect::<Result<_>>()?, words))
}
