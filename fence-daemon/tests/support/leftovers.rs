//! What one test's daemon has on the machine: processes, cgroups, pins and mounts.

use super::wait::poll;
use super::{Fence, patience};
use rustix::mount::{UnmountFlags, unmount};
use rustix::process::{Pid, Signal, kill_process};
use std::fs;
use std::path::{Path, PathBuf};

#[derive(Debug)]
pub enum Leftover {
    Process { pid: i32, command: String },
    Cgroup(PathBuf),
    Pins(PathBuf),
    Mount(PathBuf),
}

/// Where cgroup v2 is mounted.
pub fn cgroup_root() -> PathBuf {
    let mut mounts = mounts().into_iter();
    mounts.find(|(_, kind)| kind == "cgroup2").expect("cgroup v2 is not mounted").0
}

/// Each mount point with its file system's type.
fn mounts() -> Vec<(PathBuf, String)> {
    let table = fs::read("/proc/thread-self/mounts").unwrap();
    let entry = |line: &str| {
        let mut fields = line.split(' ').skip(1);
        Some((fields.next()?.into(), fields.next()?.into()))
    };
    String::from_utf8_lossy(&table).lines().filter_map(entry).collect()
}

impl Fence {
    /// `fence-<instance>`, once a daemon has used the state folder.
    fn instance(&self) -> Option<String> {
        let instance = fs::read_to_string(format!("{}/instance", self.state)).ok()?;
        Some(format!("fence-{}", instance.trim()))
    }

    /// The session's cgroup, which holds `supervisor` and `agent`.
    pub fn cgroup(&self, session: &str) -> PathBuf {
        cgroup_root().join(self.instance().expect("no daemon has started")).join(session)
    }

    /// The folder of the daemon's pinned links and maps.
    pub fn pins(&self) -> PathBuf {
        let shared = self.instance().map(|name| Path::new("/sys/fs/bpf").join(name));
        shared.filter(|folder| folder.exists()).unwrap_or(Path::new(&self.state).join("bpf"))
    }

    pub fn leftovers(&self) -> Vec<Leftover> {
        let mut found: Vec<_> = self.processes().collect();
        let cgroup = self.instance().map(|name| cgroup_root().join(name));
        found.extend(cgroup.filter(|folder| folder.exists()).map(Leftover::Cgroup));
        found.extend(Some(self.pins()).filter(|pins| pins.starts_with("/sys")).map(Leftover::Pins));
        let points = mounts().into_iter().rev().map(|(point, _)| point);
        found.extend(points.filter(|point| point.starts_with(&self.root)).map(Leftover::Mount));
        found
    }

    /// The processes that name the state folder. Those of sessions keep their cgroup in being.
    fn processes(&self) -> impl Iterator<Item = Leftover> {
        fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| {
            let pid = entry.file_name().to_str()?.parse().ok()?;
            let command = fs::read(entry.path().join("cmdline")).ok()?;
            let command = String::from_utf8_lossy(&command).replace('\0', " ");
            command.contains(&self.state).then_some(Leftover::Process { pid, command })
        })
    }
}

impl Leftover {
    /// Keeps a failed test from littering the machine.
    pub(super) fn remove(&self) {
        match self {
            Self::Process { pid, .. } => {
                Pid::from_raw(*pid).map(|pid| kill_process(pid, Signal::KILL));
            }
            Self::Cgroup(folder) => {
                let _ = fs::write(folder.join("cgroup.kill"), "1");
                poll(patience() / 12, || {
                    let entries = walkdir::WalkDir::new(folder).contents_first(true).into_iter();
                    for entry in entries.flatten().filter(|entry| entry.file_type().is_dir()) {
                        let _ = fs::remove_dir(entry.path());
                    }
                    (!folder.exists()).then_some(())
                });
            }
            Self::Pins(folder) => drop(fs::remove_dir_all(folder)),
            Self::Mount(point) => drop(unmount(point, UnmountFlags::DETACH)),
        }
    }
}
