//! A released `session.json` is enough to take its session back.

use crate::shared::release::Release;
use crate::shared::site::Site;

#[test]
fn a_saved_session_keeps_its_description_and_its_rules() {
    for release in Release::all() {
        let site = Site::new(&release);
        site.restore_session();
        site.assert_answers_kept(&release, "session");
    }
}
