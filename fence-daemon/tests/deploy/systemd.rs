use crate::shipped;
use crate::support::{Fence, Run, binary, finish};

fn analyze(unit: &str, arguments: &[&str]) -> Run {
    let fence = Fence::without_daemon();
    let daemon = format!("ExecStart={}", binary("fence-daemon").display());
    let unit = fence.write("fence.service", unit.replace("ExecStart=fence-daemon", &daemon));
    finish(fence.command("systemd-analyze").args(arguments).arg(unit))
}

#[test]
fn systemd_finds_no_fault_in_the_unit() {
    let verify = ["verify", "--recursive-errors=no", "--man=no"];
    let unit = shipped("fence.service");
    assert_eq!(analyze(&unit, &verify).assert_status(0).stderr, "");
    analyze(&unit.replace("NoNewPrivileges", "NoNewPrivilege"), &verify).assert_status(1);
}

#[test]
fn the_unit_is_no_more_exposed_than_the_docs_say() {
    let security = ["security", "--offline=true", "--threshold=45"];
    let unit = shipped("fence.service");
    analyze(&unit, &security).assert_status(0);
    analyze(&unit.replace("CapabilityBoundingSet=", "#"), &security).assert_status(1);
}
