//! The symbolic links that a log's paths go through.

use super::tasks::{Opened, Path, Task, Tasks};
use fence_policy::host::HostSymlinks;
use fence_policy::{Symlinks, resolve_in};
use rustc_hash::{FxHashMap, FxHashSet};
use std::borrow::Cow;
use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;

const MAX_LINKS: usize = 1 << 20;
const MAX_CACHED_HOST_PATHS: usize = 16_384;

/// The links that every current distribution has. A log does not show them, so the rules and the
/// paths that are judged both lose them: `/bin/rm` and `/usr/bin/rm` are then one file.
pub struct UsualSymlinks;

const USUAL: [(&[u8], &[u8]); 5] = [
    (b"/lib", b"/usr/lib"),
    (b"/lib64", b"/usr/lib64"),
    (b"/bin", b"/usr/bin"),
    (b"/sbin", b"/usr/sbin"),
    (b"/var/run", b"/run"),
];

impl Symlinks for UsualSymlinks {
    fn read_link(&self, path: &[u8]) -> Option<Vec<u8>> {
        USUAL.iter().find(|(link, _)| *link == path).map(|(_, target)| target.to_vec())
    }
}

impl UsualSymlinks {
    pub fn follow(path: &[u8]) -> Cow<'_, [u8]> {
        let moved = USUAL.iter().find_map(|(link, target)| moved(path, link, target));
        moved.map_or(Cow::Borrowed(path), Cow::Owned)
    }
}

/// Where `path` is once `from` has become `to`, if that changes it.
pub fn moved(path: &[u8], from: &[u8], to: &[u8]) -> Option<Vec<u8>> {
    let rest = path.strip_prefix(from).filter(|rest| matches!(rest, [] | [b'/', ..]))?;
    Some([to, rest].concat())
}

/// Each path that was looked at, with its text if it is a link.
type HostCache = FxHashMap<Vec<u8>, Option<Vec<u8>>>;

/// The links that the log shows being made, over this machine's if those were asked for.
#[derive(Default)]
pub struct MadeSymlinks {
    texts: FxHashMap<Path, Box<[u8]>>,
    /// The same paths in order, to find those below a folder.
    sorted: BTreeSet<Path>,
    /// The lengths that those paths have had, which spare most lookups the hash of a long one.
    lengths: FxHashSet<usize>,
    host: Option<RefCell<HostCache>>,
}

impl MadeSymlinks {
    pub fn new(with_host: bool) -> Self {
        Self { host: with_host.then(RefCell::default), ..Self::default() }
    }

    pub fn text(&self, path: &[u8]) -> Option<&[u8]> {
        self.lengths.get(&path.len())?;
        self.texts.get(path).map(|text| &**text)
    }

    /// Returns false if there are too many.
    pub fn add(&mut self, path: &[u8], text: Box<[u8]>) -> bool {
        let has_room = self.texts.len() < MAX_LINKS;
        if has_room {
            let path = Path::from(path);
            self.lengths.insert(path.len());
            self.sorted.insert(path.clone());
            self.texts.insert(path, text);
        }
        has_room
    }

    pub fn remove(&mut self, path: &[u8]) -> Option<Box<[u8]>> {
        let text = self.texts.remove(path)?;
        self.sorted.remove(path);
        Some(text)
    }

    pub fn rename(&mut self, from: &[u8], to: &[u8], exchanges: bool) {
        let (moving, replaced) = (self.take_tree(from, to), self.take_tree(to, from));
        for (path, text) in moving.into_iter().chain(replaced.into_iter().filter(|_| exchanges)) {
            self.add(&path, text);
        }
    }

    /// Removes the links at and below `from`, and returns them as they would be below `to`.
    fn take_tree(&mut self, from: &[u8], to: &[u8]) -> Vec<(Vec<u8>, Box<[u8]>)> {
        let below = Path::from([from, b"/"].concat());
        let paths = self.sorted.range(below.clone()..).take_while(|path| path.starts_with(&below));
        let paths: Vec<Path> = paths.cloned().chain([from.into()]).collect();
        paths.iter().filter_map(|path| moved(path, from, to).zip(self.remove(path))).collect()
    }

    /// `path` as the task's call would find it from `folder`. `None` if it leads through a descriptor or a
    /// process's folder that the log does not name.
    pub fn resolve(
        &self,
        tasks: &Tasks,
        task: &Task,
        folder: &[u8],
        path: &[u8],
        follow: bool,
    ) -> Option<Vec<u8>> {
        let view = View { made: self, tasks, task, unknown: Cell::new(None) };
        let resolved = resolve_in(&view, folder, path, follow);
        view.unknown.take().is_none_or(|unknown| unknown == resolved).then_some(resolved)
    }
}

struct View<'a> {
    made: &'a MadeSymlinks,
    tasks: &'a Tasks,
    task: &'a Task,
    /// A link in `/proc` whose target is unknown.
    unknown: Cell<Option<Vec<u8>>>,
}

impl Symlinks for View<'_> {
    fn read_link(&self, path: &[u8]) -> Option<Vec<u8>> {
        let own = |name: &str| Some(format!("/proc/self/{name}").into_bytes());
        match path {
            b"/dev/fd" => own("fd"),
            b"/dev/stdin" => own("fd/0"),
            b"/dev/stdout" => own("fd/1"),
            b"/dev/stderr" => own("fd/2"),
            _ if path.starts_with(b"/proc/") => self.in_proc(path),
            _ => self.made.text(path).map(<[u8]>::to_vec).or_else(|| self.on_host(path)),
        }
    }
}

impl View<'_> {
    fn in_proc(&self, path: &[u8]) -> Option<Vec<u8>> {
        let (owner, rest) = str::from_utf8(path).ok()?.strip_prefix("/proc/")?.split_once('/')?;
        let rest = match rest.strip_prefix("task/") {
            Some(thread) => thread.split_once('/')?.1,
            None => rest,
        };
        let task = match owner {
            "self" | "thread-self" => Some(self.task),
            pid => self.tasks.find(pid.parse().ok()?).map(|task| &**task),
        };
        let target = match rest {
            "root" => return Some(b"/".to_vec()),
            "cwd" => task.and_then(Task::cwd),
            "exe" => task.map(|task| task.process.exe.borrow().clone()),
            _ => {
                let fd = rest.strip_prefix("fd/")?.parse().ok()?;
                match task.and_then(|task| task.opened(fd)) {
                    Some(Opened::File { path, .. }) => Some(path),
                    _ => None,
                }
            }
        };
        let target = target.filter(|target| !target.is_empty());
        if target.is_none() {
            self.unknown.set(Some(path.to_vec()));
        }
        target.map(|target| target.to_vec())
    }

    fn on_host(&self, path: &[u8]) -> Option<Vec<u8>> {
        let mut seen =
            self.made.host.as_ref().filter(|_| path.len() < libc::PATH_MAX as usize)?.borrow_mut();
        if let Some(known) = seen.get(path) {
            return known.clone();
        }
        if seen.len() >= MAX_CACHED_HOST_PATHS {
            seen.clear();
        }
        seen.entry(path.to_vec()).or_insert(HostSymlinks.read_link(path)).clone()
    }
}
