//! Yarn, pnpm, Bun and Deno, with a mirror and a token in `~/.npmrc`.

use crate::desk::{SECRET, at_desk, tool};
use crate::mirrors;

const PNPM_CACHES: &[&str] = &["~/.cache/pnpm", "~/.local/share/pnpm/store"];

/// The job works in a session, where the mirror never gets the token that a bare run sends.
fn installs_without_the_token(folder: &str, kept: &[&str], script: &str) {
    at_desk(|desk| {
        desk.add_to_path(&tool(&format!("{folder}/bin")));
        let mirror = mirrors::npm(desk);
        let (work, home) = (desk.save(&desk.work), desk.save(&desk.home));
        let options = ["--allow-connect", &mirror.target];
        desk.tidy(&options, kept, script, "42\n");
        assert!(mirror.received().contains("GET /dep.tgz") && !mirror.received().contains(SECRET));
        work();
        home();
        desk.bare(script).assert_status(0).assert_stdout("42\n");
        assert!(mirror.received().contains(SECRET));
        work();
        desk.tidy(&options, kept, script, "42\n");
    });
}

#[test]
fn yarn_1_keeps_its_mirror() {
    let script = "yarn -s add dep; node -p 'require(`dep`)'";
    installs_without_the_token("yarn", &["~/.cache/yarn"], script);
}

const BUN_JOB: &str = "bun add --silent dep; bun -p 'require(`dep`)'";

/// This one opens for writing, without making them, the kernel's `trace_marker` and a
/// `package.json` in each folder above.
#[test]
fn bun_1_3_keeps_its_mirror() {
    installs_without_the_token("conda", &[], BUN_JOB);
}

#[test]
fn bun_1_5_keeps_its_mirror() {
    installs_without_the_token("bun", &[], BUN_JOB);
}

#[test]
fn deno_keeps_its_mirror() {
    let script = "deno add -q npm:dep; deno eval 'import n from \"dep\"; console.log(n)'";
    installs_without_the_token("conda", &[], script);
}

/// pnpm refuses a project that was installed from another store than the one it would use now.
fn pnpm_takes_turns_with_a_bare_one(folder: &str, session_first: bool) {
    at_desk(|desk| {
        desk.add_to_path(&tool(&format!("{folder}/bin")));
        let mirror = mirrors::npm(desk);
        for (name, in_session) in [("dep", session_first), ("other", !session_first)] {
            let script =
                format!("pnpm add {name} >&2; node -p 'require(`dep`) + require(`{name}`)'");
            let earlier = mirror.received().len();
            if in_session {
                desk.tidy(&["--allow-connect", &mirror.target], PNPM_CACHES, &script, "4242\n");
            } else {
                desk.bare(&script).assert_status(0).assert_stdout("4242\n");
            }
            assert_eq!(mirror.received()[earlier..].contains(SECRET), !in_session);
            let store = desk.path("~/.local/share/pnpm/store");
            assert!(desk.read("node_modules/.modules.yaml").contains(&store));
        }
    });
}

#[test]
fn pnpm_10_adds_in_a_session_and_then_bare() {
    pnpm_takes_turns_with_a_bare_one("pnpm10", true);
}

#[test]
fn pnpm_10_adds_bare_and_then_in_a_session() {
    pnpm_takes_turns_with_a_bare_one("pnpm10", false);
}

#[test]
fn pnpm_12_adds_in_a_session_and_then_bare() {
    pnpm_takes_turns_with_a_bare_one("pnpm12", true);
}

#[test]
fn pnpm_12_adds_bare_and_then_in_a_session() {
    pnpm_takes_turns_with_a_bare_one("pnpm12", false);
}
