//! Many changes under a loop of connects.

use crate::stage::Stage;
use crate::support::Mock;
use fence_daemon::model::{Kind, Outcome, Verdict};
use serde_json::json;

/// It prints how many tries it has made, and how many got through to each peer.
const LOOP: &str = r#"
import os, socket, sys
peers = [(host, int(port)) for host, port in (it.split(":") for it in sys.argv[1:])]
rounds, through = 0, [0] * len(peers)
while not os.path.exists("stop"):
    rounds += 1
    for place, peer in enumerate(peers):
        with socket.socket() as one:
            one.settimeout(0.05)
            through[place] += one.connect_ex(peer) != 1
print(rounds, *through)
"#;

#[test]
fn a_thousand_changes_let_through_no_stranger_and_lose_no_event() {
    let changes: usize = std::env::var("FENCE_CHANGES").map_or(1000, |it| it.parse().unwrap());
    let mut stage = Stage::start(&["--allow-connect=127.0.0.4"]);
    let peers = [2, 3, 4].map(|host| Mock::tcp(&format!("127.0.0.{host}:0")));
    let [toggled, stranger, always] = &peers;
    stage.fence.write("loop.py", LOOP);
    let targets = peers.each_ref().map(|peer| &*peer.target).join(" ");
    stage.shell.say(&format!("python3 loop.py {targets} > counts"));
    crate::support::wait_until("the loop", || always.hits() > 0);
    let route = format!("/v1/sessions/{}/grants", stage.id);
    for change in 0..changes {
        stage
            .fence
            .post(&route, json!({"connect": toggled.target, "revoke": change % 2 == 1}))
            .ok();
    }
    stage.fence.write("stop", "");
    assert_eq!(stage.shell.hear(), "0");

    let counts = stage.fence.read("counts");
    let counts = Vec::from_iter(counts.split_whitespace().map(|it| it.parse::<u64>().unwrap()));
    let [rounds, to_toggled, to_stranger, to_always] = counts[..] else { panic!("{counts:?}") };
    assert_eq!((to_stranger, stranger.hits(), to_always), (0, 0, rounds));
    assert!(0 < to_toggled && to_toggled < rounds, "{counts:?}");
    let record = stage.record();
    record.assert_no_event(json!({"kind": "lost"}));
    assert_eq!(record.events.iter().filter(|it| it.details().grant.is_some()).count(), changes);
    let connects = record.events.iter().filter(|it| it.kind == Kind::Connect);
    for (peer, through) in peers.iter().zip([to_toggled, 0, rounds]) {
        let allowed =
            connects.clone().filter(|it| it.verdict == Verdict::Allow && it.target == peer.target);
        assert_eq!(allowed.map(|it| it.count).sum::<u64>(), through, "{}", peer.target);
    }
    // A flood of refusals is folded whatever their targets, so only their sum is exact.
    let refused = connects.filter(|it| it.is_violation() && it.outcome == Outcome::Blocked);
    assert_eq!(refused.map(|it| it.count).sum::<u64>(), 2 * rounds - to_toggled);
}
