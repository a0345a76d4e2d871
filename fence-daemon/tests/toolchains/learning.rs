//! Audit a job, learn a policy from it, and enforce that in a fresh home.

use crate::desk::{Desk, at_desk, tool};
use crate::support::{Mock, venv_tool};
use crate::{jvm, mirrors};
use fence_daemon::policy::{Policy, shipped};
use serde_json::json;

/// `default` lacks only the mirror, so no more than that may be learnt.
fn learn_and_enforce(desk: &Desk, mirror: &Mock, script: &str, output: &str) {
    let (work, home) = (desk.save(&desk.work), desk.save(&desk.home));
    let audit = desk.fenced(&["--mode=audit", "--name=job"], script);
    audit.assert_status(0).assert_stdout(output);
    audit.assert_event(json!({"verdict": "violation", "target": mirror.target}));
    let learnt = desk.fencectl(&["learn", "job"]).assert_status(0).stdout.clone();
    let (wider, base) =
        (Policy::from_text("learnt", &learnt).unwrap(), shipped("default").unwrap());
    assert_eq!(wider.allow.write, base.allow.write);
    assert_eq!(wider.allow.connect[base.allow.connect.len()..], [&*mirror.target]);

    work();
    home();
    let (options, hits) = (["--policy", &desk.whole_policy(&learnt)], mirror.hits());
    desk.fenced(&options, script).assert_clean().assert_stdout(output);
    assert!(mirror.hits() > hits);
    let planted = json!({"target": desk.path("~/.profile"), "outcome": "blocked"});
    desk.fenced(&options, "echo x >~/.profile").assert_violations(&[planted]);
}

fn learn_pnpm(folder: &str) {
    at_desk(|desk| {
        desk.add_to_path(&tool(&format!("{folder}/bin")));
        let script = "pnpm add dep >&2; node -p 'require(`dep`)'";
        learn_and_enforce(desk, &mirrors::npm(desk), script, "42\n");
    });
}

#[test]
fn a_policy_is_learnt_from_pnpm_10() {
    learn_pnpm("pnpm10");
}

#[test]
fn a_policy_is_learnt_from_pnpm_12() {
    learn_pnpm("pnpm12");
}

#[test]
fn a_policy_is_learnt_from_maven() {
    at_desk(|desk| {
        learn_and_enforce(desk, &jvm::maven_project(desk), jvm::MAVEN_JOB, "Dep.class\n")
    });
}

#[test]
fn a_policy_is_learnt_from_uv() {
    at_desk(|desk| {
        let script = format!("{0} init --bare; {0} add dep; {0} run dep", venv_tool("uv"));
        learn_and_enforce(desk, &mirrors::python(desk), &script, "42\n");
    });
}
