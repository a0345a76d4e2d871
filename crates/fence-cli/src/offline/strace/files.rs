//! The calls that open or change files, and the folder from which each task names them.

use super::links::moved;
use super::machine::{CLOSE_ON_EXEC, Machine};
use super::record::Origin;
use super::syntax::{self, Extent, Fd, Names, TracedCall};
use super::tasks::{Opened, Path, Task};
use crate::offline::{Gap, is_violation};
use fence_policy::builtin;
use fence_policy::judge::{Act, Change};
use fence_policy::syscalls::{Follow, Form, Role};

/// A folder can lie deeper than any one path can say. Past this, it counts as unknown.
const MAX_PATH_BYTES: usize = 64 << 10;

const WRITES: u64 = 0x1 | 0x2 | CREATES | 0x200;
const CREATES: u64 = 0x40;
const EXCLUSIVE: u64 = 0x80;
const PATH_ONLY: u64 = 0x20_0000;
const UNNAMED_FILE: u64 = 0x40_0000;
/// Its value differs between architectures, so it counts only beside `O_PATH` or with ELOOP.
const NO_FOLLOW: u64 = 0x2_0000;
const OPEN_FLAGS: &Names = &[
    ("O_CLOEXEC", CLOSE_ON_EXEC),
    ("O_WRONLY", 0x1),
    ("O_RDWR", 0x2),
    ("O_ACCMODE", 0x3),
    ("O_CREAT", CREATES),
    ("O_EXCL", EXCLUSIVE),
    ("O_TRUNC", 0x200),
    ("O_NOFOLLOW", NO_FOLLOW),
    ("O_PATH", PATH_ONLY),
    ("O_TMPFILE", UNNAMED_FILE),
];
const AT_NO_FOLLOW: u64 = 0x100;
const AT_FOLLOW: u64 = 0x400;
const AT_FLAGS: &Names = &[("AT_SYMLINK_NOFOLLOW", AT_NO_FOLLOW), ("AT_SYMLINK_FOLLOW", AT_FOLLOW)];

/// A file as a call names it.
#[derive(Clone, Copy)]
pub struct Operand<'a> {
    pub base: Option<Fd<'a>>,
    pub name: &'a [u8],
}

impl<'a> Operand<'a> {
    /// The one that starts at this argument.
    pub fn at(call: &TracedCall<'a>, index: usize, form: Form) -> Self {
        match form {
            Form::Path => Self { base: Some(Fd::CWD), name: call.args[index] },
            Form::At => Self { base: call.fd(index), name: call.args[index + 1] },
        }
    }

    /// The call is about the descriptor itself.
    pub fn is_descriptor(self) -> bool {
        matches!(self.name, b"NULL" | b"\"\"") && self.base.is_some_and(|fd| fd.number >= 0)
    }
}

/// The path that `-y` gives for a descriptor, if it has one.
fn noted_path(fd: Fd) -> Option<Vec<u8>> {
    let mut path = Vec::new();
    syntax::unescape(fd.note?, &mut path);
    path.truncate(path.strip_suffix(b" (deleted)").unwrap_or(&path).len());
    (path.starts_with(b"/") && !path.starts_with(b"/memfd:")).then_some(path)
}

/// Whether the kernel gave up before it had a file to act on.
fn names_nothing(origin: &Origin) -> bool {
    matches!(origin.errno, Some(libc::EFAULT | libc::EBADF | libc::ENAMETOOLONG))
}

impl Machine<'_, '_> {
    pub fn path_of(&self, task: &Task, fd: Fd) -> Option<Path> {
        match (noted_path(fd), fd.number) {
            (Some(path), _) => Some(path.into()),
            (None, libc::AT_FDCWD) => task.cwd(),
            (None, number) => match task.opened(number)? {
                Opened::File { path, .. } => Some(path),
                Opened::Socket(_) | Opened::Nameless => None,
            },
        }
    }

    /// The resolved path. If there is none but the call may have acted, that is counted as a gap.
    pub fn locate(&mut self, origin: &Origin, operand: Operand, follow: bool) -> Option<Vec<u8>> {
        let mut name = Vec::with_capacity(operand.name.len());
        let extent = syntax::string(operand.name, &mut name);
        if extent != Some(Extent::Whole) && !operand.is_descriptor() {
            if !names_nothing(origin) {
                self.recorder.gap(Gap::Undecoded, origin.mark);
            }
            return None;
        }
        if name.is_empty() && origin.errno == Some(libc::ENOENT) {
            return None;
        }
        self.locate_name(origin, operand.base, name, follow)
    }

    pub fn locate_name(
        &mut self,
        origin: &Origin,
        base: Option<Fd>,
        name: Vec<u8>,
        follow: bool,
    ) -> Option<Vec<u8>> {
        let task = &*origin.task;
        let folder = match base {
            _ if name.starts_with(b"/") => Some(Path::default()),
            None => None,
            Some(base) => {
                let folder = self.path_of(task, base);
                if base.number == libc::AT_FDCWD {
                    let mut own = task.folder.borrow_mut();
                    own.is_used_by_thread |= task.is_thread && base.note.is_none();
                    own.path.clone_from(&folder);
                }
                folder
            }
        };
        let path = folder.and_then(|folder| self.resolve(task, &folder, &name, follow));
        if path.is_none() && !names_nothing(origin) {
            self.recorder.gap(Gap::Unresolved, origin.mark);
        }
        path
    }

    fn resolve(&self, task: &Task, folder: &[u8], name: &[u8], follow: bool) -> Option<Vec<u8>> {
        let fits = folder.len() + name.len() < MAX_PATH_BYTES;
        fits.then(|| self.links.resolve(&self.tasks, task, folder, name, follow))?
    }

    pub fn open(&mut self, origin: &Origin, call: &TracedCall, form: Form) {
        let value = call.args[form.width()];
        let flags =
            if origin.op == "openat2" { syntax::member(value, "flags=") } else { Some(value) };
        match flags.filter(|flags| !flags.is_empty()) {
            Some(flags) => self.open_with(origin, call, form, syntax::flags(flags, OPEN_FLAGS)),
            None if names_nothing(origin) => {}
            None => self.recorder.gap(Gap::Undecoded, origin.mark),
        }
    }

    pub fn create(&mut self, origin: &Origin, call: &TracedCall) {
        self.open_with(origin, call, Form::Path, CREATES);
    }

    fn open_with(&mut self, origin: &Origin, call: &TracedCall, form: Form, flags: u64) {
        let has = |wanted: u64| flags & wanted == wanted;
        let stays = has(CREATES | EXCLUSIVE)
            || has(PATH_ONLY | NO_FOLLOW)
            || has(NO_FOLLOW) && call.errno() == libc::ELOOP;
        let for_writing = flags & WRITES != 0 && !has(PATH_ONLY);
        let noted = call.returned_fd().and_then(noted_path).filter(|_| !has(UNNAMED_FILE));
        let spelt = self.locate(origin, Operand::at(call, 0, form), !stays);
        // A stream that the first process was given is its own, wherever it leads.
        let is_stream =
            |path: &Vec<u8>| matches!(path.strip_prefix(b"/proc/self/fd/"), Some([b'0'..=b'2']));
        let noted =
            noted.filter(|noted| spelt.as_ref().is_none_or(|s| s != noted && !is_stream(s)));
        let Some(path) = noted.as_deref().or(spelt.as_deref()) else {
            return self.keep(origin, call, None, false);
        };
        self.last_writer = for_writing.then_some(origin.mark.tid);
        if !has(PATH_ONLY) {
            let change = Change::of_open(has(CREATES), call.errno());
            let act = |path| match for_writing {
                true => Act::Write { path, from: None, change },
                false => Act::Read { path },
            };
            let mut judged = (act(path), self.recorder.judge(origin, act(path)));
            // The rules were not bound through the link that `-y` shows, so a deny rule may know
            // the file only by the name that the call gave.
            if let Some(spelt) =
                spelt.as_deref().filter(|_| noted.is_some() && !is_violation(&judged.1))
            {
                let by_name = self.recorder.judge(origin, act(spelt));
                let is_named =
                    by_name.rule.as_ref().is_some_and(|rule| !builtin::is_reserved(rule));
                if is_violation(&by_name) && is_named {
                    judged = (act(spelt), by_name);
                }
            }
            self.recorder.record_as(origin, judged.0, judged.1, |_| {});
        }
        if call.succeeded() {
            let opened = Opened::File { path: path.into(), for_writing };
            self.keep(origin, call, Some(opened), has(CLOSE_ON_EXEC));
        }
    }

    pub fn change(
        &mut self,
        origin: &Origin,
        call: &TracedCall,
        form: Form,
        change: Change,
        follow: Follow,
    ) {
        let operand = Operand::at(call, 0, form);
        if operand.is_descriptor() {
            return self.change_by_fd(origin, operand.base);
        }
        let follows = match follow {
            Follow::Always => true,
            Follow::Never => false,
            Follow::ByFlags(index) => syntax::flags(call.args[index], AT_FLAGS) & AT_NO_FOLLOW == 0,
        };
        let Some(path) = self.locate(origin, operand, follows) else { return };
        self.recorder.record(origin, Act::Write { path: &path, from: None, change });
        if change == Change::Remove && call.succeeded() {
            self.links.remove(&path);
            self.network.forget_socket(&path);
        }
    }

    /// A file that was opened for writing has had its verdict, so it gets no second one.
    pub fn change_by_fd(&mut self, origin: &Origin, fd: Option<Fd>) {
        let Some(fd) = fd else { return self.recorder.gap(Gap::Undecoded, origin.mark) };
        let is_judged = match origin.task.opened(fd.number) {
            Some(Opened::File { for_writing, .. }) => for_writing,
            Some(Opened::Socket(_) | Opened::Nameless) => true,
            // `touch` copies the descriptor that it has just opened, which such a log hides.
            None => !self.shows_descriptors && self.last_writer == Some(origin.mark.tid),
        };
        match self.path_of(&origin.task, fd) {
            _ if is_judged || names_nothing(origin) => {}
            Some(path) => {
                let act = Act::Write { path: &path, from: None, change: Change::Other };
                self.recorder.record(origin, act);
            }
            None if fd.note.is_some() => {}
            None => self.recorder.gap(Gap::Unresolved, origin.mark),
        }
    }

    pub fn rename(&mut self, origin: &Origin, call: &TracedCall, form: Form) {
        let Some((from, to)) = self.give_name(origin, call, form, Change::Rename, false) else {
            return;
        };
        let exchanges = syntax::flags(call.args[4], &[("RENAME_EXCHANGE", 2)]) & 2 != 0;
        self.links.rename(&from, &to, exchanges);
        let update = |path: &mut Path| {
            let back = || moved(path, &to, &from).filter(|_| exchanges);
            if let Some(new) = moved(path, &from, &to).or_else(back) {
                *path = new.into();
            }
        };
        // Threads share their process's folder and descriptors, which must move only once.
        for task in self.tasks.live().filter(|task| !task.is_thread) {
            task.folder.borrow_mut().path.iter_mut().for_each(update);
            for descriptor in task.descriptors.borrow_mut().values_mut() {
                if let Opened::File { path, .. } = &mut descriptor.opened {
                    update(path);
                }
            }
        }
    }

    pub fn link(&mut self, origin: &Origin, call: &TracedCall, form: Form) {
        let follows = syntax::flags(call.args[4], AT_FLAGS) & AT_FOLLOW != 0;
        if let Some((from, to)) = self.give_name(origin, call, form, Change::Link, follows)
            && let Some(text) = self.links.text(&from)
        {
            self.add_link(origin, &to, text.into());
        }
    }

    /// Returns both names, if the file got the new one.
    fn give_name(
        &mut self,
        origin: &Origin,
        call: &TracedCall,
        form: Form,
        change: Change,
        follows: bool,
    ) -> Option<(Vec<u8>, Vec<u8>)> {
        let from = self.locate(origin, Operand::at(call, 0, form), follows);
        let to = self.locate(origin, Operand::at(call, form.width(), form), false);
        let path = to.as_deref().or(from.as_deref())?;
        self.recorder.record(origin, Act::Write { path, from: from.as_deref(), change });
        from.zip(to).filter(|(from, to)| call.succeeded() && from != to)
    }

    pub fn symlink(&mut self, origin: &Origin, call: &TracedCall, form: Form) {
        let Some(path) = self.locate(origin, Operand::at(call, 1, form), false) else { return };
        self.recorder.record(origin, Act::Write { path: &path, from: None, change: Change::Other });
        let mut text = Vec::new();
        match syntax::string(call.args[0], &mut text) {
            _ if call.errno() != 0 => {}
            Some(Extent::Whole) if text.len() <= MAX_PATH_BYTES => {
                self.add_link(origin, &path, text.into())
            }
            _ => self.recorder.gap(Gap::Undecoded, origin.mark),
        }
    }

    fn add_link(&mut self, origin: &Origin, path: &[u8], text: Box<[u8]>) {
        if !self.links.add(path, text) {
            self.recorder.gap(Gap::Overflow, origin.mark);
        }
    }

    pub fn move_to(&mut self, origin: &Origin, call: &TracedCall, role: Role) {
        if !call.succeeded() {
            return;
        }
        let (task, mut name) = (&*origin.task, Vec::new());
        let is_whole = syntax::string(call.args[0], &mut name) == Some(Extent::Whole);
        let path = match role {
            Role::Fchdir => call.fd(0).and_then(|fd| self.path_of(task, fd)),
            Role::Getcwd if is_whole && name.starts_with(b"/") => Some(name.into()),
            Role::Getcwd => return,
            _ if !is_whole => None,
            _ => {
                let base = if name.starts_with(b"/") { Some(Path::default()) } else { task.cwd() };
                base.and_then(|base| self.resolve(task, &base, &name, true)).map(Path::from)
            }
        };
        if path == task.cwd() {
            return;
        }
        let mut folder = task.folder.borrow_mut();
        if !self.is_ordered && role != Role::Getcwd && (task.is_thread || folder.is_used_by_thread)
        {
            self.recorder.gap(Gap::Unordered, origin.mark);
        }
        folder.path = path;
        self.tasks.has_moved = true;
    }
}
