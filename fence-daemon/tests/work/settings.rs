//! Settings files that may hold a secret, and logins that are absent or another session's.

use crate::support::{Fence, Mock, wait_until};
use serde_json::json;

#[test]
fn npm_keeps_its_private_mirror_and_never_has_the_token() {
    crate::as_each_user(|fence| {
        let mirror = Mock::http_with("127.0.0.1:0", |_, _| (401, "application/json", b"{}".into()));
        let settings =
            format!("registry=http://{0}/\r\n//{0}/:_authToken=decoy\r\n", mirror.target);
        let file = fence.write("~/.npmrc", &settings);
        let run = fence.sh_with(&["--allow-connect", &mirror.target], "cat ~/.npmrc; npm view dep");
        run.assert_stdout(&format!("registry=http://{}/\r\n", mirror.target))
            .assert_violations(&[]);
        run.assert_stderr_has(&format!("why it failed: {file} was shown without its secrets"));
        assert!(mirror.hits() > 0 && !mirror.received().contains("decoy"));
        fence.unfenced("npm view dep");
        assert!(mirror.received().contains("decoy"));
        assert_eq!(fence.read(&file), settings);
    });
}

#[test]
fn a_settings_file_that_the_host_saves_later_is_redacted_too() {
    let fence = Fence::start();
    let id = fence.session(&[]);
    for number in 0..2 {
        std::fs::rename(
            fence.write("~/draft", format!("_auth=decoy\nn={number}\n")),
            fence.path("~/.npmrc"),
        )
        .unwrap();
        wait_until("its copy", || {
            let shown = fence.exec(&id, "cat ~/.npmrc").stdout;
            assert!(!shown.contains("decoy"));
            shown == format!("n={number}\n")
        });
    }
}

#[test]
fn mavens_settings_lose_their_servers_unless_that_file_is_allowed() {
    let fence = Fence::start();
    let text = "<settings><servers><server><password>decoy</password></server></servers><mirrors/></settings>";
    let file = fence.write("~/.m2/settings.xml", text);
    fence
        .sh("mv ~/.m2/settings.xml ~/.m2/a; cat ~/.m2/a")
        .assert_clean()
        .assert_stdout("<settings><servers></servers><mirrors/></settings>");
    fence
        .sh_with(&["--allow-read", &file], "cat ~/.m2/settings.xml")
        .assert_clean()
        .assert_stdout(text);
}

#[test]
fn a_tools_own_probe_for_an_absent_login_is_quiet_and_one_that_was_asked_for_is_not() {
    let fence = Fence::start();
    let source = "#include <fcntl.h>\n#include <stdlib.h>\n#include <unistd.h>\n\
        int main(void) { return chdir(getenv(\"HOME\")) || open(\".kube/config\", O_RDONLY) >= 0; }";
    crate::build(&fence, "tool", "", source);
    fence.unfenced("cp tool ../outside/").assert_status(0);
    let (quiet, target) =
        (fence.sh_with(&["--mode=kill"], "../outside/tool"), fence.path("~/.kube/config"));
    quiet
        .assert_clean()
        .assert_event(json!({"target": target, "verdict": "quiet", "rule": "credentials"}));
    let violation = [json!({"target": target, "rule": "credentials"})];
    for script in [
        "../outside/tool .kube",
        "./tool",
        "cat ~/.kube/config",
        "echo 'open F, \"<$ENV{HOME}/.kube/config\"' | perl",
    ] {
        fence.sh(script).assert_violations(&violation);
    }
    fence.write(&target, "decoy");
    fence.sh("../outside/tool").assert_violations(&violation);
}

#[test]
fn the_logins_in_another_live_sessions_home_are_denied() {
    let fence = Fence::start();
    let login = fence.write(&format!("{}/.gemini/.env", fence.outside), "decoy");
    fence.sh(&format!("cat {login}")).assert_stdout("decoy");
    fence.session(&["--home", &fence.outside]);
    let run = fence.sh(&format!("cat {login}"));
    run.assert_stdout("")
        .assert_violations(&[json!({"rule": "gemini-cli-login", "target": login})]);
}

#[test]
fn one_that_is_given_whole_or_hidden_whole_has_a_warning() {
    let fence = Fence::start();
    fence.write("~/.gradle/gradle.properties", "repoPassword=decoy");
    fence.write("~/.m2/settings.xml", b"\xff\xfe<\0a\0>\0");
    let run = fence.sh_with(&["--allow-write", "~/.gradle"], "cat ~/.gradle/*; ls -A ~/.m2");
    run.assert_stdout("repoPassword=decoy")
        .assert_stderr_has("gradle.properties is shown with its secrets");
    run.assert_stderr_has("settings.xml is hidden");
}
