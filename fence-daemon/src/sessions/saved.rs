//! What a daemon leaves in a live session's folder, from which the next daemon recovers it.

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
const DRAFT_NAME: &str = "session.new";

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

    /// A full disk is no reason to refuse the session, which would end at a restart.
    pub fn write(&self, folder: &Path) {
        let write = || -> Result<()> {
            let (mut options, draft) = (std::fs::File::options(), folder.join(DRAFT_NAME));
            let mut file =
                options.write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
            file.write_all(&serde_json::to_vec(self)?)?;
            Ok(std::fs::rename(draft, folder.join(FILE_NAME))?)
        };
        if let Err(error) = write() {
            log::warn!("session {} will not outlive this daemon: {error:#}", self.session.id);
        }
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

fn is_absent(error: &std::io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
}
