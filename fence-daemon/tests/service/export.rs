//! Publishing to NATS JetStream, and reading a fleet back.

use crate::broker::{self, Broker};
use crate::common::{Talker, open_many};
use crate::support::{Fence, Run, finish, parse_events, wait_until};
use fence_daemon::model::{Event, Kind, Verdict};
use rustix::process::Signal;
use serde_json::{Value, json};

const PUBLISHED: &str = "fence_export_published_total";
const ERRORS: &str = "fence_export_errors_total";

fn publish(fence: &Fence, url: &str, settings: &str) {
    let config = format!("[nats]\nurl = '{url}'\n{settings}");
    fence.start_daemon(&["--config", &fence.write(&fence.fresh("config", "toml"), config)]);
}

fn read_fleet(fence: &Fence, url: &str, options: &[&str]) -> Run {
    let run = finish(fence.ctl(&["events", "--json", "--nats", url]).args(options));
    Run { events: parse_events(&run.stdout), ..run }
}

fn wait_until_published(fence: &Fence) {
    fence.post("/v1/sync", json!({})).ok();
    wait_until("the export to catch up", || fence.metric("fence_export_lag_events") == 0.0);
}

#[test]
fn a_consumer_gets_each_violation_of_two_daemons_once_though_the_broker_and_a_daemon_are_killed() {
    const EACH_ROUND: usize = 400;
    let fleet = [Fence::without_daemon(), Fence::without_daemon()];
    let mut broker = Broker::new(&fleet[0], "");
    broker.start();
    publish(&fleet[0], &broker.url, "host = 'vm0'");
    publish(&fleet[1], &broker.url, "host = 'vm1'");
    let mut agents = fleet.each_ref().map(|fence| fence.agent(&["--name=agent"]));
    wait_until("the stream to exist", || fleet[0].metric(PUBLISHED) > 0.0);
    let follow = ["events", "--follow", "--violations", "--json", "--nats", &broker.url];
    let mut consumer = Talker::spawn(&mut fleet[0].ctl(&follow));
    agents[0].obey("true < ~/.ssh/first");
    let mut heard = vec![consumer.hear()];

    for round in 0..3 {
        let before = fleet[0].metric(PUBLISHED);
        agents.iter_mut().for_each(|a| a.say(&open_many(&format!("~/.ssh/{round}-"), EACH_ROUND)));
        wait_until("publishing to be under way", || fleet[0].metric(PUBLISHED) > before);
        if round == 1 {
            fleet[0].kill_daemon();
            fleet[0].restart();
        } else {
            broker.kill();
            for agent in &mut agents {
                agent.say(&format!("true < ~/.ssh/meanwhile-{round}"));
                agent.hear();
            }
            broker.start();
        }
        agents.iter_mut().for_each(|agent| drop(agent.hear()));
    }
    fleet.iter().for_each(wait_until_published);
    agents[0].obey("true < ~/.ssh/last");
    while !heard.last().unwrap().contains("/.ssh/last") {
        heard.push(consumer.hear());
        assert_ne!(heard.last().unwrap(), "", "the consumer ended");
    }

    let later = read_fleet(&fleet[1], &broker.url, &["--violations"]);
    assert!(later.assert_status(0).stdout.lines().eq(&heard), "the two consumers disagree");
    for (number, fence) in fleet.iter().enumerate() {
        let is_from_it = |line: &&String| {
            serde_json::from_str::<Value>(line).unwrap()["daemon"] == format!("vm{number}")
        };
        let received = heard.iter().filter(is_from_it).flat_map(|line| parse_events(line));
        let stored = fence.record("verdict=violation");
        assert!(stored.len() > 3 * EACH_ROUND);
        let received: Vec<Event> = received.collect();
        let differing = received.iter().zip(&stored).find(|(received, stored)| received != stored);
        assert_eq!((differing, received.len()), (None, stored.len()), "vm{number}");
    }
}

#[test]
fn a_dead_or_hung_broker_delays_only_the_export_and_shutdown_flushes() {
    let fence = Fence::without_daemon();
    let mut broker = Broker::new(&fence, "");
    fence.start_daemon(&["--nats", &broker.url]);
    let violate = |name: &str| {
        let key = fence.path(&format!("~/.ssh/{name}"));
        fence.sh(&format!("cat {key}")).assert_violations(&[json!({"target": key})]);
    };
    violate("dead");
    wait_until("the failure to be counted", || fence.metric(ERRORS) > 0.0);
    assert!(fence.is_ready() && fence.metric("fence_export_lag_events") > 0.0);
    read_fleet(&fence, &broker.url, &[]).assert_status(2).assert_stderr_has("cannot reach NATS");
    assert!(fence.stop_daemon().unwrap().success());

    broker.start();
    fence.restart();
    wait_until_published(&fence);
    broker.signal(Signal::STOP);
    violate("hung");
    assert!(fence.stop_daemon().unwrap().success());
    broker.signal(Signal::CONT);

    fence.restart();
    let id = fence.create(json!({}));
    fence.call(&id, &open_many("~/.ssh/key", 1500));
    fence.fencectl(&["stop", &id]).assert_status(0);
    let stored = fence.record("");
    fence.stop_daemon();
    let is_allowed_read = |e: &&Event| (e.kind, e.verdict) == (Kind::Read, Verdict::Allow);
    let exported: Vec<_> = stored.iter().filter(|e| !is_allowed_read(e)).collect();
    let received = read_fleet(&fence, &broker.url, &[]).events;
    assert!(received.iter().eq(exported.clone()), "{} of {}", received.len(), exported.len());
    assert_eq!(read_fleet(&fence, &broker.url, &[&id, "--violations"]).events.len(), 1500);
    assert!(fence.daemon_pid().is_none(), "reading a fleet needs no daemon");
}

#[test]
fn credentials_and_tls_are_used_and_needed() {
    let fence = Fence::without_daemon();
    let settings = broker::certificates(&fence) + &broker::credentials(&fence);
    let mut broker = Broker::new(&fence, &settings);
    broker.start();
    let file = |key: &str, name: &str| format!("{key}_file = '{}'\n", fence.path(name));
    let tls = file("ca", "ca.pem") + &file("cert", "own.pem") + &file("key", "own.key");
    publish(&fence, &broker.url, &tls);
    fence.sh("cat ~/.ssh/key");
    wait_until("the refusal to be logged", || fence.daemon_log().contains("authorization"));
    assert_eq!(fence.metric(PUBLISHED), 0.0);

    publish(&fence, &broker.url, &(tls + &file("credentials", "user.creds")));
    wait_until_published(&fence);
    let read = |options: &[&str]| read_fleet(&fence, &broker.url, options);
    let options = [
        "--nats-ca=ca.pem",
        "--nats-credentials=user.creds",
        "--nats-cert=own.pem",
        "--nats-key=own.key",
    ];
    read(&options).assert_status(0).assert_violations(&[json!({"rule": "credentials"})]);
    for secret in ["user.creds", "own.key"] {
        fence
            .sh_with(&["--mode=audit"], &format!("cat {secret}"))
            .assert_status(1)
            .assert_stdout("");
    }
    read(&options[1..]).assert_status(2);
    read(&options[..2]).assert_status(2);
}

#[test]
fn a_password_stays_out_of_the_log_and_an_oversized_event_blocks_nothing() {
    let fence = Fence::without_daemon();
    let settings = "max_payload: 4096\nauthorization { user: fence, password: 'made@up' }";
    let mut broker = Broker::new(&fence, settings);
    let url = broker.url.replace("//", "//fence:made%40up@");
    publish(&fence, &url, "verdicts = ['violation']");
    wait_until("the failure to be logged", || fence.daemon_log().contains("NATS"));
    broker.start();
    let long = format!("{}/", "x".repeat(200)).repeat(18);
    fence.sh(&format!("cat ~/.ssh/{long}key ~/.ssh/after"));
    wait_until_published(&fence);
    let run = read_fleet(&fence, &url, &[]);
    run.assert_violations(&[json!({"truncated": true}), json!({"truncated": null})]);
    assert!(run.events.iter().all(|event| event.is_violation() || event.kind == Kind::Session));
    assert!(!fence.daemon_log().contains("made"));
    let search = format!("grep -h made%40 {}/config-*", fence.root);
    fence.unfenced(&search).assert_status(0);
    fence.sh(&search).assert_stdout("");
}

#[test]
fn an_event_that_is_too_large_for_the_stream_is_cut_and_keeps_its_place() {
    let fence = Fence::without_daemon();
    let mut broker = Broker::new(&fence, "");
    broker.start();
    let stream = async_nats::jetstream::stream::Config {
        name: "FENCE".into(),
        subjects: vec!["fence.>".into()],
        max_message_size: 1024,
        ..Default::default()
    };
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let client = async_nats::connect(&broker.url).await.unwrap();
        async_nats::jetstream::new(client).create_stream(stream).await.unwrap();
    });
    publish(&fence, &broker.url, "allowed_reads = true");
    let script = "cat ~/.ssh/a; /bin/true $(seq 2000); cat ~/.ssh/b";
    fence.sh(script);
    fence.sh_with(&["--label", &format!("large={}", "x".repeat(1000))], script);
    wait_until_published(&fence);

    let (published, stored) = (read_fleet(&fence, &broker.url, &[]), fence.record(""));
    let frame = |it: &Event| (it.seq, it.verdict, it.details.as_ref().and_then(|it| it.conclusion));
    assert!(published.events.iter().map(frame).eq(stored.iter().map(frame)));
    assert!(published.find(json!({"kind": "exec", "target": "/usr/bin/true"}))[0].truncated);
    assert!(!published.violations()[0].truncated);
    assert_eq!(fence.metric(ERRORS), 0.0);
}
