//! What the host's files held when the session began, as digests in `changes/baseline.json`.
//!
//! A file's times show only that something was done to it. With its digest, a `touch` or a
//! `git status` is told from an edit. A digest is taken only of a file whose status has not changed
//! since the start, so a missing one can cause a needless conflict but never hide a real one.

use super::change_set::ChangeSet;
use super::git;
use super::tree::Entry;
use anyhow::{Result, ensure};
use fence_sandbox::confine::files::Stamp;
use fence_sandbox::confine::mounts::bytes;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};
use std::collections::VecDeque;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

const FILE_NAME: &str = "baseline.json";
const VERSION: u32 = 1;
const MAX_FILE_BYTES: i64 = 64 << 20;
/// For the files that the session has changed.
const MAX_BYTES: i64 = 1 << 30;
/// For those that it may yet change.
const MAX_EARLY_BYTES: i64 = 32 << 20;
const MAX_EARLY_FILE_BYTES: i64 = 1 << 20;
const MAX_EARLY_ENTRIES: usize = 5000;

#[derive(Default, Serialize, Deserialize)]
pub struct Baseline {
    version: u32,
    /// By the digest of the file's path.
    files: FxHashMap<String, String>,
    /// How much more may be read. With none, it is only consulted.
    #[serde(skip)]
    budget: i64,
}

fn hex(hash: Sha256) -> String {
    hash.finalize()[..16].iter().map(|byte| format!("{byte:02x}")).collect()
}

fn key(path: &Path) -> String {
    let names: PathBuf = path.components().collect();
    hex(Sha256::new_with_prefix(bytes(&names)))
}

/// Of a file's or link's kind, permissions and content. `None` for a large one.
pub fn digest(file: &Entry, path: &Path) -> io::Result<Option<String>> {
    if file.is_folder() || file.stat.st_size > MAX_FILE_BYTES {
        return Ok(None);
    }
    let mut content = Vec::new();
    file.content()?.take(MAX_FILE_BYTES as u64).read_to_end(&mut content)?;
    let staged = git::is_index(path).then(|| git::staged_content(&content)).flatten();
    let kind = (file.stat.st_mode & libc::S_IFMT | file.mode()).to_le_bytes();
    Ok(Some(hex(Sha256::new_with_prefix(kind).chain_update(staged.unwrap_or(content)))))
}

impl Baseline {
    pub fn read(change_set: &ChangeSet) -> Result<Self> {
        // It is written without waiting for the disk, and can be done without.
        let read = change_set.read::<Self>(FILE_NAME).inspect_err(|it| log::warn!("{it:#}"));
        let read = read.unwrap_or_default();
        let baseline = read.unwrap_or(Self { version: VERSION, ..Self::default() });
        ensure!(baseline.version == VERSION, "{FILE_NAME} has version {}", baseline.version);
        Ok(baseline)
    }

    pub fn save(&self, change_set: &ChangeSet) -> Result<()> {
        change_set.replace(FILE_NAME, self, false)
    }

    /// From now on, [`Self::note`] takes digests.
    pub fn start_noting(&mut self) {
        self.budget = MAX_BYTES;
    }

    /// What the host's file at this path held.
    pub fn of(&self, path: &Path) -> Option<&String> {
        self.files.get(&key(path))
    }

    pub fn note(&mut self, change_set: &ChangeSet, path: &Path, file: &Entry) {
        let is_untouched = |it: &Entry| !Stamp::of(&it.stat).changed_after(change_set.started());
        if self.budget > 0
            && is_untouched(file)
            && self.of(path).is_none()
            && let Ok(Some(digest)) = digest(file, path)
            && let Ok(Some(now)) = change_set.host.entry(path)
            && Stamp::of(&now.stat) == Stamp::of(&file.stat)
        {
            self.budget -= file.stat.st_size;
            self.files.insert(key(path), digest);
        }
    }

    /// Notes git's index and then the work folder's files, nearest first, until `must_stop`.
    pub fn note_early(&mut self, changes: &ChangeSet, workdir: &str, must_stop: impl Fn() -> bool) {
        self.budget = MAX_EARLY_BYTES;
        for index in git::indexes(workdir) {
            if let Ok(Some(file)) = changes.host.entry(&index) {
                self.note(changes, &index, &file);
            }
        }
        let mut pending = VecDeque::from([Path::new(workdir).to_owned()]);
        for _ in (0..MAX_EARLY_ENTRIES).take_while(|_| !must_stop()) {
            let Some(path) = pending.pop_front() else { break };
            let Ok(Some(entry)) = changes.host.entry(&path) else { continue };
            if entry.is_folder() && pending.len() < MAX_EARLY_ENTRIES {
                let names = entry.names().unwrap_or_default().into_iter();
                pending.extend(names.filter(|name| name != ".git").map(|name| path.join(name)));
            } else if entry.kind().is_some() && entry.stat.st_size <= MAX_EARLY_FILE_BYTES {
                self.note(changes, &path, &entry);
            }
        }
    }
}
