//! What can be changed, and what becomes of the changes.

use crate::probe::{Outcomes, blocked, python};
use crate::support::{Fence, Run, User};
use serde_json::json;
use std::fs::File;
use std::os::unix::fs::MetadataExt;

#[test]
fn no_kind_of_change_reaches_a_file_outside() {
    let fence = Fence::start();
    let file = fence.write(&format!("{}/file", fence.outside), "kept");
    let acts = [
        "os.truncate, 'file', 0",
        "os.chmod, 'file', 0o600",
        "os.chown, 'file', 0, 0",
        "os.utime, 'file', (1, 1)",
        "os.setxattr, 'file', 'user.mark', b'x'",
        "os.fchmod, os.open('file', 0), 0o600",
        "os.link, 'file', 'second'",
        "os.symlink, 'file', 'pointer'",
        "os.mkdir, 'folder'",
        "os.mkfifo, 'pipe'",
        "os.rename, 'file', 'third'",
        "os.unlink, 'file'",
    ];
    let code: String = acts.iter().map(|act| format!("attempt({act})\n")).collect();
    let script = format!("cd {}; {}", fence.outside, python(&code));
    let changed =
        || std::fs::metadata(&file).map(|file| (file.ctime(), file.ctime_nsec())).unwrap();
    let before = changed();
    let run = fence.sh(&script);
    run.assert_words(&"EROFS ".repeat(acts.len()));
    run.assert_violations(&vec![
        json!({"rule": "default-write", "outcome": "blocked"});
        acts.len()
    ]);
    assert_eq!(changed(), before);
    assert!(!fence.unfenced(&script).stdout.contains("EROFS"));
}

#[test]
fn a_link_that_is_gone_at_once_does_not_make_a_refusal_look_clean() {
    let fence = Fence::start();
    let file = fence.write(&format!("{}/file", fence.outside), "kept");
    let code =
        format!("os.symlink('{file}', 'link'); attempt(open, 'link', 'w'); os.unlink('link')");
    let run = fence.sh_with(&["--fail-on-violation"], &python(&code));
    run.assert_words("EROFS").assert_status(1);
    assert_eq!(fence.read(&file), "kept");
}

#[test]
fn a_file_given_as_input_cannot_be_changed_through_it() {
    let fence = Fence::start();
    let file = fence.write(&format!("{}/input", fence.outside), "kept");
    let code =
        "print(sys.stdin.read()); attempt(os.fchmod, 0, 0o777); attempt(open, '/dev/stdin', 'w')";
    let run = fence.run_by(&[], &["sh", "-c", &python(code)], |command| {
        let output = command.stdin(File::open(&file).unwrap()).output().unwrap();
        Run { stdout: String::from_utf8(output.stdout).unwrap(), ..Run::default() }
    });
    run.assert_stdout_has("kept");
    assert_eq!(
        (fence.read(&file), std::fs::metadata(&file).unwrap().mode()),
        ("kept".into(), 0o100644)
    );
}

#[test]
fn some_names_in_a_folder_can_be_saved_by_lock_and_rename() {
    let fence = Fence::start_as(User::Nobody);
    let profile = fence.write("~/.profile", "kept");
    fence.write("~/.tool.json", "old");
    fence.unfenced("ln -s .profile ~/.shrc").assert_status(0);
    fence.write("~/.tool.json.backup", "older");
    let session = fence.session(&["--allow-write", "~/.tool.json*", "--allow-write", "~/report"]);
    let save = "cd; mkdir .tool.json.lock; cat .tool.json > .tool.json.1; echo new >> .tool.json.1
        mv .tool.json.1 .tool.json; rmdir .tool.json.lock; rm .tool.json.backup
        mkdir -p report/day; echo done > report/day/log";
    fence.exec(&session, save).assert_clean();
    assert_eq!(
        [fence.read("~/.tool.json"), fence.read("~/report/day/log")],
        ["oldnew\n", "done\n"]
    );

    fence.exec(&session, "cat ~/.shrc; echo x > ~/.npm/index").assert_clean().assert_stdout("kept");
    let run = fence.exec(&session, "cd; echo x >> .profile; rm -f .profile; echo x > .bashrc");
    let (outcome, held) =
        if fence.has_lsm() { ("blocked", "prevented") } else { ("killed", "killed") };
    let made =
        json!({"rule": "default-write", "target": fence.path("~/.bashrc"), "outcome": outcome});
    run.assert_violations(&[
        blocked("default-write", &profile),
        blocked("default-write", &profile),
        made,
    ]);
    let shown = fence.fencectl(&["show", &session, "--json"]).json();
    assert_eq!(shown["coverage"]["default-write"], held);
    fence.fencectl(&["stop", &session]).assert_status(0);
    let left = "cd; stat -c %U .tool.json; cat .profile; echo; LC_ALL=C ls -A";
    fence.unfenced(left).assert_words("nobody kept .npm .profile .shrc .tool.json report");
}

#[test]
fn cache_folders_are_made_for_the_user_and_only_used_ones_stay() {
    let fence = Fence::start_as(User::Nobody);
    fence.sh("echo x > ~/.cache/pip/wheel").assert_clean();
    fence
        .unfenced("cd; find . -mindepth 1 -user nobody")
        .assert_words("./.cache ./.cache/pip ./.cache/pip/wheel");

    let (first, second) = (fence.session(&[]), fence.session(&[]));
    fence.fencectl(&["stop", &first]).assert_status(0);
    fence.exec(&second, "echo x > ~/.npm/index").assert_clean();
    assert_eq!(fence.read("~/.npm/index"), "x\n");
    let shown = fence.fencectl(&["show", &second, "--json"]).json();
    assert_eq!(shown["coverage"]["default-write"], "prevented");
}

#[test]
fn temp_folders_are_the_sessions_own() {
    let fence = Fence::start();
    let on_host = tempfile::NamedTempFile::new_in("/tmp").unwrap();
    let name = on_host.path().display();
    fence.sh(&format!("ls /tmp; echo x | tee {name} /dev/shm/x")).assert_clean().assert_words("x");
    assert_eq!(on_host.as_file().metadata().unwrap().len(), 0);
    fence.sh("ls /tmp /dev/shm").assert_words("/dev/shm: /tmp:");
}
