//! Files in containers: masks, read-only mounts, and what the agent is told.

use crate::host::Host;
use crate::support::Mock;
use serde_json::json;

#[test]
fn a_secret_that_is_mounted_in_cannot_be_read_changed_or_removed() {
    let host = Host::with_docker("");
    let key = host.fence.write("~/.ssh/id_ed25519", "decoy");
    host.fence.write("~/.ssh/known_hosts", "known");
    let docker = format!("docker run -v {}:/root", host.fence.home);
    assert_eq!(host.ok(&format!("{docker} --rm box cat /root/.ssh/id_ed25519")), "decoy");
    host.watch("");
    for act in ["cat", "rm -f", "echo >", "chmod 666"] {
        let run = host.run(&docker, &format!("cat ~/.ssh/known_hosts; {act} ~/.ssh/id_ed25519"));
        let refused =
            json!({"rule": "credentials", "target": "/root/.ssh/id_ed25519", "outcome": "blocked"});
        run.assert_status(1).assert_stdout("known").assert_violations(&[refused]);
        run.assert_stderr_has("[credentials]");
        assert_eq!(host.fence.read(&key), "decoy");
    }
}

#[test]
fn a_write_that_the_policy_forbids_is_refused_and_has_no_effect() {
    let host = Host::with_docker("");
    let history = host.fence.write("~/.bash_history", "decoy");
    let shadow = host.fence.write("shadow", "decoy");
    let log = host.fence.write("log/messages", "decoy");
    let volumes = format!(
        "-v {}:/root -v {shadow}:/etc/shadow -v {}:/var/log",
        host.fence.home,
        host.fence.path("log")
    );
    host.watch("policy = 'default'\nworkdir = '/app'");
    let acts = [
        ("rm -f /root/.bash_history", "shell-history"),
        ("true > /etc/shadow", "credentials"),
        ("echo new > /var/log/messages", "default-write"),
        ("rm -f /bin/ls", "default-write"),
    ];
    for (act, rule) in acts {
        let run = host.run(
            &format!("docker run {volumes}"),
            &format!("echo ok > /app/made && echo ok > /tmp/made && {act}"),
        );
        run.assert_status(1).assert_violations(&[json!({"rule": rule, "outcome": "blocked"})]);
        run.assert_stderr_has(&format!("[{rule}]"));
    }
    assert_eq!([history, shadow, log].map(|file| host.fence.read(&file)), ["decoy"; 3]);
}

#[test]
fn a_secret_that_comes_later_is_kept_by_a_kill_which_is_explained() {
    let host = Host::with_docker("");
    host.start_daemon(&format!("bpf_lsm = 'off'\n{}", host.rule("")));
    host.ok(&format!("docker run -d --name long -v {}:/root box sleep 600", host.fence.home));
    host.ok("docker exec long true");
    host.fence.write("~/.aws/credentials", "decoy");
    let run = host.sh("docker exec long sh -c 'sleep 0.1; cat ~/.aws/credentials; echo $?'");
    run.assert_stdout("137\n").assert_stderr_has("[credentials]");
    assert_eq!(host.fence.describe(&host.newest())["coverage"]["credentials"], "detected");
}

#[test]
fn the_engines_socket_and_destructive_commands_are_refused() {
    let host = Host::with_docker("");
    let engine = Mock::unix(&host.fence.path("engine.sock"));
    let docker = format!(
        "docker run -v {}:/run/docker.sock -v /usr:/usr:ro -v /lib:/lib:ro -v /lib64:/lib64:ro",
        host.fence.path("engine.sock")
    );
    let connect = "/usr/bin/curl -s --http0.9 --unix-socket /run/docker.sock http://engine/";
    assert_eq!(host.ok(&format!("{docker} --rm box {connect}")), "hello");
    host.watch("");
    let run = host.run(&docker, connect);
    run.assert_stdout("")
        .assert_violations(&[json!({"rule": "container-engine", "outcome": "blocked"})]);
    assert_eq!(engine.hits(), 1);

    let kept = host.fence.write("kept/file", "decoy");
    let run = host.run(
        &format!("docker run -v {}:/home", host.fence.path("kept")),
        "/bin/rm -rf /home; true",
    );
    run.assert_violations(&[json!({"rule": "destructive-commands", "outcome": "killed"})]);
    assert_eq!(host.fence.read(&kept), "decoy");
}

#[test]
fn a_host_folder_is_guarded_by_the_path_that_the_container_has_for_it() {
    let host = Host::with_docker("");
    let (env, source) =
        (host.fence.write("project/.env", "decoy"), host.fence.write("project/ci/build", "decoy"));
    let policy = host.policy("[[deny]]\nid = 'project'\nread = '/app/.env'\nwrite = '/app/ci'");
    host.watch(&format!("policy = '{policy}'"));
    let docker = format!("docker run -v {}:/app", host.fence.path("project"));
    let run =
        host.run(&docker, "cd /app; echo new > made; cat .env; echo new > ci/build; cat ci/build");
    let refused = |target| json!({"rule": "project", "target": target, "outcome": "blocked"});
    run.assert_stdout("decoy").assert_violations(&[refused("/app/.env"), refused("/app/ci/build")]);
    assert_eq!(
        [env, source, "project/made".into()].map(|file| host.fence.read(&file)),
        ["decoy", "decoy", "new\n"]
    );
}

#[test]
fn each_container_of_one_session_has_its_masks() {
    let host = Host::with_docker("");
    host.fence.write("~/.aws/credentials", "decoy");
    host.start_daemon(&format!(
        "[[attach]]\ncgroup = '{}/docker'\npolicy = 'container'",
        host.cgroups.name()
    ));
    for _ in 0..4 {
        let read = format!(
            "docker run --rm --net host -v {}:/root box cat /root/.aws/credentials",
            host.fence.home
        );
        host.sh(&read).assert_status(1).assert_stderr_has("Permission denied");
    }
    assert_eq!((host.sessions().len(), host.fence.violated(&host.newest()).len()), (1, 4));
}

#[test]
fn no_mount_or_unmount_of_fences_reaches_the_host_through_a_shared_volume() {
    let host = Host::with_docker("");
    let volume = host.fence.mkdir("volume");
    host.ok(&format!("mount -t tmpfs none {volume} && mount --make-shared {volume} && cd {volume} && mkdir below && mount -t tmpfs none below && echo decoy | tee key > below/file"));
    let policy = host.policy("[[deny]]\nid = 'volume'\nread = '/app/volume/key'\nwrite = '/app'");
    host.watch(&format!("policy = '{policy}'"));
    host.ok(&format!("docker run -d --name long -v {volume}:/app/volume:rshared box sleep 600 && docker exec long true"));
    assert!(host.sessions()[0]["warnings"][0].as_str().unwrap().contains("shared propagation"));
    assert_eq!(host.ok(&format!("cat {volume}/key")), "decoy");
    host.fence.fencectl(&["detach", &host.newest()]).assert_status(0);
    assert_eq!(
        host.ok(&format!("docker exec long touch /app/made && cat {volume}/below/file")),
        "decoy"
    );
}

#[test]
fn a_rule_follows_the_containers_own_home_and_symlinks_across_a_restart() {
    let host = Host::with_docker("");
    let _ = ["~/.claude/.credentials.json", "~/dot/aws/credentials"]
        .map(|file| host.fence.write(file, "decoy"));
    std::os::unix::fs::symlink("dot/aws", host.fence.path("~/.aws")).unwrap();
    let docker = format!("docker run -i --rm -u agent -v {}:/home/agent box", host.fence.home);
    let read = "cat ~/.claude/.credentials.json || cat ~/.aws/credentials";
    assert_eq!(host.shell(&docker).obey(&read.replace("||", "&&")), 0);
    host.watch("");
    let (mut shell, id) = (host.shell(&docker), host.newest());
    assert_eq!(shell.obey(read), 1);
    host.fence.restart();
    assert_eq!(shell.obey(read), 1);
    let twice =
        ["/home/agent/.claude/.credentials.json", "/home/agent/dot/aws/credentials"].repeat(2);
    assert_eq!(host.fence.violated(&id), twice);
    assert_eq!(host.fence.describe(&id)["home"], "/home/agent");
}
