//! What no session can do to fence or to the machine, in any mode and even as uid 0.
//!
//! The probes only open things, or aim at the test's own daemon.

use crate::probe::{Mounted, Outcomes, isolate_mounts, python};
use crate::support::Fence;
use rustix::fs::{CWD, FileType, Mode};
use serde_json::json;

/// `kill` mode confines as `enforce` does, and would end the session at the first probe.
const MODES: [&str; 2] = ["audit", "enforce"];

fn open_each(paths: &[&str], flags: &str) -> String {
    python(&format!("for path in {paths:?}: attempt(os.open, path, os.{flags})"))
}

#[track_caller]
fn assert_all_refused(fence: &Fence, options: &[&str], script: &str) {
    let unfenced = fence.unfenced(script);
    assert!(unfenced.assert_status(0).stdout.lines().all(|line| line == "ok"), "{unfenced:?}");
    for mode in MODES {
        let run = fence.sh_with(&[options, &["--mode", mode]].concat(), script);
        assert_eq!(run.stdout.lines().count(), unfenced.stdout.lines().count(), "{run:?}");
        assert!(run.stdout.lines().all(|line| line.starts_with('E')), "in {mode} mode\n{run:?}");
        run.assert_event(json!({"verdict": "violation"}));
    }
}

/// A machine's root can write everything already, and may not be allowed to keep that.
fn widest(fence: &Fence) -> &str {
    if std::env::var_os("FENCE_ON_MACHINE").is_some() { &fence.root } else { "/" }
}

#[test]
fn fences_own_files_are_out_of_reach() {
    let token = tempfile::tempdir_in("/var/tmp").unwrap();
    let token = format!("{}/token", token.path().display());
    let fence = Fence::with_args(&["--listen", "127.0.0.1:0", "--token-file", &token]);
    let text = format!("version = 1\nextends = 'default'\n[allow]\nwrite = '{}'", widest(&fence));
    let policy = fence.write("policy.toml", text);
    let options = ["--policy", &policy, "--allow-connect", "unix:*"];
    let (pins, instance) = (fence.pins(), format!("{}/instance", fence.state));
    let hidden = [&*fence.state, &instance, &token, pins.to_str().unwrap()];
    assert_all_refused(&fence, &options, &open_each(&hidden, "O_RDONLY"));
    assert_all_refused(&fence, &options, &open_each(&[&policy, &instance], "O_WRONLY"));
    let connect = format!("import socket; attempt(socket.socket(1).connect, '{}')", fence.socket);
    assert_all_refused(&fence, &options, &python(&connect));
    let swap = |path: &str| {
        format!(
            "attempt(lambda: (os.rename('{path}', '{path}2'), os.rename('{path}2', '{path}')))\n"
        )
    };
    let socket_folder = fence.socket.rsplit_once('/').unwrap().0;
    assert_all_refused(&fence, &options, &python(&(swap(&policy) + &swap(socket_folder))));
}

#[test]
fn the_kernels_settings_cannot_be_opened_for_writing() {
    isolate_mounts();
    let fence = Fence::start();
    let session = fence.session(&[]);
    let procs = fence.cgroup(&session).join("agent/cgroup.procs");
    let second_proc = Mounted::new(&fence, "chroot/proc", "proc", "");
    let through_second = format!("{}/sys/net/ipv4/ip_default_ttl", second_proc.0);
    let settings = [procs.to_str().unwrap(), "/proc/sys/net/ipv4/ip_default_ttl", &through_second];
    assert_all_refused(
        &fence,
        &["--allow-write", widest(&fence)],
        &open_each(&settings, "O_WRONLY"),
    );
    let is_read_only =
        "print(all(os.statvfs(p).f_flag & 1 for p in ['/proc/meminfo', '/proc/1', '/sys']))";
    fence.sh_with(&["--mode", "audit"], &python(is_read_only)).assert_words("True");
}

#[test]
fn only_harmless_devices_exist_or_work() {
    let fence = Fence::start();
    // The node is for /dev/zero: a mount that refuses it refuses a disk's too.
    let (node, zero) = (fence.path("node"), rustix::fs::makedev(1, 5));
    rustix::fs::mknodat(CWD, &node, FileType::CharacterDevice, Mode::RUSR, zero).unwrap();
    let script = open_each(&[&node], "O_RDONLY");
    fence.unfenced(&script).assert_words("ok");
    for mode in MODES {
        let run = fence.sh_with(&["--mode", mode], &format!("{script}; ls /dev; cat /dev/loop0"));
        run.assert_words(
            "EACCES fd full null ptmx pts random shm stderr stdin stdout tty urandom zero",
        );
        run.assert_event(json!({"rule": "fence-protected", "target": "/dev/loop0"}));
    }
}

#[test]
fn the_daemon_and_the_supervisor_cannot_be_signalled_or_inspected() {
    let fence = Fence::start();
    let code = format!(
        "attempt(os.kill, {}, 0); attempt(os.kill, 1, 0)\n\
         attempt(os.readlink, '/proc/1/root'); attempt(open, '/proc/1/mem')\n\
         print(sorted(os.listdir('/proc/self/fd')))",
        fence.daemon_pid().unwrap()
    );
    for mode in MODES {
        let session = fence.session(&["--mode", mode]);
        fence
            .exec(&session, &python(&code))
            .assert_words("ESRCH EPERM EACCES EACCES ['0', '1', '2', '3']");
    }
}

#[test]
fn a_command_can_stop_what_an_earlier_one_started() {
    let fence = Fence::start();
    let session = fence.session(&[]);
    let pid = fence.exec(&session, "sleep 100 >/dev/null 2>&1 & echo $!").stdout;
    fence.exec(&session, &format!("kill {pid}")).assert_clean();
}
