//! The process that starts supervisors, and what happens when it fails.

use crate::common::Talker;
use crate::support::processes::{children, is_live};
use crate::support::{Fence, wait_until};
use rustix::process::{Pid, Signal, kill_process};
use std::fs;

fn signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

#[test]
fn its_death_costs_no_session_and_the_next_start_gets_another() {
    let fence = Fence::start();
    let script = "echo ready; read _; echo more >~/outside || echo confined";
    let mut agent = Talker::spawn(&mut fence.ctl(&["run", "--", "sh", "-c", script]));
    assert_eq!(agent.hear(), "ready");
    let first = fence.fork_server();
    signal(first, Signal::KILL);
    wait_until("it is dead", || !is_live(first));
    fence.sh("echo next").assert_stdout("next\n").assert_clean();
    assert_ne!(fence.fork_server(), first);
    agent.say("");
    assert_eq!(agent.hear(), "confined");
}

#[test]
fn a_start_that_it_dies_over_fails_and_says_so() {
    let fence = Fence::start();
    let server = fence.fork_server();
    signal(server, Signal::STOP);
    std::thread::scope(|scope| {
        let run = scope.spawn(|| fence.fencectl(&["run", "--", "touch", "ran"]));
        let sessions = format!("{}/sessions", fence.state);
        wait_until("the start waits", || fs::read_dir(&sessions).unwrap().count() == 1);
        signal(server, Signal::KILL);
        run.join().unwrap().assert_status(125).assert_stderr_has("did not start: the fork server");
    });
    assert!(!fence.exists("ran"));
    fence.sh("true").assert_clean();
}

#[test]
fn a_start_that_is_refused_before_it_is_forked_does_it_no_harm() {
    let fence = Fence::start();
    let server = fence.fork_server();
    signal(server, Signal::STOP);
    fence.fencectl(&["run", "--allow-read=~/.ssh", "--", "true"]).assert_status(125);
    signal(server, Signal::CONT);
    fence.sh("true").assert_clean();
    assert_eq!(fence.fork_server(), server);
}

#[test]
fn it_keeps_nothing_of_a_session_and_leaves_with_the_daemon() {
    let fence = Fence::start();
    let server = fence.fork_server();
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
