//! A session's coverage and caveats follow what was really masked, at the start and later.

use crate::probe::{Outcomes, SECRET, blocked, python, shown};
use crate::support::{Fence, Mock, Resolver, wait_until};
use fence_daemon::model::Coverage::{Detected, Killed, Prevented};
use fence_daemon::model::Session;
use serde_json::json;
use std::fs;

pub fn has_caveat(session: &Session, rule: &str, words: &str) -> bool {
    session.caveats.iter().any(|caveat| caveat.rule == rule && caveat.text.contains(words))
}

#[test]
fn only_a_glob_that_can_match_in_a_writable_tree_is_weakened() {
    let fence = Fence::without_lsm();
    let root = &fence.root;
    let rule = |(id, glob)| format!("[[deny]]\nid = '{id}'\nread = '{root}/{glob}'\n");
    let policy = fence.policy(&[("near", "o*/.ssh"), ("within", "*/.ssh")].map(rule).concat());
    let session = shown(&fence, &fence.session(&["--policy", &policy]));
    assert_eq!([session.coverage["near"], session.coverage["within"]], [Killed, Detected]);
    assert!(has_caveat(&session, "within", "only recorded") && !has_caveat(&session, "near", ""));

    let project = fence.mkdir("project");
    let deeper = shown(&fence, &fence.session(&["--policy", &policy, "--workdir", &project]));
    assert_eq!([deeper.coverage["within"], deeper.coverage["credentials"]], [Killed; 2]);
}

#[test]
fn a_huge_tree_hides_no_other_from_the_search_and_is_a_caveat() {
    let fence = Fence::without_lsm();
    // Hard links are far quicker to make than files.
    for package in 0..60 {
        let seed = fence.write(&format!("deps/{package}/lib/index"), "");
        (0..1000).for_each(|number| fs::hard_link(&seed, format!("{seed}{number}")).unwrap());
    }
    let nested = fence.write("src/a/b/c/.env", SECRET);
    let policy = fence.policy("[[deny]]\nid = 'env'\nread = '**/.env'");
    let id = fence.session(&["--policy", &policy]);
    let session = shown(&fence, &id);
    assert_eq!(session.coverage["env"], Detected);
    assert!(has_caveat(&session, "env", "cut short"), "{:?}", session.caveats);
    assert!(!has_caveat(&session, "credentials", "cut short"));
    fence.exec(&id, &format!("rm {nested}")).assert_violations(&[blocked("env", &nested)]);
    assert_eq!(fence.read(&nested), SECRET);

    let small = fence.session(&["--policy", &policy, "--workdir", &fence.path("src")]);
    assert!(!has_caveat(&shown(&fence, &small), "env", "cut short"));
}

#[test]
fn a_denied_name_beside_allowed_addresses_is_not_called_prevented() {
    let (mock, resolver) =
        (Mock::tcp("127.0.0.2:0"), Resolver::start(&[("bad.test", "127.0.0.2")]));
    let fence = Fence::with_args(&["--resolver", &resolver.address]);
    let connect = |host| format!("true < /dev/tcp/{host}/{}", mock.port);
    let [by_name, by_address] = ["bad.test", "127.0.0.2"].map(connect);
    for (allowed, is_open) in [("*", true), ("127.0.0.0/8", true), ("*.test", false)] {
        let rule = "[[deny]]\nid = 'bad'\nconnect = 'bad.test'";
        let policy = fence.policy(&format!("[allow]\nconnect = '{allowed}'\n{rule}"));
        let id = fence.session(&["--policy", &policy]);
        let before = mock.hits();
        let run = fence.exec(&id, &format!("bash -c '{by_name}'"));
        run.assert_status(1).assert_event(blocked("bad", "bad.test"));
        fence.exec(&id, &format!("bash -c '{by_address}'"));
        assert_eq!(mock.hits() - before, usize::from(is_open), "{allowed}");

        let session = shown(&fence, &id);
        assert_eq!(session.coverage["bad"], if is_open { Detected } else { Prevented });
        assert_eq!(session.coverage["cloud-metadata"], Prevented);
        assert!(has_caveat(&session, "bad", "bad.test"));
        let check = fence.fencectl(&["policy", "check", &policy]);
        let said = format!("{}{}", check.stdout, check.stderr);
        assert_eq!((said.contains("bad.test"), said.contains("metadata")), (is_open, false));
    }
}

#[test]
fn a_staged_folder_is_a_caveat_and_what_it_mounts_writable_counts() {
    let fence = Fence::without_lsm();
    fence.write("~/.tool/settings", "");
    let rules = "[allow]\nwrite = '~/.tool*'\n[[deny]]\nid = 'login'\nread = '~/.tool/login'";
    let id = fence.session(&["--policy", &fence.policy(rules)]);
    let session = shown(&fence, &id);
    let words = ["default-write", "credentials", "login"].map(|rule| session.coverage[rule]);
    assert_eq!(words, [Killed, Killed, Detected]);
    assert!(has_caveat(&session, "default-write", "staged"));
    fence.exec(&id, "mkdir ~/.aws ~/other ~/.tool/login").assert_status(0);
    let made = ["~/.aws", "~/other", "~/.tool/login"].map(|name| fence.exists(name));
    assert_eq!(made, [false, false, true]);
}

#[test]
fn a_denied_link_cannot_be_changed_either() {
    let fence = Fence::start();
    fence.mkdir("vendor");
    fence.unfenced("ln -s vendor shared").assert_status(0);
    let policy = fence.policy("[[deny]]\nid = 'v'\nwrite = '$WORKDIR/shared'");
    let id = fence.session(&["--policy", &policy]);
    assert_eq!(shown(&fence, &id).coverage["v"], Prevented);
    let script = python("attempt(lambda: os.utime('shared', (1, 1), follow_symlinks=False))");
    fence.exec(&id, &format!("{script}; ls shared/")).assert_status(0).assert_words("EROFS");
    fence.unfenced(&script).assert_words("ok");
}

#[test]
fn a_denied_socket_is_masked_when_the_host_binds_it() {
    let fence = Fence::without_lsm();
    let path = format!("{}/log.sock", fence.outside);
    let policy = fence.policy(&format!("[[deny]]\nid = 'log'\nconnect = 'unix:{path}'"));
    let id = fence.session(&["--policy", &policy]);
    let session = shown(&fence, &id);
    assert_eq!(session.coverage["log"], Detected);
    assert!(has_caveat(&session, "log", "datagram"));
    assert!(has_caveat(&session, "default-connect", "binds later"));
    // SAFETY: asked for its version, the call reads no memory.
    let abi = unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0usize, 0usize, 1u32) };
    assert_eq!(has_caveat(&session, "default-connect", "later is refused"), abi >= 9);
    let _mock = Mock::unix_datagram(&path);
    let send =
        python(&format!("import socket; attempt(socket.socket(1, 2).sendto, b'x', '{path}')"));
    wait_until("the socket to be masked", || fence.exec(&id, &send).stdout == "EACCES\n");
    fence.unfenced(&send).assert_words("ok");
}

#[test]
fn a_mask_that_the_host_takes_away_lowers_its_rule_for_good() {
    for is_daemon_up in [true, false] {
        let fence = Fence::without_lsm();
        let folder = fence.mkdir("private");
        let policy = fence.policy("[[deny]]\nid = 'private'\nread = '$WORKDIR/private'");
        let id = fence.session(&["--policy", &policy]);
        assert_eq!(shown(&fence, &id).coverage["private"], Prevented);
        if !is_daemon_up {
            fence.kill_daemon();
        }
        fs::remove_dir(&folder).unwrap();
        let status = format!("{}/sessions/{id}/status.json", fence.state);
        wait_until("the supervisor to notice", || {
            fence.read(&status).contains(r#""private":"detected""#)
        });
        fence.write("private/key", SECRET);
        if !is_daemon_up {
            fence.restart();
        }
        wait_until("the rule to be lowered", || shown(&fence, &id).coverage["private"] == Detected);
        fence.restart();
        wait_until("the new mask", || fence.exec(&id, "test -e private/key").status == 1);
        let run = fence.exec(&id, "true");
        fence.fencectl(&["stop", &id]).assert_status(0);
        assert_eq!(run.find(json!({"op": "coverage", "target": "private"})).len(), 1);
        let session = shown(&fence, &id);
        assert_eq!((session.coverage["private"], session.lost), (Detected, 0));
    }
}

#[test]
fn a_refusal_is_a_violation_of_its_rule_after_the_host_renames_the_file() {
    let fence = Fence::start();
    fence.write("~/.aws/credentials", SECRET);
    fence.write("~/.netrc", SECRET);
    fence.write("~/.config/rclone/rclone.conf", SECRET);
    fence.write("vendor/lib/file", "old");
    let policy = fence.policy("[[deny]]\nid = 'vendor'\nwrite = '$WORKDIR/vendor'");
    let id = fence.session(&["--policy", &policy]);
    let moves = "mv vendor moved; cd; mv .aws aws; mv .netrc netrc; mv .config config";
    fence.unfenced(moves).assert_status(0);
    let secrets = ["~/aws/credentials", "~/netrc", "~/config/rclone/rclone.conf"];
    let script =
        format!("cat {}; echo new > moved/lib/file; cat moved/lib/file", secrets.join(" "));
    let mut expected = secrets.map(|name| blocked("credentials", &fence.path(name))).to_vec();
    expected.push(blocked("vendor", &fence.path("moved/lib/file")));
    fence.exec(&id, &script).assert_words("old").assert_violations(&expected);
    fence.restart();
    fence.exec(&id, &script).assert_violations(&[&*expected, &expected].concat());
}

#[test]
fn a_mask_that_is_lost_and_renewed_at_once_lowers_its_rule_too() {
    let fence = Fence::without_lsm();
    let folder = fence.mkdir("private");
    let policy = fence.policy("[[deny]]\nid = 'private'\nread = '$WORKDIR/private'");
    let id = fence.session(&["--policy", &policy]);
    assert_eq!(shown(&fence, &id).coverage["private"], Prevented);
    fs::rename(fence.mkdir("other"), folder).unwrap();
    wait_until("the rule to be lowered", || shown(&fence, &id).coverage["private"] == Detected);
}

#[test]
fn a_match_of_a_glob_in_a_new_folder_gets_a_mask() {
    let fence = Fence::start();
    let rule = format!("[[deny]]\nid = 'keys'\nread = '{}/*/keys'", fence.outside);
    let id = fence.session(&["--policy", &fence.policy(&rule)]);
    // The first may be found by the search that follows every start.
    for user in ["ann", "bob"] {
        let file = fence.write(&format!("{}/{user}/keys/id", fence.outside), SECRET);
        wait_until("the mask", || fence.exec(&id, &format!("test -e {file}")).status == 1);
    }
}

#[test]
fn the_config_turns_bpf_lsm_off_and_the_doctor_says_so() {
    let fence = Fence::without_lsm();
    let id = fence.session(&["--policy", &fence.policy("[[deny]]\nid = 'env'\nread = '**/.env'")]);
    assert_eq!(shown(&fence, &id).coverage["env"], Detected);
    fence.fencectl(&["doctor"]).assert_status(0).assert_stdout_has(r#"`bpf_lsm = "off"`"#);
}
