//! The seccomp filters, and what is left of root's rights.

use crate::coverage::has_caveat;
use crate::probe::{Outcomes, blocked, python, shown};
use crate::support::Fence;
use serde_json::json;
use syscalls::Sysno;

fn call(call: Sysno, arguments: &str) -> String {
    format!("call({}, {arguments})\n", call.id())
}

/// The arguments are harmless: without fence, each call would fail in some other way or do nothing.
#[test]
fn calls_that_could_undo_the_confinement_are_refused_in_every_mode() {
    let fence = Fence::start();
    let new_user_namespace = (libc::CLONE_NEWUSER | libc::CLONE_FS).to_string();
    let calls = [
        (Sysno::unshare, "0"),
        (Sysno::setns, "-1, 0"),
        (Sysno::mount, "0, 0, 0, 0, 0"),
        (Sysno::open_tree_attr, "-1, 0, -1, 0, 0"),
        (Sysno::bpf, "-1, 0, 0"),
        (Sysno::keyctl, "-1"),
        (Sysno::clone, &*new_user_namespace),
        (Sysno::ioctl, &format!("-1, {} + (1 << 32), 0", libc::TIOCSTI)),
        (Sysno::socket, &format!("{}, -1, 0", libc::AF_VSOCK)),
        (Sysno::socketpair, &format!("{}, -1, 0, 0", libc::AF_VSOCK)),
    ];
    let script = python(&calls.map(|(number, arguments)| call(number, arguments)).concat());
    assert!(!fence.unfenced(&script).assert_status(0).stdout.contains("EPERM"));
    for mode in ["audit", "enforce"] {
        let run = fence.sh_with(&["--mode", mode], &script);
        run.assert_words(&"EPERM ".repeat(calls.len()));
        run.assert_violations(
            &calls.map(|(number, _)| blocked("dangerous-syscalls", number.name())),
        );
    }
}

#[test]
fn calls_that_cannot_be_watched_seem_not_to_exist() {
    let fence = Fence::start();
    let calls = call(Sysno::io_uring_setup, "0, 0") + &call(Sysno::clone3, "0, 0");
    let script = python(&(calls + &call(Sysno::socket, &format!("{}, -1, 0", libc::AF_RDS))));
    assert!(!fence.unfenced(&script).stdout.contains("ENOSYS"));
    fence.sh(&script).assert_clean().assert_words("ENOSYS ENOSYS EAFNOSUPPORT");
}

#[test]
fn a_policy_can_refuse_further_calls() {
    let fence = Fence::start();
    let policy = fence.policy("[[deny]]\nid = 'no-sid'\nsyscall = 'getsid'");
    let run = |mode| {
        fence.sh_with(&["--policy", &policy, "--mode", mode], &python("attempt(os.getsid, 0)"))
    };
    run("enforce").assert_words("EPERM").assert_violations(&[blocked("no-sid", "getsid")]);
    run("audit")
        .assert_words("ok")
        .assert_violations(&[json!({"rule": "no-sid", "outcome": "allowed"})]);
}

#[test]
fn a_rule_says_which_of_its_calls_this_processor_lacks() {
    let fence = Fence::start();
    let policy = fence.policy("[[deny]]\nid = 'old'\nsyscall = ['chmod', 'fstatat']");
    let session = fence.session(&["--policy", &policy, "--mode=audit"]);
    let lacks = |name| has_caveat(&shown(&fence, &session), "old", name);
    assert_eq!([lacks("`chmod`"), lacks("fstatat")], [cfg!(target_arch = "aarch64"), false]);
    let run = fence.exec(&session, &python("os.stat('/')"));
    run.assert_event(json!({"rule": "old", "target": "newfstatat"}));
}

#[cfg(target_arch = "aarch64")]
#[test]
fn a_pointer_with_a_tag_hides_nothing() {
    let fence = Fence::without_lsm();
    let path = format!("{}/socket", fence.outside);
    let _listener = std::os::unix::net::UnixListener::bind(&path).unwrap();
    let tagged = "ctypes.addressof(address) | 0x2a << 56";
    let script = python(&format!(
        "import ctypes, socket\nown = socket.socket(socket.AF_UNIX)
address = ctypes.create_string_buffer(b'\\1\\0{path}', 110)\n{}{}",
        call(Sysno::prctl, &format!("{}, 1, 0, 0, 0", libc::PR_SET_TAGGED_ADDR_CTRL)),
        call(Sysno::connect, &format!("own.fileno(), {tagged}, 110")),
    ));
    fence.unfenced(&script).assert_words("ok ok");
    fence.sh(&script).assert_violations(&[blocked("default-connect", &format!("unix:{path}"))]);
}

#[cfg(target_arch = "x86_64")]
#[test]
fn another_abi_is_refused_and_recorded() {
    let fence = Fence::start();
    // mov eax, 20 (getpid); int 0x80; ret
    let as_i386 = r#"
import ctypes, mmap
page = mmap.mmap(-1, 4096, prot=7)
page.write(bytes.fromhex("b814000000cd80c3"))
print(ctypes.CFUNCTYPE(ctypes.c_int)(ctypes.addressof(ctypes.c_char.from_buffer(page)))() > 0)
"#;
    fence.unfenced(&python(as_i386)).assert_words("True");
    for code in [as_i386, "call(0x40000027)"] {
        let run = fence.sh(&python(code));
        run.assert_stdout("")
            .assert_violations(&[json!({"rule": "foreign-abi", "outcome": "killed"})]);
    }
}

#[cfg(target_arch = "aarch64")]
#[test]
fn another_abi_is_refused_and_recorded() {
    const BASE: u32 = 0x1_0000;
    let fence = Fence::start();
    let identity = [0x464c_457f, 0x1_0101, 0, 0, 40 << 16 | 2, 1];
    let header = [BASE + 84, 52, 0, 5 << 24, 32 << 16 | 52, 1, 0];
    let segment = [1, 0, BASE, BASE, 96, 96, 5, 0x1000];
    let exit_7 = [0xe3a0_0007, 0xe3a0_7001, 0xef00_0000];
    let program = [&identity[..], &header, &segment, &exit_7].concat();
    fence.write("bytes", program.into_iter().flat_map(u32::to_le_bytes).collect::<Vec<_>>());
    fence.unfenced("cp bytes arm32; chmod +x arm32; ./arm32").assert_status(7);
    let run = fence.run(&[], &["./arm32"]);
    run.assert_status(137)
        .assert_violations(&[json!({"rule": "foreign-abi", "outcome": "killed"})]);
}

#[test]
fn root_has_no_capability_and_cannot_get_one() {
    let fence = Fence::start();
    let script = "id -u; grep -E '^(Cap|NoNewPrivs|Seccomp:)' /proc/self/status | cut -f2";
    let expected = format!("0 {} 1 2", "0000000000000000 ".repeat(5));
    for mode in ["audit", "enforce"] {
        fence.sh_with(&["--mode", mode], script).assert_clean().assert_words(&expected);
    }
}

#[test]
fn calls_that_are_newer_than_fence_seem_not_to_exist() {
    let fence = Fence::start();
    let newer = fence_common::calls::LAST_REVIEWED + 1..600;
    let script =
        python(&format!("for n in range({}, {}): call(n, -1, -1, -1, -1)", newer.start, newer.end));
    fence.sh(&script).assert_clean().assert_words(&"ENOSYS ".repeat(newer.len()));
}

#[test]
fn a_socket_of_another_family_is_refused_and_recorded() {
    let fence = Fence::start();
    // The type is not one, so that no module is loaded for the family.
    let arguments = format!("{}, -1, 0, 0", libc::AF_TIPC);
    let script = python(&(call(Sysno::socket, &arguments) + &call(Sysno::socketpair, &arguments)));
    fence.unfenced(&script).assert_words("EINVAL EINVAL");
    let run = fence.sh(&script);
    run.assert_clean().assert_words("EAFNOSUPPORT EAFNOSUPPORT");
    for op in ["socket", "socketpair"] {
        run.assert_event(json!({"op": op, "target": "socket family 30", "outcome": "blocked"}));
    }
}

#[test]
fn the_calls_that_start_a_command_are_not_the_agents() {
    let fence = Fence::start();
    let policy = fence.policy("[[deny]]\nid = 'rank'\nsyscall = ['getpriority', 'setpriority']");
    fence.run(&["--policy", &policy, "--mode=kill"], &["true"]).assert_clean();
    let run = fence.run(&["--policy", &policy], &["nice"]);
    run.assert_violations(&[blocked("rank", "getpriority")]);
}
