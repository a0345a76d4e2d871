//! Naming files: by walking dentries and mounts, or by the string that a call was given.

use crate::kernel::{self, Path, SHORT_NAME, Task};
use crate::scratch::{MAX_STRING, Scratch};
use crate::session::Session;
use crate::stage::Stage;
use crate::verifier::{below, repeat};
use fence_common::automaton::MatchResult;
use fence_common::maps::{NO_ARGUMENT, Operand};
use fence_common::record::{MAX_PATH, RecordFlags};

pub const AT_FDCWD: i32 = -100;
/// Some file systems allow names past the usual 255 bytes.
const MAX_NAME: usize = 2048;
const PATH_END: u32 = MAX_PATH as u32 - 1;

impl Scratch {
    /// Walks up from `path` to the current task's root, into `self.path[self.walk.start..]`.
    #[inline(never)]
    pub fn walk(&mut self, path: &Path) {
        let top = Task::current().root();
        let walk = &mut self.walk;
        (walk.dentry, walk.mount) = (path.dentry, path.mount());
        (walk.top_dentry, walk.top_mount) = (top.dentry, top.mount());
        walk.mount_root = walk.mount.root();
        (walk.start, walk.last_name) = (PATH_END, 0);
        walk.flags = RecordFlags::UNFINISHED | RecordFlags::CUT;
        repeat(MAX_PATH as u32, |_| self.climb());
        if self.walk.start == PATH_END {
            self.prepend(b'/');
        }
    }

    /// One step up; false when the walk is over.
    #[inline(always)]
    fn climb(&mut self) -> bool {
        let walk = &mut self.walk;
        if walk.dentry == walk.top_dentry && walk.mount == walk.top_mount {
            walk.flags = RecordFlags::NONE;
            return false;
        }
        if walk.dentry == walk.mount_root {
            let parent = walk.mount.parent();
            if parent == walk.mount {
                // Else it is the top of another mount namespace, as for a socket of the host's.
                let is_detached = walk.mount.is_detached();
                walk.flags = if is_detached { RecordFlags::DETACHED } else { RecordFlags::NONE };
                return false;
            }
            (walk.dentry, walk.mount, walk.mount_root) =
                (walk.mount.point(), parent, parent.root());
            return true;
        }
        let parent = walk.dentry.parent();
        let is_top = parent == walk.dentry;
        if is_top {
            if walk.start != PATH_END {
                return false;
            }
            walk.flags = RecordFlags::ANONYMOUS;
        }
        let (name, length) = walk.dentry.name();
        if length as usize >= MAX_NAME || length + SHORT_NAME as u32 >= walk.start {
            return false;
        }
        if walk.start == PATH_END {
            walk.last_name = length + 1;
        }
        // The path grows backwards, so what is copied from before a name does no harm.
        let end = below::<MAX_PATH>(walk.start - SHORT_NAME as u32) + SHORT_NAME;
        walk.start -= length;
        walk.dentry = parent;
        let (start, path) = (below::<MAX_PATH>(walk.start), self.path.as_mut_ptr());
        if length as usize > SHORT_NAME
            || !kernel::copy_short_name(path.wrapping_add(end), name + u64::from(length))
        {
            kernel::copy(path.wrapping_add(start), below::<MAX_NAME>(length), name);
        }
        self.prepend(b'/');
        !is_top
    }

    #[inline(always)]
    fn prepend(&mut self, byte: u8) {
        self.walk.start -= 1;
        self.path[below::<MAX_PATH>(self.walk.start)] = byte;
    }

    /// The address and length of the path just walked.
    #[inline(always)]
    pub fn walked(&self) -> (u64, u32) {
        (
            self.path.as_ptr() as u64 + below::<MAX_PATH>(self.walk.start) as u64,
            PATH_END - self.walk.start,
        )
    }

    /// Adds the resolved name of `path` to the part being filled.
    #[inline(always)]
    pub fn append_path(&mut self, path: &Path) {
        self.walk(path);
        let (address, length) = self.walked();
        self.append(address, length);
        self.flag(self.walk.flags);
    }

    /// Adds the file that a call's arguments name: its folder resolved, and its string as given.
    #[inline(never)]
    pub fn append_operand(&mut self, operand: Operand) {
        let folder = if operand.folder == NO_ARGUMENT {
            AT_FDCWD
        } else {
            self.argument(operand.folder) as i32
        };
        let address = if operand.name == NO_ARGUMENT { 0 } else { self.argument(operand.name) };
        self.name.length = 0;
        if address != 0 {
            match kernel::copy_user_string(self.string.as_mut_ptr(), MAX_STRING, address) {
                Some(length) => self.name.length = length,
                None => self.flag(RecordFlags::UNFINISHED),
            }
        }
        self.append_string(folder);
    }

    /// Ends a part that holds an operand.
    #[inline(always)]
    pub fn end_operand<const PART: usize>(&mut self) {
        self.header.set_walked::<PART>(self.name.walked);
        self.end_part::<PART>();
    }

    /// As `append_operand`, for a name of `self.name.length` bytes in `self.string`, relative to the
    /// current folder.
    #[inline(always)]
    pub fn append_name(&mut self) {
        self.append_string(AT_FDCWD);
    }

    #[inline(never)]
    fn append_string(&mut self, folder: i32) {
        (self.name.offset, self.name.walked) = (0, 0);
        self.name.folder = folder as u32;
        if self.name.length == 0 || self.string[0] != b'/' || self.skip_magic_link() {
            let (task, folder) = (Task::current(), self.name.folder);
            let base = match folder as i32 {
                AT_FDCWD => task.folder(),
                _ => match task.file(folder) {
                    Some(file) => file.path(),
                    None => return self.flag(RecordFlags::UNFINISHED),
                },
            };
            self.append_path(&base);
            self.name.walked = self.length - self.part_start;
            if self.name.offset >= self.name.length {
                return;
            }
            if self.string[0] == b'.' && self.string[1] == b'/' {
                self.name.offset = 2;
            }
            if self.walk.start + 1 != PATH_END
                && self.string[below::<MAX_STRING>(self.name.offset)] != b'/'
            {
                self.append_byte(b'/');
            }
        }
        let start = self.string.as_ptr() as u64 + below::<MAX_STRING>(self.name.offset) as u64;
        self.append(start, self.name.length - self.name.offset);
    }

    /// Only the kernel knows where `/proc/self/cwd` or `/proc/self/fd/N` led at the time. If the
    /// string starts so, this moves the offset past that and puts the descriptor in `self.name.folder`.
    #[inline(always)]
    fn skip_magic_link(&mut self) -> bool {
        if self.starts_with(b"/proc/self/cwd/") {
            (self.name.offset, self.name.folder) = (14, AT_FDCWD as u32);
            return true;
        } else if self.starts_with(b"/proc/self/fd/") {
            self.name.offset = 14;
        } else if self.starts_with(b"/dev/fd/") {
            self.name.offset = 8;
        } else {
            return false;
        }
        self.name.folder = 0;
        repeat(8, |_| {
            let digit = self.string[below::<MAX_STRING>(self.name.offset)].wrapping_sub(b'0');
            if digit < 10 {
                self.name.folder = self.name.folder * 10 + u32::from(digit);
                self.name.offset += 1;
            }
            digit < 10
        });
        true
    }

    /// For prefixes of 8 to 16 bytes, which two overlapping words cover.
    #[inline(always)]
    fn starts_with<const N: usize>(&self, prefix: &[u8; N]) -> bool {
        let word = |bytes: &[u8], at: usize| {
            bytes.get(at..).and_then(<[u8]>::first_chunk).map(|word| u64::from_ne_bytes(*word))
        };
        self.name.length as usize > N
            && word(&self.string, 0) == word(prefix, 0)
            && word(&self.string, N - 8) == word(prefix, N - 8)
    }

    /// The match result on the part being filled, with `.`, `..` and doubled slashes taken out but with
    /// its links unresolved: the programs cannot follow them, so the daemon judges the path again.
    #[inline(never)]
    pub fn match_spelling(&mut self, session: &Session) -> MatchResult {
        // Read backwards, so that `..` only has to count the names to skip.
        self.walk.start = PATH_END;
        self.normalising.name_end = PATH_END;
        self.normalising.names_to_skip = 0;
        (self.normalising.has_dot_dot, self.normalising.given_names) = (0, 0);
        repeat(self.length - self.part_start, |index| {
            let byte = self.byte(self.length - 1 - index);
            if byte == b'/' {
                // The slash after the root folder is that folder's whole path.
                let is_given = self.length - self.part_start - index >= self.name.walked;
                self.normalising.given_names += u32::from(is_given);
                self.close_name();
            } else {
                self.prepend(byte);
            }
            self.walk.start > 1
        });
        if self.walk.start == PATH_END {
            self.prepend(b'/');
        }
        let (address, length) = self.walked();
        let end = self.length;
        self.append(address, length);
        self.length = end;
        let (table, root) = Stage::of(session.key).paths(session);
        MatchResult(self.match_bytes(table, root, end, length))
    }

    /// Keeps or drops the name in `path[walk.start..name_end]`.
    #[inline(always)]
    fn close_name(&mut self) {
        let length = self.normalising.name_end - self.walk.start;
        let start = below::<MAX_PATH>(self.walk.start);
        let dotted = self.path[start] == b'.';
        if length == 2 && dotted && self.path[start + 1] == b'.' {
            self.normalising.names_to_skip += 1;
            self.normalising.has_dot_dot = 1;
        } else if length > 1 || (length == 1 && !dotted) {
            if self.normalising.names_to_skip == 0 {
                self.prepend(b'/');
                self.normalising.name_end = self.walk.start;
            } else {
                self.normalising.names_to_skip -= 1;
            }
        }
        self.walk.start = self.normalising.name_end;
    }
}
