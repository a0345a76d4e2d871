//! The ended sessions whose changes wait for `apply` or `discard`. The store may drop such a session,
//! or be replaced, so each has its description beside its layers.

use super::Registry;
use super::saved::write_whole;
use crate::ephemeral;
use anyhow::{Context, Result, ensure};
use fence_model::{End, Session, State};
use fence_sandbox::confine::layers::CHANGES;
use serde::{Deserialize, Serialize};
use std::path::Path;

const VERSION: u32 = 1;
const FILE_NAME: &str = "session.json";

#[derive(Serialize, Deserialize)]
struct Described {
    version: u32,
    session: Session,
}

fn read(changes: &Path) -> Result<Option<Session>> {
    let path = changes.join(FILE_NAME);
    let read = || {
        let Described { version, session } = serde_json::from_slice(&std::fs::read(&path)?)?;
        ensure!(version == VERSION, "it has version {version}");
        Ok(session)
    };
    path.exists().then(read).transpose().with_context(|| format!("cannot read {}", path.display()))
}

impl Registry {
    pub(super) fn keep_changes(&self, session: Session) {
        let (id, described) = (session.id.clone(), Described { version: VERSION, session });
        let write = || {
            let changes = self.folder_of(&id).join(CHANGES);
            write_whole(&changes, FILE_NAME, &serde_json::to_vec(&described)?)
        };
        if let Err(error) = write() {
            log::warn!("cannot describe session {id} beside its changes: {error}");
        }
        self.unapplied.lock().insert(id, described.session);
    }

    /// For a session that an earlier daemon left. `known` is what the store or `session.json` has.
    pub(super) fn recover_changes(&self, id: &str, known: Option<Session>) {
        let folder = self.folder_of(id);
        if !ephemeral::has_changes(&folder) {
            return;
        }
        match read(&folder.join(CHANGES)).inspect_err(|error| log::warn!("{error:#}")) {
            Ok(Some(session)) => drop(self.unapplied.lock().insert(id.into(), session)),
            _ => {
                let session =
                    known.unwrap_or_else(|| Session { id: id.into(), ..Session::default() });
                let (state, end) = (State::Ended, session.end.or(Some(End::Broken)));
                self.keep_changes(Session {
                    state,
                    end,
                    ephemeral: true,
                    control: None,
                    ..session
                });
            }
        }
    }
}
