//! What a supervisor keeps of the host: its folder, its socket and the agent's cgroup.

use super::client::EndRecord;
use super::protocol::{self, END_NAME, SOCKET_NAME};
use super::spec::Spec;
use super::{log_file, process};
use anyhow::{Context, Result};
use fence_model::End;
use rustix::event::{PollFd, PollFlags};
use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::process::{Pid, PidfdFlags};
use std::fs::{File, Permissions};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::time::Instant;

/// Opened before the session has a mount namespace, so that its mounts do not affect them.
pub struct HostHandles {
    pub folder: OwnedFd,
    root: OwnedFd,
    pub run: Option<OwnedFd>,
    pub agent_cgroup: OwnedFd,
    pub listener: UnixListener,
}

pub fn open_folder(path: &Path) -> Result<OwnedFd> {
    rustix::fs::open(path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
        .with_context(|| format!("cannot open {}", path.display()))
}

fn open_in(folder: &OwnedFd, name: &str, flags: OFlags) -> io::Result<File> {
    Ok(rustix::fs::openat(folder, name, flags | OFlags::CLOEXEC, Mode::RUSR | Mode::WUSR)?.into())
}

impl HostHandles {
    pub fn open(spec: &Spec) -> Result<Self> {
        let folder = open_folder(&spec.folder)?;
        let listen = || {
            let path = protocol::short_path(folder.as_fd(), SOCKET_NAME);
            let listener = UnixListener::bind(&path)?;
            listener.set_nonblocking(true)?;
            std::fs::set_permissions(&path, Permissions::from_mode(0o600))?;
            std::os::unix::fs::chown(&path, Some(spec.owner), None)?;
            io::Result::Ok(listener)
        };
        let listener =
            listen().with_context(|| format!("cannot listen in {}", spec.folder.display()))?;
        let run = open_folder("/run".as_ref()).ok();
        Ok(Self {
            folder,
            root: open_folder("/".as_ref())?,
            run,
            agent_cgroup: open_folder(&spec.agent_cgroup)?,
            listener,
        })
    }

    /// Its `resolv.conf` and `hosts`. A missing file is an empty one, as for the C library.
    pub fn name_settings(&self) -> io::Result<[String; 2]> {
        let read = |path| {
            let (flags, mut text) =
                (OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC, Vec::new());
            match rustix::fs::openat2(&self.root, path, flags, Mode::empty(), ResolveFlags::IN_ROOT)
            {
                Err(rustix::io::Errno::NOENT) => {}
                file => drop(File::from(file?).read_to_end(&mut text)?),
            }
            io::Result::Ok(String::from_utf8_lossy(&text).into())
        };
        Ok([read("/etc/resolv.conf")?, read("/etc/hosts")?])
    }

    /// The pid by which the host, and so the eBPF programs, know a process of the session.
    pub fn pid_of(&self, process: Pid) -> io::Result<u32> {
        let handle = rustix::process::pidfd_open(process, PidfdFlags::empty())?;
        let name = format!("proc/self/fdinfo/{}", handle.as_raw_fd());
        let facts = io::read_to_string(open_in(&self.root, &name, OFlags::RDONLY)?)?;
        let pid = facts.lines().find_map(|line| line.strip_prefix("Pid:")?.trim().parse().ok());
        pid.ok_or_else(|| io::ErrorKind::NotFound.into())
    }

    pub fn open_log(&self) -> io::Result<File> {
        open_in(&self.folder, log_file::NAME, OFlags::WRONLY | OFlags::CREATE | OFlags::APPEND)
    }

    /// `None` if the session has no limit on its processes.
    pub fn pid_limit(&self) -> Option<u64> {
        let file = open_in(&self.agent_cgroup, "pids.max", OFlags::RDONLY).ok()?;
        io::read_to_string(file).ok()?.trim().parse().ok()
    }

    pub fn kill_agents(&self) -> io::Result<()> {
        open_in(&self.agent_cgroup, "cgroup.kill", OFlags::WRONLY)?.write_all(b"1")
    }

    pub fn await_empty_cgroup(&self, deadline: Option<Instant>) -> io::Result<()> {
        let events = open_in(&self.agent_cgroup, "cgroup.events", OFlags::RDONLY)?;
        let mut text = [0; 256];
        loop {
            let length = events.read_at(&mut text, 0)?;
            if text[..length].split(|&byte| byte == b'\n').any(|line| line == b"populated 0") {
                return Ok(());
            } else if process::has_passed(deadline) {
                return Err(io::ErrorKind::TimedOut.into());
            }
            process::poll_until(&mut [PollFd::new(&events, PollFlags::PRI)], deadline)?;
        }
    }

    pub fn remove(&self, name: &str) {
        let _ = rustix::fs::unlinkat(&self.folder, name, rustix::fs::AtFlags::empty());
    }

    pub fn record(&self, end: End) -> io::Result<()> {
        self.replace(END_NAME, &serde_json::to_vec(&EndRecord { version: 1, end })?)
    }

    /// Writes a file in the session's folder, whole or not at all.
    pub fn replace(&self, name: &str, text: &[u8]) -> io::Result<()> {
        const DRAFT: &str = "draft";
        open_in(&self.folder, DRAFT, OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC)?
            .write_all(text)?;
        Ok(rustix::fs::renameat(&self.folder, DRAFT, &self.folder, name)?)
    }
}
