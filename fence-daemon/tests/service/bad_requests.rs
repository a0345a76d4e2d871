//! Malformed, oversized and slow requests.

use crate::common::over_tcp;
use crate::support::{Fence, Response, patience};
use serde_json::json;
use std::io::{Read, Write};
use std::net::TcpStream;

/// What the daemon answers before it closes the connection.
fn answer(mut stream: impl Read) -> String {
    let mut bytes = Vec::new();
    if let Err(error) = stream.read_to_end(&mut bytes) {
        assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset, "it was kept open");
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

#[test]
fn a_bad_request_gets_a_problem_that_names_the_cause() {
    let fence = Fence::start();
    let nested = format!("{{\"labels\": {}", "[".repeat(100_000));
    for (body, status, cause) in [
        ("", 400, "JSON object"),
        ("[]", 400, "JSON object"),
        ("{\"name\": ", 400, "line 1"),
        ("{} {}", 400, "trailing"),
        ("{\"polcy\": \"strict\"}", 422, "polcy"),
        ("{\"mode\": \"off\"}", 422, "audit"),
        ("{\"labels\": {\"k\": 1}}", 422, "labels.k"),
        (&nested, 422, "labels"),
    ] {
        fence.http("POST", "/v1/sessions", body).assert_problem(status, cause);
    }
    for (path, status, cause) in [
        ("/v2/sessions", 404, "/openapi.json"),
        ("/v1/sessions/absent", 404, "absent"),
        ("/v1/sessions/%ff", 400, "UTF-8"),
        ("/v1/sessions?label=team", 400, "KEY=VALUE"),
        ("/v1/sessions?before=x", 400, "before"),
        ("/v1/events?verdct=violation", 400, "verdct"),
        ("/v1/events?kind=reed", 400, "read"),
        ("/v1/events?after=-1", 400, "after"),
        ("/v1/events?after=99999999999999999999", 400, "after"),
        ("/v1/events?limit=0", 400, "limit"),
        ("/v1/events?limit=1&limit=2", 400, "more than once"),
        ("/v1/events?session=x'%20OR%201=1--", 404, "no session"),
        ("/v1/events/stream?until=ended", 400, "session"),
    ] {
        fence.get(path).assert_problem(status, cause);
    }
    fence.http("PUT", "/v1/sessions", "").assert_problem(405, "method");
    let with = |method, path, header| {
        Response::fetch(fence.connect().unwrap(), method, path, &[header], "").unwrap()
    };
    with("POST", "/v1/sessions", "Content-Type: text/xml").assert_problem(415, "application/json");
    with("GET", "/v1/events/stream", "Last-Event-ID: x").assert_problem(400, "Last-Event-ID");
    assert_eq!(fence.get("/v1/events?after=18446744073709551615").ok()["events"], json!([]));
}

#[test]
fn oversized_and_garbled_requests_are_refused() {
    let fence = Fence::start();
    let post = "POST /v1/sessions HTTP/1.1\r\nHost: fence\r\nConnection: close\r\n";
    let megabyte = "a".repeat(1 << 20);
    let chunks = format!("100000\r\n{megabyte}\r\n").repeat(9);
    for (request, status) in [
        (format!("{post}Content-Length: 99999999999\r\n\r\n"), 413),
        (format!("{post}Transfer-Encoding: chunked\r\n\r\n{chunks}"), 413),
        (format!("{post}Transfer-Encoding: chunked\r\n\r\nnot a size\r\n"), 400),
        (format!("{post}Content-Length: -1\r\n\r\n"), 400),
        (format!("{post}Padding: {megabyte}\r\n\r\n"), 431),
        ("\x16\x03\x01\0 not HTTP\r\n\r\n".into(), 400),
    ] {
        let mut stream = fence.connect().unwrap();
        // The daemon may answer before it has read it all.
        let _ = stream.write_all(request.as_bytes());
        let answer = answer(stream);
        assert!(answer.starts_with(&format!("HTTP/1.1 {status}")), "{request:.120}: {answer}");
    }
    assert!(fence.is_ready());
}

#[test]
fn slow_requests_hold_up_nobody_and_are_dropped() {
    let (fence, address) = Fence::listening();
    let begin = |text: &str| {
        let mut stream = fence.connect().unwrap();
        stream.write_all(text.as_bytes()).unwrap();
        stream
    };
    // More than the daemon keeps of those who have shown no token.
    let strangers: Vec<_> = (0..560).map(|_| TcpStream::connect(&address).unwrap()).collect();
    let silent = begin("");
    let half_a_head = begin("GET /healthz HTTP/1.1\r\nHo");
    let half_a_body = begin("POST /v1/sessions HTTP/1.0\r\nContent-Length: 99\r\n\r\n{");

    over_tcp(&address, "/v1/sessions", &[&format!("Authorization: Bearer {}", fence.token())]).ok();
    fence.sh("true").assert_clean();

    assert!(answer(half_a_body).starts_with("HTTP/1.0 408"));
    assert!(!(answer(silent) + &answer(half_a_head)).contains(" 200 "));
    for stranger in strangers {
        stranger.set_read_timeout(Some(patience())).unwrap();
        assert!(!answer(stranger).contains(" 200 "));
    }
}
