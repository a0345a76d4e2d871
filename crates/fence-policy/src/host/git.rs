//! Finding the git folders that a work folder needs but does not hold.
//!
//! An agent can write its `.git` file, so what that names counts only if it points back.

use std::io::Read;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

const MAX_FILE_BYTES: u64 = 256 * 1024;

/// The git folders, outside `workdir`, of the linked worktree or submodule that it is.
pub fn git_dirs(workdir: &str) -> Vec<String> {
    let Ok(workdir) = Path::new(workdir).canonicalize() else { return Vec::new() };
    let folders = find(&workdir).unwrap_or_default().into_iter();
    folders.filter_map(|folder| folder.into_os_string().into_string().ok()).collect()
}

/// The same, or those of the repository that `workdir` is a subfolder of. A repository of the whole
/// home, as for dotfiles, is not the work's.
pub(super) fn for_session(workdir: &str, home: &str) -> Vec<String> {
    let Ok(workdir) = Path::new(workdir).canonicalize() else { return Vec::new() };
    let home = Path::new(home).canonicalize().unwrap_or_default();
    let owner = |path: &Path| path.symlink_metadata().ok().map(|it| it.uid());
    let Some(top) = workdir.ancestors().find(|it| owner(&it.join(".git")).is_some()) else {
        return Vec::new();
    };
    let git_dir = top.join(".git");
    let is_folder = git_dir.symlink_metadata().is_ok_and(|it| it.is_dir());
    if top != workdir && (home.starts_with(top) || owner(&git_dir) != owner(&workdir)) {
        Vec::new()
    } else if top != workdir && is_folder && git_dir.join("HEAD").is_file() {
        git_dir.to_str().map(Into::into).into_iter().collect()
    } else {
        top.to_str().map(git_dirs).unwrap_or_default()
    }
}

fn find(workdir: &Path) -> Option<Vec<PathBuf>> {
    let pointer = workdir.join(".git");
    let git_dir = follow(workdir, read(&pointer)?.strip_prefix("gitdir:")?)?;
    if git_dir.starts_with(workdir) || !git_dir.join("HEAD").is_file() {
        return None;
    }
    let Some(back) = read(&git_dir.join("gitdir")) else {
        let config = read(&git_dir.join("config"))?;
        let is_own = follow(&git_dir, worktree_setting(&config)?)? == workdir;
        return (is_own && !workdir.starts_with(&git_dir)).then(|| vec![git_dir]);
    };
    // `commondir` is writable from the session too, so it must agree with the folder's place.
    let common = follow(&git_dir, &read(&git_dir.join("commondir"))?)?;
    let is_own = follow(&git_dir, &back)? == pointer
        && git_dir.parent() == Some(&common.join("worktrees"))
        && common.join("objects").is_dir();
    is_own.then(|| vec![git_dir, common])
}

fn worktree_setting(config: &str) -> Option<&str> {
    let mut settings = config.lines().filter_map(|line| line.split_once('='));
    let (_, value) = settings.find(|(key, _)| key.trim() == "worktree")?;
    Some(value.trim().trim_matches('"'))
}

fn follow(base: &Path, text: &str) -> Option<PathBuf> {
    base.join(text.trim()).canonicalize().ok()
}

/// A small regular file's text. It neither follows a link nor waits on a pipe.
fn read(path: &Path) -> Option<String> {
    if !path.symlink_metadata().ok()?.is_file() {
        return None;
    }
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
    let file = std::fs::File::options().read(true).custom_flags(flags).open(path).ok()?;
    std::io::read_to_string(file.take(MAX_FILE_BYTES)).ok()
}
