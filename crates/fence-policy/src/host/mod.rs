//! The side of policies that touches this machine's files.

mod footprint;
mod git;
mod grants;
mod load;
mod open;

pub use footprint::{mark_writable, set_state_folder, state_folder};
pub use git::git_dirs;
pub use grants::CheckedSymlinks;
pub use load::{LoadedPolicy, load_policies, load_policy, read_text};
pub use open::{Opened, input_folder, open_to_read, open_to_write, output_folder, real_folder};

use crate::{Context, FileKind, Policy, Symlinks};
use fence_model::Mode;
use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

/// The links of the real file system.
pub struct HostSymlinks;

impl Symlinks for HostSymlinks {
    fn read_link(&self, path: &[u8]) -> Option<Vec<u8>> {
        Some(std::fs::read_link(OsStr::from_bytes(path)).ok()?.into_os_string().into_vec())
    }
}

/// Those of the caller's variables that a policy depends on.
pub fn own_variables() -> BTreeMap<String, String> {
    let text =
        |(name, value): (OsString, OsString)| name.into_string().ok().zip(value.into_string().ok());
    let all: BTreeMap<_, _> = std::env::vars_os().filter_map(text).collect();
    crate::path_variables(&all)
}

/// What is at `path`, for [`crate::coverage`].
pub fn file_kind(path: &str) -> Option<FileKind> {
    let is_folder = std::fs::metadata(path).ok()?.is_dir();
    Some(if is_folder { FileKind::Folder } else { FileKind::Other })
}

impl Policy {
    /// The context of a session in these folders of this machine. `mode` overrides the policy's.
    pub fn context(&self, workdir: &str, home: &str, mode: Option<Mode>) -> Context {
        Context {
            workdir: workdir.to_owned(),
            home: home.to_owned(),
            mode: mode.unwrap_or(self.mode),
            git_dirs: git::for_session(workdir, home),
            ..Context::default()
        }
    }
}
