//! Judging a change of times or extended attributes, whose hooks have a dentry and no mount.
//!
//! A file has a name for each mount that shows it. The act is refused if it has none that is allowed.

use super::files::{self, Act};
use crate::kernel::{Dentry, Mount, Task};
use crate::scratch::Scratch;
use crate::session::Session;
use crate::verifier::repeat;
use fence_common::record::RecordFlags;

/// A mount takes up to two steps, and a namespace holds 100,000 at most.
const MAX_STEPS: u32 = 1 << 18;

#[repr(C)]
pub struct MountSearch {
    dentry: Dentry,
    top: Mount,
    mount: Mount,
    /// The first that gives the file a forbidden name, or 0.
    forbidding: Mount,
    /// The mount's children have been visited.
    is_leaving: u32,
    is_allowed: u32,
}

#[inline(always)]
pub fn change(scratch: &mut Scratch, session: &Session, dentry: Dentry) -> bool {
    let task = Task::current();
    scratch.notes.lengths = [0; 2];
    // An overlay repeats the act on its upper file, with its own credentials.
    if task.has_borrowed_credentials() {
        return false;
    }
    let search = &mut scratch.mount_search;
    (search.dentry, search.top, search.forbidding) = (dentry, task.root().mount(), Mount(0));
    (search.mount, search.is_leaving, search.is_allowed) = (search.top, 0, 0);
    repeat(MAX_STEPS, |_| {
        if scratch.mount_search.is_leaving == 0 {
            try_mount(scratch, session);
        }
        scratch.mount_search.is_allowed == 0 && scratch.mount_search.step()
    });
    let search = &scratch.mount_search;
    search.is_allowed == 0
        && search.forbidding.0 != 0
        && files::change(scratch, session, &search.forbidding.path_of(search.dentry), Act::Unnamed)
}

#[inline(always)]
fn try_mount(scratch: &mut Scratch, session: &Session) {
    let MountSearch { mount, dentry, .. } = scratch.mount_search;
    if mount.root().file_system() != dentry.file_system() {
        return;
    }
    let is_refused = files::change(scratch, session, &mount.path_of(dentry), Act::Unnamed);
    // Else the mount shows another part of that file system.
    if scratch.walk.flags == RecordFlags::NONE {
        let search = &mut scratch.mount_search;
        search.is_allowed = u32::from(!is_refused);
        if search.forbidding.0 == 0 {
            search.forbidding = search.mount;
        }
    }
}

impl MountSearch {
    /// Depth first; false when the tree is done.
    #[inline(always)]
    fn step(&mut self) -> bool {
        if self.is_leaving == 0
            && let Some(child) = self.mount.children().advance()
        {
            self.mount = Mount::listed_at(child);
            return true;
        }
        // A mount that was unmounted meanwhile is its own parent, and its own sibling.
        if self.mount == self.top || self.mount == self.mount.parent() {
            return false;
        }
        (self.mount, self.is_leaving) = match self.mount.next_sibling() {
            Some(sibling) => (sibling, 0),
            None => (self.mount.parent(), 1),
        };
        true
    }
}
