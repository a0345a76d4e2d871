//! Whenever fence makes a command fail, or holds less than it seems to, it says so.

use crate::machine::with_own_etc;
use crate::support::{Fence, NOBODY, User};
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};
use serde_json::json;
use std::ffi::CString;
use std::os::fd::AsRawFd;

#[test]
fn a_failure_that_no_violation_explains_names_its_likely_cause() {
    let fence = Fence::start();
    fence.write("~/.git-credentials", "https://a:decoy@example.test\n");
    let id = fence.session(&[]);
    for (script, cause) in [
        ("touch a; chown 7 a", "cannot give a file away"),
        (
            "python3 -c 'import socket; socket.socket().bind((\"127.0.0.1\", 80))'",
            "a port from 1024 up",
        ),
        ("touch /tmp/a; python3 -c 'import os; os.replace(\"/tmp/a\", \"b\")'", "different mounts"),
        (
            "echo url=https://example.test | GIT_TERMINAL_PROMPT=0 git -c credential.helper=store credential fill",
            ".git-credentials [credentials]",
        ),
    ] {
        let run = fence.sh(script);
        run.assert_violations(&[])
            .assert_stderr_has("this may be why it failed")
            .assert_stderr_has(cause);
        fence.exec(&id, script).assert_stderr_has(cause);
        let reply = fence
            .post(&format!("/v1/sessions/{id}/exec"), json!({"argv": ["sh", "-c", script]}))
            .json();
        assert!(reply["stderr"].as_str().unwrap().contains(cause), "{reply}");
        assert!(!fence.sh(&format!("{script}; true")).stderr.contains("why it failed"));
    }
}

#[test]
fn an_agent_that_npx_starts_has_its_own_commands_and_is_told_of_each() {
    let fence = Fence::start();
    let agent = "#!/usr/bin/env node\nfor (const line of ['sleep 0.3; cat ~/.ssh/key', 'sleep 0.3; touch a; chown 7 a'])\n\
        console.log(require('child_process').spawnSync('sh', ['-c', line]).stderr.toString())";
    fence.write("node_modules/.bin/agent", agent);
    fence.write("package.json", "{}");
    let run = fence.run(&[], &["npx", "--offline", "agent"]);
    run.assert_event(
        json!({"kind": "command", "op": "start", "target": "sleep 0.3; cat ~/.ssh/key"}),
    );
    run.assert_stdout_has("[credentials]").assert_stdout_has("cannot give a file away");
}

#[test]
fn a_raw_socket_as_ping_wants_is_a_violation() {
    let (fence, script) = (Fence::start(), "python3 -c 'import socket; socket.socket(2, 3, 1)'");
    fence
        .sh(script)
        .assert_status(1)
        .assert_violations(&[json!({"rule": "raw-sockets", "outcome": "blocked"})]);
    fence.unfenced(script).assert_status(0);
}

#[test]
fn a_home_as_the_work_folder_and_an_allowed_proxy_are_warned_of() {
    let fence = Fence::start();
    fence.sh_with(&["--workdir", &fence.home], "true").assert_stderr_has("holds the home");
    let proxy = "--env=https_proxy=http://127.0.0.1:3128";
    fence
        .sh_with(&[proxy, "--allow-connect=127.0.0.1:3128"], "true")
        .assert_stderr_has("proxy 127.0.0.1:3128 is allowed");
    let stderr = fence.sh_with(&[proxy], "true").stderr;
    assert!(!stderr.contains("proxy") && !stderr.contains("holds the home"));
}

#[test]
fn a_work_folder_on_a_fuse_mount_that_is_closed_to_root_is_refused_with_the_cure() {
    with_own_etc(|| {
        let fence = Fence::start_as(User::Nobody);
        let device = std::fs::File::options().read(true).write(true).open("/dev/fuse").unwrap();
        let options =
            format!("fd={},rootmode=40000,user_id={NOBODY},group_id={NOBODY}", device.as_raw_fd());
        let (folder, options) = (fence.mkdir("mount"), CString::new(options).unwrap());
        mount("none", &*folder, "fuse", MountFlags::empty(), &*options).unwrap();
        let runs = [folder.clone(), format!("{folder}/below")]
            .map(|it| fence.sh_with(&["--workdir", &it], "true"));
        unmount(&folder, UnmountFlags::DETACH).unwrap();
        runs.iter().for_each(|run| _ = run.assert_status(125).assert_stderr_has("-o allow_root"));
    });
}

#[test]
fn a_retried_read_is_one_violation_only_where_the_policy_says_so() {
    let fence = Fence::start();
    let key = fence.write("~/.aws/credentials", "decoy");
    for (policy, count) in [("default", 4), ("claude-code", 2)] {
        let run =
            fence.sh_with(&["--policy", policy], &format!("cat {key} {key} {key}; cat {key}"));
        assert_eq!(
            run.assert_stdout("").violations().iter().map(|it| it.count).sum::<u64>(),
            count
        );
    }
}
