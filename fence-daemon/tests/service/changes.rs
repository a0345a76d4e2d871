//! An ephemeral session's changes are kept until they are applied, and apply where they can.

use crate::common::open_many;
use crate::support::{Fence, wait_until};
use std::fs;
use std::os::unix::fs::MetadataExt;

const GIT: &str = "git -c user.name=a -c user.email=a@example.test";

fn rehearse(fence: &Fence, script: &str) {
    fence.sh_with(&["--ephemeral", "--name=trial"], script).assert_status(0);
}

fn repository(fence: &Fence, options: &str) {
    let files = "echo one | tee kept edited 'a long name/b' > 'a long name/c'";
    let script = format!("git init -q {options}; mkdir 'a long name'; {files}; git add .");
    fence.unfenced(&format!("{script}; {GIT} commit -qm first")).assert_status(0);
}

#[test]
fn they_outlive_retention_and_the_store() {
    let fence = Fence::with_config("[store]\nmax_age = '1s'");
    rehearse(&fence, "echo new > file");
    wait_until("its record to go", || fence.get("/v1/events?session=trial").status == 404);
    fence.restart();
    fence.fencectl(&["diff", "trial"]).assert_stdout_has("+new");
    fence.stop_daemon();
    fence.unfenced(&format!("rm {}/events.db*", fence.state)).assert_status(0);
    fence.restart();
    fence.fencectl(&["sessions"]).assert_stdout_has("trial");
    assert_eq!(fence.describe("trial")["conclusion"], "clean");
    fence.fencectl(&["apply", "trial"]).assert_status(0);
    assert_eq!(fence.read("file"), "new\n");
    assert_eq!(fence.get("/v1/sessions").json()["sessions"], serde_json::json!([]));
}

#[test]
fn a_session_that_the_store_failed_stays_inconclusive_without_it() {
    let fence = Fence::start();
    let session = fence.session(&["--ephemeral"]);
    fence.exec(&session, "echo new > file").assert_clean();
    let remove_store = || fence.unfenced(&format!("rm -f {}/events.db*", fence.state));
    remove_store();
    wait_until("the loss", || {
        fence.call(&session, "true");
        fence.describe(&session)["conclusion"] == "inconclusive"
    });
    fence.fencectl(&["stop", &session]).assert_status(0);
    fence.stop_daemon();
    remove_store();
    fence.restart();
    assert_eq!(fence.describe(&session)["conclusion"], "inconclusive");
}

#[test]
fn a_link_among_the_sessions_folders_is_not_followed() {
    let fence = Fence::start();
    let file = fence.write(&format!("{}/file", fence.outside), "kept");
    std::os::unix::fs::symlink(&fence.outside, format!("{}/sessions/link", fence.state)).unwrap();
    fence.restart();
    assert_eq!(fence.read(&file), "kept");
}

#[test]
fn a_flood_of_violations_costs_no_other_session_its_record() {
    let fence = Fence::with_config("[store]\nmax_size = '1MiB'");
    fence.sh_with(&["--name=quiet"], "cat ~/.ssh/key");
    let record = fence.record("session=quiet");
    let mut flooder = fence.agent(&["--name=flooder"]);
    flooder.obey(&open_many("~/.ssh/", 10_000));
    wait_until("retention", || fence.describe("flooder")["expired"].as_u64() > Some(8000));
    fence.restart();
    assert_eq!(fence.record("session=quiet"), record);
}

#[test]
fn git_status_and_touch_on_the_host_are_no_conflict() {
    for (options, version) in [("", 2), ("", 4), ("--object-format=sha256", 2)] {
        let fence = Fence::start();
        repository(&fence, options);
        fence.unfenced(&format!("git update-index --index-version {version}")).assert_status(0);
        rehearse(&fence, &format!("echo two >> edited; rm kept; {GIT} commit -qam second"));
        let index = fs::read(fence.path(".git/index")).unwrap();
        fence.unfenced("touch -d yesterday edited kept; git status").assert_status(0);
        assert_ne!(fs::read(fence.path(".git/index")).unwrap(), index);
        fence.fencectl(&["apply", "trial"]).assert_status(0);
        fence.unfenced("git status --short; git log --format=%s").assert_stdout("second\nfirst\n");
    }
}

#[test]
fn what_the_session_only_touched_stays_as_the_host_has_changed_it() {
    let fence = Fence::start();
    repository(&fence, "");
    rehearse(&fence, "touch -d yesterday edited; git status; echo new > added");
    fence.unfenced(&format!("echo host >> edited; {GIT} commit -qam host")).assert_status(0);
    fence.fencectl(&["apply", "trial"]).assert_status(0);
    fence.unfenced("git status --short; cat edited").assert_stdout("?? added\none\nhost\n");
}

#[test]
fn a_session_that_undoes_the_hosts_edit_is_in_conflict_with_it() {
    let fence = Fence::start();
    fence.write("file", "one\n");
    let session = fence.session(&["--ephemeral"]);
    let baseline = format!("{}/sessions/{session}/changes/baseline.json", fence.state);
    wait_until("the digests", || fence.exists(&baseline));
    fence.write("file", "host\n");
    fence.exec(&session, "echo one > file").assert_clean();
    fence.fencectl(&["stop", &session]).assert_status(0);
    fence.fencectl(&["apply", &session]).assert_status(1).assert_stderr_has("conflict");
}

#[test]
fn a_repository_that_is_half_applied_is_named() {
    let fence = Fence::start();
    repository(&fence, "");
    rehearse(&fence, &format!("echo two >> edited; {GIT} commit -qam second"));
    fence.unfenced("echo host >> kept; git add kept").assert_status(0);
    fence.fencectl(&["apply", "trial"]).assert_status(1).assert_stderr_has(".git/index");
    let warning = format!("the repository {} has only a part", fence.work);
    fence.fencectl(&["apply", "trial", "--skip-conflicts"]).assert_stderr_has(&warning);
}

#[test]
fn an_edit_of_the_same_size_and_time_is_a_conflict() {
    let fence = Fence::start();
    fence.unfenced("echo one > file; touch -d @1000 file").assert_status(0);
    rehearse(&fence, "echo two > file");
    fence.unfenced("echo six > file; touch -d @1000 file").assert_status(0);
    fence.fencectl(&["apply", "trial"]).assert_status(1).assert_stderr_has("conflict");
}

#[test]
fn thirty_thousand_nested_folders_can_be_discarded_and_rescued_files_stay() {
    let fence = Fence::start();
    rehearse(&fence, "mkdir top");
    // Made in the layer itself, since their events would fill a gigabyte.
    let nest = "perl -e 'for (1..30000) { mkdir q(d) or die; chdir q(d) }'";
    let script = format!("cd {}/sessions/*/changes/*/upper/top && {nest}", fence.state);
    fence.unfenced(&script).assert_status(0);
    let folder =
        format!("{}/sessions/{}", fence.state, fence.describe("trial")["id"].as_str().unwrap());
    fence.write(&format!("{folder}/unsaved/rescued"), "");
    fence.fencectl(&["discard", "trial"]).assert_status(0);
    fence
        .unfenced(&format!("cd {folder}; find . -mindepth 1"))
        .assert_stdout("./unsaved\n./unsaved/rescued\n");
}

#[test]
fn a_sparse_file_stays_sparse() {
    let fence = Fence::start();
    rehearse(&fence, "echo a > file; truncate -s 1G file; echo b >> file; truncate -s 2G file");
    fence.fencectl(&["apply", "trial"]).assert_status(0);
    let file = fs::metadata(fence.path("file")).unwrap();
    assert!(file.len() == 2 << 30 && file.blocks() < 1000, "{file:?}");
    fence.unfenced("head -c 2 file; tail -c 1G file | head -c 2").assert_stdout("a\nb\n");
}

#[test]
fn a_work_folder_that_was_renamed_is_not_made_anew() {
    let fence = Fence::start();
    rehearse(&fence, "echo new > file");
    let renamed = format!("{}-renamed", fence.work);
    fs::rename(&fence.work, &renamed).unwrap();
    let apply = || crate::support::finish(fence.ctl(&["apply", "trial"]).current_dir("/"));
    apply().assert_status(1).assert_stderr_has("the folder is gone");
    assert!(!fence.exists(&fence.work));
    fs::rename(&renamed, &fence.work).unwrap();
    apply().assert_status(0);
    assert_eq!(fence.read("file"), "new\n");
}
