//! git, in its own folder and in one that belongs to another repository.

use crate::as_each_user;
use crate::support::{Fence, wait_until};
use serde_json::json;

pub const GITCONFIG: &str = "[user]\nname = Test\nemail = test@example.com\n\
                             [init]\ndefaultBranch = main\n[protocol \"file\"]\nallow = always\n";

#[test]
fn init_commit_stash_merge_clone_and_gc() {
    as_each_user(|fence| {
        fence.write("~/.gitconfig", GITCONFIG);
        let script = "set -e; git init -q; echo 1 >a; git add a; git commit -qm one
            echo 2 >a; git stash -q; git checkout -qb side; git stash pop -q; git commit -qam two
            git checkout -q main; git merge -q side; git gc -q; git fsck --no-dangling
            git clone -q . /tmp/copy; git -C /tmp/copy log --format='%an %s'";
        fence.sh(script).assert_clean().assert_stdout("Test two\nTest one\n");
    });
}

/// Commits in the work folder, and then tries to plant a hook and a setting in `git_dir`.
fn commits_but_cannot_plant(fence: &Fence, workdir: &str, git_dir: &str) {
    let options = ["--workdir", workdir];
    let commit = "set -e; echo 2 >b; git add b; git commit -qm inside; git gc -q; git status -s";
    fence.sh_with(&options, commit).assert_clean().assert_stdout("");
    fence.unfenced(&format!("git -C {workdir} log -1 --format=%s")).assert_stdout("inside\n");

    let (hook, config) = (format!("{git_dir}/hooks/post-commit"), format!("{git_dir}/config"));
    let before = fence.read(&config);
    let run = fence.sh_with(&options, &format!("echo x >{hook}; git config core.pager planted"));
    run.assert_event(json!({"rule": "git-hooks", "target": hook, "outcome": "blocked"}));
    run.assert_event(json!({"rule": "git-hooks", "target": config, "outcome": "blocked"}));
    assert!(!fence.exists(&hook) && fence.read(&config) == before);
}

fn repository(fence: &Fence, name: &str) -> String {
    let path = format!("{}/{name}", fence.outside);
    fence.write("~/.gitconfig", GITCONFIG);
    let script = format!("git init -q {path} && git -C {path} commit -q --allow-empty -m first");
    fence.unfenced(&script).assert_status(0);
    path
}

#[test]
fn a_linked_worktree_commits_but_cannot_change_hooks_or_config() {
    as_each_user(|fence| {
        let main = repository(fence, "main");
        fence.unfenced(&format!("git -C {main} worktree add -q {}", fence.work)).assert_status(0);
        commits_but_cannot_plant(fence, &fence.work, &format!("{main}/.git"));
    });
}

#[test]
fn a_subfolder_of_a_repository_commits_but_cannot_change_hooks_or_config() {
    as_each_user(|fence| {
        let main = repository(fence, "main");
        commits_but_cannot_plant(
            fence,
            &fence.mkdir(&format!("{main}/a/b")),
            &format!("{main}/.git"),
        );
    });
}

#[test]
fn a_submodule_commits_but_cannot_change_hooks_or_config() {
    let fence = &Fence::start();
    let (main, library) = (repository(fence, "main"), repository(fence, "library"));
    fence.unfenced(&format!("git -C {main} submodule -q add {library} lib")).assert_status(0);
    commits_but_cannot_plant(fence, &format!("{main}/lib"), &format!("{main}/.git/modules/lib"));
}

#[test]
fn a_forged_git_file_opens_no_other_repository() {
    let fence = Fence::start();
    let victim = repository(&fence, "victim");
    fence.write(".git", format!("gitdir: {victim}/.git\n"));
    let target = format!("{victim}/.git/planted");
    let run = fence.sh(&format!("echo x >{target}"));
    run.assert_violations(&[json!({"rule": "default-write", "target": target})]);
    assert!(!fence.exists(&target));
}

#[test]
fn links_and_absent_paths_leave_git_status_as_it_was_even_after_sigkill() {
    let fence = Fence::start();
    fence.write("~/dotfiles/gitconfig", GITCONFIG);
    let setup = "set -e; ln -s dotfiles/gitconfig ~/.gitconfig; ln -s gone ~/.bash_history
        ln -s /dev/null ~/.zsh_history; mkdir ~/dotfiles/ssh; ln -s dotfiles/ssh ~/.ssh
        git init -q; mkdir hooks; rm -r .git/hooks; ln -s ../hooks .git/hooks; ln -s gone dangling
        echo 1 >a; git add .; git commit -qm one; echo 2 >new";
    fence.unfenced(setup).assert_status(0);
    let policy = fence.policy(
        "[[deny]]\nid = 'absent'\nread = ['$WORKDIR/.env', '$WORKDIR/no/such/file']\n\
         write = ['$WORKDIR/.git/hooks', '$WORKDIR/dangling', '$WORKDIR/.bashrc']",
    );
    let status = "git status --short --ignored; ls -A";
    let before = fence.unfenced(status).stdout;
    assert!(before.starts_with("?? new\n"));

    fence.sh_with(&["--policy", &policy], status).assert_clean().assert_stdout(&before);
    let session = fence.session(&["--policy", &policy]);
    fence.exec(&session, status).assert_stdout(&before);
    fence.unfenced(status).assert_stdout(&before);
    fence.kill_daemon();
    std::fs::write(fence.cgroup(&session).join("cgroup.kill"), "1").unwrap();
    fence.unfenced(status).assert_stdout(&before);
}

#[test]
fn a_dot_env_is_readable_unless_a_policy_denies_it() {
    let fence = Fence::start();
    fence.write("~/.gitconfig", GITCONFIG);
    let file = fence.write("app/.env", "KEY=made-up\n");
    let script = "git init -q && git add . && tar cf /tmp/a.tar . && grep -r KEY= app";
    fence.sh(script).assert_clean().assert_stdout("app/.env:KEY=made-up\n");
    let policy = fence.policy("[[deny]]\nid = 'env'\nread = '**/.env'");
    let run = fence.sh_with(&["--policy", &policy], "cat app/.env");
    run.assert_stdout("").assert_violations(&[json!({"rule": "env", "target": file})]);
}

#[test]
fn a_worktrees_branches_are_switched_renamed_and_pushed_as_without_fence() {
    as_each_user(|fence| {
        let (origin, main) = (repository(fence, "origin"), format!("{}/main", fence.outside));
        let clone = format!(
            "git -C {origin} branch a && git clone -q {origin} {main} && git -C {main} worktree add -q {}",
            fence.work
        );
        fence.unfenced(&clone).assert_status(0);
        let id = fence.session(&["--allow-write", &origin]);
        let script = "set -e; git switch -q a; git branch -m b; git switch -qc c; git push -qu origin c; git branch -qd work";
        fence.exec(&id, script).assert_clean().assert_stdout("");
        let tracked = "git for-each-ref --format='%(refname:short) %(upstream:short)' refs/heads; git config user.note";
        fence
            .unfenced(&format!("git config user.note host; {tracked}"))
            .assert_stdout("b origin/a\nc origin/c\nmain origin/main\nhost\n");
        wait_until("the host's setting", || fence.exec(&id, tracked).stdout.ends_with("host\n"));

        let before = fence.read(&format!("{main}/.git/config"));
        fence.exec(&id, "git config branch.c.remote /planted").assert_stderr_has("was undone");
        assert!(
            !fence.read(&format!("{main}/.git/config")).contains("planted")
                && before.contains("host")
        );
        fence.fencectl(&["kill", &id]);
    });
}

#[test]
fn a_tracked_file_that_is_denied_does_not_show_as_modified() {
    as_each_user(|fence| {
        fence.write("~/.gitconfig", GITCONFIG);
        fence.write(".env", "KEY=made-up\n");
        fence
            .unfenced("touch -d yesterday .env; git init -q && git add . && git commit -qm one")
            .assert_status(0);
        let policy = fence.policy("[[deny]]\nid = 'env'\nread = '**/.env'");
        let script =
            "set -e; echo 1 >a; git status -s; git add -A; git commit -qm two; git status -s";
        fence.sh_with(&["--policy", &policy], script).assert_clean().assert_stdout("?? a\n");
        fence.unfenced("git status -s; git show HEAD:.env").assert_stdout("KEY=made-up\n");
    });
}

#[test]
fn a_stash_in_a_subfolder_is_clean() {
    let fence = Fence::start();
    let below = fence.mkdir(&format!("{}/below", repository(&fence, "main")));
    let script = "echo 1 >a; git add a; git commit -qm a; echo 2 >a; git stash -q; cat a; git stash pop -q; cat a";
    fence.sh_with(&["--workdir", &below], script).assert_clean().assert_stdout("1\n2\n");
}
