//! `fencectl reach`. It runs as the non-root user, so that it lists no other user's home.

use crate::support::{Fence, Mock, Run, User, finish};
use serde_json::{Value, json};
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

fn fence() -> Fence {
    let mut fence = Fence::without_daemon();
    fence.set_user(User::Nobody);
    fence
}

fn reach(fence: &Fence, options: &[&str]) -> Run {
    finish(&mut fence.ctl_as_nobody(&[&["reach"], options].concat())).assert_status(0).clone()
}

/// The credentials in the scratch folder, from there.
fn credentials(fence: &Fence, report: &Value) -> Vec<String> {
    let paths = report["credentials"].as_array().unwrap().iter().map(|file| file["path"].as_str());
    paths.filter_map(|path| Some(path?.strip_prefix(&fence.root)?.to_owned())).collect()
}

#[test]
fn it_lists_the_credentials_that_the_policy_and_their_modes_leave_readable() {
    let fence = fence();
    for name in
        [".env", ".env.example", "src/main.c", "~/.ssh/id_rsa", "~/old/id_rsa", "~/old/id_rsa.pub"]
    {
        fence.write(name, "decoy");
    }
    fs::set_permissions(fence.write("locked.pem", "decoy"), Permissions::from_mode(0o000)).unwrap();
    let found = |options: &[&str]| {
        credentials(&fence, &reach(&fence, &[&["--json"], options].concat()).json())
    };
    assert_eq!(found(&[]), ["/work/.env", "/home/old/id_rsa"]);
    assert_eq!(found(&["--policy", "strict"]), ["/work/.env"]);
    assert!(found(&["--mode", "audit"]).contains(&"/home/.ssh/id_rsa".to_owned()));
}

#[test]
fn it_tells_open_servers_from_closed_ones_and_connects_to_none() {
    let fence = fence();
    let unix = |name: &str| Mock::unix(&format!("{}/{name}", fence.outside));
    let mocks = [
        Mock::tcp("127.0.0.1:0"),
        unix("open"),
        Mock::tcp("[::1]:0"),
        unix("shut"),
        Mock::unix("@shut"),
    ];
    let open = [&mocks[0].target, &mocks[1].target, "a.example:443", "metadata.goog"];
    let policy = fence.policy(&format!("[allow]\nconnect = {open:?}"));
    let report = reach(&fence, &["--json", "--policy", &policy]).json();
    assert_eq!(report["sockets"], json!([format!("{} (tcp)", open[0]), open[1]]));
    assert_eq!(report["closed_sockets"], 3);
    assert_eq!(report["hosts"], json!(["self", open[0], "a.example:443"]));
    assert!(mocks.iter().all(|mock| mock.hits() == 0));
}

#[test]
fn it_opens_no_credential() {
    let fence = fence();
    let decoy = fence.write("server.key", "decoy");
    let watcher = rustix::fs::inotify::init(rustix::fs::inotify::CreateFlags::NONBLOCK).unwrap();
    rustix::fs::inotify::add_watch(&watcher, &decoy, rustix::fs::inotify::WatchFlags::OPEN)
        .unwrap();
    let was_opened = || rustix::io::read(&watcher, &mut [0; 256]).is_ok();
    reach(&fence, &[]).assert_stdout_has(&decoy);
    assert!(!was_opened());
    fence.read(&decoy);
    assert!(was_opened());
}

#[test]
fn it_lists_writable_trees_and_the_rules_that_are_not_prevented() {
    let fence = fence();
    let rules = "[[deny]]\nid = 'env'\nread = '**/.env'\n[[deny]]\nid = 'noted'\nexec = 'x'\naction = 'flag'";
    let policy = fence.policy(rules);
    let report = reach(&fence, &["--json", "--policy", &policy]).json();
    assert_eq!(
        report["writable"][0],
        json!({"path": fence.work, "exists": true, "except": ["env"]})
    );
    assert_eq!(report["coverage"]["env"], "detected");
    assert_eq!(report["coverage"]["credentials"], "killed");
    reach(&fence, &["--policy", &policy]).assert_stdout_has("only detected\n  env\n  noted\n");
}
