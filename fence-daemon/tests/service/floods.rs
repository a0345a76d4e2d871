//! A flood costs its own session detail, and no other session anything.

use crate::common::{Talker, open_many, sized, suspend};
use crate::support::{Fence, Mock, Resolver, wait_until};
use rustix::process::Signal;
use serde_json::json;
use std::net::Ipv4Addr;

const PROBES: usize = 153;

/// Opens what `path` gives for each `i`, as fast as it can.
fn refusals(path: &str, count: usize) -> String {
    format!(
        "python3 -c 'import ctypes; c = ctypes.CDLL(None); [c.open({path}, 0) for i in range({count})]'"
    )
}

struct Neighbours {
    innocent: Talker,
    guilty: Talker,
}

impl Neighbours {
    fn of(fence: &Fence) -> Self {
        Self {
            innocent: fence.agent(&["--name=innocent"]),
            guilty: fence.agent(&["--name=guilty"]),
        }
    }

    fn work(&mut self) {
        assert_eq!(self.innocent.obey("mkdir -p a/b && ls a/b && rm -r a"), 0);
        self.guilty.obey(&open_many("~/.ssh/probe-", PROBES));
    }

    #[track_caller]
    fn assert_whole(self, fence: &Fence, rounds: usize) {
        fence.fencectl(&["stop", "innocent", "--fail-on-violation"]).assert_status(0);
        assert_eq!(fence.violated("guilty").len(), rounds * PROBES);
        assert_eq!(fence.describe("guilty")["lost"], 0);
    }
}

#[test]
fn soak_a_flood_of_refusals_is_folded_into_counts() {
    let fence = Fence::start();
    let (each, key) = (sized(24_000, 2_000_000), fence.write("~/.ssh/key", "decoy"));
    let mut neighbours = Neighbours::of(&fence);
    let mut flooder = fence.agent(&["--name=flooder"]);
    let flood = refusals(&format!("b\"{key}\""), each);
    flooder.say(&format!("for n in 1 2 3; do {flood} & done; wait"));
    (0..3).for_each(|_| neighbours.work());
    assert_eq!(flooder.hear(), "0");
    neighbours.assert_whole(&fence, 3);

    let (session, events) =
        (fence.describe("flooder"), fence.record("session=flooder&verdict=violation"));
    let counted: u64 = events.iter().map(|event| event.count).sum();
    assert_eq!((counted, &session["violations"]), (3 * each as u64, &json!(counted)), "{session}");
    assert!(events.len() < 2 * each && events.iter().all(|it| it.target == key && !it.unresolved));
    assert_eq!(fence.metric("fence_violations_total"), (3 * (each + PROBES)) as f64);
}

#[test]
fn a_flood_of_distinct_refusals_hides_no_other_rule() {
    let fence = Fence::start();
    let (keys, history) = (fence.mkdir("~/.ssh"), fence.write("~/.bash_history", "decoy"));
    let mut flooder = fence.agent(&["--name=flooder"]);
    let path = format!("b\"{history}\" if i == 39000 else b\"{keys}/%d\" % i");
    assert_eq!(flooder.obey(&refusals(&path, 40_000)), 0);
    let events = fence.record("session=flooder&verdict=violation");
    assert_eq!(events.iter().map(|event| event.count).sum::<u64>(), 40_000);
    assert!(events.iter().any(|event| event.count > 1));
    assert!(events.iter().all(|event| event.unresolved == (event.count > 1)));
    assert!(events.iter().any(|event| event.target == history));
}

#[test]
fn while_the_daemon_is_away_floods_leave_room_in_both_rings() {
    let fence = Fence::with_config("ring_size = '1MiB'");
    let mut neighbours = Neighbours::of(&fence);
    let mut flooders = ["--name=first", "--name=second"].map(|name| fence.agent(&[name]));
    suspend(&fence);
    for flooder in &mut flooders {
        flooder.obey(&open_many("~/.ssh/", 10_000));
        flooder.obey(&open_many("absent", 10_000));
    }
    neighbours.work();
    fence.signal_daemon(Signal::CONT);
    neighbours.assert_whole(&fence, 1);
    assert!(
        ["first", "second"].iter().all(|name| fence.describe(name)["lost"].as_u64() > Some(5000))
    );
}

/// Each record that it makes takes the daemon a walk down hundreds of folders.
const SLOW_RECORDS: &str = "python3 -c 'import os
os.makedirs(\"/\".join([\"d\"] * 600)); os.symlink(\"/\".join([\"d\"] * 600), \"deep\")
for i in range(20000): os.path.exists(\"deep\") and os.chmod(\"deep/.\", 0o755)'";

#[test]
fn a_backlog_keeps_no_ring_space_from_others_and_a_crash_says_that_it_is_lost() {
    let fence = Fence::with_config("ring_size = '4MiB'");
    fence.write("slow.sh", SLOW_RECORDS);
    let mut neighbours = Neighbours::of(&fence);
    let mut slow = fence.agent(&["--name=slow"]);
    assert_eq!(slow.obey("sh slow.sh"), 0);
    // Several times the ring passes the backlog.
    for _ in 0..8 {
        neighbours.innocent.obey(&open_many(&format!("absent-{}", "x".repeat(200)), 3000));
        fence.post("/v1/sync?session=innocent", json!({})).ok();
    }
    neighbours.work();
    fence.kill_daemon();
    fence.restart();
    assert_eq!(
        fence
            .record("session=innocent&kind=read")
            .iter()
            .filter(|it| it.target.contains("absent-"))
            .count(),
        24_000
    );
    neighbours.assert_whole(&fence, 1);
    fence.assert_lost("slow", "pipeline", "backlog");
}

#[test]
fn a_backlog_of_slow_lookups_is_cut_short_and_its_violations_are_kept() {
    let fence = Fence::start();
    fence.write("slow.sh", SLOW_RECORDS);
    let mut slow = fence.agent(&["--name=slow"]);
    assert_eq!(slow.obey("sh slow.sh; true > /etc/fence-test"), 2);
    assert_eq!(fence.violated("slow"), ["/etc/fence-test"]);
    let loss = fence.record("session=slow&kind=lost").pop().unwrap();
    assert!(loss.op == "pipeline" && loss.details().reason.as_ref().unwrap().contains("too long"));
}

#[test]
fn in_a_flood_a_name_that_turns_into_a_link_is_judged_again() {
    let fence = Fence::start();
    let (key, plain) = (fence.write("~/.ssh/key", "decoy"), fence.write("plain", ""));
    let script = format!(
        "import ctypes, os
c = ctypes.CDLL(None); os.chmod('{plain}', 0); os.symlink('{plain}', 'link')
for i in range(25000): c.open(b'link', 0)
os.unlink('link'); os.symlink('{key}', 'link'); c.open(b'link', 0)"
    );
    let run = fence.run(&[], &["python3", "-c", &script]);
    assert!(run.events.iter().any(|event| event.count > 1));
    run.assert_violations(&[json!({"target": key})]);
}

#[test]
fn folders_past_the_longest_path_are_named() {
    let fence = Fence::start();
    let script = "import os
for _ in range(18): os.mkdir('d' * 249); os.chdir('d' * 249)
for n in range(1000): os.mkdir(str(n))";
    let run = fence.run(&[], &["python3", "-c", script]);
    let made = run.assert_clean().find(json!({"op": "mkdir"}));
    assert_eq!(made.iter().filter(|event| event.target.len() > 4500).count(), 1001);
}

#[test]
fn a_flood_of_lookups_evicts_only_its_own_grants() {
    let resolver = Resolver::start(&[("api.test", "127.0.0.2")]);
    resolver.truncate_udp();
    for number in 0..30_000u32 {
        let address = Ipv4Addr::from(0x7f10_0000 + number).to_string();
        resolver.add(&format!("n{}.flood.test", number / 1000), &address, 3600);
    }
    let fence = Fence::with_args(&["--resolver", &resolver.address]);
    let (open, closed) = (Mock::http("127.0.0.2:0"), Mock::http("127.0.0.2:0"));
    let deny = format!("[[deny]]\nid = 'no-admin'\nconnect = 'api.test:{}'", closed.port);
    let denying =
        fence.session(&["--policy", &fence.policy(&format!("[allow]\nconnect = '*'\n{deny}"))]);
    let allowing = fence.session(&["--allow-connect", &format!("api.test:{}", open.port)]);
    for id in [&denying, &allowing] {
        fence.exec(id, "getent hosts api.test").assert_clean();
    }

    let newest = Mock::http(&format!("{}:0", Ipv4Addr::from(0x7f10_0000 + 29_999)));
    let flooder = fence.session(&["--allow-connect", &format!("*.flood.test:{}", newest.port)]);
    let lookups = "for n in $(seq 0 29); do getent hosts n$n.flood.test; done | wc -l";
    fence.exec(&flooder, lookups).assert_stdout("30000\n");
    fence.exec(&flooder, &format!("curl -sS {}", newest.target)).assert_status(0);

    fence.exec(&allowing, &format!("curl -sS {}", open.target)).assert_status(0).assert_clean();
    let refused = json!({"rule": "no-admin", "host": "api.test", "outcome": "blocked"});
    fence.exec(&denying, &format!("curl -sS {}", closed.target)).assert_violations(&[refused]);
    assert_eq!(closed.hits(), 0);
    fence.assert_lost(&flooder, "kernel", "host names");
    let fill = || fence.metric("fence_table_fill_ratio{table=\"hosts\"}");
    wait_until("the flooder's grants to go", || fill() < 0.001);
}
