//! The BPF LSM layer. These tests fail on a kernel without it, so `cargo xtask vm-test` runs them
//! in its guests, and `cargo xtask test --test lsm` on a machine that has it.

#[path = "../enforce/probe.rs"]
#[allow(dead_code)]
mod probe;
#[path = "../support/mod.rs"]
mod support;
#[path = "../enforce/table.rs"]
#[allow(dead_code)]
mod table;

use crate::probe::{Outcomes, SECRET, blocked, python, shown, unwatched};
use crate::support::{Cgroup, Fence, Mock, finish};
use crate::table::{Setting, check_files, check_the_rest};
use fence_daemon::model::Coverage::{Detected, Prevented};
use fence_daemon::model::Kind;
use serde_json::json;

const ENV: &str = "[[deny]]\nid = 'env'\nread = '**/.env'";

fn with_lsm() -> Fence {
    let fence = Fence::start();
    assert!(fence.has_lsm(), "this kernel gives no BPF LSM layer");
    fence
}

#[test]
fn every_forbidden_act_on_a_file_is_refused() {
    all_are_prevented(Setting::Own);
}

#[test]
fn an_attached_session_is_refused_them_too() {
    all_are_prevented(Setting::Attached);
}

fn all_are_prevented(setting: Setting) {
    let stated = check_files(&with_lsm(), setting);
    let is_on_files = |rule: &str| rule.contains("read") || rule.contains("write");
    let words: Vec<_> = stated.iter().filter(|(rule, _)| is_on_files(rule)).collect();
    assert!(words.len() > 24 && words.iter().all(|(_, held)| **held == Prevented), "{words:?}");
}

#[test]
fn every_forbidden_act_on_a_socket_is_refused() {
    check_the_rest(with_lsm(), [Prevented; 2]);
}

#[test]
fn an_act_is_named_by_its_object_whatever_becomes_of_its_links() {
    let fence = with_lsm();
    let (victim, env) = (fence.write("~/victim", ""), fence.write("a/.env", SECRET));
    fence.unfenced("ln -s ~ l; ln -s ~/victim m").assert_status(0);
    let code = "os.chmod('m', 0o600); os.rename('l/victim', 'got'); os.unlink('l'); os.unlink('m')";
    let run = unwatched(&fence, &["--mode=audit"], code);
    run.assert_violations(&[json!({"target": victim}), json!({"from": victim})]);
    assert!(run.events.iter().all(|event| !event.unresolved), "{run:?}");

    let code = "os.mkdir('b'); os.symlink('b', 'l'); attempt(os.mkdir, 'l/.env'); os.unlink('l')";
    let run = unwatched(&fence, &["--policy", &fence.policy(ENV)], code);
    run.assert_words("EACCES").assert_violations(&[blocked("env", &fence.path("b/.env"))]);
    assert!(!fence.exists("b/.env") && fence.exists(&env));
}

#[test]
fn the_record_of_ordinary_work_is_the_same_without_it() {
    let code = "import socket
os.makedirs('a/b'); open('a/b/f', 'w').close(); os.symlink('a/b', 'l'); os.chmod('l/f', 0o600)
os.utime('l/f'); os.truncate('a/b/f', 1); os.link('l/f', 'g'); os.rename('g', 'l/h')
attempt(os.unlink, 'absent'); os.mkfifo('l/p'); open('/dev/stdout', 'w'); os.memfd_create('m')
server = socket.socket(1); server.bind('a/s'); server.listen(); socket.socket(1).connect('a/s')
one, other = socket.socketpair(1, 2); one.send(b'x'); open('/tmp/own', 'w')";
    for options in [&[][..], &["--ephemeral"]] {
        let [with, without] = [with_lsm, Fence::without_lsm].map(|start| {
            let fence = start();
            let run = fence.sh_with(options, &format!("{} && rm -r a l", python(code)));
            let events = run.assert_clean().events.iter();
            let acts = events.filter(|event| matches!(event.kind, Kind::Write | Kind::Connect));
            let lines = acts.map(|it| format!("{} {} = {}", it.op, it.act(), it.result));
            let mut lines: Vec<_> = lines.map(|line| line.replace(&fence.root, "")).collect();
            lines.sort();
            lines
        });
        assert!(with.len() > 20, "{with:?}");
        assert_eq!(with, without);
    }
}

#[test]
fn a_session_keeps_it_when_the_config_turns_it_off() {
    let fence = with_lsm();
    let policy = fence.policy(ENV);
    let earlier = fence.session(&["--policy", &policy]);
    fence.kill_daemon();
    fence.start_daemon(&["--config", &fence.write("~/off.toml", "bpf_lsm = 'off'")]);
    let later = fence.session(&["--policy", &policy]);
    let words = [&earlier, &later].map(|id| shown(&fence, id).coverage["env"]);
    assert_eq!(words, [Prevented, Detected]);
    let run = fence.exec(&earlier, "mkdir .env");
    run.assert_status(1).assert_violations(&[blocked("env", &fence.path(".env"))]);
    fence.exec(&later, "mkdir .env").assert_status(0);
}

#[test]
fn a_revoke_is_held_only_in_a_session_that_began_with_it() {
    let (fence, cgroup) = (Fence::without_lsm(), Cgroup::new());
    let policy = fence.policy("allow.connect = 'unix:*'");
    let attach = |name| {
        let attach =
            ["attach", "--name", name, "--policy", &policy, "--cgroup", &cgroup.child(name)];
        fence.fencectl(&attach).assert_status(0);
    };
    attach("earlier");
    fence.kill_daemon();
    fence.start_daemon(&["--config", &fence.write("~/auto.toml", "bpf_lsm = 'auto'")]);
    attach("later");
    let words = ["earlier", "later"].map(|name| {
        fence.fencectl(&["revoke", name, "--network"]).assert_status(0);
        shown(&fence, name).coverage["default-connect"]
    });
    assert_eq!(words, [Detected, Prevented]);
}

#[test]
fn an_attached_session_can_make_its_caches_and_not_use_a_socket_from_before() {
    let (fence, cgroup) = (with_lsm(), Cgroup::new());
    let (folder, mock) = (cgroup.child("agent"), Mock::unix_datagram(&fence.path("~/log")));
    fence.unfenced("ln -s /dev/null ~/out").assert_status(0);
    let attach = ["attach", "--cgroup", &folder, "--workdir", &fence.work, "--home", &fence.home];
    let id = fence.fencectl(&attach).assert_status(0).stdout.trim().to_owned();
    let code = format!(
        "import socket; home = os.environ['HOME']
log = socket.socket(1, 2); log.connect(home + '/log')
os.write(os.open('{folder}/cgroup.procs', os.O_WRONLY), b'0')
attempt(os.makedirs, home + '/.cache/pip/http'); attempt(os.mkdir, home + '/other')
attempt(os.write, log.fileno(), b'x')
attempt(open, home + '/out', 'a'); attempt(open, home + '/other', 'w')"
    );
    finish(fence.command("sh").args(["-c", &python(&code)]))
        .assert_words("ok EACCES EACCES ok EACCES");
    let run = crate::support::Run { events: fence.events(&id), ..Default::default() };
    let expected = [
        blocked("default-write", &fence.path("~/other")),
        blocked("default-connect", &mock.target),
        blocked("default-write", &fence.path("~/other")),
    ];
    run.assert_violations(&expected);
    assert_eq!(mock.hits(), 0);
}
