//! Finding a daemon's processes.

use super::{Fence, wait_for};
use std::fs;

pub fn children(parent: u32) -> Vec<u32> {
    let threads = fs::read_dir(format!("/proc/{parent}/task")).into_iter().flatten().flatten();
    let lists = threads.flat_map(|thread| fs::read_to_string(thread.path().join("children")));
    String::from_iter(lists).split_whitespace().map(|pid| pid.parse().unwrap()).collect()
}

pub fn is_live(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

impl Fence {
    pub fn fork_server(&self) -> u32 {
        let is_it = |pid: &u32| {
            is_live(*pid)
                && fs::read(format!("/proc/{pid}/comm")).is_ok_and(|it| it == b"fence-fork\n")
        };
        wait_for("the fork server", || children(self.daemon_pid()?).into_iter().find(is_it))
    }
}
