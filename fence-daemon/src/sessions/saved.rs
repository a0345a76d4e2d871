//! What a daemon leaves in a live session's folder, from which the next daemon recovers it.

use super::start::make_folder;
use anyhow::{Context, Result, ensure};
use fence_model::{Session, Time};
use fence_policy::Bound;
use fence_sandbox::spec::Account;
use serde::{Deserialize, Serialize};
use std::borrow::Cow;
use std::io::{ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

const VERSION: u32 = 1;
const FILE_NAME: &str = "session.json";
pub const UNSAVED: &str = "the state folder cannot be written; until it can, a restart of the daemon \
    would end the session as broken";

#[derive(Serialize, Deserialize)]
pub struct Saved<'a> {
    version: u32,
    pub key: u64,
    /// As it started. The store has what has changed since.
    pub session: Cow<'a, Session>,
    pub bound: Cow<'a, Bound>,
    pub account: Account,
    /// When an attached session ends. A supervisor keeps its own time.
    pub deadline: Option<Time>,
}

impl<'a> Saved<'a> {
    pub fn new(
        key: u64,
        session: &'a Session,
        bound: &'a Bound,
        account: Account,
        deadline: Option<Time>,
    ) -> Self {
        let (session, bound) = (Cow::Borrowed(session), Cow::Borrowed(bound));
        Self { version: VERSION, key, session, bound, account, deadline }
    }

    /// A full disk is no reason to refuse the session. It gives the text that is still to be written.
    pub fn write(&self, folder: &Path) -> Result<Option<Vec<u8>>> {
        let text = serde_json::to_vec(self)?;
        let warn = |error| log::warn!("session {}: {UNSAVED}: {error}", self.session.id);
        Ok(Self::write_text(folder, &text).map_err(warn).is_err().then_some(text))
    }

    pub fn write_text(folder: &Path, text: &[u8]) -> Result<()> {
        make_folder(folder)?;
        Ok(write_whole(folder, FILE_NAME, text)?)
    }

    pub fn read(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(FILE_NAME);
        let read = || match std::fs::read(&path) {
            Err(error) if is_absent(&error) => Ok(None),
            text => {
                let saved: Self = serde_json::from_slice(&text?)?;
                ensure!(saved.version == VERSION, "it has version {}", saved.version);
                Ok(Some(saved))
            }
        };
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    pub fn remove(folder: &Path) {
        let path = folder.join(FILE_NAME);
        if let Some(error) = std::fs::remove_file(&path).err().filter(|error| !is_absent(error)) {
            log::warn!("cannot remove {}: {error}", path.display());
        }
    }
}

pub fn write_whole(folder: &Path, name: &str, text: &[u8]) -> std::io::Result<()> {
    let (mut options, draft) = (std::fs::File::options(), folder.join(name).with_extension("new"));
    options.write(true).create(true).truncate(true).mode(0o600).open(&draft)?.write_all(text)?;
    std::fs::rename(draft, folder.join(name))
}

fn is_absent(error: &std::io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
}
