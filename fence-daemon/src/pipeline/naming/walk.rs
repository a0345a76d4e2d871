//! Resolving one string in the file system as it was at one moment.

use super::change::{Change, Effect, Moment, Spelling, below, hashes, names};
use super::question::{Answer, Doubt, Named};
use super::trace::{Entry, Tracer};
use fence_policy::Symlinks;
use std::cell::{Cell, LazyCell, RefCell};

/// For this many nanoseconds, what a session left at a path is taken to be there. After that the
/// file system is asked first, since the host may have changed it.
const RECENT: u64 = 1_000_000_000;

impl Tracer<'_> {
    pub fn walk(&self, spelling: &Spelling, moment: Moment, follows: bool) -> Answer {
        Walk::new(self, spelling, moment).run(follows)
    }
}

struct Walk<'a> {
    tracer: &'a Tracer<'a>,
    spelling: &'a Spelling,
    moment: Moment,
    /// The name that was looked at last, and what was there.
    last: RefCell<(Vec<u8>, Entry)>,
    has_doubt: Cell<bool>,
    missed_folders: RefCell<Vec<Vec<u8>>>,
    links: RefCell<Vec<(Vec<u8>, Vec<u8>)>>,
}

impl<'a> Walk<'a> {
    fn new(tracer: &'a Tracer<'a>, spelling: &'a Spelling, moment: Moment) -> Self {
        let last = RefCell::new((Vec::new(), Entry::Folder));
        Self {
            tracer,
            spelling,
            moment,
            last,
            has_doubt: false.into(),
            links: RefCell::default(),
            missed_folders: RefCell::default(),
        }
    }

    fn run(self, follows: bool) -> Answer {
        let path = fence_policy::resolve(&self, &self.spelling.text, follows);
        let (last, entry) = self.last.into_inner();
        let doubt = match entry {
            _ if self.has_doubt.get() => Doubt::Folder,
            Entry::Unknown if last == path => Doubt::Last,
            Entry::Unknown | Entry::File if last != path => Doubt::Folder,
            _ => Doubt::None,
        };
        let (links, missed_last) = (self.links.into_inner(), entry == Entry::Missing);
        let mut missed_folders = self.missed_folders.into_inner();
        missed_folders.extend((missed_last && last != path).then_some(last));
        Answer { links, missed_last, missed_folders, ..Named { path, doubt }.into() }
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
        let may_have_made_it = own.is_some_and(|own| {
            own.moves() && path.ends_with(&[b"/", own.target.spelling.last_name()].concat())
        });
        match entry {
            // The call may have put this link in the place of one that it went through.
            Entry::Link(_) if may_have_made_it => {
                earlier.clone().map_or(Entry::Unknown, |(known, _)| known)
            }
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
        let (folder, before) = self.last.replace((path.to_vec(), entry.clone()));
        // The walk has gone on through it, so the call did too.
        match before {
            Entry::Unknown | Entry::File => self.has_doubt.set(true),
            Entry::Missing => self.missed_folders.borrow_mut().push(folder),
            _ => {}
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
