//! Bodies that do not come in one piece.

use crate::common::Talker;
use crate::stage::{SECRET, Stage};
use crate::support::{venv_tool, wait_until};
use serde_json::json;

#[test]
fn a_server_sent_event_arrives_before_the_next_is_sent() {
    let stage = Stage::start();
    let id = stage.session(&[SECRET]);
    for version in ["--http1.1", "--http2"] {
        let curl = ["exec", &id, "--", "curl", "-sSN", version, "https://api.test/events"];
        let mut client = Talker::spawn(&mut stage.fence.ctl(&curl));
        assert_eq!([client.hear(), client.hear()], ["data: first", ""]);
        stage.server.release();
        assert_eq!(client.hear(), "data: second");
    }
}

#[test]
fn large_bodies_go_both_ways_and_are_not_kept() {
    let stage = Stage::start();
    let id = stage.session(&[SECRET]);
    for version in ["--http1.1", "--http2"] {
        let curl = format!("curl -sS {version} https://api.test");
        let run = stage.fence.exec(&id, &format!("{curl}/mebibytes/48 | {curl}/count -T -"));
        run.assert_stdout(&(48 << 20).to_string());
    }
    let status = stage.fence.read(&format!("/proc/{}/status", stage.gateway_of(&id)));
    let kibibytes = |name| {
        let value = status.split(name).nth(1).unwrap().split_whitespace().next().unwrap();
        value.parse::<i64>().unwrap()
    };
    // How much of the program's own file is mapped depends on the page cache.
    assert!(kibibytes("VmHWM:") - kibibytes("RssFile:") < 32 << 10, "{status}");
}

#[test]
fn a_websocket_gets_the_key_and_cannot_hand_it_back() {
    let stage = Stage::start();
    let code = "import os; from websockets.sync.client import connect
with connect('wss://api.test/socket', additional_headers={'Authorization': os.environ['API_KEY']}) as link:
    link.send('hello '); print(link.recv())";
    let run = stage.sh(&[SECRET], &format!("{} -B -c \"{code}\"", venv_tool("python")));
    run.assert_status(0).assert_stdout_has("hello sk-fence_placeholder_");
    run.assert_event(json!({"target": "GET https://api.test/socket", "status": 101}));
    assert!(stage.server.take()[0].text().contains(crate::stage::KEY));
}

#[test]
fn a_stream_ends_once_its_request_is_revoked() {
    let stage = Stage::start();
    let id = stage.session(&["--allow-http=api.test"]);
    let script = "curl -sN https://api.test/events; echo status $?";
    let mut client = Talker::spawn(&mut stage.fence.ctl(&["exec", &id, "--", "sh", "-c", script]));
    assert_eq!([client.hear(), client.hear()], ["data: first", ""]);
    stage.fence.fencectl(&["revoke", &id, "--http=api.test/events"]).assert_status(0);
    stage.server.release();
    assert_eq!(client.hear(), "status 92");
}

#[test]
fn an_upload_ends_once_its_request_is_revoked() {
    let stage = Stage::start();
    for version in ["--http1.1", "--http2"] {
        let id = stage.session(&["--allow-http=api.test"]);
        let script = format!(
            "curl -s {version} -o /dev/null -T . https://api.test/count 2>/dev/null; echo ended"
        );
        let mut client =
            Talker::spawn(&mut stage.fence.ctl(&["exec", &id, "--", "sh", "-c", &script]));
        client.say("before");
        wait_until("the upload starts", || stage.server.uploaded() == "before\n".len());
        stage.fence.fencectl(&["revoke", &id, "--http=api.test/count"]).assert_status(0);
        client.say("after");
        assert_eq!(client.hear(), "ended");
        assert_eq!(stage.server.take_uploaded(), "before\n".len());
        let events = stage.fence.fencectl(&["events", &id, "--violations"]);
        events.assert_stdout_has("PUT https://api.test/count");
    }
}

#[test]
fn a_request_that_waits_for_its_turn_is_judged_when_that_comes() {
    let stage = Stage::start();
    let id = stage.session(&["--allow-http=http://api.test"]);
    let code = "import socket
def ask(path):
    link = socket.create_connection(('api.test', 80))
    link.sendall(b'GET /%s HTTP/1.1\\r\\nHost: api.test\\r\\n\\r\\n' % path)
    return link
links = [ask(b'events') for _ in range(256)]
assert all(link.recv(12) for link in links)
late = ask(b'late')
# A refusal needs no turn, and shows that the gateway has read what came before it.
print(ask(b'a/../b').recv(12).decode(), flush=True)
input()
links.pop().close()
print(late.recv(12).decode(), flush=True)";
    let mut client =
        Talker::spawn(&mut stage.fence.ctl(&["exec", &id, "--", "python3", "-c", code]));
    assert_eq!(client.hear(), "HTTP/1.1 403");
    stage.fence.fencectl(&["revoke", &id, "--http=http://api.test/late"]).assert_status(0);
    client.say("go on");
    assert_eq!(client.hear(), "HTTP/1.1 403");
    assert_eq!(stage.server.take_lines(), ["GET /events"; 256]);
}
