//! Sorting the paths that were given into logs. The files of one `strace -ff` run are one log.

use super::input::{Lines, Progress};
use super::strace;
use anyhow::{Context, Result, ensure};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

pub enum Source {
    Whole(PathBuf),
    /// Each process's file, by its pid.
    Split(BTreeMap<u32, PathBuf>),
}

pub fn find(paths: &[PathBuf], progress: &Progress) -> Result<Vec<Source>> {
    let (mut sources, mut runs) = (Vec::new(), FxHashMap::default());
    for path in paths {
        for file in files_of(path)? {
            let size = file.metadata().ok().filter(|file| file.is_file()).map(|file| file.len());
            progress.total.fetch_add(size.unwrap_or(0), Relaxed);
            let part = size.and(split_name(&file));
            let Some((prefix, pid)) = part.filter(|_| is_of_one_process(&file)) else {
                sources.push(Source::Whole(file));
                continue;
            };
            let index = *runs.entry(prefix).or_insert_with(|| {
                sources.push(Source::Split(BTreeMap::new()));
                sources.len() - 1
            });
            if let Source::Split(files) = &mut sources[index] {
                files.insert(pid, file);
            }
        }
    }
    Ok(sources)
}

/// The path itself, or the files of `-ff` in a folder.
fn files_of(path: &Path) -> Result<Vec<PathBuf>> {
    if path == Path::new("-") {
        return Ok(vec![path.to_owned()]);
    }
    let cannot_read = || format!("cannot read {}", path.display());
    if !path.metadata().with_context(cannot_read)?.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let entries = path.read_dir().with_context(cannot_read)?.map(|entry| Ok(entry?.path()));
    let mut files = entries.collect::<Result<Vec<_>>>().with_context(cannot_read)?;
    files.retain(|file| split_name(file).is_some() && file.is_file());
    files.sort();
    ensure!(
        !files.is_empty(),
        "{} is not a log: it holds no file called NAME.PID, as `strace -ff -o NAME` writes them",
        path.display()
    );
    Ok(files)
}

/// `trace.12` and `trace.12.gz` give `trace` and 12.
fn split_name(path: &Path) -> Option<(PathBuf, u32)> {
    let path = if path.extension()? == "gz" { &path.with_extension("") } else { path };
    let pid = path.extension()?.to_str()?.parse().ok().filter(|&pid| pid > 0)?;
    Some((path.with_extension(""), pid))
}

/// A rotated log such as `agent.log.1` has the same kind of name, but says whose each line is.
fn is_of_one_process(path: &Path) -> bool {
    let Ok(mut lines) = Lines::open(path, &Arc::default()) else { return false };
    lines.advance().is_ok_and(|has_line| !has_line || strace::names_no_process(lines.text()))
}
