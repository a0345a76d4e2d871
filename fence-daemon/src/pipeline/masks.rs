//! A mask stays on its file when the host renames that, or a folder above it. The refusal then has a
//! name that no rule knows, so it is judged by the name at which the mask was laid.

use super::record::Record;
use super::translator::Translator;
use fence_model::{Event, Verdict};
use fence_policy::judge::Judgement;
use fence_policy::syscalls;
use fence_sandbox::confine::mounts;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

/// Where each of a session's masks was laid, by its mount's id. Clones share one table.
#[derive(Clone, Default)]
pub struct MaskTable(Arc<Mutex<FxHashMap<u64, OsString>>>);

impl MaskTable {
    pub fn replace(&self, masks: &[(u64, OsString)]) {
        *self.0.lock() = masks.iter().cloned().collect();
    }

    pub fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    pub fn has_below(&self, path: &str) -> bool {
        self.0.lock().values().any(|masked| std::path::Path::new(masked).starts_with(path))
    }
}

impl Translator {
    /// The rule that refused this call by a mask that has moved, if one did.
    pub(super) fn judge_moved_mask(
        &self,
        record: &Record,
        path: &[u8],
        from: Option<&[u8]>,
        event: &mut Event,
    ) -> Option<Judgement> {
        let is_refusal =
            matches!(record.error(), libc::EACCES | libc::EROFS | libc::EBUSY | libc::EXDEV);
        if !is_refusal || self.profile.masks.0.lock().is_empty() {
            return None;
        }
        let mut as_masked = |path| {
            let mount = self.mount_of(path);
            event.unresolved |= mount.is_none();
            self.as_masked(path, mount?)
        };
        let (old_path, old_from) = (as_masked(path), from.and_then(as_masked));
        old_path.as_ref().or(old_from.as_ref())?;
        let (path, from) = (old_path.as_deref().unwrap_or(path), old_from.as_deref().or(from));
        let change = syscalls::role(record.syscall_or("open")).change();
        Some(self.judge_file(record, path, from, change)).filter(|it| it.verdict != Verdict::Allow)
    }

    /// `None` once the session's mounts are gone.
    fn mount_of(&self, path: &[u8]) -> Option<u64> {
        mounts::id(self.root.nearest(path)?.0).ok()
    }

    /// The name that `path`, on this mount, would have if its mask were where it was laid.
    fn as_masked(&self, path: &[u8], mount: u64) -> Option<Vec<u8>> {
        let laid_at = self.profile.masks.0.lock().get(&mount)?.clone();
        let mut ends = memchr::memchr_iter(b'/', path).skip(1).chain([path.len()]);
        let top = ends.find(|&end| self.mount_of(&path[..end]) == Some(mount))?;
        Some([laid_at.as_bytes(), &path[top..]].concat())
    }
}
