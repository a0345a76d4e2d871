//! Variables that name what a session would lack, or that belong together.

use crate::machine::with_own_etc;
use crate::support::{Fence, Run, finish};

fn inheriting(fence: &Fence, variables: &[(&str, &str)], script: &str) -> Run {
    fence.run_by(&[], &["sh", "-c", script], |it| finish(it.envs(variables.iter().copied())))
}

#[test]
fn tmpdir_can_be_used_wherever_it_pointed() {
    let fence = Fence::start();
    for (given, used) in [("/tmp/user/0/", "/tmp/user/0\n"), (&*fence.outside, "/tmp\n")] {
        inheriting(&fence, &[("TMPDIR", given)], "dirname $(mktemp)")
            .assert_clean()
            .assert_stdout(used);
    }
}

#[test]
fn a_folder_on_path_below_run_is_shown_with_its_links_and_modes() {
    with_own_etc(|| {
        let fence = Fence::start();
        fence.write("~/node/bin/linked", "#!/bin/sh\necho linked");
        let make = "mkdir -p /run/user/0/bin; chmod 700 /run/user/0; touch /run/user/0/other
            ln -s ~/node /run/user/0/shell; cp ~/node/bin/linked /run/user/0/bin/plain";
        fence.unfenced(make).assert_status(0);
        let path = [("PATH", "/run/user/0/shell/bin:/run/user/0/bin:/usr/bin")];
        let run =
            inheriting(&fence, &path, "linked; plain; stat -c %a /run/user/0; ls /run/user/0");
        run.assert_clean().assert_stdout("linked\nlinked\n700\nbin\nshell\n");
    });
}

#[test]
fn gits_numbered_settings_work_when_one_is_withheld() {
    let variables = [
        ("GIT_CONFIG_COUNT", "2"),
        ("GIT_CONFIG_KEY_0", "http.extraHeader"),
        ("GIT_CONFIG_VALUE_0", "Authorization: Bearer decoy"),
        ("GIT_CONFIG_KEY_1", "user.name"),
        ("GIT_CONFIG_VALUE_1", "Test"),
    ];
    let run = inheriting(
        &Fence::start(),
        &variables,
        "git config user.name; env | grep -c decoy || true",
    );
    run.assert_clean().assert_stdout("Test\n0\n");
}
