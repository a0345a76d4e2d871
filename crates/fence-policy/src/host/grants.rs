//! Keeping a link that one session left from choosing what the next is given.

use super::footprint;
use crate::pattern::{Anchors, WrittenPath};
use crate::symlinks::resolve;
use crate::{Context, Symlinks};
use anyhow::{Result, bail};
use fence_model::text::printable;
use rustc_hash::{FxHashMap, FxHashSet};
use std::cell::RefCell;
use std::ffi::OsStr;
use std::io::ErrorKind;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

/// The links of the real file system, each read once, so that what is checked is what is bound.
#[derive(Default)]
pub struct CheckedSymlinks {
    seen: RefCell<FxHashMap<Vec<u8>, Option<Vec<u8>>>>,
    /// Nothing below these needs a look.
    missing: RefCell<FxHashSet<Vec<u8>>>,
    /// The first that a session could have made.
    doubted: RefCell<Option<String>>,
}

impl Symlinks for CheckedSymlinks {
    fn read_link(&self, path: &[u8]) -> Option<Vec<u8>> {
        let read = || {
            let text = self.text_of(path)?;
            // Asked second, since a link that is swapped meanwhile has a new time.
            let link = Path::new(OsStr::from_bytes(path));
            let is_settled = |about: std::fs::Metadata| !footprint::covers(link, &about);
            if !link.starts_with("/proc") && !link.symlink_metadata().is_ok_and(is_settled) {
                self.doubted.borrow_mut().get_or_insert_with(|| link.display().to_string());
            }
            Some(text)
        };
        self.seen.borrow_mut().entry(path.to_vec()).or_insert_with(read).clone()
    }
}

impl CheckedSymlinks {
    fn text_of(&self, path: &[u8]) -> Option<Vec<u8>> {
        let folder = &path[..memchr::memrchr(b'/', path).unwrap_or(0)];
        let mut missing = self.missing.borrow_mut();
        let read = match missing.contains(folder) {
            true => Err(ErrorKind::NotFound.into()),
            false => std::fs::read_link(OsStr::from_bytes(path)),
        };
        if read.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound) {
            missing.insert(path.to_vec());
        }
        Some(read.ok()?.into_os_string().into_vec())
    }

    /// Fails if the work folder, the home or one of these entries of an allow list leads through a
    /// link that a session could have made. Of `peers`, only the sockets with a path count.
    pub fn new<'a>(
        context: &Context,
        paths: impl Iterator<Item = &'a String>,
        peers: &'a [String],
    ) -> Result<Self> {
        let sockets = peers.iter().filter_map(|peer| peer.strip_prefix("unix:"));
        let sockets = sockets.filter(|name| *name != "*" && !name.starts_with('@'));
        let entries = paths.map(String::as_str).chain(sockets);
        let links = Self::default();
        let real = |path: &str| {
            String::from_utf8_lossy(&resolve(&links, path.as_bytes(), true)).into_owned()
        };
        let (workdir, home) = (real(&context.workdir), real(&context.home));
        let anchors = Anchors::new(&home, &workdir, context);
        for entry in entries {
            for pattern in WrittenPath::parse(entry)?.expand(&anchors) {
                real(pattern.prefix());
            }
        }
        if let Some(link) = links.doubted.take() {
            bail!(
                "{} is a link that a session could have made, so it is not followed. Remove it, or \
                 give the real path",
                printable(&link)
            );
        }
        Ok(links)
    }
}
