//! What does not fit in a ring is counted, and hides no session.

use crate::attach::{connect_to, shell_in};
use crate::common::{open_many, suspend};
use crate::support::{Cgroup, Fence, Mock, remove_cgroup};
use rustix::process::Signal;
use std::path::Path;

const SMALL_RINGS: &str = "ring_size = '64KiB'";
/// Exits are urgent records, and break no rule.
const MANY_PROCESSES: &str = "i=0; while [ $i -lt 400 ]; do (true); i=$((i+1)); done";

#[test]
fn a_full_ring_of_either_kind_makes_the_session_inconclusive() {
    for flood in [MANY_PROCESSES, &open_many("absent", 2000)] {
        let fence = Fence::with_config(SMALL_RINGS);
        let mut agent = fence.agent(&["--name=agent"]);
        suspend(&fence);
        agent.obey(flood);
        fence.signal_daemon(Signal::CONT);
        fence.assert_lost("agent", "ring", "ring was full");
    }
}

/// `leave` takes the daemon away, and `come_back` gives one again.
fn matches_are_adopted_with_their_loss(leave: fn(&Fence), come_back: fn(&Fence)) {
    let cgroups = Cgroup::new();
    let fence = Fence::attaching(&cgroups, SMALL_RINGS);
    let mock = Mock::tcp("127.0.0.1:0");
    let mut flooder = fence.agent(&[]);
    let removed = cgroups.child("job-removed");
    let removed_id = fence.job("removed");
    leave(&fence);
    flooder.obey(MANY_PROCESSES);
    // Each has a share of its own, so together they take the room that the flood has left.
    let long = "x".repeat(240);
    (0..60).for_each(|n| drop(cgroups.child(&format!("job-{long}{n}"))));
    (0..8).for_each(|n| drop(cgroups.child(&format!("job-{n}"))));
    cgroups.child("job-idle");
    let mut busy = shell_in(&fence, &cgroups.child("job-busy"));
    assert_eq!(busy.obey(&connect_to(&mock)), 1);
    let brief = cgroups.child("job-brief");
    assert_eq!(shell_in(&fence, &brief).obey(&connect_to(&mock)), 1);
    [brief, removed].iter().for_each(|cgroup| remove_cgroup(Path::new(cgroup)));
    come_back(&fence);

    assert_eq!(fence.wait_for_end(&removed_id), "exited");
    fence.assert_lost(&fence.job("idle"), "ring", "ring was full");
    let id = fence.job("busy");
    assert_eq!(fence.describe(&id)["conclusion"], "inconclusive");
    assert_eq!((busy.obey(&connect_to(&mock)), mock.hits()), (1, 0));
    assert_eq!(fence.violated(&id), [&*mock.target]);
    // A cgroup that is gone has left no path.
    let listed = fence.get("/v1/sessions").ok();
    let brief = listed["sessions"]
        .as_array()
        .unwrap()
        .iter()
        .find(|it| it["cgroup"] == "/nonexistent")
        .unwrap();
    let id = brief["id"].as_str().unwrap();
    assert_eq!(fence.wait_for_end(id), "exited");
    fence.assert_lost(id, "ring", "ring was full");
}

#[test]
fn a_running_daemon_adopts_cgroups_that_matched_while_the_ring_was_full() {
    matches_are_adopted_with_their_loss(suspend, |fence| fence.signal_daemon(Signal::CONT));
}

#[test]
fn the_next_daemon_adopts_cgroups_that_matched_while_the_ring_was_full() {
    matches_are_adopted_with_their_loss(Fence::kill_daemon, Fence::restart);
}
