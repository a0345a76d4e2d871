//! Keeping pnpm's store where it is outside the session.
//!
//! pnpm moves its store when it cannot link from it, as between a session's mounts, and then refuses
//! to work on that project anywhere else. A variable would override the user's own choice, so the
//! usual place goes into the session's copy of pnpm's lowest settings.

use super::mounts::{bytes, open_at};
use super::user::as_user;
use crate::spec::Spec;
use anyhow::Result;
use rustix::fs::{CWD, OFlags};
use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

const MAX_BYTES: u64 = 1 << 20;

pub struct Store {
    path: PathBuf,
    settings: PathBuf,
}

impl Store {
    /// Looks at the host. `None` if pnpm would move its store there too.
    pub fn find(spec: &Spec) -> Option<Self> {
        let (bound, home) = (&spec.bound, Path::new(&spec.bound.home));
        let variable = |name| spec.env.get(name).map(PathBuf::from).filter(|it| it.is_absolute());
        let own = |name, usual| variable(name).unwrap_or_else(|| home.join(usual)).join("pnpm");
        let path = variable("PNPM_HOME").unwrap_or_else(|| own("XDG_DATA_HOME", ".local/share"));
        let settings = own("XDG_CONFIG_HOME", ".config");
        let device = |path: &Path| Some(path.ancestors().find_map(|it| it.metadata().ok())?.dev());
        (device(&path)? == device(bound.workdir.as_ref())?)
            .then(|| Self { path: path.join("store"), settings })
    }

    /// In the session's mounts. Without it, pnpm only does what it would have done.
    pub fn name_in_settings(&self, spec: &Spec) {
        let _ = as_user(&spec.account, || {
            let (bound, path) = (&spec.bound, serde_json::to_string(&self.path)?);
            let settings = match self.settings.canonicalize() {
                Ok(real) => real,
                Err(_) => self.settings.clone(),
            };
            let is_spare = bound.spare_scratch.iter().any(|it| it.matches(bytes(&settings)));
            // It would show among an ephemeral machine's changes.
            if !bound.is_scratch(bytes(&settings)) || (spec.ephemeral && !is_spare) {
                return Ok(());
            }
            std::fs::create_dir_all(&settings)?;
            // The first is for pnpm 10 and older.
            set(&settings.join("rc"), "store-dir", &format!("={path}"))?;
            set(&settings.join("config.yaml"), "storeDir", &format!(": {path}"))
        });
    }
}

fn set(file: &Path, key: &str, rest: &str) -> Result<()> {
    let flags = OFlags::RDWR | OFlags::APPEND | OFlags::CREATE | OFlags::NONBLOCK;
    let (mut file, mut text) = (File::from(open_at(CWD, file, flags)?), String::new());
    (&file).take(MAX_BYTES).read_to_string(&mut text)?;
    if !text.contains(key) && !text.trim_start().starts_with('{') {
        file.write_all(format!("\n{key}{rest}\n").as_bytes())?;
    }
    Ok(())
}
