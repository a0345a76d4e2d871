//! Changes that cannot be made.

use crate::stage::{Stage, get};
use crate::support::{Fence, Mock, binary, finish};
use serde_json::json;

#[test]
fn what_a_deny_rule_covers_is_refused_whole_and_so_is_the_same_option() {
    let mut stage = Stage::start(&[]);
    let server = Mock::http("127.0.0.2:0");
    let covered = [
        ("read", "~/.aws/credentials", "credentials"),
        ("write", "~/.bash_history", "shell-history"),
        ("connect", "169.254.169.254:80", "cloud-metadata"),
        ("read", &stage.fence.state, "built-in"),
    ];
    for (kind, entry, rule) in covered {
        let run = stage.ask("allow", &["--connect", &server.target, &format!("--{kind}"), entry]);
        run.assert_status(2).assert_stderr_has(rule);
        let run = stage.fence.sh_with(&[&format!("--allow-{kind}"), entry], "true");
        run.assert_status(125).assert_stderr_has(rule);
    }
    assert!(!stage.can(&get(&server.target)));
    assert_eq!(stage.change("grants", &[]), json!([]));
}

#[test]
fn what_the_session_cannot_hold_is_refused_and_leaves_the_old_policy() {
    let mut stage = Stage::start(&["--ephemeral"]);
    let server = Mock::http("127.0.0.2:0");
    let run = stage.ask("allow", &["--connect", &server.target, "--write", &stage.fence.outside]);
    run.assert_status(2).assert_stderr_has("cannot hold this: an ephemeral session");
    assert!(!stage.can(&get(&server.target)));
    assert!(!stage.new_call_can(&format!("touch {}/a", stage.fence.outside)));
    assert_eq!(stage.change("allow", &["--connect", &server.target])["grant"], 1);
    assert!(stage.can(&get(&server.target)));
}

#[test]
fn bad_requests_name_their_cause() {
    let stage = Stage::start(&[]);
    let route = format!("/v1/sessions/{}/grants", stage.id);
    let bad = [
        (json!({}), "nothing to change"),
        (json!({"connect": "a b"}), "a b"),
        (json!({"connect": "a.test", "for": "soon"}), "`soon` is not a time"),
        (json!({"network": true}), "goes with `revoke`"),
        (
            json!({"connect": Vec::from_iter((1..2000).map(|it| format!("a.test:{it}")))}),
            "1024 entries",
        ),
    ];
    for (body, cause) in bad {
        stage.fence.post(&route, body).assert_problem(400, cause);
    }
    stage.fence.post(&route, json!({"conect": "a.test"})).assert_problem(422, "conect");
    stage.fence.http("DELETE", &format!("{route}/1"), "").assert_problem(404, "no grant 1");
    stage.ask("stop", &[]).assert_status(0);
    stage.fence.post(&route, json!({"connect": "a.test"})).assert_problem(409, "has ended");
}

#[test]
fn a_link_that_the_agent_made_is_not_followed() {
    let mut stage = Stage::start(&[]);
    assert!(stage.can(&format!("ln -s {} build", stage.fence.outside)));
    stage.ask("allow", &["--write", "build"]).assert_status(2).assert_stderr_has("is a link");
    let socket = format!("unix:{}/db.sock", stage.fence.path("build"));
    stage.ask("allow", &["--connect", &socket]).assert_status(2).assert_stderr_has("is a link");
    stage.fence.sh_with(&["--allow-connect", &socket], "true").assert_stderr_has("is a link");
}

#[test]
fn neither_the_agent_nor_another_user_can_make_a_change() {
    let fence = Fence::with_config("socket_group = 'nogroup'");
    let id = fence.session(&["--allow-connect=unix:*"]);
    std::fs::copy(binary("fencectl"), fence.path("fencectl")).unwrap();
    let ask = format!("./fencectl --socket {} allow {id} --connect a.test", fence.socket);
    fence.exec(&id, &ask).assert_status(2);
    let other = finish(&mut fence.ctl_as_nobody(&["allow", &id, "--connect", "a.test"]));
    other.assert_status(2).assert_stderr_has("no session");
    assert_eq!(fence.fencectl(&["grants", &id, "--json"]).json(), json!([]));
    fence.unfenced(&ask).assert_status(0);
}
