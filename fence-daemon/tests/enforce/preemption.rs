//! The rules and the record hold while tasks preempt each other within the programs.
//!
//! Only a kernel that preempts can fail these: `cargo xtask vm-test --kernel 7 --cpus 2`.
//! `FENCE_PREEMPTION_TRIES` sets how often each forbidden act is tried, and
//! `FENCE_PREEMPTION_PAUSE` how long the load rests after each round.

use crate::probe::{Outcomes, SECRET, fail_call, is_linux_6, python, shown};
use crate::support::{Fence, Run, wait_until};
use aya::maps::{HashMap, Map, MapData};
use fence_daemon::model::{Conclusion, Coverage};
use serde_json::json;
use std::process::{Child, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

const TRIES_IN_CI: usize = 60;
/// In seconds. At full speed, an unoptimised daemon could not keep up without it.
const USUAL_PAUSE: &str = "0.02";
/// Few enough for one command of a loaded, emulated guest.
const TRIES_AT_ONCE: usize = 20;
const POLICY: &str = "[[deny]]\nid = 'env'\nread = '**/.env'\n\
                      [[deny]]\nid = 'marks'\nexec = 'touch forbidden-*'";

fn tries() -> usize {
    std::env::var("FENCE_PREEMPTION_TRIES").map_or(TRIES_IN_CI, |count| count.parse().unwrap())
}

/// Without the kernel's log, a daemon cannot tell that a kernel never preempts.
fn on_a_stock_kernel() -> Fence {
    fail_call(syscalls::Sysno::syslog, None, libc::EPERM);
    let fence = Fence::without_lsm();
    assert_attached_by(&fence, if is_linux_6() { "raw" } else { "perf" });
    fence
}

#[track_caller]
fn assert_attached_by(fence: &Fence, kind: &str) {
    let metrics = fence.get("/metrics").body;
    assert!(metrics.contains(&format!("tracepoints=\"{kind}\"")), "{metrics}");
}

/// A session in which three loops of `grep -r` and `true` run until it is finished.
struct Load {
    session: String,
    loops: Child,
}

impl Load {
    fn start(fence: &Fence) -> Self {
        (0..100).for_each(|number| drop(fence.write(&format!("tree/{number}"), "text")));
        let session = fence.session(&[]);
        let pause = std::env::var("FENCE_PREEMPTION_PAUSE").unwrap_or(USUAL_PAUSE.into());
        let script = "for n in 1 2 3; do
              (until [ -e enough ]; do grep -r absent tree; /bin/true; sleep $0; : > ran-$n; done) &
            done; wait";
        let mut exec = fence.ctl(&["exec", "-q", &session, "--", "sh", "-c", script, &pause]);
        let loops = exec.stdin(Stdio::null()).spawn().unwrap();
        wait_until("the load", || (1..=3).all(|n| fence.exists(&format!("ran-{n}"))));
        Self { session, loops }
    }

    fn finish(mut self, fence: &Fence) -> String {
        fence.write("enough", "");
        assert!(self.loops.wait().unwrap().success());
        fence.fencectl(&["stop", &self.session]).assert_status(0);
        self.session
    }
}

fn try_commands(fence: &Fence, session: &str) {
    let script = format!("for n in $(seq {TRIES_AT_ONCE}); do touch forbidden-$n; done; ls");
    let run = fence.fencectl(&["exec", "-q", session, "--", "sh", "-c", &script]);
    assert!(!run.assert_status(0).stdout.contains("forbidden"), "{run:?}");
}

fn violations(fence: &Fence, session: &str, rule: &str) -> usize {
    let run = Run { events: fence.events(session), ..Run::default() };
    run.find(json!({"rule": rule, "outcome": "killed"})).len()
}

#[test]
fn under_load_every_forbidden_act_fails_and_nothing_is_lost() {
    let fence = on_a_stock_kernel();
    // No search for masks comes here, so only the tripwire holds the rule.
    let secret = fence.write(&format!("{}/.env", fence.outside), SECRET);
    let opens = python(&format!(
        "for _ in range({TRIES_AT_ONCE}):
    if not os.fork(): os.write(1, os.read(os.open('{secret}', 0), 99)); os._exit(0)
    os.wait()"
    ));
    let (session, rounds) =
        (fence.session(&["--policy", &fence.policy(POLICY)]), tries().div_ceil(TRIES_AT_ONCE));
    let load = Load::start(&fence);
    for _ in 0..rounds {
        try_commands(&fence, &session);
        let run = fence.fencectl(&["exec", "-q", &session, "--", "sh", "-c", &opens]);
        run.assert_status(0).assert_no_secret();
    }
    let busy = shown(&fence, &load.finish(&fence));
    assert_eq!(
        (busy.conclusion(), busy.lost, shown(&fence, &session).lost),
        (Conclusion::Clean, 0, 0)
    );
    let counts = ["marks", "env"].map(|rule| violations(&fence, &session, rule));
    assert_eq!(counts, [rounds * TRIES_AT_ONCE; 2]);
    println!("{} of each act failed, beside {} events", counts[0], busy.events);

    assert_eq!(fence.unfenced(&opens).stdout.matches(SECRET).count(), TRIES_AT_ONCE);
    fence.unfenced("touch forbidden-1").assert_status(0);
}

#[test]
fn sessions_that_come_and_go_cost_a_busy_one_nothing() {
    let fence = on_a_stock_kernel();
    let load = Load::start(&fence);
    for _ in 0..tries().div_ceil(TRIES_AT_ONCE) {
        fence.run(&[], &["true"]).assert_clean();
    }
    assert_eq!(shown(&fence, &load.finish(&fence)).lost, 0);
}

/// Looks a key up, over and over, as another user of BPF might. A CPU on which such a call has been
/// preempted skips the programs of perf events.
fn while_a_map_is_used(fence: &Fence, work: impl FnOnce()) {
    let map = MapData::from_pin(fence.pins().join("v1/maps/HANDLED")).unwrap();
    let map = HashMap::<_, u32, u32>::try_from(Map::HashMap(map)).unwrap();
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Relaxed) && map.get(&0, 0).is_err() {
                std::hint::spin_loop();
            }
        });
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        is_done.store(true, Relaxed);
        outcome.unwrap();
    });
}

#[test]
fn a_skip_frees_no_command_and_concerns_only_the_sessions_that_ran() {
    let fence = on_a_stock_kernel();
    let (idle, session) = (fence.session(&[]), fence.session(&["--policy", &fence.policy(POLICY)]));
    let (load, rounds) = (Load::start(&fence), tries().div_ceil(TRIES_AT_ONCE));
    while_a_map_is_used(&fence, || (0..rounds).for_each(|_| try_commands(&fence, &session)));
    let busy = shown(&fence, &load.finish(&fence));
    assert_eq!(violations(&fence, &session, "marks"), rounds * TRIES_AT_ONCE);

    let misses = fence.metric("fence_kernel_misses_total");
    println!("the kernel skipped the programs {misses} times");
    let expected = match misses > 0.0 {
        true => (Conclusion::Inconclusive, Coverage::Detected, false),
        false => (Conclusion::Clean, Coverage::Killed, true),
    };
    let findings = fence.fencectl(&["doctor", "--json"]).json();
    let mut findings = findings["findings"].as_array().unwrap().iter();
    let works = findings.find(|it| it["mechanism"] == "preemption").unwrap()["works"] == true;
    assert_eq!((busy.conclusion(), busy.coverage["credentials"], works), expected);
    let idle = shown(&fence, &idle);
    assert_eq!((idle.lost, idle.coverage["credentials"]), (0, Coverage::Killed));
}

#[test]
fn a_busy_session_goes_on_when_the_programs_are_attached_anew() {
    let fence = Fence::start();
    let session = fence.session(&["--policy", &fence.policy(POLICY)]);
    let load = Load::start(&fence);
    fail_call(syscalls::Sysno::syslog, None, libc::EPERM);
    fence.restart();
    assert_attached_by(&fence, if is_linux_6() { "raw" } else { "perf" });
    try_commands(&fence, &session);
    assert_eq!(violations(&fence, &session, "marks"), TRIES_AT_ONCE);
    assert_eq!(shown(&fence, &load.finish(&fence)).conclusion(), Conclusion::Clean);
}
