//! Hosts, addresses, ports and sockets.

use crate::stage::{Line, Stage, get};
use crate::support::{Mock, free_port, wait_for, wait_until};
use serde_json::json;
use std::net::{TcpListener, TcpStream};

#[test]
fn a_host_is_granted_to_a_running_process_on_its_port_alone_and_taken_back() {
    let mut stage = Stage::start(&[]);
    let (server, other) = (Mock::http("127.0.0.2:0"), Mock::http("127.0.0.2:0"));
    let host = format!("a.test:{}", server.port);
    assert!(!stage.can(&get(&host)));
    stage.record().assert_violations(&[json!({"kind": "dns", "grantable": {"connect": [host]}})]);
    assert!(!stage.resolver.was_asked("a.test"));

    stage.ask("allow", &["--connect", &host]).assert_stdout_has("for running processes too");
    assert!(stage.can(&get(&host)));
    assert!(!stage.can(&get(&format!("a.test:{}", other.port))));
    assert!(!stage.can(&get(&format!("b.test:{}", server.port))));

    stage.change("revoke", &["--connect", &host]);
    // Its address is still known.
    assert!(!stage.can(&get(&server.target)) && !stage.can(&get(&host)));
    assert_eq!((server.hits(), other.hits()), (1, 0));
    let record = stage.record();
    record.assert_event(json!({"kind": "connect", "verdict": "allow", "granted": 1}));
    record.assert_event(json!({"kind": "dns", "verdict": "violation", "revoked": 2}));
    assert_eq!(record.violations().len(), 5);
}

#[test]
fn a_revoke_cuts_into_what_the_policy_gave_and_a_later_grant_into_the_revoke() {
    let mut stage = Stage::start(&["--allow-connect=127.0.0.0/24", "--allow-connect=*.test"]);
    let [two, three, four] = [2, 3, 4].map(|host| Mock::http(&format!("127.0.0.{host}:0")));
    let reached = |stage: &mut Stage| [&two, &three, &four].map(|it| stage.can(&get(&it.target)));
    stage.change("revoke", &["--connect", "127.0.0.2/31"]);
    assert_eq!(reached(&mut stage), [false, false, true]);
    assert!(!stage.can(&get(&format!("a.test:{}", two.port))));
    stage.change("allow", &["--connect", &three.target]);
    assert_eq!(reached(&mut stage), [false, true, true]);
    stage.change("revoke", &["--grant", "1"]);
    assert_eq!(reached(&mut stage), [true; 3]);

    stage.change("revoke", &["--connect", "b.test"]);
    assert!(stage.can(&get(&format!("a.test:{}", two.port))));
    assert!(!stage.can(&get(&format!("b.test:{}", two.port))));
}

#[test]
fn a_revoke_cuts_the_connections_that_it_covers_and_no_others() {
    let mut stage = Stage::start(&["--allow-connect=a.test", "--allow-connect=127.0.0.3"]);
    let [named, plain] = ["127.0.0.2:0", "127.0.0.3:0"].map(|it| TcpListener::bind(it).unwrap());
    let mut by_name = Line::open(&mut stage.shell, 5, "a.test", &named);
    let mut by_address = Line::open(&mut stage.shell, 6, "127.0.0.3", &plain);
    let datagrams = Mock::udp("127.0.0.3:0");
    assert!(stage.can(&format!("exec 7<>/dev/udp/127.0.0.3/{}; echo one >&7", datagrams.port)));
    let port = free_port();
    assert!(stage.can(&format!("python3 -m http.server -b 127.0.0.1 {port} &")));
    wait_until("the session's server", || TcpStream::connect(("127.0.0.1", port)).is_ok());

    stage.change("allow", &["--connect", "127.0.0.9"]);
    by_name.assert_works(&mut stage.shell, 5);
    stage.ask("revoke", &["--connect", "a.test"]).assert_stderr_has("1 open connection was cut");
    by_name.assert_cut(&mut stage.shell, 5);
    by_address.assert_works(&mut stage.shell, 6);

    stage.change("revoke", &["--network"]);
    by_address.assert_cut(&mut stage.shell, 6);
    assert!(!stage.can("echo two >&7"));
    assert_eq!(datagrams.received(), "one\n");
    assert!(stage.can(&get(&format!("127.0.0.1:{port}"))), "`self` is left");
}

#[test]
fn a_grant_ends_on_time_and_takes_its_connections_with_it() {
    let mut stage = Stage::start(&[]);
    let listener = TcpListener::bind("127.0.0.2:0").unwrap();
    let seconds = crate::support::patience().as_secs() / 40;
    stage.change("allow", &["--connect", "a.test", "--for", &format!("{seconds}s")]);
    let mut line = Line::open(&mut stage.shell, 5, "a.test", &listener);
    line.assert_works(&mut stage.shell, 5);
    assert!(!stage.can("read -r word <&5"), "the cut wakes a reader");
    line.assert_cut(&mut stage.shell, 5);
    let server = Mock::http("127.0.0.2:0");
    assert!(!stage.can(&get(&server.target)));
    assert_eq!(stage.change("grants", &[])[0]["end"], "expired");
    stage.record().assert_event(json!({"kind": "session", "op": "expire"}));
}

#[test]
fn listening_for_other_machines_is_granted_and_revoked() {
    let mut stage = Stage::start(&[]);
    stage.fence.unfenced("ip address add 192.0.2.1/32 dev lo").assert_status(0);
    let address = format!("192.0.2.1:{}", free_port());
    let (host, port) = address.split_once(':').unwrap();
    let serve = format!("python3 -m http.server -b {host} {port}");
    assert!(!stage.can(&serve));
    stage.change("allow", &["--listen", &address]);
    assert!(stage.can(&format!("{serve} &")));
    let mut line = Line::accepted(wait_for("the server", || TcpStream::connect(&address).ok()));
    stage.fence.unfenced(&get(&address)).assert_status(0);

    stage.change("revoke", &["--network"]);
    assert!(std::io::Read::read(&mut line.0, &mut [0]).is_err());
    stage.fence.unfenced(&format!("curl -m 1 http://{address}/")).assert_status(28);
}

#[test]
fn a_socket_is_granted_and_one_that_hands_over_the_machine_says_so() {
    let mut stage = Stage::start(&[]);
    let path = format!("{}/docker.sock", stage.fence.outside);
    let (socket, entry) = (Mock::unix(&path), format!("unix:{path}"));
    let connect = format!("python3 -c 'import socket; socket.socket(1).connect(\"{path}\")'");
    let refused = stage
        .fence
        .post(&format!("/v1/sessions/{}/exec", stage.id), json!({"argv": ["sh", "-c", connect]}));
    let refused = refused.json();
    assert!(
        refused["violations"][0]["warning"].as_str().unwrap().contains("hands over the machine")
    );
    assert!(!refused["notices"].to_string().contains("can grant"), "{refused}");

    stage.ask("allow", &["--connect", &entry]).assert_stderr_has("hands over the machine");
    assert!(stage.new_call_can(&connect));
    stage.change("revoke", &["--connect", &entry]);
    assert!(!stage.new_call_can(&connect) && !stage.can(&connect));
    // Without BPF LSM or Landlock's ninth ABI, only the tripwire holds a socket that came so late.
    let is_killed = refused["violations"][0]["outcome"] == "killed";
    let caveats = stage.fence.describe(&stage.id)["caveats"].to_string();
    assert!(!is_killed || caveats.contains("binds later, outside /run"), "{caveats}");
    assert_eq!(socket.hits(), if is_killed { 4 } else { 1 });
}
