//! The enforcement tests once more, with each session's commands as the root of a throwaway machine.

use crate::shell::Run;
use crate::{setup, test};
use anyhow::Result;

/// The tests whose subject a machine lacks, by that subject.
const INAPPLICABLE: [&[&str]; 7] = [
    // `default-read` and `default-write`. `acts_on_files_as_the_root_of_a_machine` has the other rules.
    &[
        "acts_on_files_in_a",
        "modes::writes",
        "a_folder_that_only_starts_alike",
        "odd_names_and_long_arguments",
        "no_kind_of_change_reaches",
        "a_home_below_tmp",
        "a_link_that_is_gone_at_once",
        "a_refusal_by_way_of_a_link",
        "discarded_changes_are_gone",
        "modes::reads",
    ],
    // Package caches that are kept.
    &[
        "changes_wait_for_apply",
        "cache_folders_are_made",
        "some_names_in_a_folder",
        "renames_through_a_link_to",
    ],
    // Staged folders of their own.
    &[
        "a_staged_folder_is_a_caveat",
        "a_copy_back_follows",
        "a_rename_that_cannot_be_saved",
        "each_change_that_cannot",
    ],
    // Sight of what the host makes or moves later.
    &[
        "acts_on_sockets_commands",
        "a_denied_socket_is_masked",
        "a_socket_that_the_host_opens_later",
        "a_secret_that_appears",
        "after_the_host_renames",
        "only_a_glob_that_can_match",
        "a_match_of_a_glob_in_a_new_folder",
    ],
    // In audit mode, one mount for the work folder and all else.
    &[
        "a_key_taken_through_a_link",
        "a_link_from_before_the_session",
        "a_path_that_only_the_kernel",
        "a_link_that_the_host_removes",
        "a_removed_work_folder",
    ],
    // Having no capabilities.
    &["root_has_no_capability", "each_helper_has_only"],
    // A daemon with `no_new_privs`, which these tests' own filters bring.
    &["preemption::", "a_filter_that_cannot", "a_supervisor_that_cannot"],
];

pub fn run() -> Result<()> {
    setup::toolchain()?;
    let skipped = INAPPLICABLE.concat().into_iter().flat_map(|name| ["--skip", name]);
    test::cargo_test()?
        .args(["--test=enforce", "--"])
        .args(skipped)
        .env("FENCE_ON_MACHINE", "1")
        .run()
}
