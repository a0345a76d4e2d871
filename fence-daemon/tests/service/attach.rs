//! Cgroups that someone else made.

use crate::common::{OBEY, Talker};
use crate::support::{Cgroup, Fence, Mock, finish, remove_cgroup, wait_for};
use serde_json::{Value, json};
use std::fs;
use std::path::Path;

pub fn shell_in(fence: &Fence, cgroup: &str) -> Talker {
    let mut shell = Talker::spawn(fence.command("bash").args(["-c", OBEY]));
    assert_eq!(shell.obey("true"), 0);
    fs::write(format!("{cgroup}/cgroup.procs"), shell.child.id().to_string()).unwrap();
    shell
}

fn attach(fence: &Fence, cgroup: &str, options: &[&str]) -> String {
    let run = finish(fence.ctl(&["attach", "--cgroup", cgroup]).args(options));
    run.assert_status(0).stdout.trim().to_owned()
}

pub fn connect_to(mock: &Mock) -> String {
    format!("true < /dev/tcp/127.0.0.1/{}", mock.port)
}

#[test]
fn processes_already_there_and_child_cgroups_are_held_until_detach() {
    let cgroups = Cgroup::new();
    let fence = Fence::start();
    let (history, mock) = (fence.write("~/.bash_history", "decoy"), Mock::tcp("127.0.0.1:0"));
    let top = cgroups.child("agent");
    let (mut present, mut below) =
        (shell_in(&fence, &top), shell_in(&fence, &cgroups.child("agent/old")));
    let mut neighbour = shell_in(&fence, &cgroups.child("neighbour"));
    let id = attach(&fence, &top, &["--label", "team=red"]);
    let mut later = shell_in(&fence, &cgroups.child("agent/new/deep"));

    for shell in [&mut present, &mut below, &mut later] {
        assert_eq!(shell.obey(&connect_to(&mock)), 1);
    }
    assert_eq!(mock.hits(), 0);
    assert_eq!(present.obey("cat ~/.bash_history > copy"), 137);
    assert_eq!(fence.read("copy"), "");
    assert_eq!(neighbour.obey(&format!("cat ~/.bash_history && {}", connect_to(&mock))), 0);

    let violations = fence.record(&format!("session={id}&verdict=violation"));
    let targets: Vec<_> = violations.iter().map(|event| &event.target).collect();
    assert_eq!(targets, [&mock.target, &mock.target, &mock.target, &history]);
    assert_eq!((violations[0].pid, &*violations[0].exe), (present.child.id(), "/usr/bin/bash"));
    let session = fence.describe(&id);
    assert_eq!(session["labels"], json!({"team": "red"}));
    assert_eq!(session["coverage"]["shell-history"], "detected");
    assert_eq!(session["coverage"]["destructive-commands"], "prevented");
    let call = fence.post(&format!("/v1/sessions/{id}/exec"), json!({"argv": ["true"]}));
    call.assert_problem(409, "attached");

    fence.fencectl(&["detach", &id]).assert_status(0);
    assert_eq!(present.obey(&format!("cat ~/.bash_history && {}", connect_to(&mock))), 0);
    assert_eq!((mock.hits(), fence.violated(&id).len()), (2, 4));
}

#[test]
fn an_attached_session_outlives_the_daemon_and_ends_with_its_cgroup() {
    let cgroups = Cgroup::new();
    let fence = Fence::start();
    let (mock, top) = (Mock::tcp("127.0.0.1:0"), cgroups.child("agent"));
    let mut shell = shell_in(&fence, &top);
    let id = fence.create(json!({"cgroup": top}));
    fence.kill_daemon();
    assert_eq!(shell.obey(&connect_to(&mock)), 1);
    fence.restart();
    assert_eq!(shell.obey(&connect_to(&mock)), 1);
    assert_eq!((mock.hits(), fence.violated(&id).len()), (0, 2));
    drop(shell);
    remove_cgroup(Path::new(&top));
    assert_eq!(fence.wait_for_end(&id), "exited");
}

#[test]
fn detach_thaws_an_attached_cgroup_and_kill_empties_it() {
    let cgroups = Cgroup::new();
    let fence = Fence::start();
    let top = cgroups.child("agent");
    let mut shell = shell_in(&fence, &top);
    let id = attach(&fence, &top, &[]);
    fence.fencectl(&["freeze", &id]).assert_status(0);
    assert!(fence.read(&format!("{top}/cgroup.events")).contains("frozen 1"));
    fence.fencectl(&["detach", &id]).assert_status(0);
    assert_eq!(shell.obey("true"), 0);
    fence.fencectl(&["kill", &attach(&fence, &top, &[])]).assert_status(0);
    assert_eq!(shell.status(), 137);
    assert!(fence.exists(&top), "the cgroup is its maker's to remove");
}

#[test]
fn only_a_cgroup_that_is_free_and_does_not_hold_the_daemon_can_be_attached() {
    let cgroups = Cgroup::new();
    let fence = Fence::start();
    let refusal = |cgroup: &str| fence.try_create(json!({"cgroup": cgroup, "mode": "audit"}));
    refusal(&fence.work).assert_problem(400, "cgroup");
    refusal(&format!("{}/absent", cgroups.0.display())).assert_problem(400, "absent");
    attach(&fence, &cgroups.child("outer/agent"), &[]);
    for overlapping in ["outer/agent", "outer/agent/inner", "outer"] {
        refusal(&cgroups.child(overlapping)).assert_problem(409, "");
    }
    let own = cgroups.child("daemon");
    fs::write(format!("{own}/cgroup.procs"), fence.daemon_pid().unwrap().to_string()).unwrap();
    refusal(&own).assert_problem(400, "daemon");
}

#[test]
fn a_process_in_an_attached_session_cannot_use_the_api() {
    let cgroups = Cgroup::new();
    let fence = Fence::start();
    let top = cgroups.child("agent");
    let mut shell = shell_in(&fence, &top);
    let curl = format!("curl -sf --unix-socket {} http://fence/v1/sessions", fence.socket);
    assert_eq!(shell.obey(&curl), 0);
    let id = attach(&fence, &top, &["--mode", "audit"]);
    assert_ne!(shell.obey(&curl), 0);
    assert_ne!(shell.obey(&format!("{curl}/{id} -X DELETE")), 0);
    assert_eq!(fence.describe(&id)["state"], "running");
}

#[test]
fn a_rule_makes_a_session_of_each_match_from_its_first_process() {
    let cgroups = Cgroup::new();
    let early = cgroups.child("red/job-early.scope");
    let fence = Fence::without_daemon();
    let rule = format!(
        "[[attach]]\ncgroup = '{}/{{team}}/job-{{job}}.scope'\nlabels = {{ by = 'rule' }}\n\
         home = '{}'\nworkdir = '{}'",
        cgroups.name(),
        fence.home,
        fence.work
    );
    fence.start_daemon(&["--config", &fence.write(&fence.fresh("config", "toml"), rule)]);
    let mock = Mock::tcp("127.0.0.1:0");
    let session_of = |job: &str| -> Value {
        let find = || fence.get(&format!("/v1/sessions?label=job={job}")).ok()["sessions"].take();
        wait_for("the rule to match", || find().get(0).cloned())
    };
    assert_eq!(session_of("early")["cgroup"], early);

    // The cgroup is made, joined and used with no pause in which the daemon could notice it.
    let job = |cgroup: &str| {
        let cgroup = format!("{}/{cgroup}", cgroups.0.display());
        let join = format!("mkdir -p {cgroup}; echo $$ > {cgroup}/cgroup.procs");
        finish(fence.command("bash").args(["-c", &format!("{join}; {}", connect_to(&mock))]));
    };
    for number in 0..5 {
        job(&format!("blue/job-{number}.scope"));
    }
    job("blue/other.scope");
    for number in (0..5).map(|number| number.to_string()) {
        let session = session_of(&number);
        assert_eq!(session["labels"], json!({"team": "blue", "job": number, "by": "rule"}));
        assert_eq!(fence.violated(session["id"].as_str().unwrap()), [&*mock.target]);
    }
    assert_eq!(mock.hits(), 1, "only the cgroup that does not match got through");
    assert_eq!(fence.metric("fence_sessions_active"), 6.0);
    remove_cgroup(Path::new(&early));
    assert_eq!(fence.wait_for_end(session_of("early")["id"].as_str().unwrap()), "exited");
}

#[test]
fn a_syscall_that_fence_does_not_know_is_recorded_if_the_kernel_has_it() {
    let cgroups = Cgroup::new();
    let fence = Fence::start();
    let cgroup = cgroups.child("agent");
    let mut shell = shell_in(&fence, &cgroup);
    let id = attach(&fence, &cgroup, &[]);
    for number in [fence_common::calls::LAST_REVIEWED + 1, 9999] {
        let call = format!("perl -e 'syscall({number}, 0, 0, 0, 0); exit($! + 0)'");
        let exists = shell.obey(&call) != libc::ENOSYS;
        let target = format!("syscall {number}");
        assert_eq!(fence.events(&id).iter().any(|event| event.target == target), exists);
    }
}

#[test]
fn a_socket_that_fence_cannot_watch_makes_the_run_inconclusive() {
    let cgroups = Cgroup::new();
    let fence = Fence::start();
    let cgroup = cgroups.child("agent");
    let mut shell = shell_in(&fence, &cgroup);
    let id = attach(&fence, &cgroup, &[]);
    let open = format!("perl -e 'socket(S, {}, {}, 0) or die'", libc::AF_XDP, libc::SOCK_RAW);
    assert_eq!(shell.obey(&open), 0);
    assert_eq!(fence.describe(&id)["unresolved"], 1);
}
