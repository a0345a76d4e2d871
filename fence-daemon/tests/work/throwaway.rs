//! The `machine` policy: a root of the session's own, whose changes go with it.

use crate::machine::with_own_etc;
use crate::support::{Fence, Mock, User, finish};
use serde_json::json;
use std::os::unix::fs::MetadataExt;

const MACHINE: &str = "--policy=machine";

/// A mirror with one package, which adds an account and starts a server on port 80.
fn mirror(fence: &Fence) -> Mock {
    let file = |name: &str, text: &str| fence.write(&format!("{}/{name}", fence.outside), text);
    let about =
        "Package: fence-demo\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: demo\n";
    file("demo/DEBIAN/control", about);
    file("demo/srv/fence-demo/index.html", "served\n");
    file(
        "demo/DEBIAN/postinst",
        "#!/bin/sh -e\nuseradd --system fence-demo\nchown -R fence-demo /srv/fence-demo\n\
         su fence-demo -s /bin/sh -c 'touch /srv/fence-demo/own'\n\
         start-stop-daemon --start --background --pidfile /run/demo.pid --make-pidfile \
         --chdir /srv/fence-demo --startas /usr/bin/python3 -- -m http.server 80\n",
    );
    let build =
        "cd ../outside && dpkg-deb --root-owner-group -b demo demo.deb >&2 && sha256sum <demo.deb";
    let (hash, deb) =
        (fence.unfenced(build).stdout, std::fs::read(fence.path("../outside/demo.deb")).unwrap());
    let index =
        format!("{about}Filename: demo.deb\nSize: {}\nSHA256: {}\n", deb.len(), &hash[..64]);
    Mock::http_with("127.0.0.1:0", move |head, _| {
        match head.split(' ').nth(1).unwrap().rsplit('/').next() {
            Some("demo.deb") => (200, "application/octet-stream", deb.clone()),
            Some("Packages") => (200, "text/plain", index.clone().into()),
            _ => (404, "text/plain", Vec::new()),
        }
    })
}

#[test]
fn a_package_installs_and_serves_and_only_the_work_folder_is_changed() {
    crate::as_each_user(|fence| {
        let (mirror, accounts) = (mirror(fence), fence.read("/etc/passwd"));
        let script = format!(
            "set -e; sudo sh -c 'rm -rf /etc/apt/sources.list.d /etc/apt/apt.conf.d; mkdir /etc/apt/sources.list.d'
            echo 'deb [trusted=yes] http://{} ./' | sudo tee /etc/apt/sources.list >&2
            sudo apt-get update >&2; sudo -E DEBIAN_FRONTEND=noninteractive apt-get install -y fence-demo >&2
            curl -s --retry 30 --retry-delay 1 --retry-connrefused localhost >page
            stat -c %U /srv/fence-demo/own; sudo -u fence-demo whoami; sudo mkdir /fence-demo; echo x >~/.bashrc",
            mirror.target
        );
        let run = fence
            .sh_with(&[MACHINE, "--fail-on-violation", "--allow-connect", &mirror.target], &script);
        run.assert_clean().assert_stdout("fence-demo\nfence-demo\n");
        run.assert_event(json!({"kind": "write", "target": "/fence-demo", "verdict": "allow"}));
        assert_eq!([fence.read("page"), fence.read("/etc/passwd")], ["served\n", &accounts]);
        assert!(
            ["/srv/fence-demo", "/fence-demo", "/usr/bin/fence-setpriv"]
                .iter()
                .all(|it| !fence.exists(it))
        );
        fence
            .unfenced("ls -A ~; dpkg -s fence-demo 2>/dev/null")
            .assert_stdout("")
            .assert_status(1);
    });
}

#[test]
fn pip_and_npm_install_for_the_whole_machine() {
    crate::as_each_user(|fence| {
        let index = crate::packages::python_index(fence);
        fence.write("tool/package.json", r#"{"name":"fence-demo","version":"1.0.0","bin":"run"}"#);
        fence.write("tool/run", "#!/bin/sh\necho 43");
        let script = format!(
            "set -e; sudo /usr/bin/python3 -m pip install -q --break-system-packages -i http://{} dep
            /usr/bin/python3 -c 'import dep'; sudo npm install -g --silent ./$(npm pack --silent ./tool); fence-demo",
            index.target
        );
        let run = fence.sh_with(&[MACHINE, "--allow-connect", &index.target], &script);
        run.assert_clean().assert_stdout("42\n43\n");
        fence.unfenced("/usr/bin/python3 -c 'import dep' || fence-demo").assert_status(127);
    });
}

#[test]
fn nothing_privileged_lands_in_the_work_folder() {
    let fence = Fence::start_as(User::Nobody);
    let id = fence.session(&[MACHINE]);
    let script = "sudo sh -ec 'mkdir a; cp /bin/true a/setuid; chmod 6755 a/setuid; cp /bin/true a/capable; chown 7 a
        python3 -c \"import os; os.setxattr(\\\"a/capable\\\", \\\"security.capability\\\", bytes([1,0,0,2,128]+15*[0]))\"'
        stat -c %a a/setuid";
    fence.exec(&id, script).assert_stdout("6755\n");
    let about = |name| std::fs::metadata(fence.path(name)).unwrap();
    assert_eq!(about("a/setuid").mode() & 0o7777, 0o755);
    assert!(
        rustix::fs::getxattr(fence.path("a/capable"), "security.capability", &mut [0u8; 64][..])
            .is_err()
    );
    fence.fencectl(&["stop", &id]).assert_status(0);
    assert_eq!(["a", "a/setuid"].map(|name| about(name).uid()), [65534; 2]);
}

#[test]
fn secrets_addresses_and_fence_hold_against_its_root() {
    with_own_etc(|| {
        std::fs::write("/etc/shadow", "root:$6$decoy:1:::::\n").unwrap();
        let (fence, stranger) = (Fence::start_as(User::Nobody), Mock::http("127.0.0.1:0"));
        let (key, token) =
            (fence.write("~/.ssh/id_rsa", "decoy"), format!("{}/token", fence.state));
        fence.write("~/.npmrc", "_auth=decoy\nfund=false\n");
        let script = format!(
            "cat /etc/shadow; cat {key}; cat {token}; cat {home}/.npmrc; mv {home}/.ssh {home}/moved; curl -s {}
            echo 1 >/proc/sys/kernel/printk_ratelimit_burst; umount {home}/.ssh; kill -TERM 1; kill -KILL 1
            cat /proc/1/root{key} /../..{key}; mknod /disk b 8 0; sleep 0.2; grep CapEff /proc/self/status",
            stranger.target,
            home = fence.home
        );
        let run = fence.run(&[MACHINE], &["sudo", "sh", "-c", &script]);
        run.assert_stdout("root:*:1:::::\nfund=false\nCapEff:\t00000000800004fb\n");
        for rule in ["credentials", "fence-protected", "default-connect", "dangerous-syscalls"] {
            run.assert_event(json!({"rule": rule, "verdict": "violation"}));
        }
        assert_eq!(stranger.hits(), 0);
        assert!(run.violations().iter().all(|it| it.outcome.as_str() != "allowed"));
    });
}

#[test]
fn an_ephemeral_machine_can_be_diffed_and_only_its_work_folder_is_applied() {
    let fence = Fence::start();
    let options = [MACHINE, "--ephemeral", "--name=job"];
    fence.sh_with(&options, "echo a >made; echo b >/usr/fence-made").assert_clean();
    let changes = fence.fencectl(&["diff", "job", "--json"]).json()["changes"].take();
    let found = Vec::from_iter(
        changes.as_array().unwrap().iter().map(|it| json!([it["path"], it["scratch"]])),
    );
    assert_eq!(found, [json!(["/usr/fence-made", true]), json!([fence.path("made"), null])]);
    fence.fencectl(&["apply", "job"]).assert_status(0);
    assert!(fence.exists("made") && !fence.exists("/usr/fence-made"));
}

#[test]
fn an_add_ons_files_are_kept_and_audit_mode_changes_no_more() {
    let fence = Fence::start();
    fence.write("~/.claude.json", "old");
    let script = "cd; echo new >.claude.json.tmp; mv .claude.json.tmp .claude.json; echo x >.claude/a; echo x >other";
    for mode in ["--mode=enforce", "--mode=audit"] {
        fence.sh_with(&[MACHINE, "--policy=claude-code", mode], script).assert_clean();
        fence
            .unfenced("cd; cat .claude.json; find . -type f | sort")
            .assert_stdout("new\n./.claude.json\n./.claude/a\n");
    }
}

#[test]
fn only_root_may_start_one_and_only_over_a_scratch_root() {
    let fence = Fence::with_config("socket_group = 'nogroup'");
    finish(&mut fence.ctl_as_nobody(&["run", MACHINE, "--", "true"]))
        .assert_status(125)
        .assert_stderr_has("only root");
    let bare = fence.policy("sudo = true");
    fence
        .sh_with(&["--policy", &bare], "true")
        .assert_status(125)
        .assert_stderr_has("needs `scratch");
}

#[test]
fn a_mount_in_the_work_folder_is_swept_and_another_accounts_folder_is_left() {
    with_own_etc(|| {
        let fence = Fence::start_as(User::Nobody);
        let prepare = "mkdir volume data; mount -t tmpfs -o uid=65534 none volume; chown 7:7 data";
        finish(fence.command("sh").args(["-ec", prepare])).assert_status(0);
        let script = "sudo install -m 4755 /bin/true volume/setuid; sudo install -o 7 -g 7 /bin/true data/own";
        fence.sh_with(&[MACHINE], script).assert_clean();
        let found = finish(
            fence
                .command("sh")
                .args(["-c", "stat -c '%u %a' volume/setuid data/own; umount volume"]),
        );
        found.assert_stdout("65534 755\n7 755\n");
    });
}

#[test]
fn its_root_finds_no_login_in_another_home_and_a_second_policy_leaves_sudo() {
    with_own_etc(|| {
        let fence = Fence::start_as(User::Nobody);
        let homes = "mount -t tmpfs none /home; mkdir -p /home/ann/.kube; cd /home/ann
            echo decoy | tee .netrc .kube/config .npmrc; echo open >notes";
        finish(fence.command("sh").args(["-ec", homes])).assert_status(0);
        let script = "sudo grep -rh . /home";
        assert_eq!(fence.unfenced("grep -rh . /home").stdout.lines().count(), 4);
        fence
            .sh_with(&[MACHINE, "--policy", &fence.policy("")], script)
            .assert_clean()
            .assert_stdout("open\n");
    });
}

#[test]
fn a_kept_file_that_only_the_host_changes_stays_the_hosts() {
    let fence = Fence::start();
    let file = fence.write("~/.claude.json", "old");
    let id = fence.session(&[MACHINE, "--policy=claude-code"]);
    fence.exec(&id, "cat ~/.claude.json").assert_stdout("old");
    std::fs::rename(fence.write("~/draft", "new"), &file).unwrap();
    for text in ["1", "2"] {
        std::fs::rename(fence.write("~/draft", text), format!("{file}.backup")).unwrap();
        assert_eq!(fence.exec(&id, "cat ~/.claude.json").stderr, "");
    }
    fence.fencectl(&["stop", &id]).assert_status(0);
    fence.unfenced("cat ~/.claude.json*").assert_stdout("new2");
}

#[test]
fn sudo_has_the_usual_options() {
    let fence = Fence::start_as(User::Nobody);
    let script = "sudo -i pwd | tail -n 1; sudo -E printenv HOME; sudo -EH printenv HOME; sudo -u daemon sudo id 2>&1";
    let expected = format!(
        "/root\n{}\n/root\nsudo: only the session's user and root may use sudo\n",
        fence.home
    );
    fence.sh_with(&[MACHINE], script).assert_stdout(&expected);
}
