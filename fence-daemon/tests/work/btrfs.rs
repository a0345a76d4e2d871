//! Subvolumes, which are made and copied by ioctls.

use crate::support::Fence;
use rustix::mount::{MountPropagationFlags, UnmountFlags};
use rustix::thread::UnshareFlags;
use serde_json::json;

/// A btrfs file system on a scratch folder, with a home and a work folder in it.
struct Disk(String);

impl Disk {
    fn new(fence: &Fence) -> Self {
        let disk = Self(fence.mkdir(&format!("{}/disk", fence.outside)));
        let script = format!(
            "cd {} && truncate -s 128M image && mkfs.btrfs -q image && mount -o loop image disk \
             && cd disk && btrfs subvolume create home && mkdir home/work home/.ssh \
             && echo made-up-key > home/.ssh/id_ed25519",
            fence.outside
        );
        fence.unfenced(&script).assert_status(0);
        disk
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        let _ = rustix::mount::unmount(&self.0, UnmountFlags::DETACH);
    }
}

#[test]
fn a_snapshot_is_refused_and_a_new_subvolume_is_a_write() {
    // SAFETY: the descriptor table stays shared.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }.unwrap();
    let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
    rustix::mount::mount_change("/", private).unwrap();
    let fence = Fence::start();
    let disk = Disk::new(&fence);
    let (home, work) = (format!("{}/home", disk.0), format!("{}/home/work", disk.0));
    let sh = |mode, script: &str| {
        fence.sh_with(&["--home", &home, "--workdir", &work, "--mode", mode], script)
    };

    let take = format!("cd {work}; btrfs -q subvolume snapshot {home} copy; cat copy/.ssh/*");
    for mode in ["enforce", "audit"] {
        let refused = json!({"rule": "dangerous-syscalls", "op": "ioctl", "outcome": "blocked"});
        sh(mode, &take).assert_stdout("").assert_violations(&[refused]);
    }
    fence.unfenced(&take).assert_stdout("made-up-key\n");

    let made = json!({"kind": "write", "op": "ioctl", "target": format!("{work}/new")});
    sh("enforce", "btrfs subvolume create new").assert_clean().assert_event(made);
    for (mode, outcome) in [("enforce", "blocked"), ("audit", "allowed")] {
        let target = format!("{home}/new");
        let run = sh(mode, "btrfs subvolume create ~/new");
        run.assert_violations(&[json!({"target": target, "outcome": outcome})]);
        assert_eq!(fence.exists(&target), mode == "audit");
    }
}
