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
    let threads = std::fs::read_dir(format!("/proc/{}/task", stage.gateway_of(&id))).unwrap();
    let threads = threads.map(|it| it.unwrap().file_name().into_string().unwrap());
    // SAFETY: it has no precondition.
    let is_real_time = |thread: &str| unsafe {
        libc::sched_getscheduler(thread.parse().unwrap()) == libc::SCHED_FIFO
    };
    let gateway = BTreeMap::from_iter(threads.map(|it| (it.clone(), is_real_time(&it))));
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
