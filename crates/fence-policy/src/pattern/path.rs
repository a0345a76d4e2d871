//! Path patterns. Each stands for what it names and everything below that.

use super::{Glob, escape};
use crate::Context;
use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};
use std::fmt;

/// The variables that move a folder of the home, each with its usual place.
pub const XDG_FOLDERS: [(&str, &str); 4] = [
    ("XDG_CACHE_HOME", ".cache"),
    ("XDG_CONFIG_HOME", ".config"),
    ("XDG_DATA_HOME", ".local/share"),
    ("XDG_STATE_HOME", ".local/state"),
];

/// What `~` and the variables stand for.
pub struct Anchors<'a> {
    pub home: &'a str,
    pub workdir: &'a str,
    git_dirs: &'a [String],
    /// The usual place too, since not every tool heeds the variable.
    xdg: [Vec<String>; XDG_FOLDERS.len()],
}

impl<'a> Anchors<'a> {
    /// `home` and `workdir` have their links resolved.
    pub fn new(home: &'a str, workdir: &'a str, context: &'a Context) -> Self {
        let places = |(name, usual): (&str, &str)| {
            let moved = context.variables.get(name).filter(|moved| moved.starts_with('/'));
            let usual = format!("{}/{usual}", home.trim_end_matches('/'));
            [usual].into_iter().chain(moved.cloned()).collect()
        };
        Self { home, workdir, git_dirs: &context.git_dirs, xdg: XDG_FOLDERS.map(places) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Anchor {
    Root,
    Home,
    Workdir,
    GitDir,
    /// By its place in [`XDG_FOLDERS`].
    Xdg(usize),
}

impl Anchor {
    /// The variable that `text` starts with, and the rest of it.
    pub(super) fn split(text: &str) -> Option<(Self, &str)> {
        let (first, rest) = text.split_at(text.find('/').unwrap_or(text.len()));
        let anchor = match first {
            "~" | "$HOME" | "${HOME}" => Self::Home,
            "$WORKDIR" | "${WORKDIR}" => Self::Workdir,
            "$GITDIR" | "${GITDIR}" => Self::GitDir,
            _ => {
                let name = first.strip_prefix('$')?;
                let name = name.strip_prefix('{').map_or(Some(name), |it| it.strip_suffix('}'))?;
                Self::Xdg(XDG_FOLDERS.iter().position(|(known, _)| *known == name)?)
            }
        };
        Some((anchor, rest))
    }

    pub(super) fn values<'a>(self, anchors: &'a Anchors) -> Vec<&'a str> {
        match self {
            Self::Root => vec![""],
            Self::Home => vec![anchors.home],
            Self::Workdir => vec![anchors.workdir],
            Self::GitDir => anchors.git_dirs.iter().map(String::as_str).collect(),
            Self::Xdg(place) => anchors.xdg[place].iter().map(String::as_str).collect(),
        }
    }
}

/// A path pattern whose variable has no value yet.
#[derive(Clone, Debug)]
pub struct WrittenPath {
    anchor: Anchor,
    /// The names before the first wildcard, each after a `/`.
    literal: String,
    rest: Option<Glob>,
    folder: bool,
}

impl WrittenPath {
    pub fn parse(text: &str) -> Result<Self> {
        let (anchor, below) = match Anchor::split(text) {
            Some(split) => split,
            None if text.starts_with('/') || text.starts_with("**/") || text == "**" => {
                (Anchor::Root, text)
            }
            None if text.starts_with(['$', '~']) => {
                bail!(
                    "the only variables are `~`, `$WORKDIR`, `$GITDIR` and the four `$XDG_*_HOME`, each before a `/`"
                )
            }
            None => bail!("a path must start with `/`, `~`, `$WORKDIR`, `$GITDIR` or `**/`"),
        };
        let mut names: Vec<&str> = below.split('/').filter(|n| !matches!(*n, "" | ".")).collect();
        while names.last() == Some(&"**") {
            names.pop();
        }
        let (mut literal, mut rest) = (String::new(), None);
        for (at, name) in names.iter().enumerate() {
            literal.push('/');
            if !name.contains(['\\', '*', '?', '[', '{']) {
                literal.push_str(name);
            } else if let Some(name) = Glob::path(name)?.literal() {
                literal.push_str(&name);
            } else {
                ensure!(!names[at..].contains(&".."), "`..` cannot follow a wildcard");
                literal.pop();
                rest = Some(Glob::path(&names[at..].join("/"))?);
                break;
            }
        }
        Ok(Self { anchor, literal, rest, folder: text.ends_with('/') })
    }

    pub fn is_literal(&self) -> bool {
        self.rest.is_none()
    }

    /// One pattern for each value of the variable. Symlinks and `..` are still in them.
    pub fn expand(&self, anchors: &Anchors) -> Vec<PathPattern> {
        let expand = |value: &str| {
            let prefix = [value.trim_end_matches('/'), &self.literal].concat();
            let prefix = if prefix.is_empty() { "/".to_owned() } else { prefix };
            PathPattern { prefix, rest: self.rest.clone(), folder: self.folder }
        };
        self.anchor.values(anchors).into_iter().map(expand).collect()
    }
}

/// An absolute path pattern.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PathPattern {
    prefix: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    rest: Option<Glob>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    folder: bool,
}

impl PathPattern {
    /// The pattern for an absolute path, whatever characters it holds.
    pub fn literal(path: &str) -> Self {
        Self { prefix: path.to_owned(), rest: None, folder: false }
    }

    /// The names before the first wildcard: the whole path if it has none, and `/` for `**/x`.
    pub fn prefix(&self) -> &str {
        &self.prefix
    }

    /// What follows the prefix and its `/`.
    pub fn rest(&self) -> Option<&str> {
        self.rest.as_ref().map(Glob::as_str)
    }

    /// It was written with a trailing slash.
    pub fn is_folder(&self) -> bool {
        self.folder
    }

    /// Its wildcards are all in the name that follows the prefix.
    pub fn is_one_level(&self) -> bool {
        self.rest().is_some_and(|rest| !rest.contains('/') && !rest.contains("**"))
    }

    pub fn glob(&self) -> Option<&Glob> {
        self.rest.as_ref()
    }

    pub fn with_prefix(&self, prefix: String) -> Self {
        Self { prefix, rest: self.rest.clone(), folder: self.folder }
    }

    /// The prefix as it stands before a `/`: empty for the root.
    pub fn stem(&self) -> &[u8] {
        self.prefix.trim_end_matches('/').as_bytes()
    }

    /// Whether it names `path` or a folder above it.
    pub fn matches(&self, path: &[u8]) -> bool {
        match (path.strip_prefix(self.stem()), &self.rest) {
            (Some([] | [b'/', ..]), None) => !path.is_empty(),
            (Some([b'/', below @ ..]), Some(glob)) => glob.matches_tree(below),
            _ => false,
        }
    }

    /// The length of the topmost folder of `path` that it names.
    pub fn depth_in(&self, path: &[u8]) -> Option<usize> {
        if !self.matches(path) {
            return None;
        }
        let mut ends = memchr::memchr_iter(b'/', path).chain([path.len()]);
        ends.find(|&end| self.matches(&path[..end.max(1)]))
    }

    /// Whether it names `folder`, or could name something in it.
    pub fn may_match_in(&self, folder: &[u8]) -> bool {
        let folder = folder.strip_suffix(b"/").unwrap_or(folder);
        match (folder.strip_prefix(self.stem()), &self.rest) {
            (Some([b'/', below @ ..]), Some(glob)) => glob.may_match_in(below),
            (Some([] | [b'/', ..]), _) => true,
            _ => matches!(self.stem().strip_prefix(folder), Some([b'/', ..])),
        }
    }

    /// The folders, other than the root, whose renaming would move all that it names.
    pub fn ancestors(&self) -> impl Iterator<Item = &[u8]> {
        let stem = self.stem();
        let is_end = move |&at: &usize| stem.get(at).map_or(self.rest.is_some(), |&b| b == b'/');
        (1..=stem.len()).filter(is_end).map(|end| &stem[..end])
    }
}

impl fmt::Display for PathPattern {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self.rest() {
            None => out.pad(&escape(&self.prefix)),
            Some(rest) => out.pad(&format!("{}/{rest}", escape(self.prefix.trim_end_matches('/')))),
        }
    }
}
