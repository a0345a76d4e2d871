//! The copies that stand for files with secrets in them.

use super::mounts::{self, open_at};
use super::user::as_user;
use crate::spec::{Account, Spec};
use anyhow::Result;
use fence_model::secrets::redact_settings;
use fence_policy::builtin::SYSTEM_SECRETS;
use rustix::fs::{CWD, FileType, OFlags};
use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

const MAX_BYTES: u64 = 1 << 20;

pub struct Redactor {
    account: Account,
    variables: BTreeSet<String>,
    /// The settings files that had a secret.
    pub changed: BTreeSet<PathBuf>,
}

impl Redactor {
    pub fn new(spec: &Spec) -> Self {
        let variables = spec.env.keys().cloned().collect();
        Self { account: spec.account.clone(), variables, changed: BTreeSet::new() }
    }

    /// `None` if nothing of it may be shown, or the user could not read it either.
    pub fn copy_of(&mut self, path: &Path) -> Result<Option<String>> {
        if SYSTEM_SECRETS.iter().any(|it| path == Path::new(it)) {
            let has_accounts =
                path.starts_with("/etc") && path.to_string_lossy().contains("shadow");
            return Ok(read(path).filter(|_| has_accounts).map(|text| without_passwords(&text)));
        }
        let Some(text) = as_user(&self.account, || Ok(read(path)))? else { return Ok(None) };
        let copy = redact_settings(&text, |name| self.variables.contains(name));
        self.changed.extend((copy != text).then(|| path.to_owned()));
        Ok(Some(copy))
    }
}

fn read(path: &Path) -> Option<String> {
    (mounts::kind(mounts::find(path).ok()??) == Ok(FileType::RegularFile)).then_some(())?;
    let (file, mut bytes) =
        (File::from(open_at(CWD, path, OFlags::RDONLY | OFlags::NONBLOCK).ok()?), Vec::new());
    file.take(MAX_BYTES + 1).read_to_end(&mut bytes).ok()?;
    // In UTF-16, no secret would be recognised.
    (bytes.len() as u64 <= MAX_BYTES && !bytes.contains(&0))
        .then(|| String::from_utf8_lossy(&bytes).into())
}

fn without_passwords(shadow: &str) -> String {
    let lock = |line: &str| {
        let (name, rest) = line.split_once(':')?;
        Some(format!("{name}:*:{}\n", rest.split_once(':')?.1))
    };
    shadow.lines().filter_map(lock).collect()
}
