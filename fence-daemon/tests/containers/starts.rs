//! A runtime's set-up is neither stopped nor recorded, and nothing of the agent's can pass for it.

use crate::host::Host;
use crate::support::{Run, container_tools};
use serde_json::json;

fn commands(host: &Host, id: &str) -> Vec<String> {
    let all = host.fence.record(&format!("session={id}&kind=command"));
    all.into_iter().filter(|it| it.op == "start").map(|it| it.target).collect()
}

/// A policy that allows few writes shows any of the runtime's that is taken for the agent's.
fn starts_and_execs(host: &Host, engine: &str, count: usize) {
    host.watch("policy = 'default'\nmode = 'kill'");
    let each = |line: &str| host.ok(&format!("for n in $(seq {count}); do {line} || exit; done"));
    let numbers: Vec<_> = (1..=count).map(|number| number.to_string()).collect();
    assert_eq!(each(&format!("{engine} run --rm --net none box echo $n")), numbers.join("\n"));
    host.ok(&format!("{engine} run -d --net none --name long box sleep 600"));
    assert_eq!(each(&format!("{engine} exec long sh -c \"echo $n\"")), numbers.join("\n"));
    let expected =
        ["sleep 600".into()].into_iter().chain(numbers.iter().map(|it| format!("echo {it}")));
    assert_eq!(commands(host, &host.newest()), expected.collect::<Vec<_>>());
    host.ok(&format!(
        "{engine} restart -t 0 long && {engine} exec -t -u agent long id && {engine} kill long"
    ));
    assert_eq!(host.assert_all_clean(), count + 2);
}

#[test]
fn docker_starts_and_enters_containers() {
    starts_and_execs(&Host::with_docker(""), "docker", crate::common::sized(25, 100));
}

#[test]
fn podman_starts_and_enters_containers_with_crun() {
    starts_and_execs(&Host::with_podman(), "podman --runtime crun", 5);
}

#[test]
fn podman_starts_and_enters_containers_with_runc() {
    starts_and_execs(&Host::with_podman(), "podman --runtime runc", 5);
}

#[test]
fn a_hundred_starts_and_a_hundred_execs_are_clean_with_each_runtime() {
    let host = Host::new();
    host.watch("policy = 'default'\nmode = 'kill'");
    let short = host.bundle("short", &["echo", "ran"], |_| {});
    let long = host.bundle("long", &["sleep", "600"], |_| {});
    for runtime in ["runc", "crun"] {
        let hundred =
            |line: String| host.ok(&format!("for n in $(seq 100); do {line} || exit; done"));
        assert_eq!(hundred(format!("{runtime} run -b {short} short")), ["ran"; 100].join("\n"));
        host.ok(&format!("{runtime} run -d -b {long} long < /dev/null > /dev/null 2>&1"));
        assert_eq!(hundred(format!("{runtime} exec long echo ran")), ["ran"; 100].join("\n"));
        assert_eq!(commands(&host, &host.newest()).len(), 101);
        host.ok(&format!("{runtime} delete --force long"));
    }
    assert_eq!(host.assert_all_clean(), 202);
}

#[test]
fn hooks_a_terminal_an_init_and_a_user_namespace_are_the_runtimes_too() {
    let host = Host::with_docker("");
    host.watch("policy = 'default'\nmode = 'kill'");
    for options in ["--init", "-t", "--read-only --tmpfs /app", "--net host --pid host -u agent"] {
        host.run(&format!("docker run {options}"), "echo ran")
            .assert_clean()
            .assert_stdout_has("ran");
    }
    let mark = host.fence.path("marks");
    // crun fails if a hook has exited before the state is written to it.
    let script = format!("cat > /dev/null; echo >> {mark}");
    let hook = json!([{"path": "/bin/sh", "args": ["sh", "-c", script]}]);
    let hooked = host.bundle("hooked", &["true"], |config| {
        config["hooks"] =
            json!({"createRuntime": hook, "createContainer": hook, "poststart": hook});
    });
    let mapped = host.bundle("mapped", &["true"], |config| {
        let linux = &mut config["linux"];
        linux["namespaces"].as_array_mut().unwrap().push(json!({"type": "user"}));
        let ids = json!([{"containerID": 0, "hostID": 100_000, "size": 65536}]);
        (linux["uidMappings"], linux["gidMappings"]) = (ids.clone(), ids);
    });
    for runtime in ["runc", "crun"] {
        host.ok(&format!("{runtime} run -b {hooked} hooked && {runtime} run -b {mapped} mapped"));
    }
    assert_eq!((host.fence.read(&mark).len(), host.assert_all_clean()), (6, 8));
}

#[test]
fn a_payload_that_looks_like_a_runtime_is_the_agents() {
    let host = Host::with_docker("");
    host.watch("");
    // It has a runtime's names and arguments, and starts itself anew through /proc.
    let program = host
        .fence
        .write("runc", "#!/bin/sh\nexec -a sh /proc/self/exe -c 'cat /root/.aws/key' init\n");
    let key = host.fence.write("aws/key", "decoy");
    let volumes = format!("-v {program}:/usr/sbin/runc -v {key}:/root/.aws/key");
    let reads = json!({"rule": "credentials", "target": "/root/.aws/key"});
    let run = host.run(&format!("docker run {volumes}"), "exec /usr/sbin/runc init");
    run.assert_stdout("").assert_violations(std::slice::from_ref(&reads));

    host.ok(&format!("docker run -d --name long {volumes} box sleep 600"));
    let run = host.sh("docker exec long /usr/sbin/runc init");
    let run = Run { events: host.fence.events(&host.newest()), ..run };
    run.assert_stdout("").assert_violations(&[reads]);
}

#[test]
fn a_shells_lines_are_commands_with_busybox_and_ksh() {
    let host = Host::with_docker("");
    host.watch("");
    host.ok("docker run -d --name long box sleep 600");
    let mut shell = crate::common::Talker::spawn(&mut host.command("exec docker exec -i long ash"));
    for (line, answer) in [("echo one", "one"), ("ls -d /app", "/app")] {
        shell.say(line);
        assert_eq!(shell.hear(), answer);
    }
    host.ok(
        "docker exec long busybox sh -c 'echo two' && docker exec long grep -c root /etc/passwd",
    );
    let expected =
        ["sleep 600", "ash", "echo one", "ls -d /app", "echo two", "grep -c root /etc/passwd"];
    assert_eq!(commands(&host, &host.newest()), expected);

    let ksh = format!("{}/root/usr/bin/ksh93", container_tools());
    let copy = host.fence.path("ksh93");
    std::fs::copy(ksh, &copy).unwrap();
    let run = host.fence.run(&[], &["perl", "-e", &format!("system '{copy}', '-c', 'echo three'")]);
    run.assert_clean()
        .assert_event(json!({"kind": "command", "op": "start", "target": "echo three"}));
}
