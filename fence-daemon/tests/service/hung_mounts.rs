//! A file system that never answers holds up no one but those who use it.

use crate::common::{Talker, isolate_mounts};
use crate::support::{Fence, patience, wait_until};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::mount::{MountFlags, UnmountFlags};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;
use std::ffi::CString;
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::process::Stdio;

/// A FUSE mount whose server is the test. Dropping it fails every call that waits.
struct Mount {
    path: String,
    device: File,
}

impl Mount {
    fn at(path: String) -> Self {
        let device = File::options().read(true).write(true).open("/dev/fuse").unwrap();
        let descriptor = device.as_raw_fd();
        let options = format!("fd={descriptor},rootmode=40755,user_id=0,group_id=0,allow_other");
        let options = CString::new(options).unwrap();
        rustix::mount::mount("hung", &path, "fuse", MountFlags::empty(), &*options).unwrap();
        Self { path, device }
    }

    /// Answers as a folder with a file of every name, until a descriptor of one has been closed.
    fn serve_until_closed(&self) {
        const LOOKUP: u32 = 1;
        const GETATTR: u32 = 3;
        const SETATTR: u32 = 4;
        const OPEN: u32 = 14;
        const FLUSH: u32 = 25;
        const INIT: u32 = 26;
        let (mut request, mut device) = (vec![0u32; 1 << 18], &self.device);
        loop {
            let limit = Timespec::try_from(patience()).unwrap();
            assert_eq!(poll(&mut [PollFd::new(device, PollFlags::IN)], Some(&limit)), Ok(1));
            assert!(device.read(bytemuck::cast_slice_mut(&mut request)).unwrap() >= 40);
            let (operation, node) = (request[1], request[4]);
            let attributes = |node| {
                let mut words = vec![0; 22];
                words[0] = node;
                (words[15], words[16]) = (if node == 1 { 0o40755 } else { 0o100_666 }, 1);
                words
            };
            let (error, body) = match operation {
                INIT => (0, [vec![7, 23], vec![0; 14]].concat()),
                LOOKUP => (0, [vec![2], vec![0; 9], attributes(2)].concat()),
                GETATTR | SETATTR => (0, [vec![0; 4], attributes(node)].concat()),
                OPEN => (0, vec![0; 4]),
                FLUSH => (0, Vec::new()),
                _ => (-libc::ENOSYS as u32, Vec::new()),
            };
            let head = vec![16 + 4 * body.len() as u32, error, request[2], request[3]];
            device.write_all(bytemuck::cast_slice(&[head, body].concat())).unwrap();
            if operation == FLUSH {
                return;
            }
        }
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        rustix::mount::unmount(&self.path, UnmountFlags::DETACH).unwrap();
    }
}

fn with_hung_mount() -> (Fence, Mount) {
    isolate_mounts();
    let fence = Fence::without_daemon();
    let mount = Mount::at(fence.mkdir(&format!("{}/mount", fence.outside)));
    fence.start_daemon(&[]);
    fence.write("~/.ssh/key", "decoy");
    (fence, mount)
}

fn touch(mount: &Mount, agent: &mut Talker) {
    assert_eq!(agent.obey(&format!("timeout 0.2 cat {}/file", mount.path)), 124);
}

#[test]
fn beside_a_hung_mount_sessions_start_are_recorded_and_are_killed() {
    let (fence, mount) = with_hung_mount();
    let mut stuck = fence.agent(&["--name=stuck"]);
    let mut guilty = fence.agent(&["--name=guilty", "--mode=kill"]);
    touch(&mount, &mut stuck);
    fence.sh("mkdir -p a/b && cat a/b/absent; true").assert_clean();
    guilty.say("cat ~/.ssh/key; sleep 600");
    assert_eq!((guilty.status(), fence.wait_for_end("guilty")), (137, json!("violation")));
    assert_eq!(fence.describe("guilty")["lost"], 0);

    wait_until("the stall to show", || fence.metric("fence_sessions_stalled") == 1.0);
    assert_eq!(fence.get("/readyz").status, 200);
    assert_ne!(stuck.obey("cat ~/.ssh/key"), 0);
    assert_eq!(fence.violated("stuck").last(), Some(&fence.path("~/.ssh/key")));
    assert_eq!(fence.post("/v1/sessions/stuck/freeze", json!({})).ok()["state"], "frozen");
    assert_eq!(fence.post("/v1/sessions/stuck/kill", json!({})).ok()["end"], "killed");
    assert_eq!(fence.metric("fence_sessions_stalled"), 0.0);
    assert!(fence.stop_daemon().unwrap().success());
}

#[test]
fn kill_mode_works_in_the_session_whose_mount_hangs() {
    let (fence, mount) = with_hung_mount();
    let mut agent = fence.agent(&["--name=agent", "--mode=kill"]);
    touch(&mount, &mut agent);
    assert_eq!(agent.obey("mkdir -p a/b && ln -s a/b link && mkdir link/c"), 0);
    assert_eq!(fence.describe("agent")["state"], "running");
    agent.say("cat ~/.ssh/key; sleep 600");
    assert_eq!((agent.status(), fence.wait_for_end("agent")), (137, json!("violation")));
}

#[test]
fn a_session_is_inconclusive_for_its_stall_and_has_its_links_followed_again_after_it() {
    let (fence, mount) = with_hung_mount();
    let mut agent = fence.agent(&["--name=agent"]);
    touch(&mount, &mut agent);
    wait_until("the stall to show", || fence.metric("fence_sessions_stalled") == 1.0);
    drop(mount);
    wait_until("the stall to end", || fence.metric("fence_sessions_stalled") == 0.0);
    assert_eq!(agent.obey("mkdir a && ln -s a link && mkdir link/b"), 0);
    let last = fence.record("session=agent&kind=write").pop().unwrap();
    assert_eq!((last.target, last.unresolved), (fence.path("a/b"), false));
    fence.assert_lost("agent", "pipeline", "did not answer");
}

#[test]
fn a_command_whose_stderr_is_on_a_hung_mount_holds_up_no_one() {
    let (fence, mount) = with_hung_mount();
    // Not opened here, where every process that a test starts would close it and hang.
    let script = format!("exec 2>{}/log; read go; sh -c 'echo started; read never'", mount.path);
    let mut run = fence.ctl(&["run", "--quiet", "--allow-write", &fence.outside, "--"]);
    let mut agent = Talker::spawn(run.args(["sh", "-c", &script]));
    mount.serve_until_closed();
    agent.say("go");
    assert_eq!(agent.hear(), "started");
    fence.sh("true").assert_clean();
    drop(mount);
}

/// A real FUSE file system, which shows `behind` at `path`.
struct Bindfs {
    server: Talker,
    path: String,
    behind: String,
}

impl Bindfs {
    fn at(fence: &Fence, path: &str) -> Self {
        let (path, behind) = (fence.mkdir(path), fence.mkdir(&format!("{}/behind", fence.outside)));
        let mut command = fence.command("bindfs");
        command.args(["-f", "-o", "attr_timeout=0,entry_timeout=0", &behind, &path]);
        let server = Talker::spawn(command.stderr(Stdio::null()));
        wait_until("the mount", || {
            fence.read("/proc/thread-self/mounts").contains(&format!(" {path} "))
        });
        assert!(std::fs::metadata(&path).is_ok());
        Self { server, path, behind }
    }

    fn signal(&self, signal: Signal) {
        let pid = Pid::from_child(&self.server.child);
        kill_process(pid, signal).unwrap();
        if signal == Signal::STOP {
            // A request that it has already taken could not even be killed.
            rustix::process::waitpid(Some(pid), rustix::process::WaitOptions::UNTRACED).unwrap();
        }
    }
}

impl Drop for Bindfs {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
        rustix::mount::unmount(&self.path, UnmountFlags::DETACH).unwrap();
    }
}

fn isolated() -> Fence {
    isolate_mounts();
    Fence::start()
}

#[test]
fn requests_that_hang_on_a_mount_use_up_no_thread_and_apply_needs_the_mount() {
    let fence = isolated();
    let mount = Bindfs::at(&fence, "mount");
    fence.sh_with(&["--ephemeral", "--name=draft"], "echo new > mount/file").assert_status(0);
    let neighbour = fence.session(&["--workdir", &fence.mkdir("~/other")]);
    mount.signal(Signal::STOP);
    let ask = |_| {
        let mut stream = fence.connect().unwrap();
        stream.write_all(b"GET /v1/sessions/draft/diff HTTP/1.0\r\n\r\n").unwrap();
        stream
    };
    let waiting: Vec<_> = (0..600).map(ask).collect();
    fence.exec(&neighbour, "true").assert_clean();
    drop(waiting);
    mount.signal(Signal::CONT);
    fence.fencectl(&["diff", "draft"]).assert_stdout_has("+new");

    drop(mount);
    let applied = fence.fencectl(&["apply", "draft"]);
    assert!(applied.status != 0 && !fence.exists("mount/file"), "{applied:?}");
    applied.assert_stderr_has("no longer mounted");
    fence.fencectl(&["discard", "draft"]).assert_status(0);
}

#[test]
fn a_start_that_hangs_on_a_mount_can_be_given_up_and_lets_the_daemon_stop() {
    let fence = isolated();
    let mount = Bindfs::at(&fence, "~/mount");
    let workdir = fence.mkdir("~/mount/work");
    mount.signal(Signal::STOP);
    fence.sh_with(&["--allow-write", "~/.tool.json*"], "echo 1 > ~/.tool.json").assert_clean();

    let start = || {
        let (mut caller, body) =
            (fence.connect().unwrap(), json!({"name": "late", "workdir": workdir}).to_string());
        write!(
            caller,
            "POST /v1/sessions HTTP/1.0\r\ncontent-length: {}\r\n\r\n{body}",
            body.len()
        )
        .unwrap();
        let is_starting = || {
            fence
                .unfenced(&format!("cat /proc/{}/task/*/comm", fence.daemon_pid().unwrap()))
                .stdout
                .contains("start")
        };
        wait_until("the start to hang", is_starting);
        caller
    };
    drop(start());
    fence.sh("true").assert_clean();
    mount.signal(Signal::CONT);
    wait_until("the session", || fence.get("/v1/sessions/late").status == 200);
    assert_eq!(fence.wait_for_end("late"), "stopped");

    mount.signal(Signal::STOP);
    let _caller = start();
    assert!(fence.stop_daemon().unwrap().success());
    mount.signal(Signal::CONT);
    fence.restart();
}

#[test]
fn a_staged_file_is_kept_elsewhere_while_its_home_hangs() {
    let fence = isolated();
    let home = Bindfs::at(&fence, "~/remote");
    let id = fence.session(&["--home", &home.path, "--allow-write", "~/.tool.json*"]);
    let copy = format!("{}/sessions/{id}/unsaved/1-.tool.json", fence.state);
    // The supervisor's first look at its masks would hang too, before any copy-back.
    let supervisor =
        fence.read(&fence.cgroup(&id).join("supervisor/cgroup.procs").to_string_lossy());
    let watches = format!("grep -qs ^inotify /proc/{}/fdinfo/*", supervisor.trim());
    wait_until("its watches", || fence.unfenced(&watches).status == 0);
    fence.exec(&id, "true").assert_status(0);
    let edit = |text: &str| {
        let script = format!("echo {text} > ~/.tool.json; echo written; read go");
        let mut call = Talker::spawn(&mut fence.ctl(&["exec", &id, "--", "sh", "-c", &script]));
        assert_eq!(call.hear(), "written");
        home.signal(Signal::STOP);
        call.say("go");
        wait_until("the copy", || fence.exists(&copy));
        call
    };
    let mut call = edit("first");
    home.signal(Signal::CONT);
    assert_eq!(call.status(), 0);
    assert_eq!(fence.read(&format!("{}/.tool.json", home.behind)), "first\n");
    assert!(!fence.exists(&copy));

    let _call = edit("second");
    std::fs::write(fence.cgroup(&id).join("supervisor/cgroup.kill"), "1").unwrap();
    assert_eq!(fence.wait_for_end(&id), "broken");
    assert!(fence.describe(&id)["warnings"][0].as_str().unwrap().ends_with("/unsaved"));
    assert_eq!(fence.read(&copy), "second\n");
}
