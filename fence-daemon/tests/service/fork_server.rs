//! The process that starts supervisors, and what happens when it fails.

use crate::common::Talker;
use crate::support::{Fence, wait_for, wait_until};
use rustix::process::{Pid, Signal, kill_process};
use std::fs;

fn children(parent: u32) -> Vec<u32> {
    let threads = fs::read_dir(format!("/proc/{parent}/task")).into_iter().flatten().flatten();
    let lists = threads.flat_map(|thread| fs::read_to_string(thread.path().join("children")));
    String::from_iter(lists).split_whitespace().map(|pid| pid.parse().unwrap()).collect()
}

fn is_live(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

fn fork_server(fence: &Fence) -> u32 {
    let is_it = |pid: &u32| {
        is_live(*pid) && fs::read(format!("/proc/{pid}/comm")).is_ok_and(|it| it == b"fence-fork\n")
    };
    wait_for("the fork server", || children(fence.daemon_pid()?).into_iter().find(is_it))
}

fn signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

#[test]
fn its_death_costs_no_session_and_the_next_start_gets_another() {
    let fence = Fence::start();
    let script = "echo ready; read _; echo more >~/outside || echo confined";
    let mut agent = Talker::spawn(&mut fence.ctl(&["run", "--", "sh", "-c", script]));
    assert_eq!(agent.hear(), "ready");
    let first = fork_server(&fence);
    signal(first, Signal::KILL);
    wait_until("it is dead", || !is_live(first));
    fence.sh("echo next").assert_stdout("next\n").assert_clean();
    assert_ne!(fork_server(&fence), first);
    agent.say("");
    assert_eq!(agent.hear(), "confined");
}

#[test]
fn a_start_that_it_dies_over_fails_and_says_so() {
    let fence = Fence::start();
    let server = fork_server(&fence);
    signal(server, Signal::STOP);
    std::thread::scope(|scope| {
        let run = scope.spawn(|| fence.fencectl(&["run", "--", "touch", "ran"]));
        let sessions = format!("{}/sessions", fence.state);
        wait_until("the start waits", || fs::read_dir(&sessions).unwrap().count() == 1);
        signal(server, Signal::KILL);
        run.join().unwrap().assert_status(125).assert_stderr_has("the supervisor did not start");
    });
    assert!(!fence.exists("ran"));
    fence.sh("true").assert_clean();
}

#[test]
fn it_keeps_nothing_of_a_session_and_leaves_with_the_daemon() {
    let fence = Fence::start();
    let server = fork_server(&fence);
    let descriptors = || fs::read_dir(format!("/proc/{server}/fd")).unwrap().count();
    fence.sh("true").assert_clean();
    let before = descriptors();
    fence.sh("true").assert_clean();
    fence.fencectl(&["run", "--allow-read=~/.ssh", "--", "true"]).assert_status(125);
    wait_until("nothing is left", || children(server).is_empty() && descriptors() == before);
    fence.kill_daemon();
    wait_until("it has left", || !is_live(server));
    fence.restart();
}
