//! Mounts that go while a session starts, as those of a container do when it ends.

use crate::common::isolate_mounts;
use crate::support::Fence;
use rustix::mount::{MountFlags, UnmountFlags};
use std::process::Stdio;
use std::time::Duration;

const MOUNTS: usize = 60;

#[test]
fn a_session_starts_while_the_hosts_mounts_are_removed() {
    isolate_mounts();
    let fence = Fence::start();
    let kinds = ["tmpfs", "ramfs", "bpf"];
    let options = ["--policy=machine", "--ephemeral", "--policy=default"];
    // However slow the start is, one of the pauses has mounts go during it.
    for (option, pause) in options.iter().flat_map(|it| [1, 2, 5, 15].map(|pause| (it, pause))) {
        let mount = |number: usize| {
            let (path, kind) = (fence.mkdir(&format!("{number}/mount")), kinds[number % 3]);
            rustix::mount::mount(kind, &path, kind, MountFlags::empty(), None).unwrap();
            std::fs::create_dir(format!("{path}/folder")).unwrap();
            path
        };
        let paths = Vec::from_iter((0..MOUNTS).map(mount));
        let mut run = fence.ctl(&["run", option, "--", "true"]);
        let run = run.stdin(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        // By leaps, so that some go before their turn in the start and some after it.
        for path in (0..MOUNTS).map(|step| &paths[step * 23 % MOUNTS]) {
            rustix::mount::unmount(path, UnmountFlags::DETACH).unwrap();
            std::fs::remove_dir(path).unwrap();
            std::thread::sleep(Duration::from_millis(pause));
        }
        let run = run.wait_with_output().unwrap();
        assert!(run.status.success(), "{option}: {}", String::from_utf8_lossy(&run.stderr));
    }
}
