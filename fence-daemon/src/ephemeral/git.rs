//! What `apply` needs to know of git: what its index means, and when a repository is half applied.

use super::shown;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

/// Of SHA-1 and of SHA-256. An index does not say which it uses.
const ID_BYTES: [usize; 2] = [20, 32];
/// An entry starts with ten words of a file's status, of which only the mode is content.
const STATUS_BYTES: usize = 40;
const MODE: std::ops::Range<usize> = 24..28;
const HAS_MORE_FLAGS: u8 = 0x40;

/// The indexes that the work folder may have.
pub fn indexes(workdir: &str) -> impl Iterator<Item = PathBuf> {
    let elsewhere = fence_policy::host::git_dirs(workdir).into_iter().map(PathBuf::from);
    elsewhere.chain([Path::new(workdir).join(".git")]).map(|folder| folder.join("index"))
}

pub fn is_index(path: &Path) -> bool {
    path.ends_with("index") && git_folder(path).is_some()
}

fn git_folder(path: &Path) -> Option<&Path> {
    path.ancestors().filter(|it| it.as_os_str().as_encoded_bytes().ends_with(b".git")).last()
}

/// An index without what git only caches in it, and so rewrites at any `git status`.
pub fn staged_content(index: &[u8]) -> Option<Vec<u8>> {
    ID_BYTES.into_iter().find_map(|id_bytes| parse(index, id_bytes))
}

fn parse(index: &[u8], id_bytes: usize) -> Option<Vec<u8>> {
    let mut rest = index[..index.len().checked_sub(id_bytes)?].strip_prefix(b"DIRC")?;
    let word = |rest: &mut &[u8]| Some(u32::from_be_bytes(rest.split_off(..4)?.try_into().ok()?));
    let (version, entries) = (word(&mut rest).filter(|it| (2..=4).contains(it))?, word(&mut rest)?);
    let mut content = Vec::new();
    for _ in 0..entries {
        let fixed = STATUS_BYTES + id_bytes + 2;
        let fixed = fixed + if rest.get(fixed - 2)? & HAS_MORE_FLAGS != 0 { 2 } else { 0 };
        let after = rest.get(fixed..)?;
        // In version 4 a name starts with how much of the last one to drop, which may be 0.
        let lead =
            if version == 4 { after.iter().position(|byte| byte & 0x80 == 0)? + 1 } else { 0 };
        let end = fixed + lead + memchr::memchr(0, after.get(lead..)?)? + 1;
        let entry = rest.split_off(..if version == 4 { end } else { end.next_multiple_of(8) })?;
        content.extend([&entry[MODE], &entry[STATUS_BYTES..]].concat());
    }
    while !rest.is_empty() {
        let (name, length) = (rest.split_off(..4)?, word(&mut rest)?);
        let extension = rest.split_off(..length as usize)?;
        // Git may ignore those whose names start with a capital.
        if !name[0].is_ascii_uppercase() {
            content.extend([name, extension].concat());
        }
    }
    Some(content)
}

/// A line for each repository whose git folder the session changed, and of which only a part is in
/// place. Each of `paths` comes with whether it is as the session left it.
pub fn half_applied(paths: &[(PathBuf, bool)]) -> Vec<String> {
    let folders: BTreeSet<_> = paths.iter().filter_map(|(path, _)| git_folder(path)).collect();
    let tops =
        folders.into_iter().map(|it| it.parent().filter(|_| it.ends_with(".git")).unwrap_or(it));
    let is_mixed = |top: &&Path| {
        let has =
            |wanted| paths.iter().any(|(path, done)| *done == wanted && path.starts_with(top));
        has(true) && has(false)
    };
    let warning = |top| {
        format!(
            "the repository {} has only a part of the session's changes. Look at `git status` and \
             `git log` before you commit; `git reset` makes the index agree with HEAD",
            shown(top)
        )
    };
    tops.filter(is_mixed).map(warning).collect()
}
