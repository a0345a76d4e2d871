//! The host's unix sockets. A read-only mount does not stop a connect, so they need masks.

use super::mounts::{bytes, open_at};
use super::scan;
use crate::proc;
use anyhow::Result;
use fence_model::Mode;
use fence_model::text::printable;
use fence_policy::Bound;
use rustix::fs::{CWD, OFlags};
use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

/// The sockets that are bound in this network namespace, and those that a rule names.
pub fn on_host(bound: &Bound) -> Result<BTreeSet<PathBuf>> {
    let bound_names = proc::unix_sockets()?.into_iter().map(|socket| socket.name);
    let names = bound_names.filter(|name| name.starts_with(b"/"));
    let names: BTreeSet<PathBuf> = names.map(|name| OsString::from_vec(name).into()).collect();
    let mut paths: BTreeSet<_> = names.iter().filter_map(|name| name.canonicalize().ok()).collect();
    let denied = bound.denies.iter().flat_map(|rule| &rule.unix);
    let literals = denied.filter(|pattern| pattern.rest().is_none());
    paths.extend(literals.map(|pattern| pattern.prefix().into()));
    paths.retain(|path| path.symlink_metadata().is_ok_and(|file| file.file_type().is_socket()));
    Ok(paths)
}

/// The allowed sockets and folders of sockets, which a private folder must not hide.
pub fn allowed(bound: &Bound, on_host: &BTreeSet<PathBuf>) -> Vec<PathBuf> {
    let mut paths = scan::existing(&bound.unix, bound);
    paths.extend(on_host.iter().filter(|path| is_listed(bound, path)).cloned());
    paths.into_iter().filter(|path| !is_denied(bound, path)).collect()
}

pub fn may_connect(bound: &Bound, path: &Path) -> bool {
    (bound.mode == Mode::Audit || is_listed(bound, path)) && !is_denied(bound, path)
}

fn is_listed(bound: &Bound, path: &Path) -> bool {
    bound.any_unix || scan::any_matches(&bound.unix, path)
}

pub fn is_denied(bound: &Bound, path: &Path) -> bool {
    bound.denies.iter().any(|rule| rule.stops(bound.mode) && rule.names_socket(bytes(path)))
}

/// A warning for each PostgreSQL on the host whose data the session can write. From inside, its pid
/// file looks stale, so a second server would start on the same data.
pub fn live_databases(bound: &Bound, on_host: &BTreeSet<PathBuf>) -> Vec<String> {
    let data_of = |socket: &PathBuf| {
        socket.file_name()?.to_str()?.strip_prefix(".s.PGSQL.")?;
        let lock =
            open_at(CWD, socket.with_added_extension("lock"), OFlags::RDONLY | OFlags::NONBLOCK);
        let text =
            std::io::read_to_string(File::from(lock.ok()?).take(libc::PATH_MAX as u64)).ok()?;
        Path::new(text.lines().nth(1)?).canonicalize().ok()
    };
    let is_kept = |data: &PathBuf| {
        bound.kept().any(|it| it.matches(bytes(data))) && !bound.is_scratch(bytes(data))
    };
    let folders: BTreeSet<_> = on_host.iter().filter_map(data_of).filter(is_kept).collect();
    let warn = |data: PathBuf| {
        format!(
            "PostgreSQL is running on {}. The session cannot see that, and a second server there would \
             damage the data. Stop it first, or let the session connect to it",
            printable(&data.to_string_lossy())
        )
    };
    folders.into_iter().map(warn).collect()
}
