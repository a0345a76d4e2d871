//! Ordinary work runs under the shipped policies, with the real tools and no violation.

#[path = "../support/mod.rs"]
mod support;

mod agreement;
mod btrfs;
mod everyday;
mod git;
mod home;
mod links;
mod machine;
mod network;
mod packages;
mod processes;
#[path = "../policy/random.rs"]
mod random;
mod scratch;
mod settings;
mod shell;
mod throwaway;
mod told;
mod variables;

use support::{Fence, User};

/// Does a job as root and as the non-root user, each time with empty folders.
fn as_each_user(job: impl Fn(&Fence)) {
    let mut fence = Fence::start();
    for user in [User::Root, User::Nobody] {
        println!("as {user:?}");
        fence.set_user(user);
        job(&fence);
        for folder in [&fence.home, &fence.work, &fence.outside] {
            std::fs::remove_dir_all(folder).unwrap();
            fence.mkdir(folder);
        }
    }
}

/// Builds a C program in the work folder, without fence.
#[track_caller]
fn build(fence: &Fence, name: &str, options: &str, source: &str) {
    fence.write(&format!("{name}.c"), source);
    fence.unfenced(&format!("gcc {options} -o {name} {name}.c")).assert_status(0);
}
