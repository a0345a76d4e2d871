//! What was at a path when a call was made, from the changes around that call and the file system.

use super::super::root::{Root, Seen};
use super::change::{Change, Effect, Moment, Operand, Spelling, name_hash, names};
use super::history::History;
use fence_model::Time;
use fence_policy::{NoSymlinks, Symlinks};
use rustix::io::Errno;
use std::cell::{Cell, LazyCell, RefCell};

/// How many changes one answer may look at. Past that it is in doubt.
const MAX_STEPS: u32 = 100_000;
/// How deep the changes that one answer needs may depend on each other.
const MAX_DEPTH: usize = 8;
/// For this many nanoseconds, what a session left at a path is taken to be there. After that the
/// file system is asked first, since the host may have changed it.
const RECENT: u64 = 1_000_000_000;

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

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Doubt {
    #[default]
    None,
    /// The last name is gone, and may have been a symlink, which the call would have followed.
    Last,
    /// A name on the way may have been a symlink.
    Folder,
}

#[derive(Clone, Debug)]
pub struct Named {
    /// If in doubt, as if no unknown name was a symlink.
    pub path: Vec<u8>,
    pub doubt: Doubt,
}

impl Named {
    pub fn sure(path: Vec<u8>) -> Self {
        Self { path, doubt: Doubt::None }
    }
}

pub struct Question {
    pub spelling: Spelling,
    /// The call follows a symlink in the last name.
    pub follows: bool,
    /// [`Doubt::Last`] matters to the session.
    pub minds_last: bool,
    pub moment: Moment,
    pub time: Time,
    pub errno: i32,
}

impl Question {
    /// The answer, if the kernel walked every name that could be a symlink.
    pub fn without_lookup(&self) -> Option<Named> {
        is_walked(&self.spelling, self.follows).then(|| Named::sure(lexical(&self.spelling)))
    }
}

fn is_walked(spelling: &Spelling, follows: bool) -> bool {
    let given = spelling.given().skip_while(|&name| name == b"..").count();
    given == 0 || (given == 1 && !follows && !spelling.text.ends_with(b"/"))
}

fn lexical(spelling: &Spelling) -> Vec<u8> {
    fence_policy::resolve(&NoSymlinks, &spelling.text, false)
}

pub struct Answer {
    pub named: Named,
    /// A change to any other name cannot alter the answer.
    pub names: Vec<u64>,
    /// The symlinks that were read from the file system, and their texts.
    pub links: Vec<(Vec<u8>, Vec<u8>)>,
    /// The last name was [`Entry::Missing`].
    pub missed_last: bool,
}

pub fn answer(history: &History, root: &Root, question: &Question) -> Answer {
    let Question { spelling, follows, moment, time, errno, .. } = question;
    let mut names = hashes(&spelling.text);
    names.truncate(names.len().saturating_sub(usize::from(!follows)));
    // What has gone since may have been a symlink, unless the call did not find it either.
    let may_be_missing = matches!(*errno, libc::ENOENT | libc::ENOTDIR);
    if history.links.first_after(&names, moment.just_before()).is_none()
        && root.has_no_link(&spelling.text, *follows, may_be_missing)
    {
        let named = Named::sure(lexical(spelling));
        return Answer { named, names, links: Vec::new(), missed_last: false };
    }
    let tracer = Tracer {
        history,
        root,
        time: *time,
        steps: Cell::new(0),
        placing: RefCell::default(),
        names: RefCell::new(names),
    };
    let walk = Walk::new(&tracer, spelling, *moment);
    let named = root.as_owner(|| walk.run(*follows));
    Answer {
        named: named.unwrap_or_else(|| Named { path: lexical(spelling), doubt: Doubt::Folder }),
        missed_last: walk.last.borrow().1 == Entry::Missing,
        links: walk.links.into_inner(),
        names: tracer.names.take(),
    }
}

fn hashes(path: &[u8]) -> Vec<u64> {
    names(path).map(name_hash).collect()
}

/// What follows `folder` in `path`, if `path` is that folder or lies below it.
fn below<'a>(path: &'a [u8], folder: &[u8]) -> Option<&'a [u8]> {
    path.strip_prefix(folder).filter(|rest| rest.is_empty() || rest.starts_with(b"/"))
}

/// One string on its way through the file system as it was at one moment.
struct Walk<'a> {
    tracer: &'a Tracer<'a>,
    spelling: &'a Spelling,
    moment: Moment,
    /// The name that was looked at last, and what was there.
    last: RefCell<(Vec<u8>, Entry)>,
    has_doubt: Cell<bool>,
    links: RefCell<Vec<(Vec<u8>, Vec<u8>)>>,
}

impl<'a> Walk<'a> {
    fn new(tracer: &'a Tracer<'a>, spelling: &'a Spelling, moment: Moment) -> Self {
        let last = RefCell::new((Vec::new(), Entry::Folder));
        Self { tracer, spelling, moment, last, has_doubt: false.into(), links: RefCell::default() }
    }

    fn run(&self, follows: bool) -> Named {
        let path = fence_policy::resolve(self, &self.spelling.text, follows);
        let (last, entry) = &*self.last.borrow();
        let doubt = match entry {
            _ if self.has_doubt.get() => Doubt::Folder,
            Entry::Unknown if *last == path => Doubt::Last,
            Entry::Unknown | Entry::File if *last != path => Doubt::Folder,
            _ => Doubt::None,
        };
        Named { path, doubt }
    }

    fn entry(&self, path: &[u8]) -> Entry {
        if below(self.spelling.folder(), path).is_some() {
            return Entry::Folder;
        }
        if let Some(rest) = path.strip_prefix(b"/proc/") {
            return in_proc(rest);
        }
        let (Tracer { history, .. }, names) = (self.tracer, hashes(path));
        // The changes after a call do not show what the call itself removed.
        let own = history
            .change(self.moment)
            .filter(|own| own.bears_on_links() && own.names().any(|name| names.contains(&name)));
        let earlier = LazyCell::new(|| self.tracer.earlier(path, self.moment));
        if (own.is_some() || history.links.first_after(&names, self.moment).is_some())
            && let Some((entry, since)) = &*earlier
            && since.time + RECENT > self.moment.time
        {
            return entry.clone();
        }
        let (entry, is_settled) = match own {
            Some(Change { effect: Effect::Exchange, .. }) => (Entry::Unknown, false),
            _ => self.tracer.later(path, self.moment, own.is_some()),
        };
        match entry {
            Entry::Link(ref text) if is_settled => {
                self.links.borrow_mut().push((path.to_vec(), text.clone()));
                entry
            }
            Entry::Link(_) | Entry::Folder => entry,
            _ => earlier.clone().map_or(entry, |(known, _)| known),
        }
    }
}

impl Symlinks for Walk<'_> {
    fn read_link(&self, path: &[u8]) -> Option<Vec<u8>> {
        let entry = self.entry(path);
        let (_, before) = self.last.replace((path.to_vec(), entry.clone()));
        // The walk has gone on through it, so the call did too.
        if matches!(before, Entry::Unknown | Entry::File) {
            self.has_doubt.set(true);
        }
        if let Entry::Link(text) = entry { Some(text) } else { None }
    }
}

/// Only the kernel knew where a process's links led. But a session has only one root.
fn in_proc(path: &[u8]) -> Entry {
    let mut names = names(path).rev();
    match (names.next().unwrap_or_default(), names.next()) {
        _ if path.starts_with(b"sys/") => Entry::NoLink,
        (b"root", Some(_)) => Entry::Link(b"/".to_vec()),
        (b"cwd" | b"exe", _) | (_, Some(b"fd" | b"map_files")) => Entry::Unknown,
        _ => Entry::NoLink,
    }
}

struct Tracer<'a> {
    history: &'a History,
    root: &'a Root,
    time: Time,
    steps: Cell<u32>,
    /// The changes whose places are being worked out.
    placing: RefCell<Vec<Moment>>,
    names: RefCell<Vec<u64>>,
}

/// Where a path lies, of those that a change names.
enum Relation {
    Apart,
    /// At or below its target, with this after it.
    Target(Vec<u8>),
    Source(Vec<u8>),
}

impl Tracer<'_> {
    /// The change at `moment`, or `None` if the answer has taken too many steps.
    fn step(&self, moment: Moment) -> Option<&Change> {
        self.steps.set(self.steps.get() + 1);
        self.history.change(moment).filter(|_| self.steps.get() < MAX_STEPS)
    }

    /// The path of a change's operand, if it can be known.
    fn place(&self, operand: &Operand, moment: Moment) -> Option<Vec<u8>> {
        if let Some(known) = &*operand.place.borrow() {
            return Some(known.clone());
        }
        if self.history.change(moment)?.may_have_moved_its_folder() {
            return None;
        }
        let path = if is_walked(&operand.spelling, false) {
            lexical(&operand.spelling)
        } else {
            let is_stuck = |all: &[Moment]| all.len() >= MAX_DEPTH || all.contains(&moment);
            if is_stuck(&self.placing.borrow()) {
                return None;
            }
            self.placing.borrow_mut().push(moment);
            let named = Walk::new(self, &operand.spelling, moment).run(false);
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
    fn later(&self, path: &[u8], moment: Moment, wants_proof: bool) -> (Entry, bool) {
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
        let (entry, until) = loop {
            let names = hashes(&path);
            let next = self.history.links.first_after(&names, moment);
            // A folder that is there now proves nothing if it was made since.
            let folder = wants_proof.then(|| self.history.folders.first_after(&names, moment));
            let next = next.into_iter().chain(folder.flatten()).min();
            self.names.borrow_mut().extend(names);
            let Some(next) = next else {
                let (entry, is_fresh) = self.look(&path);
                is_settled = !is_fresh;
                // A change whose record has yet to come may have put it there.
                let is_unexplained = is_fresh && !is_moved;
                break (if is_unexplained { Entry::Unknown } else { entry }, None);
            };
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
            (since, is_moved) = (moment, true);
        };
        let is_doubtful = match entry {
            Entry::Unknown => true,
            Entry::Missing | Entry::NoLink => wants_proof,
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
    fn earlier(&self, path: &[u8], mut moment: Moment) -> Option<(Entry, Moment)> {
        let mut path = path.to_vec();
        let entry = loop {
            moment = self.history.last_before(&hashes(&path), moment)?;
            let change = self.step(moment)?;
            let relation = self.relation(&path, change, moment)?;
            let is_itself = matches!(&relation, Relation::Target(rest) if rest.is_empty());
            let (other, rest) = match (relation, &change.effect) {
                (Relation::Apart, _) => continue,
                (Relation::Source(rest), Effect::Exchange) => (&change.target, rest),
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
        };
        Some((entry, moment))
    }
}
