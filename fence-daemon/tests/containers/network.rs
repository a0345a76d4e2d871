//! Host names, servers and raw sockets in containers.

use crate::host::Host;
use crate::support::{Mock, Resolver, wait_until};
use serde_json::json;

const NAMES: [(&str, &str); 3] =
    [("good.test", "127.0.0.7"), ("bad.test", "127.0.0.8"), ("other.test", "127.0.0.9")];

fn watch_names(host: &Host, settings: &str) {
    let policy =
        host.policy("[allow]\nconnect = 'good.test'\n[[deny]]\nid = 'bad'\nconnect = 'bad.test'");
    host.start_daemon(&format!("{settings}\n{}", host.rule(&format!("policy = '{policy}'"))));
}

#[test]
fn names_are_opened_and_refused_in_the_hosts_network() {
    let host = Host::with_docker("");
    let (server, resolver) = (Mock::http("0.0.0.0:0"), Resolver::start_at("127.0.0.2:53", &NAMES));
    let docker = "docker run --net host --dns 127.0.0.2";
    let get = |name| format!("wget -qO- http://{name}:{}", server.port);
    assert_eq!(host.ok(&format!("{docker} --rm box {}", get("other.test"))), "hello");
    watch_names(&host, "");

    let run = host.run(docker, &get("good.test"));
    run.assert_clean()
        .assert_stdout("hello\n")
        .assert_event(json!({"kind": "connect", "host": "good.test"}));
    let run = host.run(docker, &get("bad.test"));
    run.assert_status(1)
        .assert_violations(&[json!({"kind": "dns", "rule": "bad", "exe": "/bin/busybox"})]);
    host.run(docker, &get("other.test")).assert_violations(&[json!({"rule": "default-connect"})]);
    host.run(docker, &get("127.0.0.7")).assert_violations(&[json!({"rule": "default-connect"})]);
    assert_eq!((server.hits(), resolver.was_asked("bad.test")), (2, false));
}

#[test]
fn a_running_container_is_granted_a_name_and_loses_one_of_its_policys() {
    let host = Host::with_docker("");
    let (server, _resolver) = (Mock::http("0.0.0.0:0"), Resolver::start_at("127.0.0.2:53", &NAMES));
    watch_names(&host, "");
    let mut shell = host.shell("docker run -i --rm --net host --dns 127.0.0.2 box");
    let mut reached = || {
        let get = |name| format!("wget -qO- http://{name}:{}", server.port);
        ["good.test", "other.test"].map(|name| shell.obey(&get(name)) == 0)
    };
    let change = |verb, name| host.fence.fencectl(&[verb, &host.newest(), "--connect", name]);
    assert_eq!(reached(), [true, false]);
    change("allow", "other.test").assert_status(0);
    assert_eq!(reached(), [true, true]);
    change("revoke", "good.test").assert_status(0);
    change("allow", "bad.test").assert_status(2).assert_stderr_has("`bad`");
    assert_eq!((reached(), server.hits()), ([false, true], 4));
}

#[test]
fn the_agent_cannot_choose_what_an_allowed_name_stands_for() {
    let host = Host::with_docker("");
    let (server, _resolver) =
        (Mock::http("127.0.0.9:0"), Resolver::start_at("127.0.0.2:53", &NAMES));
    let liar = Resolver::start_at("127.0.0.3:53", &[("good.test", "127.0.0.9")]);
    watch_names(&host, "");
    for edit in
        ["echo nameserver 127.0.0.3 > /etc/resolv.conf", "echo 127.0.0.9 good.test > /etc/hosts"]
    {
        let script = format!("{edit}; wget -qO- http://good.test:{}", server.port);
        host.run("docker run --net host --dns 127.0.0.2", &script).assert_status(1);
    }
    assert_eq!((server.hits(), liar.questions().len()), (0, 0));
}

#[test]
fn a_container_with_a_network_of_its_own_has_a_resolver_there() {
    let host = Host::with_docker("");
    let resolver = Resolver::start(&NAMES);
    watch_names(&host, &format!("resolver = '{}'", resolver.address));
    // Its name server has an address that only fence answers for.
    let docker = "docker run --net none --dns 192.0.2.53";
    host.run(docker, "nslookup -type=a good.test").assert_clean().assert_stdout_has("127.0.0.7");
    host.run(docker, "nslookup -type=a bad.test").assert_violations(&[json!({"rule": "bad"})]);
    let serve =
        "echo own > /app/index.html; httpd -p 8000 -h /app; wget -qO- http://127.0.0.1:8000";
    host.run(docker, serve).assert_clean().assert_stdout("own\n");
}

#[test]
fn a_resolver_outlives_the_daemon_and_its_death_is_a_loss() {
    let host = Host::with_docker("");
    let resolver = Resolver::start(&NAMES);
    watch_names(&host, &format!("resolver = '{}'", resolver.address));
    let mut shell = host.shell("docker run -i --rm --net none box");
    let (id, look_up) = (host.newest(), "nslookup -type=a good.test | grep -q 127.0.0.7");
    host.fence.kill_daemon();
    assert_eq!(shell.obey(look_up), 0);
    host.fence.restart();
    assert_eq!(
        (shell.obey(look_up), &host.fence.describe(&id)["conclusion"]),
        (0, &json!("clean"))
    );

    let pid =
        std::fs::read_to_string(host.fence.cgroup(&id).join("supervisor/cgroup.procs")).unwrap();
    host.ok(&format!("kill -9 {pid}"));
    wait_until("the loss", || host.fence.describe(&id)["lost"] == 1);
    assert_eq!(shell.obey(look_up), 0);
    host.fence.assert_lost(&id, "resolver", "died");
}

#[test]
fn the_hosts_name_server_is_not_asked_where_the_agent_could_answer() {
    let host = Host::with_docker("");
    let resolver = Resolver::start_at("127.0.0.2:53", &NAMES);
    crate::common::isolate_mounts();
    let resolv_conf = host.fence.write("resolv.conf", "nameserver 127.0.0.2");
    rustix::mount::mount_bind(resolv_conf, "/etc/resolv.conf").unwrap();
    watch_names(&host, "");
    host.fence.kill_daemon();
    let mut shell = host.shell("docker run -i --rm --net none box");
    assert_eq!(shell.obey("echo nameserver 127.0.0.3 > /etc/resolv.conf"), 0);
    host.fence.restart();
    assert_eq!(shell.obey("nslookup -type=a good.test | grep -q 127.0.0.7"), 0);
    assert!(resolver.was_asked("good.test"));
}

#[test]
fn a_server_is_self_at_each_of_the_containers_addresses_and_at_no_other() {
    let host = Host::with_docker("");
    host.watch("");
    let set_up = "ip address add 192.0.2.7/32 dev lo; ip address add 2001:db8::7/128 dev lo; \
                  ip route add 192.0.2.0/24 dev lo; echo own > /app/index.html; httpd -p 8000 -h /app";
    let get = "for host in 192.0.2.7 [2001:db8::7] 192.0.2.8 [2001:db8::8]; do wget -qO- http://$host:8000; done";
    let run = host.run(
        "docker run --net none --cap-add NET_ADMIN --sysctl net.ipv6.conf.all.disable_ipv6=0",
        &format!("{set_up}; {get}"),
    );
    let refused = |target| json!({"rule": "default-connect", "target": target});
    run.assert_stdout("own\nown\n")
        .assert_violations(&[refused("192.0.2.8:8000"), refused("[2001:db8::8]:8000")]);
}

#[test]
fn a_packet_socket_is_a_violation() {
    let host = Host::with_docker("");
    let (docker, listen) = ("docker run --net none", "arping -c 1 -w 1 -I lo 127.0.0.1");
    host.sh(&format!("{docker} --rm box {listen}")).assert_stderr_has("is not ARPable");
    host.watch("");
    let run = host.run(docker, &format!("{listen}; echo $?"));
    run.assert_stdout("137\n")
        .assert_violations(&[json!({"rule": "raw-sockets", "outcome": "killed"})]);
}

/// As data: no packet is sent.
#[test]
fn a_link_local_name_server_is_not_the_metadata_service() {
    let fence = crate::support::Fence::without_daemon();
    let explain =
        |peer| fence.fencectl(&["explain", "--policy", "container", "connect", peer]).stdout;
    assert!(!explain("169.254.169.253:53").contains("cloud-metadata"));
    assert!(explain("169.254.169.253:80").contains("cloud-metadata"));
}
