//! No rule's coverage says more than what happens, where BPF LSM does not help.

use crate::support::Fence;
use crate::table::{SHAPES, Setting, check_files, check_the_rest};
use fence_daemon::model::Coverage::{Detected, Killed, Prevented};

#[test]
fn acts_on_files_in_a_session_of_fences_own() {
    let stated = check_files(&Fence::without_lsm(), Setting::Own);
    let words = |rule: &str| SHAPES.map(|shape| stated[&format!("{rule}-{shape}")]);
    let in_writable_tree = [Killed, Prevented, Detected, Detected, Detected, Detected];
    assert_eq!(words("inside-read"), in_writable_tree);
    assert_eq!(words("inside-write"), in_writable_tree);
    assert_eq!(words("outside-read"), [Killed, Prevented, Killed, Killed, Killed, Detected]);
    assert_eq!(words("outside-write")[..5], [Prevented; 5]);
    assert_eq!([words("inside-flag"), words("outside-flag")], [[Detected; 6]; 2]);
    assert_eq!([stated["default-read"], stated["default-write"]], [Prevented; 2]);
}

#[test]
fn acts_on_files_as_the_root_of_a_machine() {
    let stated = check_files(&Fence::without_lsm(), Setting::Machine);
    assert_eq!(
        ["inside-read-folder", "outside-read-folder"].map(|rule| stated[rule]),
        [Prevented; 2]
    );
}

#[test]
fn acts_on_files_in_audit_mode() {
    assert_eq!(check_files(&Fence::start(), Setting::Audit)["inside-read-folder"], Detected);
}

#[test]
fn acts_on_files_in_an_attached_session() {
    let stated = check_files(&Fence::without_lsm(), Setting::Attached);
    assert_eq!([stated["default-read"], stated["default-write"]], [Killed, Detected]);
}

#[test]
fn acts_on_sockets_commands_and_syscalls() {
    check_the_rest(Fence::without_lsm(), [Killed, Detected]);
}
