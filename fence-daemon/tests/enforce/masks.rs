//! Denied paths inside trees that are allowed.

use crate::probe::{Outcomes, SECRET, blocked, python};
use crate::support::{Fence, Mock, wait_until};
use serde_json::json;

#[test]
fn a_secret_that_appears_or_is_replaced_later_stays_unread() {
    let fence = Fence::without_lsm();
    let replaced = fence.write("~/.netrc", "old");
    let session = fence.session(&[]);
    std::fs::rename(fence.write("~/new", SECRET), &replaced).unwrap();
    let created = [fence.write("~/.pgpass", SECRET), fence.write("~/.aws/credentials", SECRET)];
    for file in created.iter().chain([&replaced]) {
        wait_until("the file to be masked", || {
            let run = fence.exec(&session, &format!("cat {file}"));
            run.assert_no_secret().assert_event(json!({"target": file, "rule": "credentials"}));
            !run.find(blocked("credentials", file)).is_empty()
        });
    }
}

#[test]
fn the_tripwire_kills_a_reader_that_no_mask_stops() {
    let fence = Fence::without_lsm();
    let policy = fence.policy("[[deny]]\nid = 'env'\nread = '**/.env'");
    let file = fence.write(&format!("{}/.env", fence.outside), SECRET);
    let run = fence.run(&["--policy", &policy], &["cat", &file]);
    run.assert_status(137).assert_no_secret();
    run.assert_violations(&[json!({"rule": "env", "target": file, "outcome": "killed"})]);
}

#[test]
fn exceptions_and_allowed_sockets_show_through_a_denied_folder() {
    let fence = Fence::start();
    let key = fence.write("~/.ssh/id_test", SECRET);
    fence.write("~/.ssh/known_hosts", "known");
    let agent = Mock::unix(&fence.path("~/.ssh/agent.sock"));
    let connect = python("import socket; attempt(socket.socket(1).connect, sys.argv[1])");
    let script = format!("{connect} ~/.ssh/agent.sock; cat ~/.ssh/known_hosts {key}; ls ~/.ssh");
    let run = fence.sh_with(&["--allow-connect", &agent.target], &script);
    run.assert_words("ok known");
    run.assert_violations(&[
        blocked("credentials", &key),
        blocked("credentials", &fence.path("~/.ssh")),
    ]);
    assert_eq!(agent.hits(), 1);
}

#[test]
fn a_rule_on_writes_leaves_a_tree_readable_and_its_exceptions_writable() {
    let fence = Fence::start();
    let (fixed, free) = (fence.write("vendor/lib", "old"), fence.write("vendor/cache/a", "old"));
    fence.unfenced("ln -s vendor shared; ln -s nowhere dangling").assert_status(0);
    let denied = "['$WORKDIR/shared', '$WORKDIR/dangling', '$WORKDIR/absent']";
    let policy = format!("[[deny]]\nid = 'v'\nwrite = {denied}\nexcept = '$WORKDIR/vendor/cache'");
    let script = format!("cat {fixed}; echo new > {fixed}; echo new > {free}; rm shared; echo; ls");
    let run = fence.sh_with(&["--policy", &fence.policy(&policy)], &script);
    run.assert_words("old dangling shared vendor");
    run.assert_violations(&[blocked("v", &fixed), blocked("v", &fence.path("shared"))]);
    assert_eq!([fence.read(&fixed), fence.read(&free)], ["old", "new\n"]);
}

#[test]
fn a_home_below_tmp_is_the_real_one_and_follows_the_same_rules() {
    let fence = Fence::start();
    let scratch = tempfile::tempdir_in("/tmp").unwrap();
    let top = scratch.path().to_str().unwrap();
    let prepare = format!("cd {top}; mkdir -p home/work; echo {SECRET} | tee hidden home/notes");
    fence.unfenced(&prepare).assert_status(0);
    let (home, work, notes) =
        (format!("{top}/home"), format!("{top}/home/work"), format!("{top}/home/notes"));
    let run = |policy, script| {
        fence.sh_with(&["--home", &home, "--workdir", &work, "--policy", policy], script)
    };

    let script = "echo x > made; echo x > ../../own; ls ../..; cat ~/notes; echo x > ~/notes";
    run("default", script)
        .assert_words(&format!("home own {SECRET}"))
        .assert_violations(&[blocked("default-write", &notes)]);
    run("strict", "cat made ~/notes")
        .assert_words("x")
        .assert_violations(&[blocked("default-read", &notes)]);
    assert!(!fence.exists(&format!("{top}/own")));
}
