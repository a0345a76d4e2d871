//! Sessions that share a home or a disk lose nobody's work, and leave nothing behind.

use crate::common::isolate_mounts;
use crate::support::{Fence, Run, User, finish, wait_until};
use rustix::mount::{MountFlags, UnmountFlags};
use serde_json::json;
use std::fs;

const STAGED: [&str; 2] = ["--allow-write", "~/.tool.json*"];

/// A file system of its own on a folder, until it is dropped.
struct SmallDisk(String);

impl SmallDisk {
    fn at(folder: &str) -> Self {
        rustix::mount::mount("tmpfs", folder, "tmpfs", MountFlags::empty(), c"size=8m").unwrap();
        Self(folder.into())
    }

    fn fill(&self) -> String {
        let filler = format!("{}/filler", self.0);
        fs::write(&filler, vec![0; 9 << 20]).unwrap_err();
        filler
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        rustix::mount::unmount(&self.0, UnmountFlags::DETACH).unwrap();
    }
}

fn kill_supervisor(fence: &Fence, session: &str) {
    fs::write(fence.cgroup(session).join("supervisor/cgroup.kill"), "1").unwrap();
}

#[track_caller]
fn rescued(fence: &Fence, run: &Run) -> String {
    let (_, place) =
        run.assert_stderr_has("1 file kept in ").stderr.split_once("1 file kept in ").unwrap();
    fence.unfenced(&format!("cat {}/*", place.lines().next().unwrap())).stdout
}

#[test]
fn an_edit_that_a_full_home_cannot_take_is_kept_where_its_user_can_read_it() {
    isolate_mounts();
    let mut fence = Fence::without_daemon();
    let disks = [&fence.home, &fence.state, "/run"].map(SmallDisk::at);
    fence.write("~/.tool.json", "old");
    fence.set_user(User::Nobody);
    fence.start_daemon(&[]);
    disks[0].fill();
    let run = fence.sh_with(&STAGED, "echo new > ~/.tool.json");
    fence.restart();
    assert_eq!((rescued(&fence, &run), fence.read("~/.tool.json")), ("new\n".into(), "old".into()));

    let session = fence.session(&STAGED);
    disks[1].fill();
    fence.exec(&session, "echo newer > ~/.tool.json").assert_stderr_has("cannot save");
    assert_eq!(rescued(&fence, &fence.fencectl(&["stop", &session])), "newer\n");
    fence.stop_daemon();
}

#[test]
fn of_two_sessions_that_change_one_file_neither_loses() {
    let fence = Fence::start_as(User::Nobody);
    let file = fence.write("~/.tool.json", "old");
    let [first, second, third] = [(); 3].map(|()| fence.session(&STAGED));
    assert_eq!(fence.exec(&first, "echo first > ~/.tool.json").stderr, "");
    let aside = format!("{file}.{second}-1");
    let run = fence.exec(&second, "echo second > ~/.tool.json");
    run.assert_stderr_has(&aside).assert_event(json!({"op": "conflict", "target": file}));
    assert_eq!(fence.exec(&second, "echo again > ~/.tool.json").stderr, "");
    fence.exec(&third, "rm ~/.tool.json").assert_stderr_has("it is not removed");
    assert_eq!([fence.read(&file), fence.read(&aside)], ["again\n", "first\n"]);
    fence.fencectl(&["stop", &second, "--fail-on-violation"]).assert_status(0);
}

#[test]
fn sessions_that_overlap_leave_no_empty_folder() {
    let fence = Fence::start_as(User::Nobody);
    for restarts in [false, true] {
        let [first, second] = [(); 2].map(|()| fence.session(&[]));
        fence.fencectl(&["stop", &first]).assert_status(0);
        if restarts {
            fence.restart();
        }
        fence.exec(&second, "touch ~/.npm/used; rm ~/.npm/used").assert_clean();
        fence.fencectl(&["stop", &second]).assert_status(0);
        fence.unfenced("ls -A ~").assert_stdout("");
    }
}

#[test]
fn a_supervisor_that_is_killed_leaves_only_what_the_session_wrote() {
    let fence = Fence::start_as(User::Nobody);
    for is_daemon_up in [true, false] {
        let session = fence.session(&STAGED);
        fence.exec(&session, "touch ~/.cache/pip/wheel").assert_clean();
        fence.write(&format!("~/.fence-{session}.tmp"), "half a copy");
        if !is_daemon_up {
            fence.kill_daemon();
        }
        kill_supervisor(&fence, &session);
        if !is_daemon_up {
            fence.restart();
        }
        fence.wait_for_end(&session);
        let left = || fence.unfenced("cd; find . -mindepth 1").stdout;
        wait_until("the sweep", || left() == "./.cache\n./.cache/pip\n./.cache/pip/wheel\n");
    }
}

#[test]
fn a_session_that_starts_on_a_full_disk_says_so_and_is_saved_once_there_is_room() {
    isolate_mounts();
    let fence = Fence::without_daemon();
    let disk = SmallDisk::at(&fence.state);
    fence.start_daemon(&[]);
    let filler = disk.fill();
    let start = finish(&mut fence.ctl(&["start"]));
    let session = start.assert_status(0).assert_stderr_has("a restart of the daemon").stdout.trim();
    fs::remove_file(filler).unwrap();
    wait_until("the warning to go", || fence.describe(session)["warnings"].is_null());
    fence.kill_daemon();
    fence.restart();
    fence.exec(session, "echo alive").assert_stdout("alive\n");
    fence.fencectl(&["stop", session]).assert_status(0);
    fence.stop_daemon();
}

#[test]
fn temp_folders_share_one_bound_which_a_policy_can_set() {
    let fence = Fence::start();
    let script = "for d in /tmp /dev/shm; do head -c 5M /dev/zero > $d/file; echo $?; done";
    fence.sh(script).assert_clean().assert_stdout("0\n0\n");
    let policy = fence.policy("[limits]\ntemp = '8MiB'");
    let run = fence.sh_with(&["--policy", &policy], script);
    run.assert_clean().assert_stdout("0\n1\n").assert_stderr_has("No space left");

    let size: u64 = fence.sh("df -B1 --output=size /tmp | tail -1").stdout.trim().parse().unwrap();
    let memory = rustix::system::sysinfo().totalram;
    assert!(size.abs_diff(memory / 4) < 1 << 20, "{size} of {memory}");
}
