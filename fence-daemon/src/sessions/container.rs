//! What a container's cgroup and processes tell of it.

use super::Registry;
use super::cgroup::{self, Cgroup};
use anyhow::{Context, Result};
use fence_model::Labels;
use fence_policy::{Compiled, Symlinks};
use fence_sandbox::sidecar::Target;
use regex::Regex;
use rustix::fs::{AtFlags, CWD, Mode, OFlags, ResolveFlags, StatxFlags};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::LazyLock;

pub const ID_LABEL: &str = "container_id";
const POD_LABEL: &str = "pod_id";

/// The engines' own helpers, whose cgroups lie beside those of containers.
pub const MONITORS: [&str; 3] = ["/**/conmon", "/**/libpod-conmon-*", "/**/crio-conmon-*"];

/// Each engine and cgroup driver puts a container's id, and Kubernetes a pod's, in the path.
pub fn labels_in(cgroup: &Path) -> Labels {
    static IDS: LazyLock<[(&str, Regex); 2]> = LazyLock::new(|| {
        let container = r"^(?:[a-z0-9_.:-]+[-:])?([0-9a-f]{64})(?:\.scope)?$";
        let pod =
            r"^(?:(?:kubelet-)?kubepods[a-z-]*)?pod([0-9a-f][0-9a-f_-]{31,35})(?:\.slice.*)?$";
        [(ID_LABEL, container), (POD_LABEL, pod)]
            .map(|(key, it)| (key, Regex::new(it).expect("it is valid")))
    });
    let found = |(key, pattern): &(&str, Regex)| {
        let id = cgroup.iter().find_map(|name| pattern.captures(name.to_str()?))?;
        Some((key.to_string(), id[1].replace('_', "-")))
    };
    IDS.iter().filter_map(found).collect()
}

pub fn id_in(cgroup: &Path) -> Option<String> {
    labels_in(cgroup).remove(ID_LABEL)
}

pub fn is_monitor(cgroup: &str) -> bool {
    let matches =
        |glob| fence_policy::Glob::path(glob).is_ok_and(|it| it.matches_tree(cgroup.as_bytes()));
    cgroup.contains("conmon") && MONITORS.into_iter().any(matches)
}

/// The `HOME` that a process started with.
pub fn home_of(pid: u32) -> Option<String> {
    let variables = std::fs::read(format!("/proc/{pid}/environ")).ok()?;
    let home = variables.split(|&byte| byte == 0).find_map(|it| it.strip_prefix(b"HOME=/"))?;
    Some(format!("/{}", str::from_utf8(home).ok()?))
}

impl Registry {
    pub(super) fn is_within(&self, pid: u32, cgroup: &Cgroup) -> bool {
        cgroup::of_process(pid)
            .is_some_and(|own| self.cgroup_root.0.join(own).starts_with(&cgroup.0))
    }

    /// Whether a process has a root and mounts that nothing outside its session shares, as far as
    /// its ancestors and the machine's first process show.
    pub(super) fn is_contained(&self, target: Target, session: &Cgroup) -> bool {
        let mut ancestors = std::iter::successors(parent_of(target.pid), |&pid| parent_of(pid));
        let starter = ancestors.find(|&pid| !self.is_within(pid, session));
        let is_apart = |pid| {
            Target::of(pid).ok().is_none_or(|other| other.mounts != target.mounts)
                && root_of(pid) != root_of(target.pid)
        };
        starter.into_iter().chain([1, std::process::id()]).all(is_apart)
    }

    /// The cgroup of the container with this id, which has this process.
    pub(super) fn cgroup_of_container(&self, id: &str, pid: u32) -> Result<Cgroup> {
        let below = cgroup::of_process(pid).context("its first process is not on this machine")?;
        let own = below.ancestors().filter(|it| id_in(it).as_deref() == Some(id)).last();
        let why =
            || format!("it has no cgroup of its own in cgroup v2, but is in /{}", below.display());
        Ok(self.cgroup_root.child(own.with_context(why)?))
    }
}

fn parent_of(pid: u32) -> Option<u32> {
    let stat = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
    let after_name = str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?;
    after_name.split_whitespace().nth(1)?.parse().ok().filter(|&parent| parent != 0)
}

/// It asks no file server.
fn root_of(pid: u32) -> Option<(u32, u32, u64)> {
    let path = format!("/proc/{pid}/root");
    let root = rustix::fs::statx(CWD, path, AtFlags::STATX_DONT_SYNC, StatxFlags::INO).ok()?;
    Some((root.stx_dev_major, root.stx_dev_minor, root.stx_ino))
}

/// A container's symlinks, but for those that an earlier run of the agent could have made.
pub struct Links {
    root: OwnedFd,
    /// The policy as it is written, unless it may write everywhere.
    pub unresolved: Option<Arc<Compiled>>,
}

impl Links {
    /// `rootfs` is the container's root as the process sees it.
    pub fn of(pid: u32, rootfs: &str) -> Result<Self> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let open = || {
            let outer = rustix::fs::open(format!("/proc/{pid}/root"), flags, Mode::empty())?;
            rustix::fs::openat2(outer, rootfs, flags, Mode::empty(), ResolveFlags::IN_ROOT)
        };
        Ok(Self { root: open().context("cannot open the container's root")?, unresolved: None })
    }
}

impl Symlinks for Links {
    fn read_link(&self, path: &[u8]) -> Option<Vec<u8>> {
        let is_writable = |policy: &Arc<Compiled>| {
            fence_policy::Facts::from(policy.match_path(path)).is_writable()
        };
        if self.unresolved.as_ref().is_some_and(is_writable) {
            return None;
        }
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let within = ResolveFlags::IN_ROOT | ResolveFlags::NO_SYMLINKS;
        let link = rustix::fs::openat2(&self.root, path, flags, Mode::empty(), within).ok()?;
        Some(rustix::fs::readlinkat(link, "", Vec::new()).ok()?.into_bytes())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_drivers_path_gives_the_ids() {
        let (id, pod) = ("0123456789abcdef".repeat(4), "1b4e28ba-2fa1-11d2-883f-0016d3cca427");
        let escaped = pod.replace('-', "_");
        let slices = format!(
            "/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{escaped}.slice"
        );
        let paths = [
            (format!("/docker/{id}"), false),
            (format!("/system.slice/docker-{id}.scope/init.scope"), false),
            (format!("/machine.slice/libpod-{id}.scope/container"), false),
            (format!("/kubepods/besteffort/pod{pod}/{id}"), true),
            (format!("{slices}/cri-containerd-{id}.scope"), true),
            (format!("{slices}/crio-{id}.scope"), true),
            (format!("/system.slice/kubepods-pod{escaped}.slice:cri-containerd:{id}"), true),
        ];
        for (path, has_pod) in paths {
            let labels = labels_in(path.as_ref());
            assert_eq!(labels.get(ID_LABEL), Some(&id), "{path}");
            assert_eq!(labels.get(POD_LABEL).map(|it| &**it), has_pod.then_some(pod), "{path}");
        }
        assert!(labels_in(format!("/jobs/{id}0/podcast").as_ref()).is_empty());
    }
}
