//! Ways to send to another peer than the one that a call seems to name.

use crate::probe::{Outcomes, blocked, python};
use crate::support::Fence;
use serde_json::json;
use std::os::unix::net::UnixDatagram;

/// Every address in these routes is loopback.
const ROUTES: &str = r#"
import socket
source_route = bytes([1, 131, 7, 4, 127, 0, 0, 2])
segments = bytes([0, 4, 4, 1, 1, 0, 0, 0]) + 2 * socket.inet_pton(socket.AF_INET6, "::1")
udp = lambda family: socket.socket(family, socket.SOCK_DGRAM)
"#;

#[test]
fn a_socket_cannot_be_given_a_route_of_its_own() {
    let fence = Fence::start();
    let script = python(&format!(
        "{ROUTES}attempt(udp(socket.AF_INET6).setsockopt, 41, socket.IPV6_RTHDR, segments)
attempt(udp(socket.AF_INET).setsockopt, 0, socket.IP_OPTIONS, source_route)
attempt(udp(socket.AF_INET).setsockopt, 0, socket.IP_OPTIONS, b'')"
    ));
    fence.unfenced(&script).assert_words("ok ok ok");
    let refused = blocked("dangerous-syscalls", "setsockopt");
    fence.sh(&script).assert_words("EPERM EPERM ok").assert_violations(&vec![refused; 2]);
}

#[test]
fn a_packet_with_options_in_its_control_data_is_dropped() {
    let fence = Fence::start();
    // Record-route, since newer kernels keep source routes for the privileged.
    let script = python(&format!(
        "{ROUTES}server = udp(socket.AF_INET); server.bind(('127.0.0.1', 0)); server.settimeout(20)
send = lambda text, *control: udp(socket.AF_INET).sendmsg([text], control, 0, server.getsockname())
attempt(send, b'routed', (0, socket.IP_RETOPTS, bytes([1, 7, 7, 4, 0, 0, 0, 0])))
send(b'plain'); print(server.recv(9).decode())"
    ));
    fence.unfenced(&script).assert_words("ok routed");
    let run = fence.sh(&script);
    run.assert_words("EPERM plain");
    run.assert_violations(&[json!({"rule": "raw-sockets", "outcome": "blocked"})]);
}

#[test]
fn each_message_of_a_batch_is_judged() {
    let fence = Fence::start();
    let hosts = format!("{}/host.sock", fence.outside);
    let server = UnixDatagram::bind(&hosts).unwrap();
    server.set_nonblocking(true).unwrap();
    let script = python(&format!(
        r#"
import ctypes, socket, struct
if os.path.exists("own"): os.unlink("own")
own = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM); own.bind("own")
names = [ctypes.create_string_buffer(struct.pack("H", 1) + name, 110) for name in (b"own", b"own", b"{hosts}")]
batch = b"".join(struct.pack("PIPNPNi4xI4x", ctypes.addressof(name), 110, 0, 0, 0, 0, 0, 0) for name in names)
print(ctypes.CDLL(None).sendmmsg(own.fileno(), ctypes.create_string_buffer(batch), 3, 0))"#
    ));
    let run = fence.sh(&script);
    run.assert_words("2").assert_violations(&[json!({"target": format!("unix:{hosts}")})]);
    let to_own = json!({"op": "sendmmsg", "target": format!("unix:{}", fence.path("own"))});
    assert_eq!(run.find(to_own).len(), 2);
    assert!(server.recv(&mut []).is_err());

    fence.unfenced(&script).assert_words("3");
    assert!(server.recv(&mut []).is_ok());
}
