//! Claiming a state folder and a socket, which two daemons must never share.

use anyhow::{Context, Result, bail};
use fence_model::socket_owner::SocketOwner;
use sha2::{Digest, Sha256};
use std::fs::{File, TryLockError};
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

/// A daemon that was killed a moment ago may not have let go yet.
const LOCK_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub struct Taken(String);

impl std::fmt::Display for Taken {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "another daemon is using {}", self.0)
    }
}

impl std::error::Error for Taken {}

pub struct StateFolder {
    /// With no link in it.
    pub path: PathBuf,
    pub instance: String,
    _lock: File,
}

impl StateFolder {
    pub fn claim(path: &Path) -> Result<Self> {
        let trouble = || format!("cannot use the state folder {}", path.display());
        let open = || {
            make_passable(path)?;
            let (path, found) = (path.canonicalize()?, path.metadata()?);
            // Callers who are not root pass through it to their supervisors.
            std::fs::set_permissions(&path, PermissionsExt::from_mode(found.mode() | 0o111))?;
            // The folder itself, since a full disk might not take a new file.
            std::io::Result::Ok((File::open(&path)?, found.ino(), path))
        };
        let (lock, inode, path) = open().with_context(trouble)?;
        let began = Instant::now();
        while let Err(error) = lock.try_lock() {
            match error {
                TryLockError::Error(error) => return Err(error).with_context(trouble),
                _ if began.elapsed() > LOCK_PATIENCE => {
                    bail!(Taken(format!("the state folder {}", path.display())))
                }
                _ => std::thread::sleep(Duration::from_millis(5)),
            }
        }
        let digest = Sha256::new()
            .chain_update(path.as_os_str().as_bytes())
            .chain_update(inode.to_le_bytes());
        let instance: String =
            digest.finalize()[..6].iter().map(|byte| format!("{byte:02x}")).collect();
        // Only for people and tools to read.
        let _ = std::fs::write(path.join("instance"), format!("{instance}\n"));
        Ok(Self { path, instance, _lock: lock })
    }
}

/// Makes the folders that are missing, so that anyone can pass through them.
fn make_passable(folder: &Path) -> std::io::Result<()> {
    let missing: Vec<_> = folder.ancestors().take_while(|folder| !folder.exists()).collect();
    for folder in missing.into_iter().rev() {
        std::fs::create_dir_all(folder)?;
        std::fs::set_permissions(folder, PermissionsExt::from_mode(0o711))?;
    }
    Ok(())
}

/// The socket's file, which goes when this does.
pub struct SocketFile(pub PathBuf);

impl SocketFile {
    pub fn claim(path: &Path, group: Option<&str>) -> Result<(Self, UnixListener)> {
        let group = group.map(|name| {
            let found = uzers::get_group_by_name(name).map(|group| group.gid());
            found.with_context(|| format!("there is no group `{name}` to give the socket to"))
        });
        let group = group.transpose()?;
        match UnixStream::connect(path) {
            Ok(_) => bail!(Taken(format!("the socket {}", path.display()))),
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
                if path.symlink_metadata().is_ok_and(|found| found.file_type().is_socket()) {
                    std::fs::remove_file(path)?;
                }
            }
            Err(_) => {}
        }
        let listen = || {
            make_passable(path.parent().unwrap_or(path))?;
            let listener = UnixListener::bind(path)?;
            let file = Self(path.canonicalize()?);
            std::os::unix::fs::chown(path, None, group)?;
            let mode = if group.is_some() { 0o660 } else { 0o600 };
            std::fs::set_permissions(path, PermissionsExt::from_mode(mode))?;
            std::io::Result::Ok((file, listener))
        };
        listen().with_context(|| format!("cannot listen at {}", path.display()))
    }

    /// Tells `fencectl` whose socket this is. `None` for a daemon that was started on demand.
    pub fn set_owner(&self, owner: Option<SocketOwner>) {
        let note = SocketOwner::path_for(&self.0);
        let _ = std::fs::remove_file(&note);
        let write = |owner| -> Result<()> {
            let file = File::create_new(&note)?;
            file.set_permissions(PermissionsExt::from_mode(0o644))?;
            Ok(serde_json::to_writer(file, &owner)?)
        };
        if let Some(Err(error)) = owner.map(write) {
            log::warn!("cannot write {}: {error}", note.display());
        }
    }

    /// Turns new callers away, and lets them in again unless `is_idle` holds once those who were
    /// on their way have arrived.
    pub async fn withdraw_if(&self, is_idle: impl Fn() -> bool) -> bool {
        let aside = self.0.with_added_extension("leaving");
        if std::fs::rename(&self.0, &aside).is_err() {
            return true;
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
        let leaves = is_idle() || std::fs::hard_link(&aside, &self.0).is_err();
        let _ = std::fs::remove_file(aside);
        leaves
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        // Another daemon may have put its own there since.
        if UnixStream::connect(&self.0).is_err() {
            let note = File::open(SocketOwner::path_for(&self.0));
            let _ = note.and_then(|note| note.set_modified(SystemTime::now()));
            let _ = std::fs::remove_file(&self.0);
        }
    }
}
