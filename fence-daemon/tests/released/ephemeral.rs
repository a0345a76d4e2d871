//! Changes that a release kept back can still be read and applied.

use crate::shared::release::Release;
use crate::shared::site::Site;

#[test]
fn unapplied_changes_give_the_same_diff_and_the_same_files() {
    for release in Release::all() {
        let site = Site::new(&release);
        site.restore_ephemeral();
        site.assert_answers_kept(&release, "ephemeral");
    }
}
