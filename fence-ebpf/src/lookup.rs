//! Looking a call's string up in the kernel's cache of names, just after the call has used it.
//!
//! The daemon cannot tell whether a file that is gone was a symlink. This proves that none was. The
//! lists are read without their locks, so every step is checked, and any doubt gives no proof.

use crate::kernel::{self, Dentry, List, Mount, Task};
use crate::paths::AT_FDCWD;
use crate::scratch::{MAX_STRING, Scratch};
use crate::verifier::{below, repeat};

const MAX_NAMES: u32 = 256;
/// How many of a folder's cached entries, or of a mount's children, are looked at.
const MAX_SIBLINGS: u32 = 4096;
const S_IFLNK: u16 = 0o120_000;
const WORD: u32 = 8;

#[repr(C)]
pub struct Lookup {
    dentry: Dentry,
    mount: Mount,
    siblings: List,
    /// The address of the name that is being compared.
    candidate: u64,
    /// The name at hand is `string[start..end]`.
    start: u32,
    end: u32,
    /// The result of the last loop.
    is_found: u32,
    is_proven: u32,
}

impl Scratch {
    /// Whether no name in the last operand's string is a symlink. It has no `..` either.
    #[inline(never)]
    pub fn has_no_link(&mut self) -> bool {
        let task = Task::current();
        let base = match self.name.folder as i32 {
            _ if self.name.walked == 0 => task.root(),
            AT_FDCWD => task.folder(),
            _ => match task.file(self.name.folder) {
                Some(file) => file.path(),
                None => return false,
            },
        };
        let lookup = &mut self.lookup;
        (lookup.dentry, lookup.mount) = (base.dentry, base.mount());
        (lookup.start, lookup.is_proven) = (self.name.offset, 0);
        repeat(MAX_NAMES, |_| self.descend());
        self.lookup.is_proven != 0
    }

    /// One name down; false when the lookup is over.
    #[inline(always)]
    fn descend(&mut self) -> bool {
        if self.lookup.start >= self.name.length {
            self.lookup.is_proven = 1;
            return false;
        }
        self.lookup.end = self.lookup.start;
        repeat(self.name.length - self.lookup.start, |_| {
            let is_in_name = self.string[below::<MAX_STRING>(self.lookup.end)] != b'/';
            self.lookup.end += u32::from(is_in_name);
            is_in_name
        });
        let length = self.lookup.end - self.lookup.start;
        let is_dot = length == 1 && self.string[below::<MAX_STRING>(self.lookup.start)] == b'.';
        if length != 0 && !is_dot && !(self.find_child() && self.cross_mounts()) {
            return false;
        }
        self.lookup.start = self.lookup.end + 1;
        true
    }

    /// False unless the name at hand is cached, and is no symlink.
    #[inline(always)]
    fn find_child(&mut self) -> bool {
        (self.lookup.siblings, self.lookup.is_found) = (self.lookup.dentry.children(), 0);
        repeat(MAX_SIBLINGS, |_| {
            let Some(child) = self.lookup.siblings.advance().map(Dentry::listed_at) else {
                return false;
            };
            let (name, length) = child.name();
            self.lookup.candidate = name;
            if length != self.lookup.end - self.lookup.start || !self.is_candidate_the_name() {
                return true;
            }
            // A removed file that is still open keeps its name in the list.
            let kind = if child.parent() == self.lookup.dentry { child.file_type() } else { 0 };
            (self.lookup.dentry, self.lookup.is_found) = match kind {
                0 | S_IFLNK => (self.lookup.dentry, 0),
                _ => (child, 1),
            };
            kind == 0
        });
        self.lookup.is_found != 0
    }

    #[inline(always)]
    fn is_candidate_the_name(&mut self) -> bool {
        repeat((self.lookup.end - self.lookup.start).div_ceil(WORD), |index| {
            let at = self.lookup.start + index * WORD;
            let given = self.string.as_ptr().wrapping_add(below::<MAX_STRING>(at));
            // SAFETY: the verifier checks the place, and allows it to be unaligned.
            let given = unsafe { given.cast::<u64>().read_volatile() };
            let cached: u64 = kernel::read(self.lookup.candidate + u64::from(index * WORD));
            let past_the_end = WORD.saturating_sub(self.lookup.end - at);
            let is_same = (given ^ cached) << (8 * past_the_end % 64) == 0;
            self.lookup.candidate *= u64::from(is_same);
            is_same
        });
        self.lookup.candidate != 0
    }

    /// Steps onto whatever is mounted at the dentry. False if that cannot be told.
    #[inline(always)]
    fn cross_mounts(&mut self) -> bool {
        (self.lookup.siblings, self.lookup.is_found) = (self.lookup.mount.children(), 0);
        repeat(MAX_SIBLINGS, |_| {
            let lookup = &mut self.lookup;
            let Some(child) = lookup.siblings.advance().map(Mount::listed_at) else {
                lookup.is_found = 1;
                return false;
            };
            if child.point() == lookup.dentry {
                (lookup.mount, lookup.dentry) = (child, child.root());
                lookup.siblings = child.children();
                return child.root().file_type() != S_IFLNK;
            }
            child.parent() == lookup.mount
        });
        self.lookup.is_found != 0
    }
}
