//! Logs written as data: what cannot be run safely, or only happens by chance.

use crate::logs::{judge, violations};
use fence_daemon::offline::Gap;
use fence_daemon::policy::Policy;

#[track_caller]
fn assert_with(rules: &str, log: &str, expected: &[&str], gaps: &[Gap]) {
    let policy = Policy::from_text("test", &format!("extends = \"default\"\n{rules}")).unwrap();
    let lines: String = log.lines().map(|line| format!("{}\n", line.trim_start())).collect();
    let found = judge(&policy, lines).unwrap();
    assert_eq!(violations(&found.events), expected);
    assert_eq!(found.gaps, gaps);
}

#[track_caller]
fn assert_log(log: &str, expected: &[&str], gaps: &[Gap]) {
    assert_with("", log, expected, gaps);
}

#[test]
fn a_child_that_speaks_before_its_fork_returns_has_its_own_parents_folder() {
    let log = r#"1 clone(child_stack=NULL, flags=SIGCHLD) = 2
        2 chdir("/etc") = 0
        1 vfork( <unfinished ...>
        2 vfork( <unfinished ...>
        3 creat("three", 0644) = 3
        4 creat("four", 0644) = 3
        3 chdir("/srv") = 0
        1 <... vfork resumed>) = 4
        2 <... vfork resumed>) = 3
        3 creat("later", 0644) = 3"#;
    assert_log(log, &["write /etc/three", "write /srv/later"], &[]);
}

#[test]
fn threads_share_a_folder_and_a_pid_that_is_used_again_does_not() {
    let log = r#"1 clone3({flags=CLONE_VM|CLONE_FS|CLONE_FILES|CLONE_THREAD} => {parent_tid=[2]}, 88) = 2
        1 fork() = 3
        3 chdir("/opt") = 0
        3 +++ exited with 0 +++
        1 fork() = 3
        2 chdir("/srv") = 0
        3 creat("child", 0644) = 3
        1 creat("main", 0644) = 3"#;
    assert_log(log, &["write /srv/main"], &[]);
}

#[test]
fn a_second_half_without_a_name_belongs_to_the_line_before() {
    let log = r#"1 openat(AT_FDCWD, "/etc", O_RDONLY <unfinished ...>
        ) = 3
        1 unlinkat(3, "x", 0) = 0"#;
    assert_log(log, &["write /etc/x"], &[]);
}

#[test]
fn a_line_without_a_pid_belongs_to_the_process_that_is_left() {
    let log = r#"fork() = 8
        strace: Process 8 attached
        [pid     8] chdir("/srv") = 0
        [pid     7] creat("first", 0644) = 3
        [pid     7] +++ exited with 0 +++
        creat("orphan", 0644) = 3"#;
    assert_log(log, &["write /srv/orphan"], &[]);
}

#[test]
fn metadata_addresses_are_violations_even_if_nothing_answers() {
    let log = r#"1 connect(3, {sa_family=AF_INET, sin_port=htons(80), sin_addr=inet_addr("169.254.169.254")}, 16) = -1 ENETUNREACH (Network is unreachable)
        1 connect(3, {sa_family=AF_INET6, sin6_port=htons(80), sin6_flowinfo=htonl(0), inet_pton(AF_INET6, "fd00:ec2::254", &sin6_addr), sin6_scope_id=0}, 28 <unfinished ...>"#;
    assert_log(log, &["connect 169.254.169.254:80", "connect [fd00:ec2::254]:80"], &[]);
}

#[test]
fn an_address_is_known_by_the_name_that_was_looked_up() {
    let lookup = |name: &str| {
        let question = format!(r"\3{name}\7example\0\0\1\0\1");
        format!(
            r#"1 socket(AF_INET, SOCK_DGRAM, IPPROTO_IP) = 3
            1 connect(3, {{sa_family=AF_INET, sin_port=htons(53), sin_addr=inet_addr("192.0.2.53")}}, 16) = 0
            1 sendto(3, "ab\1\0\0\1\0\0\0\0\0\0{question}", 29, 0, NULL, 0) = 29
            1 sendto(3, "ac\1\0\0\1\0\0\0\0\0\0{question}", 29, 0, NULL, 0) = 29
            1 recvfrom(3, "ab\201\200\0\1\0\1\0\0\0\0{question}\300\f\0\1\0\1\0\0\0<\0\4\300\0\2\7", 512, 0, NULL, NULL) = 45
            1 close(3) = 0
            1 connect(4, {{sa_family=AF_INET, sin_port=htons(443), sin_addr=inet_addr("192.0.2.7")}}, 16) = 0"#
        )
    };
    let rules = "allow.connect = \"api.example:443\"";
    assert_with(rules, &lookup("api"), &[], &[]);
    assert_with(rules, &lookup("www"), &["connect 192.0.2.7:443", "dns www.example"], &[]);
}

#[test]
fn a_cut_argument_is_a_gap_only_where_a_rule_might_match() {
    let exec = |program: &str, arguments: &str| {
        format!(r#"1 execve("{program}", ["x", {arguments}], 0x1 /* 0 vars */) = 0"#)
    };
    assert_log(&exec("/usr/bin/rm", r#""-rf", "/work/a/long/way/down/to/the/bui"..."#), &[], &[]);
    assert_log(&exec("/usr/bin/cat", r#""a", ..."#), &[], &[]);
    assert_log(&exec("/usr/bin/rm", r#""-rf", "a", ..."#), &[], &[Gap::CutArguments]);
    assert_log(&exec("/usr/bin/rm", r#""-rf", "/us"..."#), &[], &[Gap::CutArguments]);
    assert_log(
        &exec("/bin/dd", r#""of=/dev/disk/by-id/a-rather-long"..."#),
        &["exec /bin/dd"],
        &[],
    );
}

#[test]
fn a_rule_holds_for_both_names_of_a_merged_folder() {
    let log = r#"1 execve("/usr/bin/nc", ["nc"], NULL) = 0
        1 execve("/sbin/ip", ["ip"], NULL) = 0
        1 execve("/usr/local/bin/mkfs", ["mkfs"], NULL) = -1 ENOENT (No such file or directory)"#;
    let rules = "[[deny]]\nid = \"tools\"\nexec = [\"/bin/nc\", \"/usr/sbin/ip\"]";
    assert_with(rules, log, &["exec /sbin/ip", "exec /usr/bin/nc"], &[]);
}

#[test]
fn each_form_of_a_change_is_a_write() {
    let log = r#"1 openat(AT_FDCWD, "/etc", O_RDONLY|O_PATH) = 3
        1 openat2(3, "a", {flags=O_RDONLY|O_TRUNC, resolve=0}, 24) = 4
        1 open("/etc/b", O_RDONLY) = 5
        1 fchmod(5, 0777) = 0
        1 fchownat(3, "c", 0, 0, AT_SYMLINK_NOFOLLOW) = 0
        1 linkat(3, "d", AT_FDCWD, "mine", 0) = 0
        1 renameat2(AT_FDCWD, "mine", 3, "e", RENAME_NOREPLACE) = 0
        1 symlinkat("/home/u/.ssh", 3, "f") = 0
        1 bind(6, {sa_family=AF_UNIX, sun_path="/etc/g"}, 110) = 0
        1 truncate("/proc/self/root/etc/h", 0) = 0
        1 mkdir("/etc", 0777) = -1 EEXIST (File exists)"#;
    let expected =
        ["/etc/a", "/etc/b", "/etc/c", "/etc/e", "/etc/f", "/etc/g", "/etc/h", "/work/mine"];
    assert_log(
        log,
        &expected.map(|path| format!("write {path}")).each_ref().map(String::as_str),
        &[],
    );
}

#[test]
fn a_folder_that_is_renamed_takes_its_users_along() {
    let log = r#"1 chdir("a/b") = 0
        1 rename("/work/a/b", "/work/b") = 0
        1 creat("../../x", 0644) = 3"#;
    assert_log(log, &["write /x"], &[]);
}

#[test]
fn calls_that_could_undo_confinement_are_violations() {
    let log = r#"1 unshare(CLONE_NEWUSER) = -1 EPERM (Operation not permitted)
        1 clone(child_stack=NULL, flags=CLONE_NEWNS|SIGCHLD) = -1 EPERM (Operation not permitted)
        1 ioctl(0, TIOCSTI, "x") = 0
        1 ioctl(0, TCGETS, {c_iflag=ICRNL}) = 0
        1 socket(AF_INET, SOCK_RAW, IPPROTO_ICMP) = 3"#;
    assert_log(log, &["syscall clone", "syscall ioctl", "syscall socket", "syscall unshare"], &[]);
}

#[test]
fn whatever_could_hide_a_violation_is_a_gap() {
    for (line, gap) in [
        ("1 io_uring_setup(8, {flags=0}) = 3", Gap::IoUring),
        ("1 close(3<anon_inode:[io_uring]>) = 0", Gap::IoUring),
        (r#"1 openat(7, "x", O_RDONLY) = 3"#, Gap::Unresolved),
        (r#"1 open("/proc/self/fd/7/x", O_RDONLY) = 3"#, Gap::Unresolved),
        ("1 openat(0xffffff9c, 0x7ffd0000, 0x241, 0x1b6) = 0x3", Gap::Undecoded),
        ("1 connect(3, 0x7ffd0000, 16) = 0", Gap::Undecoded),
        ("1 syscall_0x1c4(0xffffff9c, 0x7ffd0000, 0x1ff, 0) = 0", Gap::Undecoded),
        ("1 <... openat resumed>) = 3", Gap::Unparsed),
        ("something else entirely", Gap::Unparsed),
    ] {
        assert_log(&format!("1 getpid() = 1\n{line}\n1 getpid() = 1"), &[], &[gap]);
    }
    assert_log("1 io_uring_setup(8, {flags=0}) = -1 ENOSYS (Function not implemented)", &[], &[]);
}

#[test]
fn secrets_in_arguments_are_masked() {
    let log = "1 execve(\"/usr/bin/sudo\", [\"sudo\", \"--password=made-up-value\"], NULL) = 0\n";
    let found = judge(&fence_daemon::policy::shipped("default").unwrap(), log).unwrap();
    let act = found.events[0].act();
    assert!(act.contains("--password=") && !act.contains("made-up-value"), "{act}");
}

#[test]
fn a_call_that_fence_does_not_know_is_a_gap_unless_the_kernel_lacks_it_too() {
    let around = |lines: &str| format!("1 getpid() = 1\n{lines}\n1 getpid() = 1");
    for (lines, gap) in [
        ("1 syscall_0x1f4(0x1, 0x2) = 0", Gap::Undecoded),
        ("1 syscall_500(0x1, 0x2) = -1 EPERM (Operation not permitted)", Gap::Undecoded),
        (r#"1 openat3(AT_FDCWD, "/etc/x", 0) = 3"#, Gap::UnknownCall),
        ("1 newer(1 <unfinished ...>\n1 <... newer resumed>) = 0", Gap::UnknownCall),
        ("1 <... newer resumed>) = 0", Gap::UnknownCall),
        ("1 socketcall(0x3, 0xffd00000) = 0", Gap::UnknownCall),
    ] {
        assert_log(&around(lines), &[], &[gap]);
    }
    assert_log(&around("1 newer(1) = -1 ENOSYS (Function not implemented)"), &[], &[]);
    assert_log(&around("1 pread(3, \"\", 1, 0) = 0\n1 syscall_0x1c3(0x3) = 0"), &[], &[]);
    for call in [r#"open_tree_attr(AT_FDCWD, "/", OPEN_TREE_CLONE, NULL, 0)"#, "syscall_0x1d3(0x1)"]
    {
        assert_log(&around(&format!("1 {call} = 3")), &["syscall open_tree_attr"], &[]);
    }
}

#[test]
fn an_old_straces_addresses_read_as_the_usual_ones() {
    let log = r#"1 socket(PF_FILE, SOCK_STREAM, 0) = 3
        1 connect(3, {sa_family=AF_FILE, path="/run/a.sock"}, 110) = 0
        1 connect(3, {sa_family=AF_LOCAL, path=@"b"}, 4) = 0
        1 bind(3, {sa_family=AF_FILE, NULL}, 2) = 0
        1 socket(PF_INET, SOCK_RAW, IPPROTO_ICMP) = 4
        1 socket(PF_PACKET, SOCK_RAW, 768) = 4
        1 socket(PF_NETLINK, SOCK_RAW, 0) = 4
        1 bind(4, {sa_family=AF_NETLINK, pid=0, groups=00000000}, 12) = 0
        1 socket(PF_INET, SOCK_STREAM, IPPROTO_IP) = 5
        1 listen(5, 1) = 0
        1 sendmsg(6, {msg_name(16)={sa_family=AF_INET, sin_port=htons(9), sin_addr=inet_addr("192.0.2.1")}, msg_iov(1)=[{"x", 1}], msg_controllen=0, msg_flags=0}, 0) = 1
        1 sendmmsg(6, {{{msg_name(16)={sa_family=AF_INET, sin_port=htons(53), sin_addr=inet_addr("192.0.2.2")}, msg_iov(1)=[{"ab\1\0\0\1\0\0\0\0\0\0\1a\4test\0\0\1\0\1", 24}], msg_controllen=0, msg_flags=0}, 24}}, 1, 0) = 1"#;
    let expected = [
        "connect 192.0.2.1:9",
        "connect unix:/run/a.sock",
        "connect unix:@b",
        "dns a.test",
        "listen 0.0.0.0:0",
        "syscall socket",
        "syscall socket",
    ];
    assert_log(log, &expected, &[]);
}

#[test]
fn an_address_that_cannot_be_read_is_a_gap() {
    for call in [
        r#"connect(4, {sa_family=AF_UNIX, name="/run/a.sock"}, 110)"#,
        r#"connect(4, {sa_family=AF_UNIX, sun_path="/run/a"...}, 110)"#,
        r#"connect(4, {sa_family=INET, port=80}, 16)"#,
        r#"connect(3, {sa_family=AF_INET, sa_data="\0P"}, 16)"#,
        r#"sendto(3, "x", 1, 0, {sa_family=AF_UNSPEC, sa_data="\0\t\300\0\2\1"}, 16)"#,
        r#"bind(3, {sa_family=AF_UNSPEC, sa_data="\0P\0\0\0\0"}, 16)"#,
        "socket(INET, SOCK_RAW, 0)",
    ] {
        let log = format!("1 socket(AF_INET, SOCK_DGRAM, 0) = 3\n1 {call} = 0");
        assert_log(&log, &[], &[Gap::Undecoded]);
    }
}

#[test]
fn an_old_straces_notices_may_break_into_a_line() {
    let log = r#"Process 7 attached - interrupt to quit
        chdir("/srv") = 0
        clone(Process 8 attached (waiting for parent)
        Process 8 resumed (parent 7 ready)
        child_stack=0, flags=SIGCHLD) = 8
        [pid     7] wait4(-1, Process 7 suspended
         <unfinished ...>
        [pid     8] creat("child", 0644) = 3
        [pid     8] exit_group(0) = ?
        Process 7 resumed
        Process 8 detached
        <... wait4 resumed> NULL, 0, NULL) = 8
        clone(Process 9 attached
        child_stack=0, flags=SIGCHLD) = 9
        [pid     9] creat("other", 0644) = 3"#;
    assert_log(log, &["write /srv/child", "write /srv/other"], &[]);
    assert_log("strace: Process 7 attached\nfork() = 8", &[], &[Gap::Unfollowed]);
}

#[test]
fn argument_names_and_colours_change_nothing() {
    let plain = r#"1 openat(dirfd=AT_FDCWD, pathname="/etc", flags=O_RDONLY) = 3
        1 clone(child_stack=NULL, flags=CLONE_FS|SIGCHLD) = 2
        2 fchdir(fd=3) = 0
        1 openat(dirfd=AT_FDCWD, pathname="a=b", flags=O_WRONLY <unfinished ...>
        2 close(fd=3) = 0
        1 <... openat resumed>) = 4
        2 unlinkat(dirfd=3, pathname="x", flags=0) = 0
        1 execve(pathname="/usr/bin/sudo", argv=["sudo"], envp=0x1 /* 1 var */) = 0
        1 connect(sockfd=5, addr={sa_family=AF_UNIX, sun_path="/run/a.sock"}, addrlen=110) = 0"#;
    let paint = |text: String, mark: &str| text.replace(mark, &format!("\x1b[0m{mark}\x1b[1;35m"));
    let coloured = ["=", "(", ")", ", ", "1 "].into_iter().fold(plain.to_owned(), paint);
    for log in [plain, &coloured] {
        let expected = ["connect unix:/run/a.sock", "exec /usr/bin/sudo", "write /etc/a=b"];
        assert_log(log, &expected, &[Gap::Unresolved]);
    }
}

#[test]
fn snapshots_subvolumes_and_routes_are_judged_as_in_a_session() {
    let log = r#"1 openat(AT_FDCWD, "/srv", O_RDONLY|O_DIRECTORY) = 3
        1 ioctl(3, BTRFS_IOC_SNAP_CREATE_V2, {fd=4, flags=0, name="copy"}) = 0
        1 ioctl(3, BTRFS_IOC_SUBVOL_CREATE, {fd=0, name="new"}) = 0
        1 setsockopt(5, SOL_IPV6, IPV6_RTHDR, "\0\4\4\1", 40) = 0
        1 setsockopt(5, SOL_IP, IP_OPTIONS, NULL, 0) = 0
        1 setsockopt(5, SOL_IPV6, IPV6_V6ONLY, [1], 4) = 0
        1 socket(AF_NETLINK, SOCK_RAW, NETLINK_ROUTE) = 6
        1 socket(AF_TIPC, SOCK_STREAM, 0) = 7"#;
    assert_log(log, &["syscall ioctl", "syscall setsockopt", "write /srv"], &[Gap::OtherFamily]);
}

#[test]
fn a_call_that_a_killed_thread_never_made_is_no_gap() {
    let around = |lines: &str| format!("1 creat(\"/etc/x\", 0644 <unfinished ...>\n{lines}");
    for lines in [
        "2 ???() = ?\n1 <... creat resumed>) = ?",
        "2 ???( <unfinished ...>\n1 <... creat resumed>) = ?\n2 <... ??? resumed>) = ?",
        "2 syscall_0x3d35(0, 0xe7 <unfinished ...>\n2 +++ exited with 0 +++",
    ] {
        assert_log(&around(lines), &["write /etc/x"], &[]);
    }
    for (lines, gap) in [
        ("2 ???() = 0", Gap::UnknownCall),
        ("2 syscall_0x3d35(0) = 0", Gap::Undecoded),
        ("2 syscall_0x1f4(0 <unfinished ...>", Gap::Undecoded),
    ] {
        assert_log(&around(lines), &["write /etc/x"], &[gap]);
    }
}

const THREAD: &str = "clone(child_stack=NULL, flags=CLONE_VM|CLONE_FS|CLONE_THREAD) = 2";
const EXEC: &str = r#"execve("/usr/bin/sudo", ["sudo"], NULL <unfinished ...>"#;

#[test]
fn a_threads_exec_may_break_into_the_leaders_line() {
    for [leader, thread, alone] in [
        ["1 ", "2 ", "1 "],
        ["1<a> 10:00:00.5 ", "2<a> 10:00:00.5 ", "1<a> 10:00:00.5 "],
        ["[pid     1] ", "[pid     2] ", "[pid     1] "],
        ["[pid     1] ", "[pid     2] ", ""],
        ["[pid     1] 10:00:00 ", "[pid     2] 10:00:00 ", "10:00:00 "],
    ] {
        let log = format!(
            "{leader}{THREAD}\n{thread}{EXEC}\n\
             {leader}openat(AT_FDCWD, \"/etc/x\", O_WRONLY{alone}+++ superseded by execve in pid 2 +++\n\
             {alone}<... execve resumed>) = 0"
        );
        assert_log(&log, &["exec /usr/bin/sudo", "write /etc/x"], &[]);
    }
}

#[test]
fn an_exec_that_ends_under_another_pid_is_the_one_that_waits() {
    let begun = format!("1 fork() = 3\n1 {THREAD}\n2 {EXEC}\n");
    let ended = "1 <... execve resumed>) = 0\n1 creat(\"/etc/x\", 0644) = 3\n";
    let policy = fence_daemon::policy::shipped("default").unwrap();
    let found = judge(&policy, format!("{begun}{ended}")).unwrap();
    let write = found.events.iter().find(|it| it.op == "creat").unwrap();
    assert_eq!((&*write.exe, found.gaps), ("/usr/bin/sudo", vec![]));
    let doubtful = judge(&policy, format!("{begun}3 {EXEC}\n{ended}")).unwrap();
    assert_eq!(doubtful.gaps, [Gap::Unparsed]);
}
