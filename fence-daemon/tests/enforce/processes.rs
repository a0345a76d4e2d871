//! Every process of a session is known, from its first instruction to the session's end.

use crate::probe::{Outcomes, SECRET, blocked, python};
use crate::support::{Fence, wait_until};
use fence_daemon::model::Kind;
use serde_json::json;
use std::collections::BTreeSet;
use std::path::Path;

#[test]
fn short_lived_processes_are_all_attributed() {
    // An emulated guest takes many milliseconds over each fork.
    let count = if std::env::var_os("FENCE_BIN_DIR").is_some() { 500 } else { 10_000 };
    let fence = Fence::start();
    let file = fence.write("file", "");
    let script = format!("i=0; while [ $i -lt {count} ]; do (: < file); i=$((i + 1)); done");
    let run = fence.sh(&script);
    let reads = run.assert_clean().find(json!({"target": file}));
    let shell = run.events.iter().find(|event| event.kind == Kind::Exec).unwrap();
    assert_eq!(reads.iter().map(|event| event.count).sum::<u64>(), count);
    assert!(
        reads
            .iter()
            .all(|e| (e.ppid, &e.exe, &e.session) == (shell.pid, &shell.exe, &shell.session))
    );
    assert!(reads.iter().map(|event| event.pid).collect::<BTreeSet<_>>().len() as u64 > count / 2);
    wait_until("the kernel's table of processes to be empty", || {
        let map = aya::maps::MapData::from_pin(fence.pins().join("v1/maps/PROCESSES")).unwrap();
        type Entry = [u8; size_of::<fence_common::maps::Process>()];
        let table = aya::maps::HashMap::<_, u32, Entry>::try_from(aya::maps::Map::HashMap(map));
        table.unwrap().keys().next().is_none()
    });
}

#[test]
fn threads_are_attributed_when_the_first_has_gone_or_another_execs() {
    let fence = Fence::start();
    let key = fence.write("~/.pgpass", SECRET);
    let code = format!(
        r#"
import ctypes, threading, time
def second():
    while open("/proc/self/stat").read().split()[2] != "Z": time.sleep(0.01)
    attempt(open, "{key}")
    os.execv("/usr/bin/cat", ["cat", "{key}"])
threading.Thread(target=second).start()
ctypes.CDLL(None).syscall({}, 0)
"#,
        syscalls::Sysno::exit.id()
    );
    let run = fence.sh(&python(&code));
    run.assert_words("EACCES").assert_violations(&vec![blocked("credentials", &key); 2]);
    let [before, after] = run.violations()[..] else { unreachable!() };
    assert!(before.exe.contains("python") && &*after.exe == "/usr/bin/cat", "{run:?}");
    assert!(before.pid > 0 && before.ppid > 0);
    assert_eq!((before.pid, before.ppid), (after.pid, after.ppid));
}

/// The processor's number in ELF, and code for `exit(-open(path, 0))` that the path must follow.
fn open_and_exit() -> (u8, Vec<u8>) {
    if cfg!(target_arch = "aarch64") {
        let open = [0x9280_0c60u32, 0x1000_00e1, 0xd280_0002, 0xd280_0708, 0xd400_0001];
        let exit = [0xcb00_03e0, 0xd280_0ba8, 0xd400_0001];
        return (183, open.into_iter().chain(exit).flat_map(u32::to_le_bytes).collect());
    }
    let open = b"\x48\x8d\x3d\x14\0\0\0\x31\xf6\xb8\x02\0\0\0\x0f\x05";
    (62, [&open[..], b"\xf7\xd8\x89\xc7\xb8\x3c\0\0\0\x0f\x05"].concat())
}

#[test]
fn a_programs_first_call_is_watched() {
    const BASE: u32 = 0x40_0000;
    const HEADERS: u32 = 64 + 56;
    let fence = Fence::start();
    let key = fence.write("~/.pgpass", SECRET);
    let (machine, mut code) = open_and_exit();
    code.extend(key.bytes().chain([0]));
    let (base, size) = (u64::from(BASE), u64::from(HEADERS) + code.len() as u64);
    let words =
        |words: &[u64]| words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>();
    let elf = [
        &b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0\x02\0"[..],
        &[machine, 0, 1, 0, 0, 0],
        &words(&[base + u64::from(HEADERS), 64, 0]),
        b"\0\0\0\0\x40\0\x38\0\x01\0\0\0\0\0\0\0",
        // One loadable segment, to be read and run.
        b"\x01\0\0\0\x05\0\0\0",
        &words(&[0, base, base, size, size, 0x1000]),
        &code,
    ];
    fence.write("bytes", elf.concat());
    let opened = fence.unfenced("cp bytes first; chmod +x first; ./first");
    assert!(opened.status > 200, "it should end with minus its descriptor\n{opened:?}");
    fence
        .run(&[], &["./first"])
        .assert_status(libc::EACCES)
        .assert_violations(&[blocked("credentials", &key)]);
}

#[test]
fn a_daemon_in_a_child_cgroup_belongs_to_the_session_and_ends_with_it() {
    let fence = Fence::start();
    let key = fence.write("~/.pgpass", SECRET);
    let session = fence.session(&[]);
    fence.unfenced("mkfifo go").assert_status(0);
    let detach = "os.fork() and os._exit(0); os.setsid(); os.fork() and os._exit(0)";
    let then = format!("open('up', 'w'); open('go').read(); attempt(open, '{key}'); open('go')");
    let script = format!("{} >/dev/null 2>&1", python(&format!("{detach}\n{then}")));
    fence.exec(&session, &script).assert_status(0);
    wait_until("the grandchild to start", || fence.exists("up"));

    let agent = fence.cgroup(&session).join("agent");
    let processes = || std::fs::read_to_string(agent.join("cgroup.procs")).unwrap();
    wait_until("only the grandchild to be left", || processes().lines().count() == 1);
    let pid: u32 = processes().trim().parse().unwrap();
    std::fs::create_dir(agent.join("child")).unwrap();
    std::fs::write(agent.join("child/cgroup.procs"), pid.to_string()).unwrap();
    fence.unfenced("echo > go").assert_status(0);
    wait_until("its read to be recorded", || {
        fence.events(&session).iter().any(|e| e.pid == pid && e.target == key && e.is_violation())
    });
    fence.fencectl(&["stop", &session]).assert_status(0);
    wait_until("it to end", || !Path::new(&format!("/proc/{pid}")).exists());
    wait_until("its cgroup to go", || !agent.exists());
}
