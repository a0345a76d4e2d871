//! The file of `--events`.

use crate::client::Client;
use anyhow::{Context, Result};
use fence_policy::host::open_to_write;
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// Opened before the command starts, so that a bad path costs no run.
pub struct EventsFile {
    path: PathBuf,
    file: File,
    /// Its real path, if it is a file of its own rather than a pipe or one of our streams.
    place: Option<PathBuf>,
}

impl EventsFile {
    pub fn create(path: &Path) -> Result<Self> {
        let opened = open_to_write(path, false)
            .with_context(|| format!("cannot write the events to {}", path.display()))?;
        if opened.is_new {
            give_to_sudo_caller(&opened.file);
        }
        let place = opened.path.filter(|_| !opened.is_stream);
        Ok(Self { path: path.to_owned(), file: opened.file, place })
    }

    pub fn write(mut self, client: &Client, filter: &str) -> Result<()> {
        let mut write = || {
            self.reclaim()?;
            let mut out = BufWriter::with_capacity(64 << 10, &self.file);
            client.each_event(filter, |event| {
                serde_json::to_writer(&mut out, &event)?;
                Ok(out.write_all(b"\n")?)
            })?;
            anyhow::Ok(out.flush()?)
        };
        write().with_context(|| format!("cannot write the events to {}", self.path.display()))
    }

    /// The file may lie in the work folder, where the command could fill, remove or replace it.
    fn reclaim(&mut self) -> Result<()> {
        let Some(place) = &self.place else { return Ok(()) };
        let identity = |about: fs::Metadata| (about.dev(), about.ino());
        if fs::symlink_metadata(place).map(identity).ok() == Some(identity(self.file.metadata()?)) {
            return Ok(self.file.set_len(0)?);
        }
        // We may be root, so follow no link that the command has left on the way.
        use rustix::fs::{AtFlags, CWD, Mode, OFlags, ResolveFlags};
        let (folder, name) = place.parent().zip(place.file_name()).context("it has no folder")?;
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        let folder =
            rustix::fs::openat2(CWD, folder, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)
                .context("its folder was moved")?;
        let _ = rustix::fs::unlinkat(&folder, name, AtFlags::empty());
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        self.file = rustix::fs::openat(&folder, name, flags, Mode::from_raw_mode(0o666))?.into();
        give_to_sudo_caller(&self.file);
        Ok(())
    }
}

/// Only for a file that we have just made. If this fails, the file stays ours.
fn give_to_sudo_caller(file: &File) {
    let id = |name| std::env::var(name).ok()?.parse().ok();
    let _ = std::os::unix::fs::fchown(file, id("SUDO_UID"), id("SUDO_GID"));
}
