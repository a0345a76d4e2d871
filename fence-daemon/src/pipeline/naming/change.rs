//! The calls that can make, move or remove a symlink, or a folder above one.

use super::super::record::Record;
use super::trace::Entry;
use fence_common::record::Subject;
use fence_policy::NoSymlinks;
use fence_policy::syscalls::{self, Role};
use std::cell::RefCell;
use std::hash::BuildHasher;

/// When a call returned. The pid tells calls of the same nanosecond apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Moment {
    /// In nanoseconds since boot.
    pub time: u64,
    pub pid: u32,
}

impl Moment {
    pub fn of(record: &Record) -> Self {
        Self { time: record.time, pid: record.pid }
    }

    pub fn just_before(self) -> Self {
        Self { time: self.time.saturating_sub(1), pid: 0 }
    }
}

/// An operand as the kernel recorded it.
#[derive(Clone, Debug, Default)]
pub struct Spelling {
    pub text: Vec<u8>,
    /// How many of its first bytes came from the kernel's own walk, and so hold no symlink.
    pub walked: usize,
}

impl Spelling {
    pub fn of(record: &Record, part: usize) -> Self {
        let text = record.parts[part];
        Self { text: text.to_vec(), walked: record.walked(part).min(text.len()) }
    }

    /// For a call on a folder's entry, which a slash after the name does not make follow a symlink.
    pub fn of_entry(record: &Record, part: usize) -> Self {
        let mut spelling = Self::of(record, part);
        while spelling.text.len() > spelling.walked.max(1) && spelling.text.ends_with(b"/") {
            spelling.text.pop();
        }
        spelling
    }

    pub fn folder(&self) -> &[u8] {
        &self.text[..self.walked]
    }

    /// The names that the caller gave, after the walked folder.
    pub fn given(&self) -> impl DoubleEndedIterator<Item = &[u8]> {
        names(&self.text[self.walked..])
    }

    pub fn last_name(&self) -> &[u8] {
        names(&self.text).next_back().unwrap_or_default()
    }

    /// Whether the kernel walked every name that could be a symlink.
    pub fn is_walked(&self, follows: bool) -> bool {
        let given = self.given().skip_while(|&name| name == b"..").count();
        given == 0 || (given == 1 && !follows)
    }

    /// The path if no name in it is a symlink.
    pub fn lexical(&self) -> Vec<u8> {
        fence_policy::resolve(&NoSymlinks, &self.text, false)
    }

    /// Such a name is followed, whatever the call's flags say.
    pub fn names_a_folder(&self) -> bool {
        self.text.ends_with(b"/") || self.text.ends_with(b"/.")
    }

    pub fn climbs(&self) -> bool {
        self.given().any(|name| name == b"..")
    }
}

pub fn names(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/').filter(|name| !name.is_empty() && *name != b".")
}

/// A collision only makes a trace look at one more change.
pub fn name_hash(name: &[u8]) -> u64 {
    rustc_hash::FxBuildHasher.hash_one(name)
}

pub fn hashes(path: &[u8]) -> Vec<u64> {
    names(path).map(name_hash).collect()
}

/// What follows `folder` in `path`, if `path` is that folder or lies below it.
pub fn below<'a>(path: &'a [u8], folder: &[u8]) -> Option<&'a [u8]> {
    path.strip_prefix(folder).filter(|rest| rest.is_empty() || rest.starts_with(b"/"))
}

#[derive(Clone, Debug, PartialEq)]
pub enum Effect {
    Symlink(Vec<u8>),
    HardLink {
        follows: bool,
    },
    Unlink,
    MakeFolder,
    RemoveFolder,
    Rename {
        may_replace: bool,
    },
    Exchange,
    /// No change: this was seen there.
    Found(Entry),
}

#[derive(Debug)]
pub struct Operand {
    pub spelling: Spelling,
    /// Its path with no symlink in it, once that is known.
    pub place: RefCell<Option<Vec<u8>>>,
}

impl From<Spelling> for Operand {
    fn from(spelling: Spelling) -> Self {
        Self { spelling, place: RefCell::default() }
    }
}

#[derive(Debug)]
pub struct Change {
    pub effect: Effect,
    pub target: Operand,
    pub source: Option<Operand>,
}

impl Change {
    pub fn of(record: &Record) -> Option<Self> {
        if record.subject != Subject::WRITE || record.errno != 0 {
            return None;
        }
        let (op, has) = (record.syscall_or(""), |flag: u32| record.detail & flag != 0);
        let effect = match syscalls::role(op) {
            Role::Symlink(_) => Effect::Symlink(record.parts[2].to_vec()),
            Role::Link(_) => Effect::HardLink { follows: has(libc::AT_SYMLINK_FOLLOW as u32) },
            Role::Rename(_) if has(libc::RENAME_EXCHANGE) => Effect::Exchange,
            Role::Rename(_) => Effect::Rename { may_replace: !has(libc::RENAME_NOREPLACE) },
            Role::Change(_, syscalls::Change::Remove, _) => {
                match op == "rmdir" || has(libc::AT_REMOVEDIR as u32) {
                    true => Effect::RemoveFolder,
                    false => Effect::Unlink,
                }
            }
            Role::Change(_, syscalls::Change::MakeFolder, _) => Effect::MakeFolder,
            _ => return None,
        };
        let operand = |part| Operand::from(Spelling::of_entry(record, part));
        let source = (!record.parts[1].is_empty()).then(|| operand(1));
        Some(Self { effect, target: operand(0), source })
    }

    /// Whether it can make, move or remove a symlink.
    pub fn bears_on_links(&self) -> bool {
        !matches!(self.effect, Effect::MakeFolder | Effect::RemoveFolder | Effect::Found(_))
    }

    pub fn moves(&self) -> bool {
        matches!(self.effect, Effect::Rename { .. } | Effect::Exchange)
    }

    /// The entries that it changes. Each is the last name of an operand, whatever links led there.
    pub fn changed(&self) -> impl Iterator<Item = &Operand> {
        std::iter::once(&self.target).chain(self.source.as_ref().filter(|_| self.moves()))
    }

    pub fn names(&self) -> impl Iterator<Item = u64> {
        self.changed().map(|operand| name_hash(operand.spelling.last_name()))
    }

    /// The kernel walks the caller's folder after the call. If a rename has moved that folder, `..`
    /// led elsewhere than it now seems to.
    pub fn may_have_moved_its_folder(&self) -> bool {
        let Some(source) = self.source.as_ref().filter(|_| self.moves()) else { return false };
        let (target, source) = (&self.target.spelling, &source.spelling);
        let parent = |it: &Spelling| it.text.len() - it.last_name().len();
        let is_within_one_folder = target.text[..parent(target)] == source.text[..parent(source)];
        let is_moved = |name: &[u8]| {
            name == target.last_name()
                || (self.effect == Effect::Exchange && name == source.last_name())
        };
        let climbs_over_it = |it: &Spelling| {
            let steps = it.given().filter(|&name| name == b"..").count();
            names(it.folder()).rev().take(steps).any(is_moved)
        };
        !is_within_one_folder && (climbs_over_it(target) || climbs_over_it(source))
    }
}
