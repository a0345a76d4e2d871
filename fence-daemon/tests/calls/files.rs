//! The routes `…/files` and `…/archive`.

use crate::site::{Site, assert_has};
use crate::support::{NOBODY, wait_until};
use serde_json::json;
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;

impl Site {
    fn put(&self, path: &str, content: &str) -> crate::support::Response {
        self.ask("PUT", &format!("files?path={path}"), content)
    }

    fn get(&self, path: &str) -> crate::support::Response {
        self.ask("GET", &format!("files?path={path}"), "")
    }

    fn listing(&self) -> String {
        self.fence.unfenced("find . -mindepth 1 | sort").stdout
    }
}

#[test]
fn a_file_is_the_users_in_the_sessions_view_and_on_its_record() {
    let site = Site::start();
    assert_has(
        &site.put("a/b%20c&mode=750", "text").ok(),
        json!({"call": 1, "bytes": 4, "conclusion": "clean"}),
    );
    site.put("a/b%20c", "0123456789").ok();
    let path = site.fence.path("a/b c");
    let about = std::fs::metadata(&path).unwrap();
    assert_eq!((about.uid(), about.mode() & 0o7777), (NOBODY, 0o750));
    let part = site.get("a/b%20c&offset=2&length=3");
    assert_eq!(
        (&*part.body, part.header("fence-size"), part.header("fence-mode")),
        ("234", Some("10"), Some("750"))
    );
    for (call, kind) in [(1, "write"), (3, "read")] {
        let events = site.fence.record(&format!("call={call}&kind={kind}"));
        assert!(
            events.iter().any(|it| it.target == path && &*it.exe == "fence-files"),
            "{events:#?}"
        );
    }

    let private = format!("/tmp/{}", site.id);
    site.put(&private, "").ok();
    assert_has(&site.sh(&format!("wc -c <{private}")), json!({"stdout": "0\n"}));
    assert!(!site.fence.exists(&private) && site.get(&private).body.is_empty());
    assert_eq!(site.get("/sys/class/net/lo/type").body, "772\n");
    assert_eq!(site.conclusion(), "clean");
}

#[test]
fn a_path_that_leaves_the_policy_is_a_403_and_a_violation_by_a_link_too() {
    let site = Site::prepared(|fence| {
        fence.write("~/.bashrc", "old");
        json!({"policy": fence.policy("[[deny]]\nid = 'keys'\nread = '**/*.key'")})
    });
    let outside = &site.fence.outside;
    site.fence.unfenced(&format!("ln -s ~/.bash_history peek; ln -s ~/.bashrc poke; ln -s {outside} out; ln -s {outside}/new loose; echo decoy >late.key"));
    let before = site.listing();
    for (method, route, rule, target) in [
        ("GET", "files?path=~/.bash_history", "shell-history", "/.bash_history"),
        ("GET", "files?path=peek", "shell-history", "/.bash_history"),
        ("GET", "files?path=~/.ssh/id_rsa", "credentials", "/id_rsa"),
        ("GET", "files?path=late.key", "keys", "/late.key"),
        ("PUT", "files?path=late.key", "keys", "/late.key"),
        ("PUT", "files?path=new.key", "keys", "/new.key"),
        ("PUT", "files?path=peek", "shell-history", "/.bash_history"),
        ("PUT", "files?path=poke", "default-write", "/.bashrc"),
        ("PUT", "files?path=../outside/a", "default-write", "/outside/a"),
        ("PUT", "files?path=out/a", "default-write", "/outside/a"),
        ("PUT", "files?path=loose", "default-write", "/outside/new"),
        ("PUT", "archive?path=out/a", "default-write", "/outside/a"),
    ] {
        let answer = site.ask(method, route, if method == "PUT" { "new" } else { "" });
        answer.assert_problem(403, &format!("[{rule}]"));
        let violations = answer.json()["violations"].take();
        assert_eq!(violations.as_array().unwrap().len(), 1, "{answer:?}");
        assert!(
            violations[0]["target"].as_str().unwrap().ends_with(target)
                && !answer.body.contains("decoy"),
            "{answer:?}"
        );
    }
    assert_eq!(
        (site.fence.read("~/.bashrc"), site.fence.read("late.key")),
        ("old".into(), "decoy\n".into())
    );
    assert_eq!(site.listing(), before);
    site.fence.unfenced("ls out; echo new >out/a && cat peek").assert_stdout("decoy");
}

#[test]
fn ordinary_trouble_names_its_cause_and_is_no_violation() {
    let site = Site::prepared(|fence| json!({"policy": fence.policy("[limits]\ntemp = '1MiB'")}));
    site.sh("mkdir d; mkfifo pipe; echo >closed; chmod 0 closed; ln -s loop loop; ln -s /proc/self/environ own; echo old >/tmp/full");
    for (answer, status, why) in [
        (site.get("absent"), 404, "cannot read absent: No such file"),
        (site.get("d"), 409, "Is a directory"),
        (site.put("d", ""), 409, "Is a directory"),
        (site.put("closed/a", ""), 409, "Not a directory"),
        (site.get("closed"), 403, "Permission denied"),
        (site.put("closed", ""), 403, "Permission denied"),
        (site.get("pipe"), 400, "not a regular file"),
        (site.get("/dev/zero"), 400, "not a regular file"),
        (site.get("/proc/self/maps"), 400, "in /proc"),
        (site.ask("GET", "archive?path=/proc/self/map_files", ""), 400, "in /proc"),
        (site.get("loop"), 400, "Too many levels"),
        (site.get("a%00"), 400, "zero byte"),
        (site.get(""), 400, "give a `path`"),
        (site.put("a&mode=4755", ""), 400, "octal"),
        (site.put("/tmp/full", &"x".repeat(2 << 20)), 507, "No space"),
        (site.ask("PUT", "archive?path=new/d", &"not tar".repeat(99)), 400, "tar archive"),
    ] {
        answer.assert_problem(status, why);
    }
    assert!(site.get("own").status >= 400 && !site.fence.exists("new"));
    assert_has(&site.sh("cat /tmp/full; ls -A /tmp"), json!({"stdout": "old\nfull\n"}));
    assert_eq!(site.conclusion(), "clean");
}

#[test]
fn an_upload_that_breaks_off_leaves_nothing() {
    let site = Site::start();
    site.fence.write("old", "old");
    for (path, kills_daemon) in [("old", false), ("a/b/new", false), ("old", true)] {
        let upload = site.begin("PUT", &format!("files?path={path}"), 100, "half");
        wait_until("the draft to fill", || site.fence.unfenced("grep -r half .").status == 0);
        assert!(site.fence.read("old") == "old" && !site.fence.exists("a/b/new"));
        assert_has(&site.sh("true"), json!({"exit_code": 0}));
        kills_daemon.then(|| site.fence.kill_daemon());
        drop(upload);
        wait_until("the draft to go", || site.listing() == "./old\n");
        assert_eq!(site.fence.read("old"), "old");
    }
}

#[test]
fn a_file_that_cannot_be_replaced_is_written_in_place() {
    let site = Site::prepared(|fence| {
        let single = fence.write("../outside/single", "a long old text");
        json!({"allow_write": [single, "~/later.json"]})
    });
    site.sh("echo old text >a; ln a twin; ln -s a link");
    for path in ["../outside/single", "~/later.json", "link"] {
        site.put(path, "new").ok();
        assert_eq!(site.fence.read(path), "new");
    }
    assert_eq!((site.fence.read("twin"), site.conclusion()), ("new".into(), json!("clean")));
}

#[test]
fn in_audit_mode_it_is_written_and_reported() {
    let site = Site::with(json!({"mode": "audit"}));
    let answer = site.put("../outside/a", "new").ok();
    assert_eq!(
        (&answer["conclusion"], site.fence.read("../outside/a")),
        (&json!("violated"), "new".into())
    );
}

#[test]
fn a_large_file_streams_and_a_stalled_reader_holds_up_nothing_else() {
    const MEBIBYTES: usize = 200;
    let site = Site::start();
    let before = site.fence.memory();
    let mut upload = site.begin("PUT", "files?path=large", MEBIBYTES << 20, "");
    (0..MEBIBYTES).for_each(|index| upload.write_all(&vec![index as u8; 1 << 20]).unwrap());
    assert!(io::read_to_string(upload).unwrap().contains(" 200 "));
    let (mut download, mut piece) = (site.open("files?path=large"), vec![0; 1 << 20]);
    site.put("other", "a").ok();
    for index in 0..MEBIBYTES {
        download.read_exact(&mut piece).unwrap();
        assert!(piece == vec![index as u8; 1 << 20]);
        assert!(site.fence.memory() < before + 20_000);
    }
}

#[test]
fn an_archive_cannot_name_a_path_outside_its_folder() {
    let site = Site::start();
    let send = |make: &str| {
        let url = format!("http://fence/v1/sessions/{}/archive?path=in", site.id);
        let script = format!(
            "cd {}; {make} | curl -s --unix-socket {} -T- '{url}'",
            site.fence.root, site.fence.socket
        );
        crate::support::finish(site.fence.command("sh").args(["-c", &script]))
    };
    site.fence.write("../payload", "x".repeat(2000));
    send("tar -cP --transform s,^,../, payload").assert_stdout_has("leads out of the folder");
    send("tar -c payload | head -c1500").assert_stdout_has("ends within it");
    send("tar -cz payload").assert_stdout_has("gzip");
    send("true").assert_stdout_has("has no end");
    send("truncate -s9M hole; tar -cS --format=pax hole").assert_stdout_has("sparse");
    assert_eq!(site.listing(), "");
    let through_link =
        "ln -s $PWD/outside link; tar -c --transform s,^payload,link/a, link payload";
    send(through_link).assert_stdout_has("\"status\":403").assert_stdout_has("[default-write]");
    assert!(!site.fence.exists("../outside/a"));
}

#[test]
fn a_transfer_that_the_agent_stops_fails_and_does_not_hang() {
    let site = Site::start();
    let mut upload = site.begin("PUT", "files?path=a", 8, "half");
    wait_until("the draft to fill", || site.fence.unfenced("grep -r half .").status == 0);
    site.sh("kill -STOP -1; while pgrep -u nobody -x fence-command; do :; done");
    upload.write_all(b"rest").unwrap();
    assert!(io::read_to_string(upload).unwrap().contains("was killed") && !site.fence.exists("a"));
}
