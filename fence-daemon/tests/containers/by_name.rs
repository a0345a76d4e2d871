//! `fencectl attach --container`.

use crate::host::Host;
use crate::support::{Mock, wait_until};
use serde_json::json;

fn attach(host: &Host, options: &[&str]) -> String {
    let run = host.fence.fencectl(&[&["attach", "--container", "long"], options].concat());
    run.assert_status(0).stdout.trim().to_owned()
}

fn is_followed_across_restarts(host: &Host, engine: &str) {
    host.fence.write("~/.aws/credentials", "decoy");
    host.ok(&format!("{engine} run -d --name long -v {}:/root box sleep 600", host.fence.home));
    host.start_daemon(&host.engines());
    let read = || host.sh(&format!("{engine} exec long cat /root/.aws/credentials"));
    let first = attach(host, &["--name", "agent", "--label", "team=red"]);
    read().assert_status(1).assert_stdout("");

    host.ok(&format!("{engine} restart -t 0 long"));
    assert_eq!(host.fence.wait_for_end(&first), "exited");
    read().assert_status(1).assert_stdout("");
    host.ok(&format!("{engine} stop -t 0 long"));
    host.fence.restart();
    host.ok(&format!("{engine} start long"));
    read().assert_status(1).assert_stdout("");
    for session in host.sessions() {
        assert_eq!((&session["name"], &session["policy"]), (&json!("agent"), &json!("container")));
        assert_eq!(
            (&session["labels"]["team"], &session["labels"]["container_name"]),
            (&json!("red"), &json!("long"))
        );
        assert_eq!(
            host.fence.violated(session["id"].as_str().unwrap()),
            ["/root/.aws/credentials"]
        );
    }

    host.fence.restart();
    host.fence.fencectl(&["detach", "agent"]).assert_status(0);
    read().assert_stdout("decoy");
    host.ok(&format!("{engine} restart -t 0 long"));
    read().assert_stdout("decoy");
    assert_eq!(host.sessions().len(), 3);

    attach(host, &[]);
    host.ok(&format!("{engine} kill long && {engine} rm -f long"));
    let followed = || std::fs::read_dir(format!("{}/followed", host.fence.state)).unwrap().count();
    wait_until("it to be forgotten", || followed() == 0);
}

#[test]
fn a_docker_container_is_followed_across_restarts() {
    is_followed_across_restarts(&Host::with_docker(""), "docker");
}

#[test]
fn a_podman_container_is_followed_across_restarts() {
    is_followed_across_restarts(&Host::with_podman(), "podman");
}

#[test]
fn the_work_folder_and_the_home_are_the_containers() {
    let host = Host::with_docker("");
    host.ok("docker run -d --name long -u agent -w /tmp box sleep 600");
    host.start_daemon(&host.engines());
    let session = host.fence.describe(&attach(&host, &[]));
    assert_eq!((&session["workdir"], &session["home"]), (&json!("/tmp"), &json!("/home/agent")));
    host.fence.fencectl(&["detach", session["id"].as_str().unwrap()]).assert_status(0);

    let cgroup = session["cgroup"].as_str().unwrap();
    for subject in [["--container", "long"], ["--cgroup", cgroup]] {
        let options = ["attach", "--policy", "default", "--workdir", "/app", "--name", "agent"];
        host.fence.fencectl(&[&options[..], &subject].concat()).assert_status(0);
        host.sh("docker exec -u root long sh -c 'echo > /app/made && echo > /etc/made'")
            .assert_status(1);
        assert_eq!(host.fence.violated(&host.newest()), ["/etc/made"]);
        host.fence.fencectl(&["detach", "agent"]).assert_status(0);
    }
    host.ok("docker exec -u root long touch /etc/made");
}

#[test]
fn a_server_from_before_the_attach_is_its_own_and_earlier_connections_are_a_caveat() {
    let host = Host::with_docker("");
    let (other, port) = (Mock::http("127.0.0.1:0"), crate::support::free_port());
    let mut shell = host.shell("docker run -i --rm --name long --net host box");
    assert_eq!(shell.obey(&format!("touch /app/index.html; httpd -p {port} -h /app")), 0);
    host.start_daemon(&host.engines());
    let id = attach(&host, &[]);
    assert_eq!(shell.obey(&format!("wget -qO- http://127.0.0.1:{port}")), 0);
    assert_eq!(shell.obey(&format!("wget -qO- http://{}", other.target)), 1);
    assert_eq!((host.fence.violated(&id), other.hits()), (vec![other.target.clone()], 0));
    assert!(host.fence.describe(&id)["caveats"].to_string().contains("from before the attach"));
}

#[test]
fn what_cannot_be_attached_is_refused_with_its_cause() {
    let host = Host::with_docker("");
    host.ok("docker run -d --name long box sleep 600 && docker create --name idle box true");
    host.start_daemon(&host.engines());
    let limited = host.policy("[limits]\npids = 10");
    let refusals: [(&[&str], &str); 6] = [
        (&["absent"], "no such container"),
        (&["../../info?"], "../../info?"),
        (&["idle"], "not running"),
        (&["long", "--user", "nobody"], "`user` does not apply"),
        (&["long", "--ephemeral"], "`ephemeral`"),
        (&["long", "--policy", &limited], "[limits]"),
    ];
    for (arguments, cause) in refusals {
        let run = host.fence.fencectl(&[&["attach", "--container"], arguments].concat());
        run.assert_status(125).assert_stderr_has(cause);
    }
    assert_eq!(host.sessions().len(), 0);
    attach(&host, &[]);
    host.fence.try_create(json!({"container": "long"})).assert_problem(409, "attached already");
    host.fence.stop_daemon();
    host.start_daemon(&format!("containers = ['unix:{}']", host.socket("absent")));
    host.fence.try_create(json!({"container": "long"})).assert_problem(503, "absent.sock");
}

#[test]
fn a_container_that_its_engine_thaws_is_running() {
    let host = Host::with_docker("");
    host.ok("docker run -d --name long box sleep 600 && docker pause long");
    host.start_daemon(&host.engines());
    let id = attach(&host, &[]);
    assert_eq!(host.fence.describe(&id)["state"], "frozen");
    host.ok("docker unpause long");
    wait_until("the thaw to be noticed", || host.fence.describe(&id)["state"] == "running");
}
