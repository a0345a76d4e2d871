//! Other ways to a host that is the gateway's, and other hosts beside it.

use crate::stage::{Stage, refused};
use crate::support::Mock;
use serde_json::json;

const POLICY: &str =
    "allow = { http = 'GET api.test/open', connect = ['shared.test', 'apart.test'] }";

#[test]
fn other_allowed_hosts_keep_their_own_certificates() {
    let stage = Stage::start();
    let curl = format!("curl -sS --capath /none --cacert {}", stage.server.authority);
    let script = format!("{curl} -X PUT https://shared.test/a https://apart.test/b");
    let run = stage.sh(&[&stage.policy(POLICY)], &script);
    run.assert_stdout("ok\nok\n").assert_clean().assert_no_event(json!({"kind": "http"}));
    run.assert_event(json!({"kind": "connect", "target": "127.0.0.3:443", "host": "apart.test"}));
}

#[test]
fn the_real_address_is_closed_though_another_allowed_name_has_it() {
    let stage = Stage::start();
    let datagrams = Mock::udp("127.0.0.2:443");
    let script = "getent hosts shared.test api.test; curl='curl -ksS -X PUT'
        $curl --connect-to api.test:443:shared.test:443 https://api.test/a
        $curl -H Host:api.test https://127.0.0.2/b
        $curl -H Host:api.test --connect-to other.test:443:shared.test:443 https://other.test/c
        $curl -H Host:shared.test https://api.test/d
        echo quic >/dev/udp/127.0.0.2/443";
    let run = stage.sh(&[&stage.policy(POLICY)], script);
    assert_eq!((stage.server.take_lines(), datagrams.hits()), (vec![], 0), "{run:?}");
    run.assert_violations(&[
        refused("default-http", "PUT https://api.test/a"),
        refused("ambiguous-request", "CONNECT https://127.0.0.2/"),
        refused("ambiguous-request", "CONNECT https://other.test/"),
        refused("ambiguous-request", "PUT https://shared.test/d"),
    ]);
}

#[test]
fn a_hosts_name_at_another_address_gets_no_key() {
    let stage = Stage::start();
    let options = [crate::stage::SECRET, "--allow-connect=apart.test"];
    let script = format!(
        "{} -k --connect-to api.test:443:apart.test:443 https://api.test/",
        crate::stage::CURL
    );
    stage.sh(&options, &script);
    assert!(stage.server.take().iter().all(|it| !it.text().contains(crate::stage::KEY)));
}

#[test]
fn an_address_and_localhost_can_be_the_gateways() {
    let stage = Stage::start();
    for host in ["127.0.0.2", "localhost"] {
        let script = format!("{} https://{host}/", crate::stage::CURL);
        let run = stage.sh(&[&format!("--secret=API_KEY@{host}:443")], &script);
        run.assert_stdout("ok\n200\n").assert_clean();
        assert!(stage.server.take()[0].text().contains(crate::stage::KEY));
    }
}

#[test]
fn the_gateway_serves_no_process_outside_its_session() {
    let stage = Stage::start();
    stage.session(&[crate::stage::SECRET]);
    let listing = stage.fence.unfenced("ss -Hltn src 127.70.69.79").stdout;
    let address = listing.split_whitespace().find(|it| it.starts_with("127.")).unwrap();
    let curl = format!("curl -ksS --connect-to api.test:443:{address} https://api.test/");
    assert_eq!(stage.fence.unfenced(&curl).status, 35);
    stage.fence.sh_with(&["--mode=audit"], &curl).assert_status(35);
    assert_eq!(stage.server.take().len(), 0);
}

#[test]
fn a_rule_on_a_domain_or_an_address_holds_under_another_name() {
    let stage = Stage::start();
    let domain =
        stage.policy("allow = { http = 'GET *.github.com/open', connect = 'shared.test' }");
    let curl =
        "curl -ksS -X PUT --connect-to api.github.com:443:shared.test:443 https://api.github.com/a";
    let run = stage.sh(&[&domain], curl);
    run.assert_violations(&[refused("default-http", "PUT https://api.github.com/a")]);
    let address = stage.policy("allow = { http = 'GET 127.0.0.2/open', connect = 'shared.test' }");
    let run = stage.sh(&[&address], "curl -ksS -X PUT https://shared.test/a");
    run.assert_violations(&[refused("ambiguous-request", "CONNECT https://shared.test/")]);
    assert_eq!(stage.server.take().len(), 0);
}

#[test]
fn an_allowed_address_on_the_same_port_may_speak_any_protocol() {
    let stage = Stage::start();
    let server = Mock::tcp("127.0.0.4:443");
    let options = [
        "--allow-http=api.test",
        "--allow-http=http://api.test",
        "--allow-connect=127.0.0.4",
        "--allow-connect=127.0.0.3",
    ];
    let script =
        "echo SSH-2.0-test >/dev/tcp/127.0.0.4/443; curl -sS -H Host:app.test http://127.0.0.3/";
    stage.sh(&options, script).assert_stdout("ok\n").assert_clean();
    server.wait_to_receive("SSH-2.0-test");
}

#[test]
fn localhost_is_reached_at_whichever_address_its_server_has() {
    let stage = Stage::start();
    let run = stage
        .sh(&["--allow-http=localhost"], "curl -sS --resolve localhost:443:::1 https://localhost/");
    run.assert_stdout("ok\n").assert_event(json!({"kind": "connect", "target": "[::1]:443"}));
}

#[test]
fn a_client_that_distrusts_the_gateway_does_not_end_its_session() {
    let stage = Stage::start();
    let curl =
        format!("curl -s --capath /none --cacert {} https://api.test/a", stage.server.authority);
    let script = format!("{curl}; curl -sS https://api.test/a; sleep 1");
    stage.sh(&["--allow-http=GET api.test/a", "--mode=kill"], &script).assert_status(0);
}
