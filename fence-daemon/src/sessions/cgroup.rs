//! Folders of the cgroup v2 hierarchy.

use anyhow::{Context, Result, bail, ensure};
use fence_policy::Limits;
use rustix::event::{PollFd, PollFlags, Timespec};
use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

const CGROUP2_MAGIC: u32 = 0x6367_7270;
const CPU_PERIOD_MICROSECONDS: f64 = 100_000.0;
/// How long processes may take to stop or to die.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cgroup(pub PathBuf);

impl Cgroup {
    /// Where the whole hierarchy is mounted, be it alone or beside v1.
    pub fn root() -> Result<Self> {
        let mounts = fence_sandbox::proc::mounts()?.into_iter();
        let whole = mounts.filter(|mount| mount.fs_type == "cgroup2" && mount.root == "/");
        whole.map(|mount| Self(mount.mount_point)).find(Self::is_v2).context(
            "cgroup v2 is not mounted; boot with systemd.unified_cgroup_hierarchy=1, or run \
             `mount -t cgroup2 none /sys/fs/cgroup/unified`",
        )
    }

    pub fn is_v2(&self) -> bool {
        rustix::fs::statfs(&self.0).is_ok_and(|found| found.f_type as u32 == CGROUP2_MAGIC)
    }

    pub fn child(&self, name: impl AsRef<Path>) -> Self {
        Self(self.0.join(name))
    }

    /// By which the programs know it.
    pub fn id(&self) -> io::Result<u64> {
        Ok(std::fs::metadata(&self.0)?.ino())
    }

    /// Whether it is certain that the cgroup with this id has been removed.
    pub(super) fn is_gone(&self, id: u64) -> bool {
        self.id().map_or_else(|error| means_gone(&error), |found| found != id)
    }

    pub fn make(&self) -> Result<()> {
        match std::fs::create_dir(&self.0) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            made => made.with_context(|| format!("cannot make the cgroup {}", self.0.display())),
        }
    }

    pub fn children(&self) -> Vec<Self> {
        let entries = std::fs::read_dir(&self.0).into_iter().flatten().flatten();
        let folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        folders.map(|entry| Self(entry.path())).collect()
    }

    pub fn any_process(&self) -> Option<u32> {
        self.read("cgroup.procs").lines().next()?.parse().ok()
    }

    /// Those of the cgroups below it too.
    pub(super) fn processes(&self) -> Vec<u32> {
        let own: Vec<_> =
            self.read("cgroup.procs").lines().filter_map(|it| it.parse().ok()).collect();
        own.into_iter().chain(self.children().iter().flat_map(Self::processes)).collect()
    }

    pub(super) fn take(&self, pid: u32) -> Result<()> {
        self.write("cgroup.procs", &pid.to_string())
    }

    pub fn is_frozen(&self) -> bool {
        self.read("cgroup.freeze").trim() == "1"
    }

    /// Returns once every process has stopped, or goes on.
    pub fn set_frozen(&self, frozen: bool) -> Result<()> {
        let flag = u8::from(frozen);
        self.write("cgroup.freeze", &flag.to_string())?;
        self.wait_for(&format!("frozen {flag}"))
    }

    /// Freezes it until the result is dropped. It waits only briefly for a process that hangs.
    pub(super) fn pause(&self) -> Option<Pause<'_>> {
        const PAUSE_PATIENCE: Duration = Duration::from_millis(200);
        (!self.is_frozen()).then(|| self.write("cgroup.freeze", "1").ok())??;
        let _ = self.watch_events("frozen 1", PAUSE_PATIENCE);
        Some(Pause(self))
    }

    pub fn kill(&self) {
        if let Err(error) = self.write("cgroup.kill", "1")
            && !error.downcast_ref().is_some_and(means_gone)
        {
            log::error!("{error:#}");
        }
    }

    /// Kills every process, and waits until they are gone.
    pub fn empty(&self) -> Result<()> {
        self.kill();
        self.wait_for("populated 0")
    }

    /// With its processes and the cgroups below it.
    pub fn remove(&self) -> Result<()> {
        self.empty()?;
        let removed = match self.remove_empty() {
            // The fork server may have been late with the supervisor of a start that has failed.
            Err(error) if error.kind() == ErrorKind::ResourceBusy => {
                self.empty().map(|()| self.remove_empty())?
            }
            removed => removed,
        };
        removed.with_context(|| format!("cannot remove the cgroup {}", self.0.display()))
    }

    fn remove_empty(&self) -> io::Result<()> {
        self.children().iter().try_for_each(Self::remove_empty)?;
        match std::fs::remove_dir(&self.0) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed,
        }
    }

    /// `ancestors`, from the root down, are told to hand the controllers on.
    pub fn limit(&self, limits: &Limits, ancestors: &[&Self]) -> Result<()> {
        let quota =
            |cpus: f64| format!("{:.0} {CPU_PERIOD_MICROSECONDS}", cpus * CPU_PERIOD_MICROSECONDS);
        let wanted = [
            ("memory", "memory", limits.memory.map(|bytes| bytes.to_string())),
            ("pids", "pids", limits.pids.map(|count| count.to_string())),
            ("cpus", "cpu", limits.cpus.map(quota)),
        ];
        for (key, controller, value) in wanted {
            let Some(value) = value else { continue };
            let has = |cgroup: &Self, file| {
                cgroup.read(file).split_whitespace().any(|it| it == controller)
            };
            let top = ancestors.first().unwrap_or(&self);
            ensure!(
                has(top, "cgroup.controllers"),
                "the policy sets `{key}` under [limits], but the {controller} controller of cgroup v2 \
                 is missing from {}; drop the limit, or boot with systemd.unified_cgroup_hierarchy=1",
                top.0.display()
            );
            for ancestor in ancestors.iter().filter(|it| !has(it, "cgroup.subtree_control")) {
                ancestor.write("cgroup.subtree_control", &format!("+{controller}")).context(
                    "the policy has [limits], and only a cgroup that has no process of its own can \
                     hand a controller on",
                )?;
            }
            self.write(&format!("{controller}.max"), &value)?;
        }
        if limits.memory.is_some() && self.0.join("memory.swap.max").exists() {
            self.write("memory.swap.max", "0")?;
        }
        Ok(())
    }

    fn read(&self, file: &str) -> String {
        let path = self.0.join(file);
        std::fs::read_to_string(&path).unwrap_or_else(|error| {
            if !means_gone(&error) {
                log::error!("cannot read {}: {error}", path.display());
            }
            String::new()
        })
    }

    fn write(&self, file: &str, value: &str) -> Result<()> {
        let path = self.0.join(file);
        let written = File::options()
            .write(true)
            .open(&path)
            .and_then(|mut it| it.write_all(value.as_bytes()));
        written.with_context(|| format!("cannot write {value} to {}", path.display()))
    }

    /// A cgroup that is gone has reached every state.
    fn wait_for(&self, state: &str) -> Result<()> {
        match self.watch_events(state, PATIENCE) {
            Err(error) if error.downcast_ref().is_some_and(means_gone) => Ok(()),
            waited => waited.with_context(|| format!("cannot wait for {}", self.0.display())),
        }
    }

    pub(super) fn watch_events(&self, state: &str, patience: Duration) -> Result<()> {
        let events = File::open(self.0.join("cgroup.events"))?;
        let (began, mut text) = (Instant::now(), [0; 128]);
        // The kernel sends a change's notice at most every 10 ms, which is longer than most take.
        let mut pause = Duration::from_micros(100);
        loop {
            let length = events.read_at(&mut text, 0)?;
            if memchr::memmem::find(&text[..length], state.as_bytes()).is_some() {
                return Ok(());
            } else if began.elapsed() > patience {
                bail!("it has not reached `{state}` after {patience:?}");
            }
            let changed = &mut [PollFd::new(&events, PollFlags::PRI)];
            let _ = rustix::event::poll(changed, Some(&Timespec::try_from(pause)?));
            pause = (pause * 2).min(Duration::from_secs(1));
        }
    }
}

pub(super) struct Pause<'a>(pub &'a Cgroup);

impl Drop for Pause<'_> {
    fn drop(&mut self) {
        if let Err(error) = self.0.write("cgroup.freeze", "0")
            && !error.downcast_ref().is_some_and(means_gone)
        {
            log::error!("{error:#}");
        }
    }
}

/// A file of a removed cgroup gives ENODEV if it was open already.
fn means_gone(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENODEV))
}

/// A process's cgroup, as a path from the root of the hierarchy.
pub fn of_process(pid: u32) -> Option<PathBuf> {
    let text = std::fs::read(format!("/proc/{pid}/cgroup")).ok()?;
    let text = String::from_utf8_lossy(&text);
    Some(text.lines().find_map(|line| line.strip_prefix("0::/"))?.into())
}
