//! The calls that the daemon and a gateway make, as strace sees them.

use crate::probe::{fail_call, is_linux_6};
use crate::stage::{CURL, SECRET, Stage};
use crate::support::wait_until;
use rustix::process::{Pid, Signal, kill_process};
use std::collections::{BTreeMap, BTreeSet};

/// A task that preempted one would make the kernel skip the programs.
#[test]
fn on_a_stock_kernel_every_call_on_a_map_has_real_time_priority() {
    fail_call(syscalls::Sysno::syslog, None, libc::EPERM);
    let stage = Stage::start();
    let fence = &stage.fence;
    let mut strace = fence.command("strace");
    strace.args(["-f", "-olog", "-etrace=bpf,sched_setscheduler"]);
    strace.args([fence.daemon_pid().unwrap(), fence.fork_server()].map(|pid| format!("-p{pid}")));
    let told = std::fs::File::create(fence.path("told")).unwrap();
    let mut strace = strace.stderr(told).spawn().unwrap();
    wait_until("strace", || fence.read("told").matches("attached").count() >= 2);

    let listener = std::net::TcpListener::bind("127.0.0.4:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let id = stage.session(&[SECRET, "--allow-connect=127.0.0.4"]);
    fence.exec(&id, &format!("{CURL} https://api.test/")).assert_stdout_has("200");
    let threads = policies_of(stage.gateway_of(&id)).into_iter();
    let gateway = BTreeMap::from_iter(threads.map(|(id, it)| (id, it == libc::SCHED_FIFO)));
    assert_eq!(gateway.values().filter(|it| **it).count(), usize::from(!is_linux_6()));
    let hold = format!("bash -c 'exec 5<>/dev/tcp/127.0.0.4/{port}; sleep 600 &>/dev/null &'");
    fence.exec(&id, &hold).assert_status(0);
    fence.fencectl(&["revoke", &id, "--network"]).assert_stderr_has(" cut");
    fence.fencectl(&["stop", &id]).assert_status(0);
    assert_eq!(fence.get("/metrics").status, 200);
    kill_process(Pid::from_child(&strace), Signal::INT).unwrap();
    strace.wait().unwrap();

    let (log, mut is_raised, mut callers) = (fence.read("log"), gateway.clone(), BTreeSet::new());
    for (thread, call) in log.lines().filter_map(|line| line.split_once(' ')) {
        if call.contains("sched_setscheduler(0") {
            is_raised.insert(thread.into(), call.contains("SCHED_FIFO") && !call.contains("= -1"));
        } else if call.contains("bpf(BPF_MAP_") && call.contains("_ELEM") {
            assert_eq!(is_raised.get(thread) == Some(&true), !is_linux_6(), "{thread} {call}");
            callers.insert(gateway.contains_key(thread));
        }
    }
    assert_eq!(callers.len(), 2, "both the daemon and the gateway use maps");
}

#[test]
fn a_daemons_scheduling_policy_reaches_neither_a_command_nor_a_call_on_a_map() {
    fail_call(syscalls::Sysno::syslog, None, libc::EPERM);
    // SAFETY: it only reads the parameters.
    let set = unsafe {
        libc::sched_setscheduler(0, libc::SCHED_BATCH, &libc::sched_param { sched_priority: 0 })
    };
    assert_eq!(set, 0);
    let stage = Stage::start();
    let id = stage.session(&[SECRET]);
    stage.fence.exec(&id, &format!("{CURL} https://api.test/")).assert_stdout_has("200");
    stage.fence.exec(&id, "chrt -p $$").assert_stdout_has("SCHED_OTHER");
    let mut policies = Vec::from_iter(policies_of(stage.gateway_of(&id)).into_values());
    policies.retain(|&policy| policy != libc::SCHED_BATCH);
    assert_eq!(policies, Vec::from_iter((!is_linux_6()).then_some(libc::SCHED_FIFO)));
}

#[test]
fn a_daemon_that_is_refused_real_time_priority_says_so_once_and_works() {
    fail_call(syscalls::Sysno::syslog, None, libc::EPERM);
    fail_call(syscalls::Sysno::sched_setscheduler, None, libc::EPERM);
    let stage = Stage::start();
    let id = stage.session(&[SECRET]);
    stage.fence.exec(&id, &format!("{CURL} https://api.test/")).assert_stdout_has("200");
    let warnings = stage.fence.daemon_log().matches("real-time priority: Operation not").count();
    assert_eq!(warnings, usize::from(!is_linux_6()));
}

/// Each thread's scheduling policy.
fn policies_of(process: impl std::fmt::Display) -> BTreeMap<String, i32> {
    let threads = std::fs::read_dir(format!("/proc/{process}/task")).unwrap();
    let threads = threads.map(|it| it.unwrap().file_name().into_string().unwrap());
    // SAFETY: it has no precondition.
    let policy = |thread: &str| unsafe { libc::sched_getscheduler(thread.parse().unwrap()) };
    threads.map(|it| (it.clone(), policy(&it))).collect()
}
