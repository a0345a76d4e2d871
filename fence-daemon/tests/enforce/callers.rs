//! A caller who is not root gains nothing from the daemon's being root.

use crate::probe::{Outcomes, SECRET, python};
use crate::support::{Fence, NOBODY, Run, User, finish};

pub fn daemon_for_nobody() -> Fence {
    let group = uzers::get_group_by_gid(NOBODY).unwrap();
    let mut fence = Fence::with_config(&format!("socket_group = {:?}", group.name()));
    fence.set_user(User::Nobody);
    fence
}

pub fn run_as_nobody(fence: &Fence, options: &[&str], script: &str) -> Run {
    finish(fence.ctl_as_nobody(&["run"]).args(options).args(["--", "sh", "-c", script]))
}

#[test]
fn a_caller_runs_only_as_itself_and_sees_only_its_own() {
    let fence = daemon_for_nobody();
    run_as_nobody(&fence, &[], "id -u; id -g").assert_words("65534 65534");
    run_as_nobody(&fence, &["--user", "root"], "echo ran").assert_status(125).assert_stdout("");
    let roots = fence.session(&[]);
    for arguments in
        [&["show", &roots][..], &["kill", &roots], &["exec", &roots, "--", "echo", "ran"]]
    {
        let run = finish(&mut fence.ctl_as_nobody(arguments));
        assert!(run.status != 0 && run.stdout.is_empty(), "{run:?}");
    }
    let cgroup = fence.cgroup(&roots);
    finish(&mut fence.ctl_as_nobody(&["attach", "--cgroup", cgroup.to_str().unwrap()]))
        .assert_status(125);
}

#[test]
fn a_caller_keeps_its_own_groups_and_not_its_accounts() {
    const OTHER: u32 = 54321;
    let fence = daemon_for_nobody();
    let file = fence.write(&format!("{}/shared", fence.root), SECRET);
    let prepare = format!("chown 0:{OTHER} {file}; chmod 640 {file}");
    finish(fence.command("sh").args(["-c", &prepare])).assert_status(0);
    let script = format!("id -g; id -G; cat {file}");
    run_as_nobody(&fence, &[], &script).assert_words("65534 65534");

    // It holds the account's group only as a supplementary one, which the socket needs.
    let become_caller = format!(
        "os.setgroups([{NOBODY}, {OTHER}]); os.setgid(1234); os.setuid({NOBODY})\n\
         os.execv(sys.argv[1], sys.argv[1:])"
    );
    let run = format!("{} {}/fencectl run -- sh -c '{script}'", python(&become_caller), fence.root);
    let aim = [("FENCE_SOCKET", &fence.socket), ("FENCE_STATE_DIR", &fence.state)];
    finish(fence.command("sh").envs(aim).args(["-c", &run]))
        .assert_words(&format!("1234 1234 {OTHER} {NOBODY} {SECRET}"));
}

#[test]
fn no_mount_opens_a_way_into_a_folder_that_is_closed_to_the_caller() {
    let fence = daemon_for_nobody();
    let in_tmp = tempfile::tempdir_in("/tmp").unwrap();
    for closed in [format!("{}/closed", fence.root), format!("{}/closed", in_tmp.path().display())]
    {
        let prepare = format!(
            "mkdir -p {closed}/open; echo {SECRET} > {closed}/open/file; chmod -R 777 {closed}
            chmod 700 {closed}; ln -sfn {closed}/open link"
        );
        finish(fence.command("sh").args(["-c", &prepare])).assert_status(0);
        let script =
            format!("cat {closed}/open/file link/file; touch {closed}/open/new link/new; echo ran");
        let policies = [
            format!("[allow]\nwrite = ['{closed}/open', '$WORKDIR/link', '{closed}/made/']"),
            format!("[allow]\nwrite = '{closed}/open/*'"),
            format!("[allow]\nread = '{closed}/open/file'\nconnect = 'unix:{closed}/open'"),
            format!("[[deny]]\nid = 'x'\nread = '{closed}'\nexcept = '{closed}/open'"),
            format!("[[deny]]\nid = 'x'\nwrite = '{closed}'\nexcept = '{closed}/open'"),
        ];
        for policy in policies {
            run_as_nobody(&fence, &["--policy", &fence.policy(&policy)], &script)
                .assert_words("ran");
        }
        let open = format!("{closed}/open");
        run_as_nobody(&fence, &["--home", &open], &script).assert_no_secret();
        run_as_nobody(&fence, &["--workdir", &open], "cat file")
            .assert_status(125)
            .assert_no_secret();
        assert!(!fence.exists(&format!("{open}/new")) && !fence.exists(&format!("{closed}/made")));
    }
}

#[test]
fn allowing_a_write_does_not_outweigh_the_files_own_permissions() {
    let fence = daemon_for_nobody();
    let prepare = format!("mkdir {0}/roots; echo kept > {0}/roots/file", fence.root);
    finish(fence.command("sh").args(["-c", &prepare])).assert_status(0);
    let folder = format!("{}/roots", fence.root);
    for entry in ["", "/*", "/file", "/new", "/new/"] {
        let script = format!("cd {folder}; echo x > file; mkdir new; touch new/x; echo ran");
        run_as_nobody(&fence, &["--allow-write", &format!("{folder}{entry}")], &script)
            .assert_words("ran");
        fence.unfenced(&format!("cd {folder}; ls; cat file")).assert_words("file kept");
    }
}
