//! The folder on a BPF file system in which maps, programs and links outlive the daemon.

use anyhow::{Context, Result, ensure};
use aya::maps::MapInfo;
use fence_common::LAYOUT_VERSION;
use fence_common::pinned::{PINNED_MAPS, PinnedMap};
use rustix::mount::{MountFlags, UnmountFlags};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

const HOST_BPFFS: &str = "/sys/fs/bpf";
const BPF_FS_MAGIC: u32 = 0xcafe_4a11;

pub struct Pins {
    root: PathBuf,
    is_own_mount: bool,
}

impl Pins {
    /// Uses the host's BPF file system, or if it has none, mounts one in the state folder.
    pub fn open(state_dir: &Path, instance: &str) -> Result<Self> {
        let own = state_dir.join("bpf");
        let on_host = Path::new(HOST_BPFFS).join(format!("fence-{instance}"));
        let is_own_mount =
            is_bpffs(&own) || !is_bpffs(Path::new(HOST_BPFFS)) || make_folder(&on_host).is_err();
        if is_own_mount && !is_bpffs(&own) {
            make_folder(&own)?;
            let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
            let mounted = rustix::mount::mount("fence", &own, "bpf", flags, c"mode=0700");
            mounted.inspect_err(|_| drop(std::fs::remove_dir(&own))).with_context(|| {
                format!("cannot mount a BPF file system; mount one at {HOST_BPFFS}, or give fence CAP_SYS_ADMIN")
            })?;
        }
        let pins = Self { root: if is_own_mount { own } else { on_host }, is_own_mount };
        make_folder(&pins.folder().join("maps"))?;
        Ok(pins)
    }

    pub fn folder(&self) -> PathBuf {
        self.root.join(format!("v{LAYOUT_VERSION}"))
    }

    pub fn map(&self, name: &str) -> PathBuf {
        self.folder().join("maps").join(name)
    }

    /// Fails unless the keys and values of each map that is pinned have the sizes that this build
    /// gives them. aya reuses a pinned map without looking at it.
    pub fn check_layouts(&self) -> Result<()> {
        let mut pinned = PINNED_MAPS.iter().filter(|map| self.map(map.name).exists());
        pinned.try_for_each(|map| self.check_layout(map))
    }

    fn check_layout(&self, map: &PinnedMap) -> Result<()> {
        let path = self.map(map.name);
        let found =
            MapInfo::from_pin(&path).with_context(|| format!("cannot open {}", path.display()))?;
        let found = (found.key_size() as usize, found.value_size() as usize);
        let wanted = (map.key_bytes, map.value_bytes);
        ensure!(
            found == wanted,
            "the pinned map {} has keys and values of {found:?} bytes, and this build needs \
             {wanted:?}; start the build that made it, and stop that once its sessions have ended",
            path.display()
        );
        Ok(())
    }

    pub fn remove(&self) -> Result<()> {
        let removed = if self.is_own_mount {
            // Unpinned first, since other mount namespaces may hold copies of the mount.
            std::fs::remove_dir_all(self.folder())
                .and_then(|()| Ok(rustix::mount::unmount(&self.root, UnmountFlags::DETACH)?))
                .and_then(|()| std::fs::remove_dir(&self.root))
        } else {
            std::fs::remove_dir_all(&self.root)
        };
        removed.with_context(|| format!("cannot remove the pins in {}", self.root.display()))
    }
}

pub(super) fn make_folder(path: &Path) -> Result<()> {
    let made = std::fs::DirBuilder::new().recursive(true).mode(0o700).create(path);
    made.with_context(|| format!("cannot make {}", path.display()))
}

fn is_bpffs(path: &Path) -> bool {
    rustix::fs::statfs(path).is_ok_and(|found| found.f_type as u32 == BPF_FS_MAGIC)
}
