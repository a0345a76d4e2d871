//! A machine that lacks something gets one clear message, and never an unconfined run.

use crate::probe::{fail_call, isolate_mounts};
use crate::support::{Fence, Run, cgroup_root, finish};
use rustix::mount::{MountFlags, UnmountFlags};
use syscalls::Sysno;

const BPF_LINK_CREATE: u64 = 28;

#[track_caller]
fn assert_refused(fence: &Fence, run: Run, words: &[&str]) {
    run.assert_status(125);
    for word in words {
        run.assert_stderr_has(word);
    }
    assert!(run.stderr.lines().count() <= 3, "{run:?}");
    assert!(!fence.exists("ran"));
    fence
        .fencectl(&["explain", "read", "/etc/shadow"])
        .assert_status(1)
        .assert_stdout_has("credentials");
    let log = fence.write("trace.log", "1 openat(AT_FDCWD, \"/etc/shadow\", O_RDONLY) = 3\n");
    fence.fencectl(&["check", &log]).assert_status(1).assert_stdout_has("credentials");
}

#[track_caller]
fn assert_nothing_runs(words: &[&str]) {
    let fence = Fence::without_daemon();
    assert_refused(&fence, fence.sh("touch ran"), words);
}

#[test]
fn no_landlock() {
    fail_call(Sysno::landlock_create_ruleset, None, libc::ENOSYS);
    assert_nothing_runs(&["no Landlock", "CONFIG_SECURITY_LANDLOCK"]);
}

#[test]
fn no_btf() {
    isolate_mounts();
    rustix::mount::mount("tmpfs", "/sys/kernel/btf", "tmpfs", MountFlags::empty(), None).unwrap();
    assert_nothing_runs(&["BTF", "CONFIG_DEBUG_INFO_BTF"]);
}

#[test]
fn no_cgroup_v2() {
    isolate_mounts();
    let (fence, root) = (Fence::without_daemon(), cgroup_root());
    let run = std::thread::scope(|scope| {
        let without_cgroups = scope.spawn(|| {
            isolate_mounts();
            rustix::mount::unmount(&root, UnmountFlags::DETACH).unwrap();
            fence.sh("touch ran")
        });
        without_cgroups.join().unwrap()
    });
    assert_refused(&fence, run, &["cgroup v2", "ount"]);
}

#[test]
fn a_hook_that_will_not_attach() {
    fail_call(Sysno::bpf, Some(BPF_LINK_CREATE), libc::EPERM);
    assert_nothing_runs(&["attach"]);
}

#[test]
fn not_root() {
    let fence = Fence::without_daemon();
    let run = finish(&mut fence.ctl_as_nobody(&["run", "--", "touch", "ran"]));
    assert_refused(&fence, run, &["sudo"]);
}

#[test]
fn a_filter_that_cannot_be_installed() {
    fail_call(Sysno::landlock_restrict_self, None, libc::EPERM);
    assert_nothing_runs(&["cannot confine", "Landlock"]);
}

#[test]
fn a_supervisor_that_cannot_have_its_filter() {
    fail_call(Sysno::seccomp, Some(libc::SECCOMP_SET_MODE_FILTER.into()), libc::ENOMEM);
    assert_nothing_runs(&["syscall filter"]);
}

#[test]
fn no_perf_events_where_tracepoints_may_be_preempted() {
    fail_call(Sysno::syslog, None, libc::EPERM);
    fail_call(Sysno::perf_event_open, None, libc::EPERM);
    if crate::probe::is_linux_6() {
        Fence::start().sh("true").assert_clean();
    } else {
        assert_nothing_runs(&["rules on files and commands", "perf_event_open"]);
    }
}
