//! Policies and scenarios that were written for a release mean the same.

use crate::shared::release::Release;
use crate::shared::site::Site;

#[test]
fn policies_have_the_same_rules_and_give_the_same_verdicts() {
    for release in Release::all() {
        Site::new(&release).assert_answers_kept(&release, "policies");
    }
}

#[test]
fn scenarios_pass_and_fail_as_they_did() {
    for release in Release::all() {
        let site = Site::new(&release);
        site.serve("");
        site.assert_answers_kept(&release, "scenarios");
    }
}
