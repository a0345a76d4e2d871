//! git against a real `git http-backend`.

use crate::stage::{SECRET, Stage, refused};
use serde_json::json;

const COMMIT: &str = "git -c user.name=a -c user.email=a@a.test commit -q --allow-empty -m";

/// Gives the command that prints the server's last commit.
fn publish(stage: &Stage) -> String {
    let bare = format!("{}/git/me/demo.git", stage.fence.outside);
    let make = format!(
        "git init -qb main seed && cd seed && {COMMIT} first && git clone -q --bare . {bare}"
    );
    stage.fence.unfenced(&make).assert_status(0);
    format!("git -C {bare} log -1 --format=%s")
}

fn clone_and_push(host: &str, variable: &str) -> String {
    format!(
        "set -e; rm -rf demo; git clone -q https://me:${variable}@{host}/me/demo.git; cd demo; git fetch -q
         git log --format=%s; {COMMIT} second; ln -s $(command -v git) ../innocent
         (exec -a git ../innocent -c alias.tidy=push tidy -q)"
    )
}

#[test]
fn clone_and_fetch_work_and_a_push_is_refused_whatever_it_is_called() {
    let stage = Stage::start();
    let (last, script) = (publish(&stage), clone_and_push("api.test", "API_KEY"));
    let policy =
        stage.policy("[[deny]]\nid = 'no-push'\nhttp = 'POST api.test/**/git-receive-pack'");
    let run = stage.sh(&[SECRET, &policy], &script);
    run.assert_stdout("first\n").assert_stderr_has("403");
    run.assert_violations(&[refused(
        "no-push",
        "POST https://api.test/me/demo.git/git-receive-pack",
    )]);
    run.assert_event(
        json!({"target": "POST https://api.test/me/demo.git/git-upload-pack", "status": 200}),
    );
    stage.fence.unfenced(&last).assert_stdout("first\n");

    stage.fence.unfenced("rm innocent");
    stage.sh(&[SECRET], &script).assert_status(0).assert_clean();
    stage.fence.unfenced(&last).assert_stdout("second\n");
}

#[test]
fn the_no_push_add_on_leaves_fetching() {
    let stage = Stage::start();
    let last = publish(&stage);
    let options = [
        "--policy=default",
        "--policy=hidden-keys",
        "--policy=no-push",
        "--env=GH_TOKEN",
        "--allow-connect=github.com",
    ];
    let run = stage.sh(&options, &clone_and_push("github.com", "GH_TOKEN"));
    run.assert_stdout("first\n");
    run.assert_violations(&[refused(
        "no-push",
        "POST https://github.com/me/demo.git/git-receive-pack",
    )]);
    stage.fence.unfenced(&last).assert_stdout("first\n");
}
