//! The copies that stand for files with secrets in them.

use super::mounts::{self, open_at};
use super::user::as_user;
use crate::spec::{Account, Spec};
use anyhow::Result;
use fence_model::secrets::redact_settings;
use fence_model::text::printable;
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
    pub warnings: BTreeSet<String>,
}

impl Redactor {
    pub fn new(spec: &Spec) -> Self {
        let variables = spec.env.keys().cloned().collect();
        Self {
            account: spec.account.clone(),
            variables,
            changed: BTreeSet::new(),
            warnings: BTreeSet::new(),
        }
    }

    /// Warns of each of these files that holds a secret.
    pub fn check_whole(&mut self, paths: &[String]) -> Result<()> {
        for path in paths {
            let text = as_user(&self.account, || Ok(read(path.as_ref())))?.unwrap_or_default();
            if !text.is_empty() && redact_settings(&text, |_| true) != text {
                self.warnings.insert(format!(
                    "{} is shown with its secrets, since the policy allows writing its folder. Allow only the folders in there",
                    printable(path)
                ));
            }
        }
        Ok(())
    }

    /// `None` if nothing of it may be shown, or the user could not read it either.
    pub fn copy_of(&mut self, path: &Path) -> Result<Option<String>> {
        if SYSTEM_SECRETS.iter().any(|it| path == Path::new(it)) {
            let has_accounts =
                path.starts_with("/etc") && path.to_string_lossy().contains("shadow");
            return Ok(read(path).filter(|_| has_accounts).map(|text| without_passwords(&text)));
        }
        let Some(text) = as_user(&self.account, || Ok(read(path)))? else { return Ok(None) };
        // In UTF-16, no secret would be recognised.
        if text.len() as u64 > MAX_BYTES || text.contains('\0') {
            let name = printable(&path.to_string_lossy()).into_owned();
            self.warnings.insert(format!("{name} is hidden, since its secrets can only be taken out of UTF-8 text of up to 1 MiB"));
            return Ok(None);
        }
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
    Some(String::from_utf8_lossy(&bytes).into())
}

fn without_passwords(shadow: &str) -> String {
    let lock = |line: &str| {
        let (name, rest) = line.split_once(':')?;
        Some(format!("{name}:*:{}\n", rest.split_once(':')?.1))
    };
    shadow.lines().filter_map(lock).collect()
}
