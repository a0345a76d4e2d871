//! Files that the caller names are never reached through a link that a session could have made.

use crate::support::{Fence, NOBODY, Run, User, binary, finish, parse_events};
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};

const REFUSAL: &str = "that a session could have made";
const POLICY: &str = "extends = 'default'";
const LOG: &str = "1 getpid() = 1\n";
const SCENARIO: &str = "[[scenario]]\nname = 'a'\nexplain = 'read /etc/hosts'";

/// Only the session's user can write these folders, so their modes give nothing away.
fn start(user: User) -> Fence {
    let fence = Fence::start_as(user);
    for folder in [&fence.work, &fence.outside] {
        fs::set_permissions(folder, Permissions::from_mode(0o755)).unwrap();
    }
    fence
}

/// As `sudo fencectl`, from a folder that is no session's.
fn sudo(fence: &Fence, arguments: &[&str]) -> Run {
    let ids = ["SUDO_UID", "SUDO_GID"].map(|name| (name, NOBODY.to_string()));
    finish(fence.ctl(arguments).envs(ids).current_dir("/"))
}

fn record_to(fence: &Fence, events: &str, script: &str) -> Run {
    sudo(fence, &["run", "-w", &fence.work, "--events", events, "--", "sh", "-c", script])
}

#[test]
fn nothing_is_written_through_what_a_session_left() {
    for user in [User::Nobody, User::Root] {
        let fence = start(user);
        let (out, work) = (&fence.outside, &fence.work);
        let victim = fence.write(&format!("{out}/victim"), "untouched");
        let script = format!(
            "ln -s {victim} file; ln -s {out}/new dangling; ln -s {out} folder; mkdir -p a/b; \
             ln -s ../../../outside a/b/up; mkfifo pipe; echo untouched > mine; ln mine hard"
        );
        fence.sh(&script).assert_clean();
        let admins = format!("{}/admins", fence.root);
        symlink(format!("{work}/file"), &admins).unwrap();
        let names = "file dangling folder/victim folder/new a/b/up/new a/../folder/../outside/new \
                     pipe hard ../admins";
        for name in names.split(' ') {
            let run = record_to(&fence, &format!("{work}/{name}"), "touch ran");
            run.assert_status(125).assert_stderr_has(REFUSAL);
        }
        sudo(&fence, &["manual", &format!("{work}/folder")]).assert_stderr_has(REFUSAL);
        assert_eq!(fence.read(&victim) + &fence.read("mine"), "untoucheduntouched\n");
        assert!(fs::read_dir(out).unwrap().count() == 1 && !fence.exists("ran"));
    }
}

#[test]
fn nothing_is_read_through_what_a_session_left() {
    for user in [User::Nobody, User::Root] {
        let fence = start(user);
        let (out, work) = (&fence.outside, &fence.work);
        for (name, text) in [("p.toml", POLICY), ("log", LOG), ("s.toml", SCENARIO)] {
            fence.write(&format!("{out}/{name}"), text);
        }
        let script = format!(
            "ln -s {out}/* .; ln -s {out} folder; mkdir ff suite; ln -s {out}/log ff/t.1; \
             ln -s {out}/s.toml suite; mkfifo pipe.toml"
        );
        fence.sh(&script).assert_clean();
        fence.write("extends.toml", "extends = 'folder/p.toml'");
        fence.write("uses.toml", format!("policy = 'p.toml'\n{SCENARIO}"));
        for command in [
            "policy show @/p.toml",
            "policy check @/extends.toml",
            "policy check @/pipe.toml",
            "start -w @ --policy @/folder/p.toml",
            "start -w @/folder",
            "check @/log",
            "check @/ff",
            "learn @/folder/log",
            "report @/log",
            "test @/s.toml",
            "test @/suite",
            "test @/uses.toml",
        ] {
            let command = command.replace('@', work);
            let run = sudo(&fence, &command.split(' ').collect::<Vec<_>>());
            assert_ne!(run.assert_stderr_has(REFUSAL).status, 0, "{command}");
        }
        let request = serde_json::json!({"policy": format!("{work}/p.toml"), "workdir": work});
        let mut curl = fence.command("curl");
        curl.args(["-s", "--unix-socket", &fence.socket, "--json", &request.to_string()]);
        finish(curl.arg("http://localhost/v1/sessions")).assert_stdout_has(REFUSAL);
    }
}

#[test]
fn a_folder_that_is_swapped_for_a_link_during_the_run_is_not_written_through() {
    let fence = start(User::Root);
    let events = fence.mkdir("logs") + "/events";
    let script = format!("mv logs old; ln -s {} logs", fence.outside);
    record_to(&fence, &events, &script).assert_status(125).assert_stderr_has("was moved");
    assert_eq!(fs::read_dir(&fence.outside).unwrap().count(), 0);
}

#[test]
fn apply_does_not_write_through_a_link_that_another_session_left() {
    let fence = start(User::Root);
    fence.mkdir("folder");
    let rehearsal = fence.sh_with(&["--ephemeral"], "echo new > folder/file");
    fence.sh(&format!("rmdir folder; ln -s {} folder", fence.outside)).assert_clean();
    fence.fencectl(&["apply", "--force", &rehearsal.events[0].session]).assert_status(0);
    assert_eq!(fs::read_dir(&fence.outside).unwrap().count(), 0);
    assert_eq!(fence.read("folder/file"), "new\n");
}

#[test]
fn streams_and_an_administrators_links_work() {
    let fence = start(User::Root);
    let (root, out) = (&fence.root, &fence.outside);
    fence.write(&format!("{out}/p.toml"), POLICY);
    // This one is older than any session that could write its folder.
    symlink(out, fence.path("old")).unwrap();
    crate::support::wait_until("the clock to pass the link's time", || {
        let changed = |path| fs::symlink_metadata(path).map(|it| (it.ctime(), it.ctime_nsec()));
        changed(fence.write("clock", "")).unwrap() > changed(fence.path("old")).unwrap()
    });
    fence.sh("true").assert_clean();
    symlink("outside", format!("{root}/linked")).unwrap();
    symlink("/dev/stdout", format!("{root}/to-stdout")).unwrap();
    for policy in [fence.path("old/p.toml"), format!("/var/run/../{root}/linked/p.toml")] {
        sudo(&fence, &["policy", "check", &policy]).assert_status(0);
    }
    sudo(&fence, &["run", "-w", &fence.path("old"), "--", "test", "-f", "p.toml"]).assert_status(0);
    let events = format!("{root}/linked/events");
    let owner = || fs::metadata(&events).unwrap().uid();
    record_to(&fence, &events, "true").assert_status(0);
    assert_eq!(owner(), NOBODY);
    std::os::unix::fs::chown(&events, Some(0), None).unwrap();
    record_to(&fence, &events, "true").assert_status(0);
    assert_eq!(owner(), 0, "a file that was there keeps its owner");
    record_to(&fence, "/dev/null", "true").assert_status(0);
    for stream in ["/dev/stdout", "/dev/fd/1", "/proc/self/fd/1", &format!("{root}/to-stdout")] {
        let run = record_to(&fence, stream, "true");
        assert_eq!(parse_events(&run.assert_status(0).stdout).last().unwrap().op, "end");
    }
    let script = format!("$0 check <(echo '{LOG}') --policy <(echo \"{POLICY}\")");
    finish(fence.command("bash").args(["-c", &script]).arg(binary("fencectl"))).assert_status(0);
}

#[test]
fn a_caller_who_is_not_root_follows_their_own_links_but_not_their_sessions() {
    let mut fence = Fence::with_config("socket_group = \"nogroup\"");
    fence.set_user(User::Nobody);
    for folder in [&fence.work, &fence.home] {
        fs::set_permissions(folder, Permissions::from_mode(0o755)).unwrap();
    }
    let policy = fence.write("~/real.toml", POLICY);
    fence.sh(&format!("ln -s {policy} theirs.toml")).assert_clean();
    fence.unfenced("ln -s real.toml ~/mine.toml").assert_status(0);
    let check = |name| finish(&mut fence.ctl_as_nobody(&["policy", "check", &fence.path(name)]));
    check("~/mine.toml").assert_status(0);
    check("theirs.toml").assert_status(2).assert_stderr_has(REFUSAL);
}

#[test]
fn no_credential_is_read_through_what_a_session_left() {
    let fence = start(User::Nobody);
    let secret = fence.write(&format!("{}/secret", fence.outside), "made-up");
    let keys = ["token_file", "credentials_file", "ca_file"];
    fence.sh(&keys.map(|key| format!("ln -s {secret} {key}")).join(";")).assert_clean();
    let error = fence_daemon::api::load_or_create_token(fence.path(keys[0])).unwrap_err();
    assert!(format!("{error:#}").contains(REFUSAL), "{error:#}");
    let url = format!("nats://127.0.0.1:{}", crate::support::free_port());
    for key in keys {
        let link = fence.path(key);
        let config = format!("[nats]\nurl = '{url}'\n{key} = '{link}'");
        fence.start_daemon(&["--config", &fence.write("~/fence.toml", config)]);
        let refusal = format!("{link} is a link {REFUSAL}");
        crate::support::wait_until(key, || fence.daemon_log().contains(&refusal));
    }
}
