//! Requests, servers and options that are wrong.

use crate::stage::{CURL, KEY, SECRET, Stage};
use crate::support::finish;
use serde_json::json;

/// Sends each argument as it is, and prints the status of the answer.
const SEND: &str = r#"
import socket, ssl, sys
context = ssl.create_default_context()
for head in sys.argv[1:]:
    link = context.wrap_socket(socket.create_connection(("api.test", 443)), server_hostname="api.test")
    link.sendall(head.replace("|", "\r\n").encode() + b"\r\n\r\n" + b"0\r\n\r\n" * ("chunked" in head))
    print(link.recv(12)[9:].decode())
"#;

#[test]
fn an_ambiguous_or_oversized_request_is_refused_and_recorded() {
    let stage = Stage::start();
    let to = |line: &str, more: &str| format!("{line} HTTP/1.1|Host: api.test{more}");
    let heads = [
        (to("GET /a/../b", ""), "403"),
        (to("GET /a/%2e%2E/b", ""), "403"),
        (to("GET /a/..%2Fb", ""), "403"),
        (to("GET /a%5Cb", ""), "403"),
        (to("POST /a", "|Content-Length: 5|Transfer-Encoding: chunked"), "403"),
        (to("POST /a", "|Content-Length: 5|Content-Length: 4"), "400"),
        (to("GET /a", "|Host: api.test"), "403"),
        (to("GET https://shared.test/a", ""), "403"),
        (to("GET /a", ":8443"), "403"),
        (to("GET /a", "|X-HTTP-Method-Override: DELETE"), "403"),
        (to("CONNECT shared.test:443", ""), "403"),
        (to(&format!("GET /{}", "a".repeat(5000)), ""), "403"),
        (to("GET /a", &format!("|X: {}", "a".repeat(70_000))), "403"),
        (to("GET /a", &"|X: a".repeat(300)), "431"),
        ("\x1b[2J nonsense".into(), "400"),
    ];
    let mut argv = vec!["python3", "-c", SEND];
    argv.extend(heads.iter().map(|it| &*it.0));
    let run = stage.fence.run(&["--allow-http=api.test"], &argv);
    assert_eq!(
        Vec::from_iter(run.stdout.lines()),
        heads.each_ref().map(|it| it.1),
        "{}",
        run.stderr
    );
    assert_eq!(stage.server.take_lines(), [""; 0]);
    let refusal = json!({"kind": "http", "rule": "ambiguous-request", "outcome": "blocked"});
    run.assert_violations(&vec![refusal; heads.len()]);

    let fine =
        ["python3", "-c", SEND, &to("POST /@scope%2Fname/a..b", "|Transfer-Encoding: chunked")];
    stage.fence.run(&["--allow-http=api.test"], &fine).assert_stdout("200\n").assert_clean();
}

/// Sends one request with these headers, by HTTP/2 and unchecked. Then it waits, or ends at once in some way.
const SEND_HTTP2: &str = r#"
import socket, ssl, sys
context = ssl.create_default_context()
context.set_alpn_protocols(["h2"])
link = context.wrap_socket(socket.create_connection(("api.test", 443)), server_hostname="api.test")
def frame(kind, flags, stream, content):
    return len(content).to_bytes(3, "big") + bytes([kind, flags]) + stream.to_bytes(4, "big") + content
def text(it):
    return bytes([len(it)]) + it.encode()
head = [(":method", "POST"), (":scheme", "https"), (":authority", "api.test"), (":path", "/a")]
block = b"".join(b"\0" + text(name) + text(value) for name, value in head + eval(sys.argv[1]))
pieces = [block[at:at + 16000] for at in range(0, len(block), 16000)]
frames = [frame(9 if at else 1, (at == 0) + 4 * (at == len(pieces) - 1), 1, it) for at, it in enumerate(pieces)]
if sys.argv[2] == "cancel":
    frames = [frame(1, 5, n, block) + frame(3, 0, n, bytes([0, 0, 0, 8])) for n in range(1, 300, 2)]
if sys.argv[2] == "quit":
    frames.append(frame(7, 0, 0, bytes(8)))
try:
    link.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(4, 0, 0, b"") + b"".join(frames))
    if sys.argv[2] != "wait":
        socket.socket.shutdown(link, socket.SHUT_WR)
    stream = link.makefile("rb")
    while (head := stream.read(9)) and (sys.argv[2] != "wait" or head[3] not in (1, 3)):
        stream.read(int.from_bytes(head[:3], "big"))
except OSError:
    pass
"#;

#[test]
fn a_request_that_http2_refuses_unread_is_recorded() {
    let stage = Stage::start();
    let send = |headers: &str, then: &str| {
        stage.fence.run(&["--allow-http=api.test"], &["python3", "-c", SEND_HTTP2, headers, then])
    };
    for (headers, then) in [
        ("[('content-length', '0'), ('content-length', '4')]", "wait"),
        ("[('transfer-encoding', 'chunked')]", "wait"),
        ("[('transfer-encoding', 'chunked')]", "leave"),
        ("[(':path', '/b')]", "wait"),
        ("[('x', 'a' * 120)] * 900", "wait"),
        ("[('x', 'a' * 120)] * 9000", "wait"),
    ] {
        send(headers, then).assert_violations(&[
            json!({"rule": "ambiguous-request", "target": "CONNECT https://api.test/"}),
        ]);
    }
    assert_eq!(stage.server.take_lines(), [""; 0]);
    send("[]", "wait").assert_clean();
    assert_eq!(stage.server.take_lines(), ["POST /a"]);
    send("[]", "leave").assert_clean();
    assert!(send("[]", "cancel").assert_clean().find(json!({"kind": "http"})).len() > 100);
    send("[('transfer-encoding', 'chunked')]", "quit").assert_event(json!({"kind": "http"}));
}

#[test]
fn a_bad_upstream_certificate_is_never_accepted() {
    for (trusts, host) in [(false, "api.test"), (true, "misnamed.test")] {
        std::thread::spawn(move || {
            let stage = Stage::trusting(trusts);
            let options = [&*format!("--secret=API_KEY@{host}:443"), "--mode=audit"];
            let run = stage.sh(&options, &format!("{CURL} -k https://{host}/"));
            run.assert_stdout_has("cannot be verified").assert_stdout_has("502");
            run.assert_event(json!({"kind": "http", "status": 502, "outcome": "blocked"}));
            assert_eq!(stage.server.take().len(), 0);
        })
        .join()
        .unwrap();
    }
}

#[test]
fn a_server_that_is_down_is_no_violation() {
    let stage = Stage::start();
    let run =
        stage.sh(&["--secret=API_KEY@api.test:8443"], &format!("{CURL} https://api.test:8443/"));
    run.assert_stdout_has("cannot be reached").assert_stdout_has("502").assert_clean();
}

#[test]
fn connections_past_the_limit_are_refused_and_the_gateway_goes_on() {
    let stage = Stage::start();
    let code = "import socket
links = [socket.create_connection(('api.test', 443)) for _ in range(513)]
print(links[-1].recv(1))";
    let run = stage.sh(
        &[SECRET],
        &format!("python3 -c \"{code}\"; {CURL} --retry 5 --retry-all-errors https://api.test/"),
    );
    run.assert_stdout("b''\nok\n200\n").assert_stderr_has("512 connections");
}

#[test]
fn bad_options_and_policies_name_their_cause_and_never_the_key() {
    let stage = Stage::start();
    let policy = |text| stage.policy(text);
    let bad = [
        ("--secret=API_KEY".into(), "NAME@HOST"),
        ("--secret=UNSET@api.test:443".into(), "UNSET is not set"),
        (format!("--secret={KEY}@api.test:443"), "name"),
        ("--secret=SHORT@api.test:443".into(), "8 to 8,192 bytes"),
        ("--secret=API_KEY@10.0.0.0/8".into(), "one address"),
        ("--secret=API_KEY@api.test/v1".into(), "no path"),
        ("--allow-http=DELTE api.test".into(), "`DELTE` is no method"),
        ("--allow-http=GET".into(), "give a host"),
        ("--allow-http=GET api.test/a?b=c".into(), "no query"),
        (policy("allow.http = 'GET api.test/a/../b'"), "`..`"),
        (policy("[[secret]]\nenv = 'API_KEY'"), "hosts"),
        (policy("[[secret]]\nenv = 'API_KEY'\nhosts = 'a.test'\nheaders = 'host'"), "host"),
    ];
    for (option, cause) in bad {
        let mut run = stage.fence.ctl(&["run", &option, "--", "touch", "ran"]);
        let run = finish(run.env("API_KEY", KEY).env("SHORT", "abc"));
        crate::stage::assert_lacks_key(run.assert_stderr_has(cause));
        assert!(run.status != 0 && !stage.fence.exists("ran"), "{option}");
    }
    let id = stage.session(&[SECRET]);
    let call =
        finish(stage.fence.ctl(&["exec", "--env=API_KEY", &id, "--", "env"]).env("API_KEY", KEY));
    crate::stage::assert_lacks_key(call.assert_stderr_has("API_KEY"));
    assert_ne!(call.status, 0);
}

#[test]
fn an_attached_session_refuses_a_policy_that_needs_a_gateway() {
    let (stage, cgroup) = (Stage::start(), crate::support::Cgroup::new());
    let policy = stage.policy("[[deny]]\nid = 'no-push'\nhttp = 'POST api.test'");
    let run = stage.fence.fencectl(&["attach", "--cgroup", &cgroup.child("agent"), &policy]);
    assert_ne!(run.assert_stderr_has("gateway").status, 0);
}
