//! Sessions whose cgroups lie below one of the caller's.

use crate::support::{Cgroup, Fence, NOBODY, User, finish, wait_until};
use serde_json::json;
use std::fs;

fn children(cgroup: &str) -> usize {
    fs::read_dir(cgroup).unwrap().filter(|it| it.as_ref().unwrap().path().is_dir()).count()
}

#[test]
fn a_session_below_a_parent_is_confined_obeys_the_parent_and_leaves_nothing() {
    let cgroups = Cgroup::new();
    // The session's own cgroups are no match for it.
    let fence = Fence::with_config(&format!("[[attach]]\ncgroup = '{}/*/**'", cgroups.name()));
    let (parent, history) = (cgroups.child("job"), fence.write("~/.bash_history", "decoy"));
    let run = fence
        .sh_with(&["--cgroup-parent", &parent], "grep ^0:: /proc/self/cgroup; cat ~/.bash_history");
    run.assert_stdout_has(&format!("/{}/job/fence-", cgroups.name()));
    run.assert_violations(&[json!({"target": history, "outcome": "blocked"})]);
    wait_until("its cgroups to go", || children(&parent) == 0);

    let id = fence.create(json!({"cgroup_parent": parent}));
    fence.kill_daemon();
    fence.restart();
    fence.exec(&id, "true").assert_clean();
    fence.try_create(json!({"cgroup": parent})).assert_problem(409, "overlaps");
    fs::write(format!("{parent}/cgroup.kill"), "1").unwrap();
    assert_eq!(fence.wait_for_end(&id), "broken");
    wait_until("its cgroups to go", || children(&parent) == 0);
    assert_eq!(fence.get("/v1/sessions").ok()["sessions"].as_array().unwrap().len(), 2);
}

#[test]
fn a_parent_that_cannot_be_used_is_refused_with_its_cause() {
    let cgroups = Cgroup::new();
    let mut fence = Fence::with_config("socket_group = 'nogroup'");
    let (attached, free) = (cgroups.child("attached"), cgroups.child("free"));
    fence.create(json!({"cgroup": attached}));
    let own = fence.cgroup(&fence.session(&[])).to_str().unwrap().to_owned();
    let refusals = [
        (format!("{free}/absent"), "No such file"),
        (fence.work.clone(), "not a cgroup"),
        (cgroups.child("attached/below"), "within session"),
        (own, "fence's own"),
        (cgroups.child(&["deep"; 10].join("/")), "too deep"),
    ];
    for (parent, cause) in refusals {
        fence.try_create(json!({"cgroup_parent": parent})).assert_problem(400, cause);
    }
    fence
        .try_create(json!({"cgroup": free, "cgroup_parent": free}))
        .assert_problem(400, "cgroup_parent");

    fence.set_user(User::Nobody);
    let run = || finish(&mut fence.ctl_as_nobody(&["run", "--cgroup-parent", &free, "--", "true"]));
    run().assert_status(125).assert_stderr_has("delegated");
    std::os::unix::fs::chown(&free, Some(NOBODY), None).unwrap();
    run().assert_status(0);
    wait_until("its cgroups to go", || children(&free) == 0);
}
