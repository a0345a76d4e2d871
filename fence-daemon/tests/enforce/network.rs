//! Addresses and unix sockets.

use crate::probe::{Outcomes, blocked, python};
use crate::support::{Fence, Mock, Run};
use serde_json::json;
use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::os::fd::OwnedFd;

fn with_sockets(code: &str) -> String {
    python(&format!("from socket import *\n{code}"))
}

#[test]
fn a_mapped_address_is_the_plain_one() {
    let fence = Fence::start();
    let (open, closed) = (Mock::tcp("127.0.0.1:0"), Mock::tcp("127.0.0.1:0"));
    let connect = |mock: &Mock| {
        format!("attempt(socket(AF_INET6).connect, ('::ffff:127.0.0.1', {}))\n", mock.port)
    };
    let run = fence.sh_with(
        &["--allow-connect", &open.target],
        &with_sockets(&(connect(&open) + &connect(&closed))),
    );
    run.assert_words("ok EPERM").assert_violations(&[blocked("default-connect", &closed.target)]);
    assert_eq!([open.hits(), closed.hits()], [1, 0]);
}

#[test]
fn each_datagram_is_judged_by_its_own_peer() {
    let fence = Fence::start();
    let (open, closed) = (Mock::udp("127.0.0.1:0"), Mock::udp("127.0.0.1:0"));
    let script = with_sockets(&format!(
        r#"
import ctypes, struct
s, peers = socket(AF_INET, SOCK_DGRAM), [("127.0.0.1", {}), ("127.0.0.1", {})]
for peer in peers: attempt(s.sendto, b"a", peer)
for peer in peers: attempt(s.sendmsg, [b"b"], [], 0, peer)
kept = []
def at(data):
    kept.append(ctypes.create_string_buffer(data))
    return ctypes.addressof(kept[-1])
name = lambda peer: struct.pack("=H", AF_INET) + struct.pack("!H4s8x", peer[1], inet_aton(peer[0]))
header = lambda peer: struct.pack("PIPNPNi4xI4x", at(name(peer)), 16, at(struct.pack("PN", at(b"c"), 1)), 1, 0, 0, 0, 0)
print(ctypes.CDLL(None).sendmmsg(s.fileno(), ctypes.c_void_p(at(b"".join(map(header, peers)))), 2, 0))
"#,
        open.port, closed.port
    ));
    let run = fence.sh_with(&["--allow-connect", &open.target], &script);
    run.assert_words("ok EPERM ok EPERM 1");
    let refused = run.find(blocked("default-connect", &closed.target));
    assert_eq!(refused.iter().map(|event| event.count).sum::<u64>(), 3, "{run:?}");
    run.assert_no_event(json!({"target": open.target, "verdict": "violation"}));
    assert_eq!([open.received(), closed.received()], ["abc", ""]);
    fence.unfenced(&script).assert_words("ok ok ok ok 2");
}

#[test]
fn sockets_that_would_go_round_the_rules_are_refused() {
    let fence = Fence::start();
    // The setting belongs to this test's own network namespace.
    fence.unfenced("echo 0 65535 > /proc/sys/net/ipv4/ping_group_range").assert_status(0);
    let script = with_sockets(
        "for kind in SOCK_DGRAM, SOCK_RAW: attempt(socket, AF_INET, kind, IPPROTO_ICMP)",
    );
    fence.unfenced(&script).assert_words("ok ok");
    fence
        .sh(&script)
        .assert_words("EPERM EPERM")
        .assert_event(json!({"rule": "raw-sockets", "outcome": "blocked"}));
}

#[test]
fn listening_without_a_bind_opens_no_port() {
    let fence = Fence::start();
    let script = with_sockets("s = socket(); s.listen(); print(s.getsockname()[1])");
    fence.unfenced(&script).assert_status(0);
    let run = fence.sh(&script);
    run.assert_stdout("").assert_violations(&[json!({"kind": "listen", "rule": "default-listen"})]);
}

#[test]
fn a_socket_given_as_input_is_not_the_sessions_to_use() {
    let fence = Fence::start();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let input = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    listener.accept().unwrap().0.write_all(b"typed").unwrap();
    let script = with_sockets("print(sys.stdin.read()); attempt(lambda: socket(fileno=0))");
    let run = fence.run_by(&[], &["sh", "-c", &script], |command| {
        let output = command.stdin(OwnedFd::from(input)).output().unwrap();
        Run { stdout: String::from_utf8(output.stdout).unwrap(), ..Run::default() }
    });
    run.assert_words("typed ENOTSOCK");
}

fn greet(mock: &Mock) -> String {
    let name = mock.target.trim_start_matches("unix:").replace('@', "\\0");
    with_sockets(&format!(
        "s = socket(AF_UNIX); s.connect('{name}'); s.send(b'hi'); print(s.recv(9).decode())"
    ))
}

#[test]
fn the_hosts_sockets_are_closed_unless_allowed() {
    let fence = Fence::start();
    let in_tmp = tempfile::tempdir_in("/tmp").unwrap();
    let names = [
        format!("{}/service.sock", fence.outside),
        fence.path("service.sock"),
        format!("{}/service.sock", in_tmp.path().display()),
        "@service".to_owned(),
    ];
    for name in names {
        let mock = Mock::unix(&name);
        let run = fence.sh(&greet(&mock));
        // The session's /tmp is its own, so there it only misses.
        let refused = json!({"rule": "default-connect", "target": mock.target});
        let expected = Vec::from_iter((!name.starts_with("/tmp/")).then_some(refused));
        run.assert_stdout("").assert_violations(&expected);
        assert_eq!(mock.received(), "");
        assert!(name.starts_with('@') || mock.hits() == 0);
        fence
            .sh_with(&["--allow-connect", &mock.target], &greet(&mock))
            .assert_clean()
            .assert_words("hello");
    }
}

#[test]
fn a_socket_that_the_host_opens_later_is_closed_too() {
    let fence = Fence::start();
    let session = fence.session(&[]);
    let mock = Mock::unix(&format!("{}/late.sock", fence.outside));
    let run = fence.exec(&session, &greet(&mock));
    run.assert_stdout("")
        .assert_violations(&[json!({"rule": "default-connect", "target": mock.target})]);
    // Before ABI 9 Landlock cannot refuse a socket's path, so the tripwire kills.
    let is_refused = fence_sandbox::confine::check_kernel().unwrap() >= 9 || fence.has_lsm();
    let outcome = if is_refused { "blocked" } else { "killed" };
    run.assert_event(json!({"target": mock.target, "outcome": outcome}));
    assert_eq!(mock.received(), "");
}
