//! Where the cgroups that fence makes lie: below its base, or below a parent that the caller names.

use super::cgroup::Cgroup;
use super::request::User;
use super::start::make_folder;
use super::{Registry, invalid, unavailable};
use crate::service::{Caller, Refusal};
use anyhow::{Context, Result, ensure};
use fence_common::maps::MAX_CGROUP_DEPTH;
use fence_policy::Limits;
use parking_lot::Mutex;
use rustix::fs::{Access, AtFlags, CWD};
use std::path::Path;
use std::process::Command;

/// In a session's folder: a link to its own cgroup, if that is below a parent of the caller's.
const LINK_NAME: &str = "cgroup";
/// systemd keeps a unit's cgroup only while the unit has a process.
const KEEPER: &str = "keeper";

/// Holds a cgroup for each session, with `agent` and `supervisor` below that.
pub struct Base {
    cgroup: Cgroup,
    /// Where a daemon that was run the other way, or an earlier release, has its sessions.
    other: Cgroup,
    /// Under systemd, the unit that it is delegated to.
    unit: Option<String>,
    making: Mutex<()>,
}

impl Base {
    pub fn new(root: &Cgroup, instance: &str, through_systemd: bool) -> Self {
        let unit = format!("fence-{instance}.service");
        let plain = root.child(format!("fence-{instance}"));
        let delegated = root.child("system.slice").child(&unit);
        let (cgroup, other) = if through_systemd { (delegated, plain) } else { (plain, delegated) };
        Self { cgroup, other, unit: through_systemd.then_some(unit), making: Mutex::default() }
    }

    pub fn holds(&self, path: &Path) -> bool {
        path.starts_with(&self.cgroup.0) || path.starts_with(&self.other.0)
    }

    /// The sessions' cgroups, each named by its id.
    pub fn children(&self) -> Vec<Cgroup> {
        let all = [self.cgroup.children(), self.other.children()].concat();
        all.into_iter().filter(|it| !it.0.ends_with(KEEPER)).collect()
    }

    fn make(&self) -> Result<()> {
        let Some(unit) = &self.unit else { return self.cgroup.make() };
        let (_alone, keeper) = (self.making.lock(), self.cgroup.child(KEEPER));
        if keeper.any_process().is_some() {
            return Ok(());
        }
        if self.cgroup.any_process().is_none() {
            let settings =
                ["Delegate=yes", "TasksMax=infinity", "OOMPolicy=continue", "OOMScoreAdjust=-1000"];
            run(Command::new("systemd-run")
                .args(["--quiet", "--collect", "--service-type=exec", "--slice=system.slice"])
                .args(settings.map(|setting| format!("--property={setting}")))
                .args(["--description=fence: the cgroups of its sessions", "--unit", unit])
                .args(["sleep", "infinity"]))?;
        }
        // A cgroup that has processes cannot hand controllers on.
        keeper.make()?;
        keeper.take(self.cgroup.any_process().with_context(|| format!("{unit} has no process"))?)
    }

    pub fn remove(&self) -> Result<()> {
        if let Some(unit) = self.unit.as_ref().filter(|_| self.cgroup.0.exists()) {
            // It must not wait, since systemd may be waiting for this daemon.
            let _ = run(Command::new("systemctl").args(["stop", "--no-block", unit]));
        }
        self.other.remove().and(self.cgroup.remove())
    }
}

fn run(command: &mut Command) -> Result<()> {
    let program = command.get_program().display().to_string();
    let output = command.env_remove("NOTIFY_SOCKET").output();
    let output = output.with_context(|| format!("cannot run {program}"))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{program} failed: {}", complaint.trim());
    Ok(())
}

impl Registry {
    pub(super) fn own_cgroup(&self, id: &str) -> Cgroup {
        let linked = std::fs::read_link(self.folder_of(id).join(LINK_NAME)).ok().map(Cgroup);
        let other = || Some(self.base.other.child(id)).filter(|it| it.0.exists());
        linked.or_else(other).unwrap_or_else(|| self.base.cgroup.child(id))
    }

    pub(super) fn remove_own_cgroup(&self, id: &str) -> Result<()> {
        self.own_cgroup(id).remove()?;
        let _ = std::fs::remove_file(self.folder_of(id).join(LINK_NAME));
        Ok(())
    }

    /// Has the session's own cgroup made below `folder`.
    pub(super) fn place_below(
        &self,
        id: &str,
        folder: &str,
        caller: Caller,
        user: &User,
    ) -> Result<(), Refusal> {
        let check = || {
            let (parent, depth) = self.cgroup_at(folder)?;
            ensure!(depth + 2 <= MAX_CGROUP_DEPTH as usize, "it lies too deep");
            let is_around = |live: &&std::sync::Arc<super::Live>| {
                parent.0.starts_with(&live.agent.0) || parent.0.starts_with(&live.own.0)
            };
            if let Some(other) = self.live.lock().values().find(is_around) {
                anyhow::bail!("it is within session {}", other.id);
            }
            if !caller.is_root() {
                let may_write =
                    || rustix::fs::accessat(CWD, &parent.0, Access::WRITE_OK, AtFlags::EACCESS);
                ensure!(user.acts(may_write)?.is_ok(), "it has not been delegated to you");
            }
            Ok(parent)
        };
        let parent = check().with_context(|| format!("cannot use {folder} as the parent cgroup"));
        let own = parent.map_err(invalid)?.child(format!("fence-{id}"));
        // First, so that the next daemon finds it whenever this one dies.
        let folder = self.folder_of(id);
        let link = || std::os::unix::fs::symlink(&own.0, folder.join(LINK_NAME));
        let linked = || link().with_context(|| format!("cannot write in {}", folder.display()));
        make_folder(&folder).and_then(|()| linked()).map_err(unavailable)
    }

    /// Makes the session's own cgroup, and in it the one for fence's processes.
    pub(super) fn make_supervisors_cgroup(&self, own: &Cgroup) -> Result<Cgroup> {
        if own.0.starts_with(&self.base.cgroup.0) {
            self.base.make()?;
        }
        let supervisor = own.child("supervisor");
        own.make().and_then(|()| supervisor.make()).map(|()| supervisor)
    }

    pub(super) fn make_cgroups(&self, own: &Cgroup, limits: &Limits) -> Result<(), Refusal> {
        let (agent, parent) = (own.child("agent"), Cgroup(own.0.with_file_name("")));
        self.make_supervisors_cgroup(own).and_then(|_| agent.make()).map_err(unavailable)?;
        let is_top = parent == self.base.cgroup && self.base.unit.is_none();
        let ancestors = [&self.cgroup_root, &parent, own];
        agent.limit(limits, &ancestors[usize::from(!is_top)..]).map_err(invalid)
    }

    /// Someone else's cgroup, and how deep it lies.
    pub(super) fn cgroup_at(&self, folder: &str) -> Result<(Cgroup, usize)> {
        ensure!(folder.starts_with('/'), "it is not an absolute path");
        let cgroup = Cgroup(Path::new(folder).canonicalize()?);
        let below = cgroup.0.strip_prefix(&self.cgroup_root.0).ok();
        let below = below.filter(|_| cgroup.is_v2() && cgroup.0.is_dir()).with_context(|| {
            format!("it is not a cgroup v2 folder below {}", self.cgroup_root.0.display())
        })?;
        ensure!(!self.is_own(&cgroup.0), "it is one of fence's own");
        let depth = below.components().count();
        Ok((cgroup, depth))
    }

    pub(super) fn is_own(&self, path: &Path) -> bool {
        let ids = path.iter().filter_map(|name| name.to_str()?.strip_prefix("fence-"));
        self.base.holds(path) || ids.into_iter().any(|id| path.starts_with(self.own_cgroup(id).0))
    }
}
