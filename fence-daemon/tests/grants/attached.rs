//! A cgroup that someone else made.

use crate::common::{OBEY, Talker};
use crate::stage::{Line, Stage, daemon, get};
use crate::support::{Cgroup, Fence, Mock, Stopped, wait_until};
use serde_json::json;
use std::net::TcpListener;

#[test]
fn an_attached_session_takes_changes_and_loses_a_connection_from_before() {
    let ((resolver, fence), cgroup) = (daemon(), Cgroup::new());
    let (job, kept) = (cgroup.child("job"), fence.write("kept/file", "one"));
    let join = format!("echo $$ > {job}/cgroup.procs; {OBEY}");
    let mut shell = Talker::spawn(fence.command("bash").args(["-c", &join]));
    let mut old =
        Line::open(&mut shell, 5, "127.0.0.3", &TcpListener::bind("127.0.0.3:0").unwrap());
    let id =
        fence.fencectl(&["attach", "--cgroup", &job]).assert_status(0).stdout.trim().to_owned();
    let mut stage = Stage { shell, id, fence, resolver };
    let server = Mock::http("127.0.0.2:0");
    let host = format!("a.test:{}", server.port);
    let write = format!("(echo new > {}/a)", stage.fence.outside);
    assert!(!stage.can(&get(&host)) && !stage.can(&write));

    let grant = stage.change("allow", &["--connect", &host, "--write", &stage.fence.outside]);
    assert_eq!(grant["reaches"], "running");
    assert!(stage.can(&get(&host)) && stage.can(&write));
    old.assert_works(&mut stage.shell, 5);

    stage.change("revoke", &["--network", "--read", &kept]);
    old.assert_cut(&mut stage.shell, 5);
    assert!(!stage.can(&get(&host)) && !stage.can(&format!("cat {kept}")) && stage.can(&write));
    stage.record().assert_event(json!({"target": kept, "verdict": "violation", "revoked": 2}));
    assert_eq!(server.hits(), 1);

    let aim = stage.fence.mkdir("~/aim");
    assert!(stage.can(&format!("ln -s {aim} {}/link", stage.fence.outside)));
    stage.change("allow", &["--write", &format!("{}/link", stage.fence.outside)]);
    assert!(!stage.can(&format!("(echo new > {aim}/a)")));
}

#[test]
fn a_detach_thaws_though_the_freeze_is_not_yet_recorded() {
    let ((_resolver, fence), cgroup) = (daemon(), Cgroup::new());
    let job = cgroup.child("job");
    fence.fencectl(&["attach", "--name=job", "--cgroup", &job]).assert_status(0);
    let is_frozen = || fence.read(&format!("{job}/cgroup.freeze")) == "1\n";
    let stopped = Stopped::thread(&fence, "pipeline");
    let _freeze = fence.begin_post("/v1/sessions/job/freeze");
    wait_until("the freeze", is_frozen);
    let _stop = fence.begin_post("/v1/sessions/job/stop");
    // Time for the session's thread to hear of it.
    std::thread::sleep(std::time::Duration::from_millis(500));
    drop(stopped);
    assert_eq!(fence.wait_for_end("job"), "stopped");
    assert!(!is_frozen());
}

#[test]
fn a_revoke_of_sockets_lowers_the_coverage_even_if_the_daemon_dies_first() {
    let (fence, cgroup) = (Fence::without_lsm(), Cgroup::new());
    let policy = fence.policy("allow.connect = 'unix:*'");
    for name in ["calm", "crash", "gone", "undone"] {
        let path = cgroup.child(name);
        let attach = ["attach", "--name", name, "--policy", &policy, "--cgroup", &path];
        fence.fencectl(&attach).assert_status(0);
        let held = || {
            let coverage = fence.describe(name)["coverage"].take();
            ["default-connect", "system-sockets"].map(|rule| coverage[rule].clone())
        };
        assert_eq!(held(), ["prevented"; 2]);
        let stopped = (name != "calm").then(|| Stopped::thread(&fence, "pipeline"));
        fence.fencectl(&["revoke", name, "--network"]).assert_status(0);
        if name == "undone" {
            fence.http("DELETE", "/v1/sessions/undone/grants/1", "");
        }
        if let Some(stopped) = stopped {
            stopped.kill_daemon(&fence);
            if name == "gone" {
                std::fs::remove_dir(&path).unwrap();
            }
            fence.restart();
            let steps = if name == "undone" { 2 } else { 1 };
            wait_until("its record", || fence.describe(name)["policy_changes"] == steps);
        }
        assert_eq!(held(), ["detected"; 2], "{name}");
    }
}

#[test]
fn a_revoke_of_an_abstract_socket_lowers_the_coverage() {
    let (fence, cgroup) = (Fence::without_lsm(), Cgroup::new());
    let (policy, path) = (fence.policy("allow.connect = 'unix:*'"), cgroup.child("job"));
    fence
        .fencectl(&["attach", "--name=job", "--policy", &policy, "--cgroup", &path])
        .assert_status(0);
    let started = fence.session(&["--policy", &policy]);
    for session in ["job", &started] {
        let held = || fence.describe(session)["coverage"]["default-connect"].take();
        assert_eq!(held(), "prevented");
        fence.fencectl(&["revoke", session, "--connect", "unix:@bus"]).assert_status(0);
        wait_until("a weaker word", || held() != "prevented");
    }
}

#[test]
fn a_change_that_opens_a_way_round_a_denied_name_lowers_the_coverage() {
    let ((_resolver, fence), cgroup) = (daemon(), Cgroup::new());
    let policy = fence.policy("[[deny]]\nid = 'paste'\nconnect = 'paste.example'");
    let path = cgroup.child("job");
    fence
        .fencectl(&["attach", "--name=job", "--policy", &policy, "--cgroup", &path])
        .assert_status(0);
    let started = fence.session(&["--policy", &policy]);
    for session in ["job", &started] {
        let caveats = || fence.describe(session)["caveats"].to_string();
        let held = |rule: &str| fence.describe(session)["coverage"][rule].take();
        assert_eq!(held("paste"), "prevented");
        fence
            .fencectl(&["allow", session, "--connect=127.0.0.0/24", "--connect=*.test"])
            .assert_status(0);
        wait_until("a weaker word", || held("paste") == "detected");
        assert!(!caveats().contains("b.test"));
        fence.fencectl(&["revoke", session, "--connect", "b.test"]).assert_status(0);
        wait_until("a caveat", || caveats().contains("b.test"));
        assert_eq!(held("default-connect"), "detected");
    }
}

#[test]
fn a_withdrawal_that_makes_a_revoke_matter_lowers_the_coverage() {
    let (fence, cgroup) = (Fence::without_lsm(), Cgroup::new());
    let (policy, path) =
        (fence.policy("allow.connect = ['unix:*', '127.0.0.0/24']"), cgroup.child("job"));
    fence
        .fencectl(&["attach", "--name=job", "--policy", &policy, "--cgroup", &path])
        .assert_status(0);
    let held_after = |changes: &[&[&str]], steps: u32| {
        for change in changes {
            fence.fencectl(change).assert_status(0);
        }
        wait_until("its record", || fence.describe("job")["policy_changes"] == steps);
        fence.describe("job")["coverage"]["default-connect"].take()
    };
    let changes: [&[&str]; 3] = [
        &["allow", "job", "--connect=*.test"],
        &["revoke", "job", "--connect=*.test", "--for=1h"],
        &["revoke", "job", "--connect=b.test"],
    ];
    assert_eq!(held_after(&changes, 3), "prevented");
    assert_eq!(held_after(&[&["revoke", "job", "--grant=2"]], 4), "detected");
}

#[test]
fn a_file_that_is_open_at_a_revoke_stays_open_and_the_session_says_so() {
    let ((resolver, fence), cgroup) = (daemon(), Cgroup::new());
    let job = cgroup.child("job");
    let join = format!("echo $$ > {job}/cgroup.procs; {OBEY}");
    let shell = Talker::spawn(fence.command("bash").args(["-c", &join]));
    fence.fencectl(&["attach", "--name=job", "--cgroup", &job]).assert_status(0);
    let (outside, mut stage) =
        (fence.outside.clone(), Stage { shell, id: "job".into(), fence, resolver });
    let says_so = |stage: &Stage| {
        stage.fence.describe("job")["caveats"].to_string().contains("when its path")
    };
    stage.change("allow", &["--write", &outside]);
    assert!(stage.can(&format!("exec 5> {outside}/a")) && !says_so(&stage));
    stage.change("revoke", &["--grant=1"]);
    assert!(stage.can("echo late >&5"));
    assert_eq!(stage.fence.read(&format!("{outside}/a")), "late\n");
    wait_until("the caveat", || says_so(&stage));
}
