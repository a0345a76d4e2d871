//! What was at a path at one moment, from the changes before and after it and the file system.

use super::super::root::{Root, Seen};
use super::change::{Change, Effect, Moment, Operand, below, hashes, name_hash, names};
use super::history::History;
use super::question::Doubt;
use fence_model::Time;
use rustc_hash::FxHashSet;
use rustix::io::Errno;
use std::cell::{Cell, RefCell};

/// How deep the changes that one answer needs may depend on each other.
const MAX_DEPTH: usize = 8;

#[derive(Clone, Debug, PartialEq)]
pub enum Entry {
    Link(Vec<u8>),
    Folder,
    /// Neither of those.
    File,
    /// Nothing, or at least no symlink.
    NoLink,
    /// Nothing is there now, and no recorded change says why.
    Missing,
    Unknown,
}

pub struct Tracer<'a> {
    pub history: &'a History,
    root: &'a Root,
    time: Time,
    /// How many more changes it may look at. After that the answer is in doubt.
    steps_left: Cell<u32>,
    /// The changes whose places are being worked out.
    placing: RefCell<Vec<Moment>>,
    /// The removals that [`Self::is_next_rmdir`] could not place. To try each again for every
    /// folder above it would take exponential time.
    unplaced: RefCell<FxHashSet<Moment>>,
    /// The names whose changes have been looked for.
    names: RefCell<Vec<u64>>,
}

/// Where a path lies, of those that a change names.
enum Relation {
    Apart,
    /// At or below its target, with this after it.
    Target(Vec<u8>),
    Source(Vec<u8>),
}

impl<'a> Tracer<'a> {
    /// `time` is that of the call in question.
    pub fn new(
        history: &'a History,
        root: &'a Root,
        time: Time,
        names: Vec<u64>,
        steps: u32,
    ) -> Self {
        Self {
            history,
            root,
            time,
            steps_left: steps.into(),
            placing: RefCell::default(),
            unplaced: RefCell::default(),
            names: names.into(),
        }
    }

    pub fn into_names(self) -> Vec<u64> {
        self.names.into_inner()
    }

    fn note_names(&self, path: &[u8]) -> Vec<u64> {
        let (names, mut all) = (hashes(path), self.names.borrow_mut());
        for name in &names {
            if !all.contains(name) {
                all.push(*name);
            }
        }
        names
    }

    /// The change at `moment`, or `None` if the answer has taken too many steps.
    fn step(&self, moment: Moment) -> Option<&Change> {
        self.steps_left.set(self.steps_left.get().checked_sub(1)?);
        self.history.change(moment)
    }

    /// The path of a change's operand, if it can be known.
    fn place(&self, operand: &Operand, moment: Moment) -> Option<Vec<u8>> {
        if let Some(known) = &*operand.place.borrow() {
            return Some(known.clone());
        }
        if self.history.change(moment)?.may_have_moved_its_folder() {
            return None;
        }
        let path = if operand.spelling.is_walked(false) {
            operand.spelling.lexical()
        } else {
            let is_stuck = |all: &[Moment]| all.len() >= MAX_DEPTH || all.contains(&moment);
            if is_stuck(&self.placing.borrow()) {
                return None;
            }
            self.placing.borrow_mut().push(moment);
            let named = self.walk(&operand.spelling, moment, false).named;
            self.placing.borrow_mut().pop();
            (named.doubt == Doubt::None).then_some(named.path)?
        };
        operand.place.replace(Some(path.clone()));
        Some(path)
    }

    fn relation(&self, path: &[u8], change: &Change, moment: Moment) -> Option<Relation> {
        let kinds = [Relation::Target, Relation::Source];
        for (operand, relation) in change.changed().zip(kinds) {
            if names(path).any(|name| name == operand.spelling.last_name())
                && let Some(rest) = below(path, &self.place(operand, moment)?)
            {
                return Some(relation(rest.to_vec()));
            }
        }
        Some(Relation::Apart)
    }

    /// What was at `path` just after `moment`, by what became of it; and whether that is a symlink
    /// which has long been in place. With `wants_proof`, a missing entry is unknown.
    pub fn later(&self, path: &[u8], moment: Moment, wants_proof: bool) -> (Entry, bool) {
        self.follow(path.to_vec(), moment, wants_proof).unwrap_or((Entry::Unknown, false))
    }

    fn follow(
        &self,
        mut path: Vec<u8>,
        mut moment: Moment,
        wants_proof: bool,
    ) -> Option<(Entry, bool)> {
        // Since when it has had this path, and whether the entry now followed took another's place.
        let (mut since, mut is_successor, mut is_moved) = (moment, false, false);
        let mut is_settled = false;
        let mut names = self.note_names(&path);
        let (entry, until) = loop {
            let next = self.history.links.first_after(&names, moment);
            // A folder that is there now proves nothing if it was made since.
            let own_name = &names[names.len().saturating_sub(1)..];
            let folder = wants_proof.then(|| self.history.folders.first_after(own_name, moment));
            let next = next.into_iter().chain(folder.flatten()).min();
            let Some(next) = next else {
                let (entry, is_fresh) = self.look(&path);
                is_settled = !is_fresh;
                // A change whose record has yet to come may have put it there.
                let is_unexplained = is_fresh && !is_moved;
                break (if is_unexplained { Entry::Unknown } else { entry }, None);
            };
            // This spares placing the later changes, each of which may depend on the next.
            if !wants_proof && moment == since && self.is_next_rmdir(&path, since, next) {
                break (Entry::Folder, None);
            }
            moment = next;
            let change = self.step(moment)?;
            let (other, rest) = match (self.relation(&path, change, moment)?, &change.effect) {
                (Relation::Apart, _) => continue,
                (Relation::Source(rest), _) => (&change.target, rest),
                (Relation::Target(rest), Effect::Exchange) => (change.source.as_ref()?, rest),
                (Relation::Target(rest), Effect::RemoveFolder) if rest.is_empty() => {
                    break (Entry::Folder, None);
                }
                (Relation::Target(rest), Effect::Unlink) if rest.is_empty() => {
                    break (Entry::Unknown, Some(moment));
                }
                (Relation::Target(rest), Effect::Rename { may_replace: true })
                    if rest.is_empty() =>
                {
                    if self.was_folder(&path, since, Some(moment)) {
                        break (Entry::Folder, None);
                    } else if wants_proof {
                        return None;
                    }
                    // Only a folder can replace a folder, and it can replace nothing else.
                    (since, is_successor) = (moment, true);
                    continue;
                }
                (Relation::Target(_), _) => break (Entry::NoLink, Some(moment)),
            };
            path = [self.place(other, moment)?, rest].concat();
            (since, is_moved, names) = (moment, true, self.note_names(&path));
        };
        let is_doubtful = match entry {
            Entry::Unknown => true,
            Entry::Missing | Entry::NoLink => wants_proof,
            Entry::File if self.was_folder(&path, since, until) => {
                return Some((Entry::Folder, false));
            }
            Entry::Link(_) | Entry::File => is_successor,
            Entry::Folder => false,
        };
        Some(match is_doubtful {
            false => (entry, is_settled),
            true if self.was_folder(&path, since, until) => (Entry::Folder, false),
            true => (Entry::Unknown, false),
        })
    }

    /// What is at `path` now, and whether it is a symlink that may have come there after the call.
    fn look(&self, path: &[u8]) -> (Entry, bool) {
        match self.root.entry(path, self.time) {
            Ok(Seen::Link { text, is_fresh }) => (Entry::Link(text), is_fresh),
            Ok(Seen::Folder) => (Entry::Folder, false),
            Ok(Seen::Other) => (Entry::File, false),
            Err(Errno::NOENT | Errno::NOTDIR) => (Entry::Missing, false),
            Err(_) => (Entry::Unknown, false),
        }
    }

    /// A quick case of [`Self::was_folder`]: the very next change to a folder of that name is the
    /// removal of `path`, as it is spelt.
    fn is_next_rmdir(&self, path: &[u8], moment: Moment, until: Moment) -> bool {
        let name = [name_hash(names(path).next_back().unwrap_or_default())];
        if let Some(next) = self.history.folders.first_after(&name, moment)
            && next < until
            && !self.unplaced.borrow().contains(&next)
            && let Some(change) = self.step(next)
            && change.effect == Effect::RemoveFolder
            && change.target.spelling.lexical() == path
        {
            if let Some(place) = self.place(&change.target, next) {
                return place == path;
            }
            self.unplaced.borrow_mut().insert(next);
        }
        false
    }

    /// Whether `path` was removed as a folder between these moments.
    fn was_folder(&self, path: &[u8], mut moment: Moment, until: Option<Moment>) -> bool {
        let name = [name_hash(names(path).next_back().unwrap_or_default())];
        while let Some(next) = self.history.folders.first_after(&name, moment)
            && until.is_none_or(|until| next < until)
            && let Some(change) = self.step(next)
        {
            if self.place(&change.target, next).is_some_and(|place| place == path) {
                return change.effect == Effect::RemoveFolder;
            }
            moment = next;
        }
        false
    }

    /// What was at `path` just before `moment`, by how it came there; and when that was.
    pub fn earlier(&self, path: &[u8], mut moment: Moment) -> Option<(Entry, Moment)> {
        let mut path = path.to_vec();
        let (mut names, mut may_remain) = (hashes(&path), false);
        let entry = loop {
            moment = self.history.last_before(&names, moment)?;
            let change = self.step(moment)?;
            let relation = self.relation(&path, change, moment)?;
            let is_itself = matches!(&relation, Relation::Target(rest) if rest.is_empty());
            let (other, rest) = match (relation, &change.effect) {
                (Relation::Apart, _) => continue,
                (Relation::Source(rest), Effect::Exchange) => (&change.target, rest),
                // A rename onto another name of the same file leaves both.
                (Relation::Source(rest), Effect::Rename { may_replace: true })
                    if rest.is_empty() =>
                {
                    may_remain = true;
                    continue;
                }
                // Whatever is there now was made since, and a new symlink would have been recorded.
                (Relation::Source(_), _) | (_, Effect::Unlink | Effect::RemoveFolder) => {
                    break Entry::NoLink;
                }
                (Relation::Target(rest), Effect::Rename { .. } | Effect::Exchange) => {
                    (change.source.as_ref()?, rest)
                }
                (_, Effect::MakeFolder) if !is_itself => break Entry::NoLink,
                _ if !is_itself => return None,
                (_, Effect::HardLink { follows: true }) => break Entry::NoLink,
                (_, Effect::HardLink { .. }) => (change.source.as_ref()?, Vec::new()),
                // The programs of an earlier release do not record the text.
                (_, Effect::Symlink(text)) if text.is_empty() => return None,
                (_, Effect::Symlink(text)) => break Entry::Link(text.clone()),
                (_, Effect::MakeFolder) => break Entry::Folder,
                (_, Effect::Found(entry)) => break entry.clone(),
            };
            path = [self.place(other, moment)?, rest].concat();
            names = hashes(&path);
        };
        match entry {
            Entry::Link(_) if may_remain => None,
            _ if may_remain => Some((Entry::NoLink, moment)),
            entry => Some((entry, moment)),
        }
    }
}
