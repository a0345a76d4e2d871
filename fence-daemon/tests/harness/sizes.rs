//! Logs that are small, and would be costly to follow naively.

use crate::logs::{check, judge, violations};
use crate::support::{Fence, finish};
use fence_daemon::policy::shipped;

#[test]
fn a_call_from_a_deep_folder_is_judged_by_where_it_leads() {
    let (down, up) =
        ("1 chdir(\"d\") = 0\n".repeat(20_000), "1 chdir(\"..\") = 0\n".repeat(20_001));
    let log = format!("{down}{up}1 openat(AT_FDCWD, \"home/u/.ssh/key\", O_RDONLY) = 3\n");
    let found = judge(&shipped("default").unwrap(), log).unwrap();
    assert_eq!(
        (violations(&found.events), found.gaps),
        (vec!["read /home/u/.ssh/key".into()], vec![])
    );
}

#[test]
fn many_children_of_a_process_with_many_descriptors_take_bounded_memory() {
    let fence = Fence::without_daemon();
    let opens = (3..2003).map(|fd| format!("1 openat(AT_FDCWD, \"/usr\", O_RDONLY) = {fd}\n"));
    let forks = (2..20_002).map(|pid| format!("1 fork() = {pid}\n"));
    let log = fence.write("log", opens.chain(forks).collect::<String>());
    let mut timed = fence.command("/usr/bin/time");
    timed.args(["-o", "peak", "-f", "%M"]).arg(crate::support::binary("fencectl"));
    finish(timed.args(["check", &log])).assert_status(0);
    let kilobytes: u64 = fence.read("peak").trim().parse().unwrap();
    assert!(kilobytes < 200_000, "{kilobytes} kB");

    let uses = |pid| fence.read(&log) + &format!("{pid} mkdirat(7, \"x\", 0777) = 0\n");
    check(&fence, &[&fence.write("early", uses(2))]).assert_status(1);
    check(&fence, &[&fence.write("late", uses(20_001))]).assert_status(3);
}
