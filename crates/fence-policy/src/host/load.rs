//! Reading a policy and the files that it extends.

use super::open_to_read;
use crate::{Policy, Shipped, Source, Sources};
use anyhow::{Context, Result, anyhow, bail, ensure};
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

const MAX_FILE_BYTES: u64 = 8 << 20;

#[derive(Clone, Debug)]
pub struct LoadedPolicy {
    /// The shipped name, or the file's stem.
    pub name: String,
    pub policy: Policy,
    /// Every file that was read, by its absolute path.
    pub files: Vec<PathBuf>,
}

/// A shipped name wins over a file, which an agent could have put in the current folder.
pub fn load_policy(name_or_file: &str) -> Result<LoadedPolicy> {
    if let Some(policy) = crate::shipped(name_or_file) {
        return Ok(LoadedPolicy { name: name_or_file.to_owned(), policy, files: Vec::new() });
    }
    let mut files = Files::default();
    let source = files.open(name_or_file, "").context("cannot load the policy")?;
    let policy = Policy::load(source, &mut files)?;
    let name = Path::new(name_or_file).file_stem().unwrap_or_default().to_string_lossy().into();
    Ok(LoadedPolicy { name, policy, files: files.read })
}

/// One policy that extends each of these in turn; `default` if there is none.
pub fn load_policies(names_or_files: &[String]) -> Result<LoadedPolicy> {
    match names_or_files {
        [] => return load_policy(Shipped::DEFAULT.name),
        [only] => return load_policy(only),
        _ => {}
    }
    let entries: Vec<_> = names_or_files.iter().map(|it| crate::quoted(it)).collect();
    let source =
        Source { name: "--policy".into(), text: format!("extends = [{}]", entries.join(", ")) };
    let mut files = Files::default();
    let policy = Policy::load(source, &mut files)?;
    let stem = |it| Path::new(it).file_stem().unwrap_or_default().to_string_lossy();
    let name = Vec::from_iter(names_or_files.iter().map(stem)).join("+");
    Ok(LoadedPolicy { name, policy, files: files.read })
}

#[derive(Default)]
struct Files {
    read: Vec<PathBuf>,
}

impl Sources for Files {
    fn open(&mut self, entry: &str, from: &str) -> Result<Source> {
        let path = match entry.strip_prefix("~/").zip(std::env::home_dir()) {
            Some((below, home)) => home.join(below),
            None => Path::new(from).parent().unwrap_or(Path::new("")).join(entry),
        };
        // Only the caller knows whether anything will ever write to a pipe.
        let is_stream = path.starts_with("/dev/fd") || path == Path::new("/dev/stdin");
        let is_special = path.metadata().is_ok_and(|found| !found.is_file() && !found.is_dir());
        ensure!(from.is_empty() || is_stream || !is_special, "it is not a regular file");
        let (text, real) = match read(&path) {
            Err(error) if is_absent(&error) && !entry.contains(['/', '.']) => {
                bail!("no shipped policy or file is called `{entry}`{}", Shipped::suggestion(entry))
            }
            read => read.with_context(|| format!("cannot read {}", path.display()))?,
        };
        let name = real.as_ref().unwrap_or(&path).to_string_lossy().into_owned();
        self.read.extend(real.filter(|real| !self.read.contains(real)));
        Ok(Source { name, text })
    }
}

fn is_absent(error: &anyhow::Error) -> bool {
    error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == ErrorKind::NotFound)
}

/// A policy or scenario file.
pub fn read_text(path: &Path) -> Result<String> {
    text_of(open_to_read(path)?.file)
}

/// Also gives the real path. A pipe, as from `<(...)`, has none that a session could write.
fn read(path: &Path) -> Result<(String, Option<PathBuf>)> {
    let opened = open_to_read(path)?;
    Ok((text_of(opened.file)?, opened.path))
}

fn text_of(file: File) -> Result<String> {
    let mut bytes = Vec::new();
    file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "it is larger than {} MiB", MAX_FILE_BYTES >> 20);
    let is_utf16 = bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff");
    ensure!(!is_utf16, "it is UTF-16; save it as UTF-8");
    String::from_utf8(bytes).map_err(|error| {
        let before = &error.as_bytes()[..error.utf8_error().valid_up_to()];
        let line = before.iter().filter(|&&byte| byte == b'\n').count() + 1;
        anyhow!("line {line} is not UTF-8; save the file as UTF-8")
    })
}
